"""A `Store` keeps a dataset's arrays in RAM, or memory-maps them from a cache that all processes on a machine share.

The cache has a folder for each dataset. In it, the converted steps have one subfolder, and each result derived from
them has another. A subfolder holds one file of raw rows for each array, and `manifest.json`, which is written last.
"""

from __future__ import annotations

import hashlib
import io
import json
import math
import mmap
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
from filelock import FileLock

from voltrl.datasets.folders import cache_folder
from voltrl.system.console import format_bytes, say, task_bar
from voltrl.system.files import write_error, write_file
from voltrl.system.memory import require_mappable, require_memory
from voltrl.system.tree import Tree, leaves, map_tree

FORMAT_VERSION = 2  # Increase it when the cache's layout changes, or when a reader's output does.

Produce = Callable[[], Iterable[dict[str, Tree]]]
"""A function that yields dicts of arrays. The arrays of each key are concatenated along their first axis."""

_MANIFEST = "manifest.json"
_ELSEWHERE = "Free some space, or set VOLTRL_CACHE_DIR to a folder on a larger disk."


@dataclass(frozen=True)
class Store:
    """The place where one dataset's arrays, and the results derived from them, are kept.

    Attributes:
        on_disk: If this is False, the arrays are kept in RAM.
        entry: The dataset's folder in the cache. Without one, arrays on disk go to temporary files.
        stamp: A hash that changes when a source file changes.
        lineage: The changes that were made to the data after its conversion. It is part of the cache key.
    """

    on_disk: bool = False
    entry: Path | None = None
    stamp: str = ""
    lineage: str = ""

    @classmethod
    def for_files(cls, paths: Sequence[Path], files: Sequence[Path], choices: str) -> Store:
        """Return the cached store of the datasets at `paths`, which consist of `files` and are read with `choices`."""
        name = re.sub(r"[^\w.-]", "_", paths[0].resolve().name)[:60].lstrip(".")
        entry = cache_folder() / f"{name}-{_digest([str(path.resolve()) for path in paths], choices)}"
        # A copy can keep the modification time, but not the change time.
        facts = [(file.name, (s := file.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for file in files]
        return cls(True, entry, _digest(facts))

    def after(self, change: str) -> Store:
        return replace(self, lineage=f"{self.lineage} {change}")

    def keep(self, name: str, produce: Produce, size: int = 0, title: str = "") -> dict[str, Tree]:
        """Return the arrays that `produce` yields, which take about `size` bytes.

        If the store has a cache entry, one process computes them once, and all others map its files.
        """
        if self.entry is None:
            return self.hold(produce, size, title)
        folder = self.entry / (f"{name}-{_digest(self.lineage)}" if self.lineage else name)
        if (arrays := self._open(folder)) is not None:
            return arrays
        try:
            self.entry.mkdir(parents=True, exist_ok=True)
            with FileLock(folder.with_name(f".{folder.name}.lock")):
                if (arrays := self._open(folder)) is None:
                    self._build(folder, produce, size, title)
                    arrays = self._open(folder)
        except OSError as error:
            raise write_error(folder, error, _ELSEWHERE) from None
        assert arrays is not None
        return arrays

    def hold(self, produce: Produce, size: int = 0, title: str = "") -> dict[str, Tree]:
        """Return the arrays that `produce` yields, without caching them for other processes."""
        if not self.on_disk:
            require_memory(size, title or "The data", "Keep it in memory-mapped files with data.storage=disk.")
            return map_tree(_Writer.view, _write(produce, io.BytesIO, size, title))
        folder = cache_folder()
        try:
            folder.mkdir(parents=True, exist_ok=True)
            require_mappable(size, folder, title or "The data", _ELSEWHERE)
            with ExitStack() as files:
                outputs = _write(produce, lambda: files.enter_context(tempfile.TemporaryFile(dir=folder)), size, title)
                return map_tree(_Writer.view, outputs)
        except OSError as error:
            raise write_error(folder, error, _ELSEWHERE) from None

    def _open(self, folder: Path) -> dict[str, Tree] | None:
        def mapped(entry: list[Any]) -> np.ndarray:
            with (folder / entry[0]).open("rb") as file:
                return _map(file, np.dtype(entry[1]), tuple(entry[2]))

        with suppress(OSError, ValueError, KeyError, TypeError):
            manifest = json.loads((folder / _MANIFEST).read_text(encoding="utf-8"))
            if (manifest["format"], manifest["stamp"]) == (FORMAT_VERSION, self.stamp):
                return map_tree(mapped, manifest["arrays"])
        return None

    def _build(self, folder: Path, produce: Produce, size: int, title: str) -> None:
        self._clear(folder)
        require_mappable(size, folder.parent, title or "The data", _ELSEWHERE)
        if size:
            say(f"Converting {title}, once: {format_bytes(size)} to {folder}", every_rank=True)
        folder.mkdir()
        try:
            with ExitStack() as files:
                names = (f"{number}.bin" for number in range(sys.maxsize))
                outputs = _write(produce, lambda: files.enter_context((folder / next(names)).open("wb")), size, title)
                arrays = map_tree(_Writer.finish, outputs)
            manifest = {"format": FORMAT_VERSION, "stamp": self.stamp, "of": title, "arrays": arrays}
            write_file(folder / _MANIFEST, json.dumps(manifest, indent=1).encode())
        except BaseException:
            shutil.rmtree(folder, ignore_errors=True)
            raise

    def _clear(self, folder: Path) -> None:
        """Remove an unusable folder, and all that came from an earlier source. Mapped files stay readable."""
        shutil.rmtree(folder, ignore_errors=True)
        for manifest in folder.parent.glob(f"*/{_MANIFEST}"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                if json.loads(manifest.read_text(encoding="utf-8"))["stamp"] != self.stamp:
                    shutil.rmtree(manifest.parent)


def advise_random_access(tree: Tree) -> None:
    """Tell the operating system not to read ahead in the files that these arrays are mapped from."""
    for _, array in leaves(tree):
        while isinstance(array, np.ndarray):
            array = array.base
        if isinstance(array, mmap.mmap) and hasattr(mmap, "MADV_RANDOM"):
            array.madvise(mmap.MADV_RANDOM)


class _Writer:
    """Writes one array to a file. It avoids a memory map, because with one a full disk would kill the process."""

    def __init__(self, file: IO[bytes], first: np.ndarray) -> None:
        self.file, self.dtype, self.row_shape, self.rows = file, first.dtype, first.shape[1:], 0

    def append(self, array: np.ndarray) -> int:
        assert (array.dtype, array.shape[1:]) == (self.dtype, self.row_shape), "every chunk must be of one kind"
        self.rows += len(array)
        return self.file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)

    def view(self) -> np.ndarray:
        shape = (self.rows, *self.row_shape)
        if isinstance(self.file, io.BytesIO):
            return np.ndarray(shape, self.dtype, self.file.getbuffer())
        self.file.flush()
        return _map(self.file, self.dtype, shape)

    def finish(self) -> list[Any]:
        self.file.flush()
        os.fsync(self.file.fileno())
        return [Path(self.file.name).name, self.dtype.str, [self.rows, *self.row_shape]]


def _write(produce: Produce, new_file: Callable[[], IO[bytes]], size: int, title: str) -> dict[str, Tree]:
    outputs: dict[str, Tree] = {}
    with task_bar(hidden=not title) as bar:
        task = bar.add_task(title, total=size or None)
        for chunk in produce():
            for name, arrays in chunk.items():
                if name not in outputs:
                    outputs[name] = map_tree(lambda array: _Writer(new_file(), array), arrays)
                bar.advance(task, sum(count for _, count in leaves(map_tree(_Writer.append, outputs[name], arrays))))
    return outputs


def _map(file: IO[bytes], dtype: np.dtype, shape: tuple[int, ...]) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    if os.fstat(file.fileno()).st_size != size:
        raise ValueError("the file is not of the recorded size")
    if not size:
        return np.empty(shape, dtype)
    # The map is copy-on-write, so a process may change its own view. NORESERVE lets it be larger than RAM on Linux.
    flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
    try:
        return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), size, flags))
    except OSError:  # the system allows no overcommitting at all
        return np.ndarray(shape, dtype, mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ))


def _digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]
