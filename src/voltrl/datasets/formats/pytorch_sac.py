"""This module reads the replay buffer of denisyarats/pytorch_sac. GAC's reference code pickles demonstrations in it."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from voltrl.datasets.formats import flat
from voltrl.datasets.formats.columns import choose
from voltrl.datasets.formats.source import Source
from voltrl.datasets.settings import Columns, Reading


def recognizes(arrays: Any) -> bool:
    return isinstance(arrays, dict) and "not_dones" in arrays and "not_dones_no_max" in arrays


def read(arrays: Mapping[str, Any], file: object, reading: Reading) -> Source:
    """`not_dones` is 0 at any episode end, and `not_dones_no_max` is 0 only at a termination.

    Unless the buffer is full, the rows from `idx` on were never written, and are dropped.
    """
    filled = None if arrays.get("full", True) or arrays.get("idx") is None else int(arrays["idx"])
    steps = {key: array[:filled] for key, array in arrays.items() if getattr(array, "shape", ())}
    columns: Columns = {"dones": "not_dones", "terminals": "not_dones_no_max"}
    source = flat.read(steps, file, choose(steps, file, columns | reading.columns), format="pytorch_sac")
    return replace(source, end_flags="exact")
