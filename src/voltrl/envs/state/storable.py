"""A checkpoint holds only tensors and primitives. This file converts an environment's state to those, and back."""

from collections import deque
from collections.abc import Mapping
from copy import copy
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.errors import UserError

_TAG = "__voltrl_type__"
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}


def storable(value: Any, owner: str) -> Any:
    """Copy `value` into the types that a checkpoint can hold. `restored` gives the original types back."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiubcSU":
        content = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TAG: kind, "dtype": value.dtype.str, "shape": list(value.shape), "bytes": content}
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, torch.Tensor):
        return value.detach().cpu().clone()
    if isinstance(value, bytes):
        return {_TAG: "bytes", "items": storable(np.frombuffer(value, np.uint8), owner)}
    if isinstance(value, np.random.Generator):
        return {_TAG: "generator", "items": storable(value.bit_generator.state, owner)}
    if isinstance(value, TensorDict):
        return {_TAG: "tensordict", "items": storable(value.to_dict(), owner), "shape": list(value.shape)}
    if isinstance(value, Mapping):
        return {_key(key, owner): storable(part, owner) for key, part in value.items()}
    if isinstance(value, deque | set):
        items, maxlen = [storable(item, owner) for item in value], getattr(value, "maxlen", None)
        return {_TAG: "set" if isinstance(value, set) else "deque", "items": items, "maxlen": maxlen}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(storable(item, owner) for item in value)
    raise UserError(
        f"{owner}.state_dict() holds a {type(value).__name__}, which a checkpoint cannot store.\n"
        "Return numbers, text, arrays, tensors, and lists or dicts of those."
    )


def _key(key: Any, owner: str) -> Any:
    if isinstance(key, tuple):
        return tuple(_key(part, owner) for part in key)
    return key.item() if isinstance(key, np.generic) else storable(key, owner)


def restored(value: Any, like: Any = None) -> Any:
    """`like` is the layer's present state. It shows what a file does not say: a tensor's device, or a kind of dict."""
    if isinstance(value, list | tuple):
        likes = like if isinstance(like, list | tuple) and len(like) == len(value) else [None] * len(value)
        parts = map(restored, value, likes)
        return like._make(parts) if likes is like and hasattr(like, "_make") else type(value)(parts)
    if isinstance(value, torch.Tensor):
        return value.to(like.device if isinstance(like, torch.Tensor) else "cpu", copy=True)
    if not isinstance(value, dict):
        return value
    if (kind := value.get(_TAG)) is None:
        like = like if isinstance(like, dict) else {}
        (filled := copy(like)).clear()
        for key, part in value.items():
            filled[key] = restored(part, like.get(key))
        return filled
    if kind in ("array", "scalar"):
        array = np.frombuffer(value["bytes"].numpy().tobytes(), value["dtype"]).reshape(value["shape"]).copy()
        return array if kind == "array" else array[()]
    items = restored(value["items"])
    if kind == "generator":
        generator = np.random.Generator(_BIT_GENERATORS[items["bit_generator"]]())
        generator.bit_generator.state = items
        return generator
    if kind == "tensordict":
        return TensorDict(items, value["shape"], device=getattr(like, "device", None))
    return items.tobytes() if kind == "bytes" else set(items) if kind == "set" else deque(items, value["maxlen"])
