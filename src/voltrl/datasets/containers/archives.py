"""This module opens the two zip formats, NumPy's `.npz` and PyTorch's `.pt`, without reading them whole."""

import math
import struct
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.datasets.containers.damage import DamagedFileError, reporting_damage
from voltrl.datasets.containers.pickles import unpickle
from voltrl.datasets.containers.zarr_stores import ROOT_FILES, open_zarr
from voltrl.errors import require
from voltrl.limits import MAX_NESTING, too_deep
from voltrl.system.memory import require_memory


@contextmanager
def open_archive(path: Path) -> Iterator[Any]:
    with reporting_damage(path, zipfile.BadZipFile, zlib.error, EOFError, OSError), zipfile.ZipFile(path) as archive:
        names = archive.namelist()
        index = next((name for name in names if name.endswith("/data.pkl")), None)
        if set(names).isdisjoint(ROOT_FILES):
            yield _npz(archive, path) if index is None else _torch(archive, path, index)
        else:
            with open_zarr(path) as arrays:
                yield arrays


def _npz(archive: zipfile.ZipFile, path: Path) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for member in archive.infolist():
        if member.filename.endswith(".npy"):
            *groups, name = member.filename.removesuffix(".npy").split("/")
            if len(groups) >= MAX_NESTING:
                raise too_deep(f"{path}: an array's name")
            parent = arrays
            for group in groups:
                parent = parent.setdefault(group, {})
                require(isinstance(parent, dict), f"{path}: {group} is both an array and a group. Rename one.")
            parent[name] = _NpzArray(archive, member, path)
    require(arrays, f"{path} is a zip archive without NumPy arrays. Unpack it first.")
    return arrays


class _NpzArray:
    """An array in an `.npz`. Read its rows in ascending order, because seeking back in a compressed stream is slow."""

    def __init__(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> None:
        self._file, self._label = archive.open(member), f"{path}: {member.filename}"
        with reporting_damage(path, ValueError, SyntaxError):
            is_first_version = np.lib.format.read_magic(self._file) == (1, 0)
            read = np.lib.format.read_array_header_1_0 if is_first_version else np.lib.format.read_array_header_2_0
            self.shape, self._is_fortran, self.dtype = read(self._file)
        self._origin, self._size = self._file.tell(), math.prod(self.shape) * self.dtype.itemsize
        if not self.dtype.hasobject and self._origin + self._size > member.file_size:
            sizes = f"declares {self._size:,} bytes and holds {member.file_size - self._origin:,}"
            raise DamagedFileError(path, f"{member.filename} {sizes}")
        self._buffer, self._buffer_start = b"", 0

    def __getitem__(self, rows: slice) -> np.ndarray:
        if self._is_fortran:
            if not self._buffer:
                require_memory(self._size, f"{self._label} is in column order, so it", "Save it in row order.")
            return np.frombuffer(self._bytes(0, self._size), self.dtype).reshape(self.shape, order="F")[rows]
        start, stop, _ = rows.indices(self.shape[0])
        width = math.prod(self.shape[1:]) * self.dtype.itemsize
        content = self._bytes(start * width, stop * width)
        return np.frombuffer(content, self.dtype).reshape(stop - start, *self.shape[1:])

    def _bytes(self, start: int, stop: int) -> bytes:
        """Return this range of the array's bytes. The latest read is kept, because consecutive reads overlap."""
        if not self._buffer_start <= start <= self._buffer_start + len(self._buffer):
            self._file.seek(self._origin + start)
            self._buffer, self._buffer_start = b"", start
        held = self._buffer[start - self._buffer_start :]
        self._buffer, self._buffer_start = held + self._file.read(max(0, stop - start - len(held))), start
        return self._buffer[: stop - start]


def _torch(archive: zipfile.ZipFile, path: Path, index: str) -> Any:
    """Load tensors as read-only views of the file.

    `torch.load` maps the file as writable, which Linux refuses if the file is larger than RAM.
    """
    content, folder = np.asarray(np.memmap(path, np.uint8, "r")), index.removesuffix("data.pkl")
    is_big_endian = f"{folder}byteorder" in archive.namelist() and archive.read(f"{folder}byteorder") == b"big"

    def storage(key: str, dtype: str) -> np.ndarray:
        member = archive.getinfo(f"{folder}data/{key}")
        require(member.compress_type == zipfile.ZIP_STORED, f"{path} was compressed after it was saved. Save it again.")
        # A zip member's 30-byte header ends with the lengths of its name and extra field, which come before the data.
        name_and_extra = struct.unpack_from("<HH", content.data, member.header_offset + 26)
        start = member.header_offset + 30 + sum(name_and_extra)
        return content[start : start + member.file_size].view(dtype.replace("<", ">") if is_big_endian else dtype)

    with archive.open(index) as file:
        return unpickle(file, path, storage)
