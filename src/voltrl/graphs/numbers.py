"""A `Varying` stands in for a Python number that changes from call to call, such as the number of the update."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx.node import map_aggregate

from voltrl.graphs import private
from voltrl.graphs.tape import UnrecordableError

_MOST = 1024


class Numbers:
    """Keeps what one recording has made of its varying numbers.

    Attributes:
        conditions: Each is a function and the result that it must have for the graph to be the right one.
        sources: The results of these functions, joined in order, are the graph's input `vector`.
    """

    def __init__(self, device: torch.device) -> None:
        self.conditions: list[tuple[Callable[[], Any], Any]] = []
        self.sources: list[Callable[[], Sequence[float]]] = []
        self.vector, self.count = torch.zeros(_MOST, dtype=torch.float64, device=device), 0

    @property
    def used(self) -> Tensor:
        return self.vector[: self.count]

    def feed(self, source: Callable[[], Sequence[float]], example: Sequence[float]) -> list[Tensor]:
        """Have `source` called once before each run of the graph. Return its results as float64 scalars."""
        first, self.count = self.count, self.count + len(example)
        if self.count > _MOST:
            raise UnrecordableError(f"gives torch more than {_MOST:,} numbers that change")
        self.sources.append(source)
        with private.without_dispatch_modes():
            self.vector[first : self.count] = torch.tensor(example, dtype=torch.float64)
        return [self.vector[index] for index in range(first, self.count)]

    def fix(self, read: Callable[[], Any], value: Any) -> Any:
        """Use the graph only while `read` returns this value."""
        self.conditions.append((read, value))
        return value

    def hold(self) -> bool:
        return not self.conditions or all(read() == value for read, value in self.conditions)


class Varying:
    """Arithmetic on it builds a formula. A branch on it becomes a condition, and torch gets it as an input.

    Args:
        read: Computes the number at a later call.
        is_coarse: It takes few values, as `step % 3` does, so there can be a graph for each of them.
    """

    def __init__(self, numbers: Numbers, value: Any, read: Callable[[], Any], is_coarse: bool = False) -> None:
        self.numbers, self.value, self.read, self.is_coarse = numbers, value, read, is_coarse

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """With this, `isinstance(step, int)` is true."""
        return type(self.value)

    def __bool__(self) -> bool:
        read = self.read
        return self.numbers.fix(lambda: bool(read()), bool(self.value))

    def __index__(self) -> int:
        return operator.index(self._fixed())

    def __int__(self) -> int:
        return int(self._fixed())

    def __float__(self) -> float:
        return float(self._fixed())

    def __hash__(self) -> int:
        return hash(self._fixed())

    def __format__(self, specification: str) -> str:
        return format(self._fixed(), specification)

    def __str__(self) -> str:
        return str(self._fixed())

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = _with_tensors((args, kwargs or {}))
        return func(*args, **kwargs)

    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **options: Any) -> Any:
        return _apply(function, *operands) if method == "__call__" and not options else NotImplemented

    def tensor(self) -> Tensor:
        read = self.read
        kind = {bool: torch.bool, int: torch.int64}.get(type(self.value), torch.float32)
        return self.numbers.feed(lambda: (read(),), [self.value])[0].to(kind)

    def _fixed(self) -> Any:
        if not self.is_coarse:
            raise UnrecordableError("turns a number that keeps changing into a plain one, as float() and math.cos() do")
        return self.numbers.fix(self.read, self.value)


def is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def _with_tensors(arguments: Any) -> Any:
    return map_aggregate(arguments, lambda each: each.tensor() if type(each) is Varying else each)


def _apply(function: Callable[..., Any], *operands: Any) -> Any:
    if any(isinstance(each, Tensor) for each in operands):
        return function(*_with_tensors(operands))
    if not all(isinstance(each, int | float | np.number | np.bool_) for each in operands):
        return NotImplemented
    varying = [each for each in operands if type(each) is Varying]
    reads = [each.read if type(each) is Varying else partial(_itself, each) for each in operands]
    value = function(*(each.value if type(each) is Varying else each for each in operands))
    is_coarse = function in (operator.mod, operator.floordiv) or isinstance(value, bool | np.bool_)
    is_coarse = is_coarse or all(each.is_coarse for each in varying)
    return Varying(varying[0].numbers, value, lambda: function(*[read() for read in reads]), is_coarse)


def _itself(value: Any) -> Any:
    return value


def _define_operators() -> None:
    unary = {"neg": operator.neg, "pos": operator.pos, "abs": abs, "round": round}
    unary |= {"floor": math.floor, "ceil": math.ceil, "trunc": math.trunc}
    comparisons = {name: getattr(operator, name) for name in ("lt", "le", "gt", "ge", "eq", "ne")}
    names = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or")
    binary = {name: getattr(operator, f"__{name}__") for name in names}
    for name, function in (unary | comparisons | binary).items():
        setattr(Varying, f"__{name}__", lambda *operands, function=function: _apply(function, *operands))
    for name, function in binary.items():
        setattr(Varying, f"__r{name}__", lambda self, other, function=function: _apply(function, other, self))


_define_operators()
