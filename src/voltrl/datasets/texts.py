"""A dataset holds each distinct string once, in a table. A step holds only its string's index."""

from typing import Any

import numpy as np

INSTRUCTION = "instruction"
"""The observation key that a robot dataset's language gets."""
STRINGS = np.dtypes.StringDType()
"""Readers give text in this type."""
INDEX = np.dtype(np.int32)
TABLE = "voltrl_texts"
"""This attribute of an HDF5 array says that it holds indices, and names their table."""


class TextTable:
    """Numbers strings in the order in which they first come."""

    def __init__(self) -> None:
        self._indices: dict[str, int] = {}

    def indices(self, strings: np.ndarray) -> np.ndarray:
        known = self._indices
        return np.array([known.setdefault(string, len(known)) for string in strings.ravel().tolist()], INDEX)

    def as_bytes(self) -> np.ndarray:
        return np.array([string.encode() for string in self._indices], "S")


class IndexedText:
    """An array of strings that is stored as indices into a table."""

    dtype = STRINGS

    def __init__(self, indices: Any, table: Any) -> None:
        self.shape, self._indices, self._table = indices.shape, indices, as_strings(np.asarray(table))

    def __getitem__(self, rows: slice) -> np.ndarray:
        indices = self._indices[rows]
        if indices.dtype.kind not in "iu" or ((indices < 0) | (indices >= len(self._table))).any():
            raise ValueError("an index lies outside the table of texts")
        return self._table[indices]


def is_text(array: Any) -> bool:
    """Return whether an array, which may still be in its file, holds strings."""
    if array.dtype.kind != "O":
        return array.dtype.kind in "UST"
    if isinstance(array, np.ndarray):
        return bool(array.size) and all(isinstance(value, str | bytes) for value in array.flat)
    return (array.dtype.metadata or {}).get("vlen") in (str, bytes)  # this is how h5py marks them


def as_strings(values: np.ndarray) -> np.ndarray:
    """Convert any array of text to `STRINGS`. Raise a `ValueError` if it is not UTF-8."""
    if values.dtype == STRINGS:
        return values
    encoded = (value if isinstance(value, bytes) else str(value).encode() for value in values.ravel().tolist())
    return np.array([value.decode() for value in encoded], STRINGS).reshape(values.shape)
