"""A `Watch` finds the Python state that a call may have read, to notice when it changes, during the call or later."""

import gc
import io
import operator
import random
import signal
import sys
from collections import defaultdict, deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import copy
from functools import cached_property, partial
from itertools import accumulate
from types import CellType, CodeType, FrameType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict
from torch import Generator, Tensor, nn
from torch.distributions import Distribution, Transform
from torch.utils.hooks import RemovableHandle

from voltrl.graphs.numbers import Numbers, Varying, is_number
from voltrl.graphs.tape import UnrecordableError

_LIBRARIES = {"torch", "tensordict", "torchrl", "numpy", "pytorch_lightning", "lightning_fabric"}
_LIBRARIES |= sys.stdlib_module_names - {"types", "argparse"}  # those two have the namespaces that hold settings
_MACHINERY = ("voltrl.graphs", "voltrl.training", "voltrl.system.temporary")
_WITH_EFFECTS = {"logging", "random", "time", "datetime", "os", "posix", "pathlib", "rich", "wandb", "matplotlib"}
_WITH_EFFECTS |= {"torch.optim", "torch.serialization", "torch.utils.tensorboard"}
_STATEFUL = ("torch", "tensordict", "pytorch_lightning")  # such as a Trainer, an optimiser or a scheduler
_PARTS_OF_A_MODULE = ("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")
_DEFINITIONS = (ModuleType, type, FunctionType, property, cached_property, staticmethod, classmethod)
_LARGEST = 10_000  # entries of a list or a dict, or elements of an array
_ABSENT = object()


class Entry(NamedTuple):
    """`holder[key]` was `value`. The `path` names it for the user, and in a checkpoint."""

    path: str
    holder: Any
    key: Any
    value: Any


class Watch:
    """It follows only the attributes and globals whose names appear in code that runs, as soon as that code starts.

    Args:
        varying: The paths of numbers that are known to change. They are replaced with a `Varying` during the call.
        ignored: The names of attributes to leave alone.
    """

    def __init__(self, numbers: Numbers, varying: Collection[str], ignored: Collection[str]) -> None:
        self._numbers, self._varying, self._ignored = numbers, varying, ignored
        self._names, self._codes = set(_PARTS_OF_A_MODULE), set[CodeType]()
        self.sets_generator = False
        self._seen: dict[int, Any] = {}
        self._waiting: dict[str, list[tuple[str, Any]]] = defaultdict(list)
        self._entries: list[Entry] = []
        self._stand_ins: list[Entry] = []
        self._containers: list[tuple[str, Any, Any]] = []  # each with a copy of itself
        self._parts_of_modules: list[dict[Any, Any]] = []
        self._frozen: set[int] = set()  # the dicts of frozen dataclasses, which gain nothing but cached properties
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []

    def follow(self, value: Any, path: str, *, but: Collection[str] = ()) -> None:
        """Watch what can be reached from `value`. Of a dict, the keys in `but` are left out."""
        if id(value) in self._seen or type(value) is Varying or isinstance(value, Tensor | str | int | float | None):
            return
        self._seen[id(value)] = value
        if isinstance(value, np.random.Generator | np.random.RandomState | random.Random | Iterator | io.IOBase):
            raise UnrecordableError(f"uses {path}, which has a state of its own")
        if isinstance(value, dict | list | deque | set | tuple | np.ndarray):
            self._follow_container(value, path, but)
        elif isinstance(value, MethodType):
            self.follow(value.__self__, path)
        elif isinstance(value, partial):
            self.follow((value.func, value.args, value.keywords), path)
        elif isinstance(value, FunctionType):
            cells = zip(value.__code__.co_freevars, value.__closure__ or (), strict=True)
            for name, cell in cells if _is_users(value.__module__) else ():
                self._when_named(name, "", _Cell(cell))
        elif isinstance(value, type | ModuleType):
            if _is_users(value.__module__ if isinstance(value, type) else value.__name__):
                self._follow_attributes(value, value.__name__)
        elif isinstance(value, nn.Module) or _is_users(type(value).__module__):
            self._follow_attributes(value, path)
            for kind in type(value).__mro__:
                self.follow(kind, path)
        elif isinstance(value, TensorDict | Distribution | Transform):
            self.follow(value._tensordict if isinstance(value, TensorDict) else vars(value), path)
        elif type(value).__module__.startswith(_STATEFUL) and hasattr(value, "__dict__") and not callable(value):
            raise UnrecordableError(f"uses {path}, which has a state of its own")

    @contextmanager
    def following_calls(self) -> Iterator[None]:
        """Imports, signal handlers and finalisers may run in the middle of a call, and are no part of it."""
        handlers = [signal.getsignal(number) for number in signal.valid_signals()]
        self._interludes = {getattr(handler, "__code__", None) for handler in handlers}
        self._interlude: FrameType | None = None
        earlier: Any = sys.getprofile()
        collects = gc.isenabled()
        gc.disable()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(None)
            earlier.enable() if hasattr(earlier, "enable") else sys.setprofile(earlier)  # the first is cProfile
            if collects:
                gc.enable()

    def undo(self) -> list[Entry]:
        """Put everything back as it was found. Return what the call had changed, with the values that it had set."""
        changes = []
        for path, holder, key, value in (*self._entries, *self._stand_ins):
            if (now := _read(holder, key)) is not value and not (isinstance(holder, list | deque) and now is _ABSENT):
                changes.append(Entry(path, holder, key, now))
                holder[key] = value
        for path, container, before in self._containers:
            if isinstance(container, Mapping):
                added = [key for key in container if key not in before and key not in self._ignored]
                changes += [Entry(_joined(path, key), container, key, container.pop(key)) for key in added]  # type: ignore[attr-defined]
            elif len(container) != len(before) or (isinstance(container, set) and container != before):
                changes.append(Entry(path, None, None, None))
                container.clear()
                container.update(before) if isinstance(container, set) else container.extend(before)
        for path, array, before in self._arrays:
            if array.tobytes() != before.tobytes():
                changes.append(Entry(path, None, None, None))
                array[...] = before
        for _, holder, key, stand_in in self._stand_ins:
            holder[key] = stand_in.value
        return changes

    def freeze(self) -> None:
        """End the search, and lay the entries out so that `holds` takes a few microseconds."""
        self._entries = list({(id(entry.holder), entry.key): entry for entry in self._entries}.values())
        self._holders = [getattr(entry.holder, "_quick_view", entry.holder) for entry in self._entries]
        self._keys, self._values = [entry.key for entry in self._entries], [entry.value for entry in self._entries]
        empty = {id(each) for each in self._parts_of_modules if not each}
        unsized = empty | self._frozen
        self._sized = [container for _, container, _ in self._containers if id(container) not in unsized]
        self._empty, self._hooks_made = [each for each in self._parts_of_modules if not each], RemovableHandle.next_id
        self._sizes = list(map(len, self._sized))
        self._sets = [(container, before) for _, container, before in self._containers if isinstance(container, set)]
        self._seen, self._waiting, self._containers = {}, {}, []

    def holds(self) -> bool:
        """Return whether all is as it was when the watch was frozen."""
        try:
            is_same = all(map(operator.is_, map(operator.getitem, self._holders, self._keys), self._values))
        except LookupError:
            return False
        return (
            (is_same or not self.changed())
            and (RemovableHandle.next_id == self._hooks_made or not any(self._empty))  # no module has got a hook
            and list(map(len, self._sized)) == self._sizes
            and not (self._sets and any(now != before for now, before in self._sets))
            and not (self._arrays and any(now.tobytes() != before.tobytes() for _, now, before in self._arrays))
        )

    def fix_flags(self) -> None:
        """Make each entry that is True, False or None a condition of the recording. Those choose a path."""
        for _, holder, key, value in self._entries:
            if isinstance(value, bool | None):
                self._numbers.fix(partial(_is_still, holder, key, value), True)

    def changed(self) -> list[Entry]:
        """Return the entries that have another value now."""
        return [entry for entry in self._entries if not _is_same(_read(entry.holder, entry.key), entry.value)]

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if self._interlude is not None:
            if event == "return" and frame is self._interlude:
                self._interlude = None
        elif event == "call" and frame.f_code not in self._codes:
            self._on_new_code(frame)
        elif event == "c_call":
            if function is print or (_has_effects(function) and _is_users(frame.f_globals.get("__name__"))):
                raise UnrecordableError(f"calls {function.__name__}()")
            if isinstance(function.__self__, Generator) and function.__name__ in ("set_state", "manual_seed"):
                self.sets_generator = True

    def _on_new_code(self, frame: FrameType) -> None:
        code, module = frame.f_code, frame.f_globals.get("__name__") or ""
        if code in self._interludes or code.co_filename.startswith("<frozen importlib"):
            self._interlude = frame
            return
        if _is_within(module, _WITH_EFFECTS):  # torch itself may call the same code first, so it stays new
            if frame.f_back and _is_users(frame.f_back.f_globals.get("__name__")):
                raise UnrecordableError(f"calls {module}.{code.co_name}()")
            return
        self._codes.add(code)
        if _is_users(module):
            if {"param_groups", "optimizations"} & set(code.co_names):
                raise UnrecordableError("uses an optimiser directly")
            for name in code.co_names:
                if name in frame.f_globals:
                    self._add(name, frame.f_globals, name)
        elif not module.startswith(("torch.nn.modules", "pytorch_lightning.core")):
            return
        texts = [each for each in code.co_consts if isinstance(each, str)]  # as in getattr(self, "beta")
        for name in (*code.co_names, *code.co_freevars, *texts):
            self._names.add(name)
            for path, holder in self._waiting.pop(name, ()):
                self._add(_joined(path, name), holder, name)

    def _follow_container(self, container: Any, path: str, but: Collection[str]) -> None:
        if (container.size if isinstance(container, np.ndarray) else len(container)) > _LARGEST:
            raise UnrecordableError(f"uses {path}, which is too large to check at every call")
        if isinstance(container, np.ndarray):
            self._arrays.append((path, container, container.copy()))
        elif isinstance(container, tuple):
            for index, each in enumerate(container):
                self.follow(each, _joined(path, index))
        else:
            if not but:
                self._containers.append((path, container, copy(container)))
            keys = container if isinstance(container, dict) else range(len(container))
            for key in [] if isinstance(container, set) else list(keys):
                if not (isinstance(key, str) and key in but):
                    self._add(_joined(path, key), container, key)

    def _follow_attributes(self, owner: Any, path: str) -> None:
        is_plain = isinstance(getattr(owner, "__dict__", None), dict) and not hasattr(owner, "__slots__")
        holder: Any = vars(owner) if is_plain else _Attributes(owner)
        if is_plain:
            self._containers.append((path, holder, dict(holder)))
            if getattr(getattr(owner, "__dataclass_params__", None), "frozen", False):
                self._frozen.add(id(holder))
        for name in [*getattr(owner, "__dict__", ()), *getattr(owner, "__slots__", ())]:
            if isinstance(owner, type) and isinstance(method := vars(owner).get(name), FunctionType):
                self.follow(method, path)
            elif name not in self._ignored and not name.startswith("__"):
                self._when_named(name, path, holder)

    def _when_named(self, name: str, path: str, holder: Any) -> None:
        if name in self._names:
            self._add(_joined(path, name), holder, name)
        else:
            self._waiting[name].append((path, holder))

    def _add(self, path: str, holder: Any, key: Any) -> None:
        if (value := _read(holder, key)) is _ABSENT or type(value) is Varying:
            return
        if path in self._varying and is_number(value):
            holder[key] = stand_in = Varying(self._numbers, value, partial(operator.getitem, holder, key))
            self._stand_ins.append(Entry(path, holder, key, stand_in))
            self._numbers.fix(lambda: type(_read(holder, key)), type(value))
            return
        is_definition = isinstance(value, _DEFINITIONS) and (path == key or not isinstance(holder, dict))
        if key in _PARTS_OF_A_MODULE:
            self._parts_of_modules.append(value)
        elif not is_definition:  # to check imports and methods each time would be a waste
            self._entries.append(Entry(path, holder, key, value))
        self.follow(value, path)


class _Cell:
    """Makes a variable of a closure look like the entry of a dict."""

    def __init__(self, cell: CellType) -> None:
        self._cell = cell

    def __getitem__(self, _: str) -> Any:
        with suppress(ValueError):
            return self._cell.cell_contents
        return _ABSENT

    def __setitem__(self, _: str, value: Any) -> None:
        self._cell.cell_contents = value


class _Attributes:
    """Does the same for a class, and for an object with slots."""

    def __init__(self, owner: Any) -> None:
        self._owner = owner
        if isinstance(owner, type):
            self._quick_view = vars(owner)

    def __getitem__(self, name: str) -> Any:
        owner = self._owner
        return vars(owner).get(name, _ABSENT) if isinstance(owner, type) else getattr(owner, name, _ABSENT)

    def __setitem__(self, name: str, value: Any) -> None:
        (setattr if isinstance(self._owner, type) else object.__setattr__)(self._owner, name, value)


def _is_users(module: str | None) -> bool:
    """Our own algorithms count as a user's code."""
    return module is not None and module.partition(".")[0] not in _LIBRARIES and not module.startswith(_MACHINERY)


def _is_within(module: str, packages: Collection[str]) -> bool:
    return any(name in packages for name in accumulate(module.split("."), "{}.{}".format))


def _has_effects(function: Any) -> bool:
    is_stateful = isinstance(getattr(function, "__self__", None), io.IOBase | random.Random)
    return is_stateful or function in (open, input) or function.__module__ in _WITH_EFFECTS


def _read(holder: Any, key: Any) -> Any:
    try:
        return holder[key]
    except LookupError:
        return _ABSENT


def _is_still(holder: Any, key: Any, value: Any) -> bool:
    return _read(holder, key) is value


def _is_same(now: Any, before: Any) -> bool:
    return now is before or (type(now) is type(before) and isinstance(now, int | float | str) and now == before)


def _joined(path: str, key: Any) -> str:
    if key in ("_modules", "_parameters", "_buffers") if isinstance(key, str) else isinstance(key, Tensor):
        return path
    return f"{path}.{key}" if path else str(key)
