"""This module reads and writes D4RL's flat HDF5 arrays (Fu et al., 2020). It does not read `infos` or `metadata`.

Our own files add two things. Text is an index into the array `texts`. If there are images, `final_observations` has a
row for each episode, in place of `next_observations`.
"""

from __future__ import annotations

import itertools
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from voltrl.core.spec import Spec
from voltrl.datasets.formats import flat, header
from voltrl.datasets.formats.columns import choose, narrowed, open_column
from voltrl.datasets.formats.source import Block, Column, Source
from voltrl.datasets.settings import Columns, Reading
from voltrl.datasets.texts import STRINGS, TABLE, TextTable
from voltrl.errors import require
from voltrl.system.files import replacing
from voltrl.system.tree import Tree, leaves, map_tree

if TYPE_CHECKING:
    import h5py  # a run without a dataset does not load it

_KEYS = ("observations", "actions", "rewards", "terminals")
_FINAL = "final_observations"
_ANTMAZE_SHAPES = (29,), (8,)


def recognizes(arrays: Any) -> bool:
    import h5py

    return isinstance(arrays, h5py.File) and all(key in arrays for key in _KEYS)


def read(arrays: h5py.File, file: object, reading: Reading, spec: Spec | None) -> Source:
    unused: Columns = dict.fromkeys(
        ["dones", "starts", "episode_ids", *([] if "voltrl" in arrays.attrs else ["tasks"])]
    )
    choice = choose(arrays, file, unused | reading.columns, prefer_first=True)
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
    recorded_spec, _ = header.load(arrays.attrs["voltrl"], file)
    keys = choice.keys["observations"]
    source = replace(source, spec=recorded_spec and narrowed(recorded_spec, keys), end_flags="exact")
    if reading.columns.keys() & {"actions", "tasks"} or (recorded_spec and recorded_spec.tasks and reading.columns):
        source = replace(source, spec=None)
    if _FINAL not in arrays or "next_observations" in reading.columns:
        return source
    if terminals_continue or reading.columns.keys() - {"observations", "actions", "rewards"}:
        return replace(source, notes=(*source.notes, f"With these settings, {_FINAL} is not read."))
    finals = open_column({"observations": arrays[_FINAL]}, keys, file)
    return replace(source, blocks=lambda: _with_finals(source.blocks(), finals), choices=f"{source.choices} {_FINAL}")


def repeats_observations(spec: Spec) -> bool:
    """Return whether a file gets `next_observations`. Images are too large to be stored twice."""
    return not any(space.kind == "image" for space in spec.parts.values())


def write(path: Path, chunks: Iterator[Tree], steps: int, spec: Spec, origin: dict[str, Any]) -> None:
    """Write `steps` rows, which arrive as chunks of D4RL's arrays. The file appears whole or not at all.

    The HDF5 library does not recover from a full disk. So it only lays out the file, and the rows are written directly.
    """
    import h5py

    table, texts = TextTable(), set[str]()

    def columns(chunk: Tree) -> dict[str, np.ndarray]:
        if not repeats_observations(spec):
            is_last = chunk["terminals"] | chunk["timeouts"]
            chunk = {**chunk, _FINAL: map_tree(lambda array: array[is_last], chunk["next_observations"])}
            del chunk["next_observations"]
        texts.update(name for name, array in leaves(chunk) if array.dtype == STRINGS)
        return {name: table.indices(array) if name in texts else array for name, array in leaves(chunk)}

    with replacing(path) as partial, ExitStack() as files:
        first = columns(next(chunks))
        late = {name: array[:0] for name, array in first.items() if name.partition("/")[0] == _FINAL}
        spools = {name: files.enter_context(tempfile.TemporaryFile(dir=partial.parent)) for name in late}
        with h5py.File(partial, "w", locking=False) as file:
            file.attrs["voltrl"] = header.dump(spec, origin)
            ends = {name: _reserve(file, name, array, steps) for name, array in first.items() if name not in late}
        episodes = 0
        with partial.open("r+b") as raw:
            for chunk in itertools.chain([first], map(columns, chunks)):
                episodes += int((chunk["terminals"] | chunk["timeouts"]).sum())
                for name, spool in spools.items():
                    spool.write(chunk[name].tobytes())
                for name in ends:
                    raw.seek(ends[name])
                    ends[name] += raw.write(chunk[name].tobytes())
        if late or texts:
            _append(partial, {name: (late[name], spool) for name, spool in spools.items()}, episodes, texts, table)


def _append(
    path: Path, finals: dict[str, tuple[np.ndarray, IO[bytes]]], episodes: int, texts: set[str], table: TextTable
) -> None:
    """Add the arrays whose lengths are known only at the end."""
    import h5py

    with h5py.File(path, "r+", locking=False) as file:
        starts = {name: _reserve(file, name, empty, episodes) for name, (empty, _) in finals.items()}
        if texts:
            file["texts"] = table.as_bytes()
        for name in sorted(texts):
            file[name].attrs[TABLE] = "texts"
    with path.open("r+b") as raw:
        for name, (_, spool) in finals.items():
            spool.seek(0)
            raw.seek(starts[name])
            shutil.copyfileobj(spool, raw)


def _with_finals(blocks: Iterator[Block], finals: Column) -> Iterator[Block]:
    seen = 0
    for block in blocks:
        first, seen = seen, seen + len(block.last_steps)
        if seen <= finals.rows:
            yield block._replace(final_observations=finals.read(first, seen))
    require(
        seen == finals.rows,
        f"{finals.file} has {seen:,} episodes, and {finals.rows:,} rows of {_FINAL}.\n"
        "Read it without them: +data.columns.next_observations=null.",
    )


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
