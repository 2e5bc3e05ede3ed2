"""This reader serves the formats that keep their episodes apart. Each only says where an episode's arrays are."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from voltrl.datasets.formats import source
from voltrl.datasets.formats.source import Block, Column, Source
from voltrl.errors import require


class Episode(NamedTuple):
    """The arrays of T steps.

    Attributes:
        observations: T rows, or T + 1 with the final observation.
        terminals: Whether each step stops bootstrapping. A single flag is that of the last step.
        next_observations: Only the last row is read, because the others repeat `observations`.
    """

    observations: Column
    actions: Column
    rewards: Column | None
    terminals: np.ndarray | bool
    next_observations: Column | None = None


def read(
    format: str, file: object, episodes: Callable[[], Iterable[Episode]], *, stops_early: bool = False, **facts: Any
) -> Source:
    """`facts` are further fields of the `Source`. With `stops_early`, an episode ends at its first terminal step."""
    steps = sum(episode.actions.rows for episode in episodes())
    require(steps, f"{file} holds no steps. Give a dataset with at least one episode.")
    first = next(iter(episodes()))

    def all_blocks() -> Iterator[Block]:
        return (block for episode in episodes() for block in blocks(episode, stops_early=stops_early))

    return Source(format, steps, first.observations.empty, first.actions.require_array().empty, all_blocks, **facts)


def blocks(episode: Episode, *, stops_early: bool = False) -> Iterator[Block]:
    """Yield one episode, in pieces that fit in memory."""
    seen, actions, rewards, flags, following = episode
    steps = actions.rows
    for column in (seen if seen.rows != steps + 1 else None, rewards, following):
        if column is not None:
            column.require_rows(steps, actions.key)
    terminals = flags if isinstance(flags, np.ndarray) else (np.arange(steps) == steps - 1) & flags
    if stops_early and terminals.any():
        steps = int(terminals.argmax()) + 1
    size = max(1, source.BLOCK_BYTES // max(1, seen.row_bytes))
    for start in range(0, steps, size):
        stop = min(start + size, steps)
        observations, last, final = seen.read(start, stop), np.empty(0, np.int64), None
        if stop == steps:
            last = np.array([stop - start - 1])
            if following is not None:
                final = following.read(steps - 1, steps)
            elif seen.rows > steps:
                final = seen.read(steps, steps + 1)
        yield Block(
            observations,
            actions.read(start, stop),
            np.zeros(stop - start) if rewards is None else rewards.scalars(start, stop),
            last_steps=last,
            terminated=terminals[start + last],
            final_observations=final,
            terminals=terminals[start:stop],
        )
