"""This module chooses among a dataset's episodes: which to keep, and which of those to hold out for validation."""

import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from voltrl.core.seeding import derive_seed
from voltrl.datasets.episodes import CHUNK_BYTES, PER_EPISODE, PER_STEP, Episodes, step_bytes
from voltrl.datasets.settings import Select
from voltrl.errors import require
from voltrl.system.tree import Tree

_WORDS = {"first": "the first", "random": "at random, by the seed", "best": "those with the highest returns"}


def select_episodes(episodes: Episodes, count: int, how: Select, seed: int, name: str) -> Episodes:
    """Keep `count` episodes, in their original order: the first, random ones, or those with the highest returns."""
    total = len(episodes.lengths)
    require(count <= total, f"data.num_episodes={count}, and {name} has only {total:,} episodes. Lower it.")
    order = np.arange(total)
    if how == "best":
        order = np.argsort(-episodes.returns, kind="stable")
    elif how == "random":
        order = np.random.default_rng(derive_seed(seed, "selection")).permutation(total)
    noted = episodes.noting(f"{count:,} of {total:,} episodes are kept: {_WORDS[how]}.")
    return subset(noted, np.sort(order[:count]))


def hold_out(episodes: Episodes, count: int) -> tuple[Episodes, Episodes | None]:
    """Split off `count` random episodes, spread evenly over the tasks and the joined datasets.

    The run's seed has no part in it, so all runs on a dataset are validated on the same episodes. Each task keeps an
    episode to train on, as does each dataset that has a weight.
    """
    total = len(episodes.lengths)
    tasks, origins = (np.zeros(total) if ids is None else ids for ids in (episodes.tasks, episodes.origins))
    order = np.lexsort((np.random.default_rng(0).permutation(total), tasks, origins))
    groups = np.stack([tasks, origins if episodes.weights else 0 * origins], 1)[order]
    spare = np.delete(order, np.unique(groups, axis=0, return_index=True)[1])
    if not (count := min(count, len(spare))):
        return episodes, None
    held = np.sort(spare[(2 * np.arange(count) + 1) * len(spare) // (2 * count)])
    return subset(episodes, np.setdiff1d(order, held)), subset(episodes, held)


def subset(episodes: Episodes, chosen: np.ndarray) -> Episodes:
    """Return the episodes with these rising numbers. Consecutive ones are a view, and others are copied."""
    if len(chosen) == len(episodes.lengths):
        return episodes
    store = episodes.store.after(f"{len(chosen)} episodes {zlib.crc32(chosen.tobytes())}")
    if chosen[-1] - chosen[0] < len(chosen):
        return episodes.part(chosen[0], chosen[-1] + 1).kept_in(store)
    lengths, size = episodes.lengths[chosen], step_bytes(episodes.take(PER_STEP, slice(0)))
    ends = np.cumsum(lengths)
    shifts, steps, at_once = episodes.last_steps[chosen] + 1 - ends, int(ends[-1]), max(1, CHUNK_BYTES // size)

    def produce() -> Iterator[dict[str, Tree]]:
        for start in range(0, steps, at_once):
            rows = np.arange(start, min(start + at_once, steps))
            yield episodes.take(PER_STEP, rows + shifts[np.searchsorted(ends, rows, "right")])

    arrays = store.keep("selected", produce, steps * size, f"{len(chosen):,} of the episodes")
    return replace(episodes, **arrays, **episodes.take(PER_EPISODE, chosen)).kept_in(store)
