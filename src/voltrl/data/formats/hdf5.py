"""Opening HDF5 files, and saying what a file is when it is not one."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from voltrl.errors import UserError


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except (OSError, RuntimeError, KeyError) as error:  # h5py raises each of these for a damaged file
        raise UserError(f"{path} {diagnose(path) or f'is damaged ({error}). Delete it and get it again.'}") from None


def diagnose(path: Path) -> str | None:
    """Why the file cannot be opened as HDF5, and the fix, as the rest of a sentence. None if it can."""
    try:
        with path.open("rb") as file:
            start = file.read(512)
    except OSError as error:
        return f"cannot be read: {error.strerror}. Give the path of a readable HDF5 file."
    if not start:
        return "is empty. Delete it and get it again."
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "is a web page, not an HDF5 file. The download probably failed: delete it and get it again."
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not an HDF5 file. Run `git lfs pull` to get the data."
    if not start.startswith(b"\x89HDF") and not h5py.is_hdf5(path):
        return "is not an HDF5 file. Give a dataset in D4RL's HDF5 layout."
    try:
        h5py.File(path, "r", locking=False).close()
    except OSError:
        return f"is truncated or damaged, at {path.stat().st_size:,} bytes. Delete it and get it again."
    return None
