"""This module recognises the format of a file, a folder or arrays in memory, and calls its reader."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.core.spec import Spec
from voltrl.datasets.containers import open_arrays, tables
from voltrl.datasets.containers.zarr_stores import is_zarr_folder
from voltrl.datasets.formats import (
    d3rlpy,
    d4rl,
    diffusion_policy,
    dreamer,
    flat,
    imitation,
    lerobot,
    lerobot_meta,
    maniskill,
    minari,
    ogbench,
    pytorch_sac,
    robomimic,
    table,
    tdmpc2,
    time_steps,
    trajectories,
)
from voltrl.datasets.formats.columns import choose, find, ignores
from voltrl.datasets.formats.joining import join
from voltrl.datasets.formats.source import Block, Source
from voltrl.datasets.settings import Reading
from voltrl.errors import UserError, require

_READERS: tuple[Any, ...] = (
    table,
    diffusion_policy,
    maniskill,
    ogbench,
    time_steps,
    d3rlpy,
    d4rl,
    imitation,
    pytorch_sac,
    robomimic,
    tdmpc2,
    dreamer,
    trajectories,
)
_SUFFIXES = (".hdf5", ".h5", ".npz", ".pt", ".pkl", ".pickle", ".zarr")


def files_of(path: Path) -> list[Path]:
    """Return the files of the dataset at `path`. Numbers in their names are sorted by value."""
    if folder := minari.data_folder(path):
        return sorted(file for file in folder.rglob("*") if file.is_file())
    if folder := lerobot_meta.root_folder(path):
        return [folder / lerobot_meta.INFO]  # its reader finds the others
    if not path.is_dir() or is_zarr_folder(path):
        return [path]
    try:
        shown = [file for file in path.iterdir() if not file.name.startswith(".")]
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    files = [file for file in shown if file.suffix in _SUFFIXES]
    files = files or [file for file in shown if file.suffix in tables.SUFFIXES]  # beside arrays, they are logs
    require(
        files,
        f"{path} is a folder without a dataset in it.\n"
        f"A folder is a Minari or LeRobot dataset, or has files that end in {', '.join(_SUFFIXES + tables.SUFFIXES)}.",
    )
    tdmpc2.require_every_chunk(path, files)
    files = list({*files} - {*map(ogbench.validation_file, files)})
    return sorted(files, key=lambda file: re.sub(r"\d+", lambda digits: digits[0].zfill(32), file.name))


def read_path(path: Path, reading: Reading, spec: Spec | None = None) -> Source:
    if folder := minari.data_folder(path):
        return minari.read(folder, reading)
    if folder := lerobot_meta.root_folder(path):
        return lerobot.read(folder, reading, spec)
    sources = {str(file): _read_file(file, reading) for file in files_of(path)}
    (first, model), *others = sources.items()
    for name, source in others:
        require(
            all(getattr(source, k) == getattr(model, k) for k in ("format", "end_flags", "marks_every_end")),
            f"{first} and {name} are not in the same layout, as the files of a folder must be.\n"
            "To join them, list them: data.dataset=[FILE,FILE].",
        )
    joined = join(list(sources.items()))
    more = tdmpc2.note_on_chunks(path, len(sources)) if joined.format == "tdmpc2" else ()
    return replace(joined, notes=(*joined.notes, *more))


def read_content(content: Any, name: object, reading: Reading) -> Source:
    """`content` is a mapping of arrays, a TensorDict, or a list of mappings with one for each episode."""
    if hasattr(content, "batch_dims"):  # it is a TensorDict, whose library is slow to import
        content = _arrays_of(content)
    elif isinstance(content, Mapping) and not hasattr(content, "attrs"):
        content = _entries(content)
    for reader in _READERS:
        if not _is_overruled(reader, content, reading) and reader.recognizes(content):
            return reader.read(content, name, reading)
    require(
        isinstance(content, Mapping),
        f"{name} holds one {type(content).__name__}, and a dataset is a dict of arrays or a list of such dicts.",
    )
    choice = choose(content, name, reading.columns)
    return flat.read(content, name, choice, terminals_continue=reading.terminals == "continue")


def _is_overruled(reader: Any, content: Any, reading: Reading) -> bool:
    """A user who names the actions' array by its whole path asks for flat arrays."""
    if reader is time_steps:
        return ignores(reading.columns, "step_type")
    if reader is ogbench:
        return bool(reading.columns)
    if reader is robomimic:
        return isinstance(key := reading.columns.get("actions"), str) and find(content, key) is not None
    return reader in (dreamer, tdmpc2) and "actions" in reading.columns


def _read_file(path: Path, reading: Reading) -> Source:
    """Read the file's headers. `blocks` opens it again, because a folder can hold more files than may be open."""

    def blocks(part: Callable[[Source], Any]) -> Iterator[Block]:
        with open_arrays(path) as content:
            yield from part(read_content(content, path, reading)).blocks()

    with open_arrays(path) as content:
        source = read_content(content, path, reading)
    source = replace(source, blocks=lambda: blocks(lambda each: each))
    if path.is_dir():  # a zarr store
        source = replace(source, linked=tuple(file for file in path.rglob("*") if file.is_file()))
    if source.validation is not None:
        return replace(source, validation=replace(source.validation, blocks=lambda: blocks(lambda s: s.validation)))
    if reading.validation and (held_out := ogbench.validation_file(path)).exists():
        return replace(source, validation=_read_file(held_out, reading), linked=(*source.linked, held_out))
    return source


def _entries(mapping: Mapping[Any, Any]) -> dict[str, Any]:
    entries = {}
    for key in mapping:
        with suppress(ValueError):  # an opened .npz refuses its pickled arrays, which are never needed
            entries[str(key)] = mapping[key]
    return entries


def _arrays_of(steps: Any) -> Any:
    """Flatten the batch, so that its trajectories follow one another. Time is the last batch axis, as in TorchRL."""
    if steps.ndim < 2 or tdmpc2.recognizes(steps.to_dict()):
        return steps.to_dict()
    arrays, length = steps.reshape(-1).to_dict(), steps.shape[-1]
    starts = np.arange(steps.numel()) % length == 0
    return {
        **arrays,
        "is_init": starts | np.asarray(arrays["is_init"].cpu()).reshape(-1) if "is_init" in arrays else starts,
    }
