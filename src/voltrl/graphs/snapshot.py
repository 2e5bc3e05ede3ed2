"""A `Snapshot` holds all that can be reached from some objects, and tells when any of it has changed.

It does not know how anything changes. Python's garbage collector says what each object holds, and an object that keeps
its state in C is compared by its pickle. What offers neither cannot be part of a graph.
"""

import gc
import pickle
import sys
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator
from itertools import chain
from operator import attrgetter, is_
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voltrl.graphs import private

_MACHINERY = ("voltrl.graphs.", "voltrl.training.", "voltrl.encoders.text.")
_LIBRARIES = ("torch.", "tensordict.", "torchrl.", "numpy.", "pytorch_lightning.", "lightning_fabric.", "triton.")
_OUR_LIBRARIES = ("voltrl.core.", "voltrl.system.", "voltrl.nn.laprop.")
_PLAIN = {"builtins", "types", "collections", "functools", "operator", "weakref"}
_PLAIN |= {f"_{name}" for name in _PLAIN}
_PURE = _PLAIN | {"torch", "tensordict", "numpy", "math", "itertools", "re", "sys"}
_PURE |= {"_abc", "_bisect", "_contextvars", "_thread", "_typing", "_warnings"}
_CONSTANT = str | bytes | int | float | complex | None | range | CodeType | np.generic | np.dtype | np.ufunc
_CONSTANT |= torch.dtype | torch.device | torch.Size | torch.layout | torch.memory_format
_MOST_OBJECTS, _MOST_BYTES = 100_000, 1_000_000
_IMMUTABLE_TYPE, _BETWEEN = 1 << 8, [None]
_for_autograd = attrgetter("requires_grad", *private.HOOKS_OF_A_TENSOR)


def is_library(module: str) -> bool:
    """Such code keeps no state of its own that decides a result. Our algorithms count as a user's code."""
    return f"{module}.".startswith(_LIBRARIES + _OUR_LIBRARIES + _MACHINERY)


def is_machinery(module: str) -> bool:
    """What this code does around a graph, it also does around an eager call."""
    return f"{module}.".startswith(_MACHINERY)


def is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names or module == "typing_extensions"


def only_computes(function: Any) -> bool:
    """Return whether a function written in C is known to touch nothing but its arguments."""
    owner = function.__self__
    module = function.__module__ or _base_in_c(owner if isinstance(owner, type) else type(owner)).__module__
    return module.partition(".")[0] in _PURE and function not in (print, input, globals, breakpoint)


class Snapshot:
    """`reason` says why it is incomplete, if it is. A `path` names an object for the user."""

    def __init__(self) -> None:
        self.reason = ""
        self.tensors: list[Tensor] = []
        self._seen: dict[int, Any] = {}
        self._modules: list[ModuleType] = []
        self._names: set[str] = set()
        self._namespaces: set[int] = set()  # the dicts that hold attributes
        self._watched: list[tuple[str, Any, Any, Any]] = []  # a path, an object, what reads its state, and that state
        self._entries: dict[tuple[int, Any], tuple[str, dict[Any, Any], Any, Any]] = {}
        self._copies: dict[int, dict[Any, Any]] = {}

    def add(self, value: Any, path: str) -> None:
        waiting = [(path, value)]
        while waiting and not self.reason:
            path, value = waiting.pop()
            if id(value) not in self._seen and not issubclass(type(value), _CONSTANT):
                self._seen[id(value)] = value
                try:
                    waiting += self._visit(value, path)
                except Exception:
                    self.reason = f"can reach {path}, whose state cannot be checked"
            if len(self._seen) > _MOST_OBJECTS:
                self.reason = f"can reach too much to check, such as {path}"

    def add_entry(self, holder: dict[Any, Any], key: Any, path: str) -> None:
        """Add one entry of a dict, which may be absent."""
        self._entries.setdefault((id(holder), key), (path, holder, key, holder.get(key)))
        self.add(holder.get(key), path)

    def add_all_but(self, holder: dict[Any, Any], ignored: Collection[str], path: str, owner: Any = None) -> None:
        """Add a dict without some of its entries, unless it has been reached in another way."""
        if id(holder) not in self._seen:
            self._seen |= {id(holder): holder, id(owner): owner}
            self._watch(path, holder, len)
            for key in [key for key in holder if key not in ignored]:
                self.add_entry(holder, key, _joined(path, key))
            self.add(type(owner), path)

    def add_name(self, name: str) -> None:
        """A module leads nearly everywhere, so only those of its members are followed whose names the code uses."""
        self._names.add(name)
        for module in [module for module in self._modules if name in vars(module)]:
            self.add_entry(vars(module), name, f"{module.__name__}.{name}")

    def changes(self) -> list[tuple[str, bool]]:
        """Return the path of each change, and whether it only filled an empty place in a dict, as a cache does."""
        found = [
            (path, was is None) for path, holder, key, was in self._entries.values() if not _same(holder.get(key), was)
        ]
        for path, value, read, was in self._watched:
            if not (_same_items(read(value), was) if read is _contents else read(value) == was):
                before = self._copies.get(id(value))
                keys = [] if before is None else [k for k in before | value if not _same(value.get(k), before.get(k))]
                found += [(_joined(path, key), (before or {}).get(key) is None) for key in keys] or [(path, False)]
        return found

    def restore_dicts(self) -> None:
        for _, holder, key, was in self._entries.values():
            if holder.get(key) is not was:
                holder[key] = was
        for _, value, _, _ in self._watched:
            if id(value) in self._copies:
                restore(value, self._copies[id(value)])

    def freeze(self) -> None:
        """Take the present state as the one to keep, and lay it out so that `holds` takes some microseconds.

        Most of it is attributes, whose dicts Python compares fastest by itself. That would take an equal value for the
        same one, so the values for which this matters are also compared one by one.
        """
        holders = [value for _, value, read, _ in self._watched if read is _contents]
        self._empty = [each for each in holders if isinstance(each, dict | list | set) and not gc.get_referents(each)]
        done = set(map(id, self._empty))
        self._attributes = [each for each in holders if id(each) in self._namespaces and id(each) not in done]
        places = [(holder, key) for _, holder, key, _ in self._entries.values()]
        for holder in self._attributes:
            keys = [key for key, value in holder.items() if not isinstance(value, str | FunctionType | None)]
            places += [(holder, key) for key in keys if id(holder[key]) not in done]
        done |= self._namespaces
        self._full = [part for each in holders if id(each) not in done for part in (each, _BETWEEN)]
        self._dicts = [each for each in self._full if isinstance(each, dict)]
        self._others = [(read, value) for _, value, read, _ in self._watched if read in (len, _bytes_of)]
        self._places = [[place[index] for place in places] for index in (0, 1)]
        self._weights = [each for each in self.tensors if each.requires_grad or isinstance(each, torch.nn.Parameter)]
        self._held, self._equal = self._state()
        self._equal[0] = [dict(each) for each in self._attributes]

    def holds(self) -> bool:
        try:
            held, equal = self._state()
            return _same_items(held, self._held) and equal == self._equal
        except Exception:  # as when an array has taken the place of None
            return False

    def _state(self) -> tuple[list[Any], list[Any]]:
        """The first part is compared by identity, and the second by value."""
        held = gc.get_referents(*self._full)
        held += map(dict.get, *self._places)
        keys, others = list(chain.from_iterable(self._dicts)), [read(value) for read, value in self._others]
        tensors = list(map(Tensor.data_ptr, self.tensors)), list(map(_for_autograd, self._weights))
        return held, [self._attributes, any(self._empty), keys, others, tensors]

    def _visit(self, value: Any, path: str) -> Iterable[tuple[str, Any]]:
        """Watch the object itself, and return what it leads to."""
        kind = type(value)
        if is_machinery(kind.__module__) or kind.__module__ in ("_thread", "_abc"):  # locks, and a class's own cache
            return []
        if issubclass(kind, ModuleType | type):
            return self._visit_definition(value)
        attributes = [vars(value)] if kind.__dictoffset__ and kind is not OrderedDict else []
        self._namespaces.update(map(id, attributes))
        if issubclass(kind, Tensor):
            self._watch(path, value, lambda each: (each.data_ptr(), each.requires_grad, _has_hooks(each)))
            self.tensors.append(value)
            parts = [*attributes, *_for_autograd(value)]
        elif kind is FunctionType:
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            return [*cells, *((path, part) for part in (*attributes, value.__defaults__, value.__kwdefaults__))]
        elif issubclass(kind, BuiltinFunctionType):
            if not only_computes(value):
                self.reason = f"uses {value.__name__}()"
            parts = [] if value.__module__ else [value.__self__]
        elif (base := _base_in_c(kind)).__module__ not in _PLAIN or issubclass(base, Iterator | bytearray | memoryview):
            self._watch(path, value, _bytes_of)
            parts = []
        else:
            parts = [*gc.get_referents(value), *attributes, *([value()] if base is weakref.ref else [])]
            if base is not kind or not (callable(value) or hasattr(kind, "__get__") or kind is tuple):
                self._watch(path, value, _contents)
            if issubclass(kind, dict):
                self._copies[id(value)] = dict(value)
                return [*((path, part) for part in parts), *((_joined(path, k), each) for k, each in value.items())]
        return [(path, part) for part in parts]

    def _visit_definition(self, value: Any) -> Iterable[tuple[str, Any]]:
        name, module = value.__name__, value.__module__ if isinstance(value, type) else value.__name__
        if is_library(module):
            return []
        if not is_standard(module):
            namespace = vars(value) if isinstance(value, ModuleType) else gc.get_referents(vars(value))[0]
            self._namespaces.add(id(namespace))
            self._watch(name, namespace, _contents)
        if isinstance(value, ModuleType):
            self._modules.append(value)
            for used in self._names & vars(value).keys():
                self.add_entry(vars(value), used, f"{name}.{used}")
            return []
        members = [] if is_standard(module) else [*vars(value).items(), ("bases", value.__bases__)]
        return [(f"{name}.{key}", each) for key, each in members if callable(each) or not key.startswith("__")]

    def _watch(self, path: str, value: Any, read: Any) -> None:
        self._watched.append((path, value, read, read(value)))
        if read is len:
            self._copies[id(value)] = dict(value)


def restore(holder: dict[Any, Any], before: dict[Any, Any]) -> None:
    for key in holder.keys() - before.keys():
        del holder[key]
    for key, value in before.items():
        if key not in holder or holder[key] is not value:
            holder[key] = value


def _base_in_c(kind: type) -> type:
    """Return the class that decides how an instance lies in memory."""
    return next(
        base
        for base in kind.__mro__
        if base.__flags__ & _IMMUTABLE_TYPE or isinstance(vars(base).get("__new__"), BuiltinFunctionType)
    )


def _has_hooks(tensor: Tensor) -> bool:
    return any(_for_autograd(tensor)[1:])


def _contents(value: Any) -> list[Any]:
    return [*gc.get_referents(value), *(value if isinstance(value, dict) else ())]


def _bytes_of(value: Any) -> Any:
    is_array = type(value) is np.ndarray and not value.dtype.hasobject
    content = value if is_array else memoryview(pickle.dumps(value))
    if content.nbytes > _MOST_BYTES:
        raise MemoryError
    return content.shape, content.tobytes()


def _same(now: Any, was: Any) -> bool:
    return now is was or (type(now) is type(was) and type(now) in (int, float, str) and now == was)


def _same_items(now: list[Any], was: list[Any]) -> bool:
    return len(now) == len(was) and (all(map(is_, now, was)) or all(map(_same, now, was)))


def _joined(path: str, key: Any) -> str:
    is_shown = isinstance(key, str | int) and key not in ("_modules", "_parameters", "_buffers", "_tensordict")
    return f"{path}.{key}".removeprefix(".") if is_shown else path
