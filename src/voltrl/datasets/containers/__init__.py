"""This package opens any supported file as nested mappings of arrays. `formats` decides what the arrays mean.

An array here has a `shape` and a `dtype`, and slicing it returns NumPy rows. Only a pickle or a table is read whole.
"""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from voltrl.datasets.containers import tables
from voltrl.datasets.containers.archives import open_archive
from voltrl.datasets.containers.damage import require_data_file
from voltrl.datasets.containers.hdf5 import open_hdf5
from voltrl.datasets.containers.pickles import load_pickle
from voltrl.datasets.containers.zarr_stores import is_zarr_folder, open_zarr
from voltrl.errors import UserError

_PICKLE_STARTS = (b"\x80", b"(l", b"(d", b"]q", b"}q")


def open_arrays(path: Path) -> AbstractContextManager[Any]:
    """Open the file as the type that its first bytes show. Reading from a damaged file raises a `UserError`."""
    import h5py

    if is_zarr_folder(path):
        return open_zarr(path)
    start = require_data_file(path)
    if path.suffix.lower() in tables.SUFFIXES:
        return nullcontext(tables.Table(path))
    if start.startswith(b"PK"):
        return open_archive(path)
    if start.startswith(b"\x89HDF") or h5py.is_hdf5(path):
        return open_hdf5(path)
    if start.startswith(_PICKLE_STARTS):
        return nullcontext(load_pickle(path))
    raise UserError(f"{path} is not an HDF5 file, an .npz, a pickle, a PyTorch file or a table. See docs/datasets.md.")
