"""This module reads and writes D4RL's flat HDF5 arrays (Fu et al., 2020). It does not read `infos` or `metadata`.

In our own files, a text is an index into the array `texts`.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from voltrl.core.spec import Spec
from voltrl.datasets.formats import flat, header
from voltrl.datasets.formats.columns import choose, narrowed
from voltrl.datasets.formats.source import Column, Source
from voltrl.datasets.settings import Reading
from voltrl.datasets.texts import STRINGS, TABLE, TextTable
from voltrl.system.files import replacing
from voltrl.system.tree import Tree, leaves

if TYPE_CHECKING:
    import h5py  # a run without a dataset does not load it

_KEYS = ("observations", "actions", "rewards", "terminals")
_ANTMAZE_SHAPES = (29,), (8,)


def recognizes(arrays: Any) -> bool:
    import h5py

    return isinstance(arrays, h5py.File) and all(key in arrays for key in _KEYS)


def read(arrays: h5py.File, file: object, reading: Reading) -> Source:
    choice = choose(arrays, file, reading.columns, prefer_first=True)
    for role in {"dones", "starts", "episode_ids", *([] if "voltrl" in arrays.attrs else ["tasks"])}:
        if role not in reading.columns:  # D4RL reads none of these, so they must agree with its flags
            choice.keys.pop(role, None)
    terminals_continue = reading.terminals == "continue"
    if reading.terminals is None and _is_antmaze(arrays, file):
        terminals_continue = True
        choice.notes.append(
            "This is antmaze data, whose recording goes on at the goal. So terminals stop bootstrapping, and only "
            "timeouts end episodes. data.terminals=terminate reads each terminal as an end."
        )
    source = flat.read(arrays, file, choice, format="d4rl", terminals_continue=terminals_continue)
    if "voltrl" not in arrays.attrs:
        return source
    recorded_spec, env = header.load(arrays.attrs["voltrl"], file)
    keys = choice.keys["observations"]
    source = replace(source, spec=recorded_spec and narrowed(recorded_spec, keys), env=env, end_flags="exact")
    if reading.columns.keys() & {"actions", "tasks"} or (recorded_spec and recorded_spec.tasks and reading.columns):
        return replace(source, spec=None)
    return source


def write(path: Path, chunks: Iterator[Tree], steps: int, spec: Spec, origin: dict[str, Any]) -> None:
    """Write `steps` rows, which arrive as chunks of D4RL's arrays. The file appears whole or not at all.

    The HDF5 library does not recover from a full disk. So it only lays out the file, and the rows are written directly.
    """
    import h5py

    table, texts = TextTable(), set[str]()

    def columns(chunk: Tree) -> dict[str, np.ndarray]:
        texts.update(name for name, array in leaves(chunk) if array.dtype == STRINGS)
        return {name: table.indices(array) if name in texts else array for name, array in leaves(chunk)}

    with replacing(path) as partial:
        first = columns(next(chunks))
        with h5py.File(partial, "w", locking=False) as file:
            file.attrs["voltrl"] = header.dump(spec, origin)
            ends = {name: _reserve(file, name, array, steps) for name, array in first.items()}
        with partial.open("r+b") as raw:
            for chunk in itertools.chain([first], map(columns, chunks)):
                for name, array in chunk.items():
                    raw.seek(ends[name])
                    ends[name] += raw.write(array.tobytes())
        if texts:  # the table is complete only now
            with h5py.File(partial, "r+", locking=False) as file:
                file["texts"] = table.as_bytes()
                for name in sorted(texts):
                    file[name].attrs[TABLE] = "texts"


def _reserve(file: h5py.File, name: str, rows: np.ndarray, steps: int) -> int:
    """Allocate a contiguous array of `steps` rows like `rows`, and return its offset in the file."""
    import h5py

    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    array = file.create_dataset(name, (steps, *rows.shape[1:]), rows.dtype, dcpl=settings, fill_time="never")
    return array.id.get_offset() or 0


def _is_antmaze(arrays: h5py.File, file: object) -> bool:
    """Look for two of three signs: recorded goals, the ant's shapes, and runs of terminals that equal the rewards."""
    shapes = tuple(getattr(arrays[key], "shape", ())[1:] for key in ("observations", "actions"))
    signs = ("infos/goal" in arrays) + (shapes == _ANTMAZE_SHAPES)
    if signs != 1 or "voltrl" in arrays.attrs:
        return signs == 2
    rewards, terminals = (Column(arrays[key], key, file).scalars(0, 1 << 21) for key in ("rewards", "terminals"))
    return bool((terminals[1:] * terminals[:-1]).any()) and np.array_equal(rewards, terminals)
