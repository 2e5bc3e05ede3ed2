"""This module reads pickles without running their code.

A pickle names the functions that rebuild its objects. Each name on the allow-list gets a stand-in from this module,
which only copies data. Any other name is refused. Nothing that the file names is imported or called. NumPy's own
functions are not safe to allow, because they accept arrays of pointers.
"""

import pickle
import re
from collections import OrderedDict
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

import numpy as np

from voltrl.datasets.containers.damage import reporting_damage
from voltrl.errors import UserError, require
from voltrl.limits import refusing_depth, require_shallow
from voltrl.system.memory import require_memory

UNREAD_TENSOR = object()

_OLD_TORCH_MAGIC = 0x1950A86A20F9469CFC6C
_TORCH_TYPES = {
    "Float": "<f4",
    "Double": "<f8",
    "Half": "<f2",
    "BFloat16": "<u2",  # NumPy lacks this type, so `_tensor` widens it to float32
    "Long": "<i8",
    "Int": "<i4",
    "Short": "<i2",
    "Char": "i1",
    "Byte": "u1",
    "Bool": "?",
}


class _StandIn:
    """Stands in for an object, and unpickles as the dict of its attributes."""

    state: Any = None

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def value(self) -> Any:
        return self.state


class _TensorDict(_StandIn):
    def value(self) -> Any:
        return self.state["_tensordict"]


class _DType(_StandIn):
    def __init__(self, code: str, *_: Any) -> None:
        self.code = code

    def value(self) -> np.dtype | None:
        """Return the dtype, or None if it is neither a plain number type nor text."""
        return np.dtype(self.state[1] + self.code) if re.fullmatch(r"[biuf]\d+|[SU][1-9]\d*", self.code) else None


class _Array(_StandIn):
    def value(self) -> Any:
        _, shape, dtype, is_fortran, content = self.state
        return content if isinstance(content, list) else _from_buffer(content, dtype, shape, "F" if is_fortran else "C")


def _from_buffer(content: Any, dtype: _DType, shape: tuple[int, ...], order: Any = "C", axes: Any = None) -> Any:
    if (plain := _DType.value(dtype)) is None:
        return None
    values = np.frombuffer(content.encode("latin1") if isinstance(content, str) else content, plain)
    return values.reshape(shape).transpose(axes) if axes else values.reshape(shape, order=order)


def _tensor(storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> Any:
    if not isinstance(storage, np.ndarray):
        return UNREAD_TENSOR
    size = storage.itemsize  # the constructor checks that the view stays inside the storage
    view = np.ndarray(shape, storage.dtype, storage, offset * size, [stride * size for stride in strides])
    return (view.astype(np.uint32) << 16).view(np.float32) if storage.dtype.str[1:] == "u2" else view


_ALLOWED: dict[str, Any] = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _DType,
    "numpy._core.multiarray._reconstruct": _Array,
    "numpy._core.multiarray.scalar": lambda dtype, content: _from_buffer(content, dtype, ()),
    "numpy._core.numeric._frombuffer": _from_buffer,
    "_codecs.encode": lambda text, _: text.encode("latin1"),  # protocols 0 to 2 write bytes this way
    "builtins.bytes": lambda: b"",
    "builtins.list": _StandIn,  # a defaultdict names it as its factory
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "demonstrations.Demonstrations": _StandIn,
    "tensordict.tensordict.TensorDict": _TensorDict,
    "tensordict._td.TensorDict": _TensorDict,
    "tensordict._reductions._make_td": lambda _, state: state["_tensordict"],
    "torch.Size": tuple,
    "torch.device": _StandIn,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch.storage._load_from_bytes": _StandIn,  # a plain pickle's tensor is a nested pickle, which is not opened
    **{f"torch.{name}Storage": code for name, code in _TORCH_TYPES.items()},
}


def load_pickle(path: Path) -> Any:
    require_memory(path.stat().st_size, f"{path} is a pickle, which is read whole. It", "Save it as HDF5 or .npz.")
    with path.open("rb") as file:
        content = unpickle(file, path)
    is_old_torch = isinstance(content, int) and content == _OLD_TORCH_MAGIC
    require(not is_old_torch, f"{path} is in PyTorch's format from before 1.6. Load it and save it again.")
    return content


def unpickle(file: IO[bytes], path: Path, storage: Callable[[str, str], np.ndarray] | None = None) -> Any:
    """Load dicts, lists, numbers and NumPy arrays. For a PyTorch file, `storage(key, dtype)` returns tensor data."""

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            known = f"{module}.{name}".replace("numpy.core.", "numpy._core.").replace("__builtin__.", "builtins.")
            if known not in _ALLOWED:
                raise UserError(
                    f"{path} holds a pickled {module}.{name}, which is not an array type. It is not loaded, because "
                    "that could run code.\nIf you trust the file, load it yourself and save its arrays with np.savez."
                )
            found = _ALLOWED[known]
            # A pickle can set attributes on the class that it is given, so it gets a new subclass.
            if isinstance(found, type) and issubclass(found, _StandIn):
                return type(found.__name__, (found,), {})
            return found if isinstance(found, type | str) else lambda *arguments: found(*arguments)

        def persistent_load(self, saved: Any) -> Any:
            _, dtype, key, *_ = saved
            if storage is None or dtype not in _TORCH_TYPES.values():
                raise pickle.UnpicklingError("it refers to data outside itself")
            return storage(key, dtype)

    with reporting_damage(path, Exception), refusing_depth(path):
        content = _plain(Unpickler(file, encoding="latin1").load(), {}, path)
    require_shallow(content, path)
    return content


def _plain(item: Any, done: dict[int, Any], path: Path) -> Any:
    """Replace the stand-ins in `item` with their values. An object that appears many times is converted once."""
    if not isinstance(item, _StandIn | dict | list | tuple):
        return item
    if id(item) not in done:
        if isinstance(item, _StandIn):
            done[id(item)] = _plain(item.value(), done, path)
        elif isinstance(item, dict):
            for key in (key for key in item if not isinstance(key, str)):
                require_shallow(key, f"{path}: a key")
            done[id(item)] = {str(key): _plain(value, done, path) for key, value in item.items()}
        else:
            done[id(item)] = [_plain(value, done, path) for value in item]
    return done[id(item)]
