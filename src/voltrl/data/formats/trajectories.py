"""A list with a dict of arrays for each episode, as in Berkeley's CS 285 and Decision Transformer."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from voltrl.core.spec import Spec
from voltrl.core.tree import map_tree
from voltrl.data.formats import flat
from voltrl.data.formats.columns import choose, open_column
from voltrl.data.formats.source import END_OF_FILE, MARKED, Block, Source
from voltrl.data.reading import Reading


def recognizes(content: Any) -> bool:
    return isinstance(content, list) and bool(content) and all(isinstance(item, Mapping) for item in content)


def read(content: list[Mapping[str, Any]], file: object, reading: Reading, spec: Spec | None) -> Source:
    parts = [_episode(arrays, f"{file}, episode {number}", reading, spec) for number, arrays in enumerate(content)]

    def blocks() -> Iterator[Block]:
        for block in (block for part in parts for block in part.blocks()):
            assert block.causes is not None
            yield block._replace(causes=np.where(block.causes == END_OF_FILE, MARKED, block.causes))

    steps = sum(part.steps for part in parts)
    return replace(parts[0], format="trajectories", steps=steps, blocks=blocks, marks_every_end=True)


def _episode(arrays: Mapping[str, Any], name: str, reading: Reading, spec: Spec | None) -> Source:
    choice = choose(arrays, name, reading.columns, spec)
    observations, actions = (open_column(arrays, choice.keys[role], name) for role in ("observations", "actions"))
    if observations.rows == actions.rows + 1 and "next_observations" not in choice.keys:  # with the final one
        values, key = observations.read(), observations.key or "observations"
        split = {key: map_tree(lambda a: a[:-1], values), f"next {key}": map_tree(lambda a: a[1:], values)}
        arrays = {**arrays, **split}
        choice.keys |= dict(zip(("observations", "next_observations"), split, strict=True))
    return flat.read(arrays, name, choice, terminals_continue=reading.terminals == "continue")
