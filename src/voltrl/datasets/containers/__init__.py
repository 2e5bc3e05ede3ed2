"""This package opens any supported file as nested mappings of arrays. `formats` decides what the arrays mean.

An array here has a `shape` and a `dtype`, and slicing it returns NumPy rows. Only a pickle is read whole.
"""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from voltrl.datasets.containers.archives import open_archive
from voltrl.datasets.containers.hdf5 import open_hdf5
from voltrl.datasets.containers.pickles import load_pickle
from voltrl.errors import UserError

_PICKLE_STARTS = (b"\x80", b"(l", b"(d", b"]q", b"}q")
_WRONG_FILE_TYPES = {
    (b"<!doctype", b"<html", b"<head", b"<body", b"<?xml", b"<!--"): (
        "is a web page (HTML), not a dataset. The download probably failed: delete it and get it again."
    ),
    (b"version https://git-lfs",): "is a Git LFS pointer, not the data. Run `git lfs pull` to get it.",
    (b"\x1f\x8b", b"bzh", b"\xfd7zxz"): "is compressed. Unpack it first.",
    (b"\x93numpy",): "is a single NumPy array. Save observations, actions, rewards and flags together with np.savez.",
}


def open_arrays(path: Path) -> AbstractContextManager[Any]:
    """Open the file as the type that its first bytes show. Reading from a damaged file raises a `UserError`."""
    import h5py

    start = _first_bytes(path)
    if problem := _wrong_file_type(start):
        raise UserError(f"{path} {problem}")
    if start.startswith(b"PK"):
        return open_archive(path)
    if start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        return open_hdf5(path)
    if start.startswith(_PICKLE_STARTS):
        return nullcontext(load_pickle(path))
    raise UserError(f"{path} is not an HDF5 file, an .npz, a pickle or a PyTorch file. See docs/datasets.md.")


def _first_bytes(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            return file.read(512)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Check the path and its permissions.") from None


def _wrong_file_type(start: bytes) -> str | None:
    if not start:
        return "is empty. Delete it and get it again."
    text = start.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    return next((problem for starts, problem in _WRONG_FILE_TYPES.items() if text.startswith(starts)), None)
