"""This module reads a list with one dict of arrays per episode, as in Berkeley's CS 285 and Decision Transformer."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from voltrl.datasets.formats import flags, flat
from voltrl.datasets.formats.columns import SPELLINGS, choose, open_column
from voltrl.datasets.formats.joining import join
from voltrl.datasets.formats.source import END_OF_FILE, MARKED, Block, Source
from voltrl.datasets.settings import Reading
from voltrl.errors import require
from voltrl.system.tree import map_tree


def recognizes(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(isinstance(item, Mapping) for item in content)


def read(content: list[Mapping[str, Any]], file: object, reading: Reading) -> Source:
    names = [f"{file}, episode {number}" for number in range(len(content))]
    parts = {name: _episode(arrays, name, reading) for name, arrays in zip(names, content, strict=True)}
    joined = join(list(parts.items()))
    for name, part in parts.items():
        require(part.end_flags == joined.end_flags, f"{name} has other flags than episode 0. Give all the same keys.")

    def blocks() -> Iterator[Block]:
        for block in joined.blocks():
            assert block.causes is not None
            yield block._replace(causes=np.where(block.causes == END_OF_FILE, MARKED, block.causes))

    return replace(joined, format="trajectories", blocks=blocks, marks_every_end=True)


def _episode(arrays: Mapping[str, Any], name: str, reading: Reading) -> Source:
    choice = choose(arrays, name, reading.columns)
    observations, actions = (open_column(arrays, choice.keys[role], name) for role in ("observations", "actions"))
    for role in flags.ROLES:  # a scalar flag applies to the episode's last step
        for key in (key for key in SPELLINGS[role] if key in arrays and np.shape(arrays[key]) == ()):
            arrays = {**arrays, key: (np.arange(actions.rows) == actions.rows - 1) & bool(arrays[key])}
            choice = choose(arrays, name, reading.columns)
    if observations.rows == actions.rows + 1 and "next_observations" not in choice.keys:  # the last one is final
        values, key = observations.read(), observations.key or "observations"
        split = {key: map_tree(lambda a: a[:-1], values), f"next {key}": map_tree(lambda a: a[1:], values)}
        arrays = {**arrays, **split}
        choice.keys |= dict(zip(("observations", "next_observations"), split, strict=True))
    return flat.read(arrays, name, choice, terminals_continue=reading.terminals == "continue")
