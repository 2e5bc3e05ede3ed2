"""Conversion streams the blocks of one or more sources into one `Episodes`."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from voltrl.datasets.cache import Store
from voltrl.datasets.episodes import Episodes, step_bytes
from voltrl.datasets.formats.joining import conform
from voltrl.datasets.formats.source import MARKED, Block, Column, Source
from voltrl.datasets.texts import STRINGS, IndexedText, TextTable
from voltrl.errors import require
from voltrl.system.tree import Tree, leaves, map_tree

_STEP_ARRAYS = ("observations", "actions", "rewards")


class Converted(NamedTuple):
    """The episodes as the readers found them.

    Attributes:
        origins: For each episode, the index of its source.
        causes: For each episode, how the reader found its end, such as `MARKED`.
    """

    episodes: Episodes
    origins: np.ndarray
    causes: np.ndarray


def size_of(source: Source) -> int:
    """Return roughly how many bytes the converted steps take."""
    return source.steps * (step_bytes(source.observations) + step_bytes(source.actions) + 4)


def convert(named: Sequence[tuple[str, Source]], joined: Source, store: Store) -> Converted:
    """Read the sources in turn, in the shapes and types of `joined`, unless the store has them already."""

    def produce() -> Iterator[dict[str, Tree]]:
        written = 0
        tables = map_tree(lambda empty: TextTable() if empty.dtype == STRINGS else None, joined.observations)
        for origin, (name, source) in enumerate(named):
            for block in source.blocks():
                block = block if source.has_terminals else block._replace(terminals=None)
                arrays = _arrays(block, joined, name, origin, written)
                for key in ("observations", "final_observations"):
                    arrays[key] = map_tree(_stored, tables, arrays[key])
                yield arrays
                written += len(block.rewards)
        require(written, f"{named[0][0]} holds no steps. Give a dataset with at least one episode.")
        if texts := {path: table.as_bytes() for path, table in leaves(tables) if table is not None}:
            yield {"texts": texts}

    arrays = store.keep("steps", produce, size_of(joined), ", ".join(name for name, _ in named))
    origins, causes, last_steps, has_final = (arrays.pop(key) for key in ("origin", "cause", "last_step", "has_final"))
    if not has_final.any():
        del arrays["final_observations"]
    elif not has_final.all():
        arrays["has_final"] = has_final
    if "terminals" in arrays and not arrays["terminals"].any():
        del arrays["terminals"]
    texts = {path: tuple(np.strings.decode(table).tolist()) for path, table in arrays.pop("texts", {}).items()}
    episodes = Episodes(**arrays, texts=texts, lengths=np.diff(last_steps, prepend=-1), spec=joined.spec)
    return Converted(episodes.kept_in(store), origins, causes)


def source_of(episodes: Episodes) -> Source:
    """Wrap episodes that are already in memory, so that they are joined, selected and checked like any others."""

    def blocks() -> Iterator[Block]:
        for part in episodes.parts(1 if episodes.has_final is not None else 1 << 18):
            seen, acted, rewards = (_column(part, key).read() for key in _STEP_ARRAYS)
            final = _column(part, "final_observations").read() if part.known_finals.all() else None
            yield Block(seen, acted, rewards, part.last_steps, part.terminated, final, part.tasks, None, part.terminals)

    observations, actions, rewards = (_column(episodes, key) for key in _STEP_ARRAYS)
    for column in (observations, actions.require_array(), rewards.require_scalars()):
        column.require_rows(int(episodes.lengths.sum()), "the sum of lengths")
    has = {"has_tasks": episodes.tasks is not None, "has_terminals": episodes.terminals is not None}
    return Source("episodes", episodes.steps, observations.empty, actions.empty, blocks, spec=episodes.spec, **has)  # type: ignore[arg-type]


def _column(episodes: Episodes, key: str) -> Column:
    """Open one of the attributes, with strings in place of their indices."""
    tree, texts = getattr(episodes, key), episodes.texts if key.endswith("observations") else {}
    arrays = (IndexedText(array, texts[path]) if path in texts else array for path, array in leaves(tree))
    return Column(map_tree(lambda _: next(arrays), tree), key, "The episodes")


def _stored(table: TextTable | None, values: np.ndarray) -> np.ndarray:
    return values if table is None else table.indices(values)


def _arrays(block: Block, like: Source, name: str, origin: int, first_step: int) -> dict[str, Tree]:
    count, final = len(block.last_steps), block.final_observations
    if final is None:  # use each episode's last observation instead
        final = map_tree(lambda array: array[block.last_steps], block.observations)
    arrays = {
        "observations": conform(block.observations, like.observations, f"{name}: the observations"),
        "actions": conform(block.actions, like.actions, f"{name}: the actions"),
        "rewards": block.rewards.astype(np.float32, copy=False).reshape(-1),
        "last_step": first_step + block.last_steps.astype(np.int64),
        "terminated": block.terminated.astype(bool),
        "final_observations": conform(final, like.observations, f"{name}: the observations"),
        "has_final": np.full(count, block.final_observations is not None),
        "origin": np.full(count, origin, np.int32),
        "cause": np.full(count, MARKED, np.int8) if block.causes is None else block.causes.astype(np.int8),
    }
    if block.tasks is not None:
        arrays["tasks"] = block.tasks.astype(np.int64)
    if like.has_terminals:
        arrays["terminals"] = np.zeros(len(block.rewards), bool) if block.terminals is None else block.terminals.copy()
        arrays["terminals"][block.last_steps] = False  # `terminated` holds these, and may still be corrected
    return arrays
