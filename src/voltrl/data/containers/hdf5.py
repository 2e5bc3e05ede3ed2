"""HDF5 files, whose groups and datasets are mappings and arrays as they are."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py

from voltrl.data.containers.damage import reporting_damage


@contextmanager
def open_hdf5(path: Path) -> Iterator[h5py.File]:
    with reporting_damage(path, OSError, RuntimeError, KeyError), h5py.File(path, "r", locking=False) as file:
        yield file
