"""This file turns the numbers that a simulator returns into arrays, in whatever form they come."""

import reprlib
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor

from voltrl.core.record import on_host
from voltrl.errors import UserError

LARGEST = float(np.finfo(np.float32).max)


def as_array(name: str, role: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return `value` as an array of real numbers of this shape. The environment `name` returned it as its `role`."""
    array = as_numbers(value)
    if array is None or not fits(array.shape, shape):
        came = describe(value) if array is None else f"an array of shape {list(array.shape)}"
        wanted = f"numbers of shape {list(shape)}" if shape else "one number"
        source = "its observation_space declares" if "observation" in role else "it must be"
        fix = "Correct the observation or the space." if "observation" in role else "Correct its step()."
        raise UserError(f"{name} returned {came} as its {role}, where {source} {wanted}.\n{fix}")
    return array.reshape(shape)


def as_flags(name: str, role: str, value: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Return `terminated` or `truncated` as a new array of booleans. The numbers 0 and 1 count as such."""
    array = as_numbers(value)
    if array is None or not fits(array.shape, shape) or (array.dtype != bool and (array != (array != 0)).any()):
        each = f" for each of its {shape[0]} copies" if shape else ""
        raise UserError(
            f"{name} returned {describe(value)} as {role}, which must be True or False{each}.\nCorrect its step()."
        )
    return array.astype(bool).reshape(shape)


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray | Tensor) and value.ndim and len(value.reshape(-1)) > 4:
        return f"an array of shape {list(value.shape)} and type {value.dtype}"
    return reprlib.repr(value)


def as_numbers(value: Any) -> np.ndarray | None:
    """Return None unless `value` is a number, or an array, tensor or regular list of numbers."""
    if isinstance(value, Tensor):
        value = on_host(value).numpy()
    elif isinstance(value, list | tuple) and value:
        items = [as_numbers(item) for item in value]
        arrays = [item.squeeze() for item in items if item is not None]  # as in [position, np.array([speed])]
        return np.array(arrays) if len(arrays) == len(items) and len({each.shape for each in arrays}) == 1 else None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    if array.dtype == object and all(isinstance(item, Real | np.bool_) for item in array.flat):
        return array.astype(np.float64)
    return array if array.dtype.kind in "fiub" else None


def fits(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    return shape == wanted or [size for size in shape if size != 1] == [size for size in wanted if size != 1]


def is_finite(array: np.ndarray) -> bool:
    """A value must also be finite in float32, because that is how it is stored."""
    if array.dtype.kind != "f":
        return True
    return np.count_nonzero(np.abs(array) <= LARGEST if array.itemsize > 4 else np.isfinite(array)) == array.size
