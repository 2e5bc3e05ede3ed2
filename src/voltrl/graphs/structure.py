"""Arguments and results are nested containers. They are split into their tensors and a hashable `Structure`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict
from torch import Tensor

from voltrl.graphs.numbers import Varying
from voltrl.graphs.tape import UnrecordableError
from voltrl.system.tree import map_tree

Structure: TypeAlias = tuple[Any, ...]
"""A type, followed by what it takes to build the value again."""

_CONSTANT = {type(None), bool, int, float, str}


def split(value: Any, tensors: list[Tensor], takes_arrays: bool = False) -> Structure:
    """Append the tensors in `value` to the list, and return the rest. An array may stand for a tensor."""
    kind = type(value)
    if kind is np.ndarray and takes_arrays:
        tensors.append(torch.from_numpy(np.ascontiguousarray(value) if value.ndim else value))
        return Tensor, value.shape, value.dtype
    if kind is Tensor or kind is torch.nn.Parameter:
        tensors.append(value.contiguous())
        return Tensor, value.shape, value.dtype, value.is_cpu
    if kind in _CONSTANT:
        return kind, value
    if kind is TensorDict:
        return kind, split(value._tensordict, tensors), value.batch_size, value.device
    if isinstance(value, dict):
        return (
            dict,
            tuple(value),
            tuple([split(each, tensors, takes_arrays) for each in value.values()]) if value else (),
        )
    if kind is tuple or isinstance(value, tuple | list):
        return kind, tuple([split(each, tensors, takes_arrays) for each in value])
    if kind is NonTensorData and type(value.data) in _CONSTANT:
        return kind, value.data, value.batch_size
    if kind is Varying:
        return kind, value.read
    if isinstance(value, np.generic):
        return split(value.item(), tensors)
    raise UnrecordableError(f"takes or returns a {kind.__name__}")


def copied(arguments: Sequence[Any]) -> list[Any]:
    """A call that is repeated must find its containers as they were."""
    return [each.copy() if type(each) is TensorDict else map_tree(lambda leaf: leaf, each) for each in arguments]


def joiner(structure: Structure, places: Iterator[int] | None = None) -> Callable[[Sequence[Tensor]], Any]:
    """Return a function that undoes `split` with other tensors. It gives a `Varying` the value that it has by then."""
    kind, content, places = structure[0], structure[1], places or itertools.count()
    if kind is Tensor:
        return itemgetter(next(places))
    if kind is dict:
        named = [(name, joiner(each, places)) for name, each in zip(content, structure[2], strict=True)]
        return lambda tensors: {name: join(tensors) for name, join in named}
    if kind is TensorDict:
        join, size, device = joiner(content, places), *structure[2:]
        return lambda tensors: TensorDict._new_unsafe(join(tensors), size, device)
    if kind in _CONSTANT:
        return lambda _: content
    if kind is Varying:
        return lambda _: content()
    if kind is NonTensorData:
        return lambda _: NonTensorData(content, batch_size=structure[2])
    parts = [joiner(each, places) for each in content]
    make: Any = getattr(kind, "_make", kind)  # a named tuple has that
    return lambda tensors: make([join(tensors) for join in parts])
