"""Arguments and results are nested containers. They are split into their tensors and a hashable `Structure`."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from tensordict import NonTensorData, TensorDict
from torch import Tensor

from voltrl.graphs.numbers import Varying
from voltrl.graphs.tape import UnrecordableError

Structure: TypeAlias = tuple[Any, ...]
"""A type, followed by what it takes to build the value again."""

_CONSTANT = (type(None), bool, int, float, str)


def split(value: Any, tensors: list[Tensor]) -> Structure:
    """Append the tensors in `value` to the list, and return the rest. An array becomes a tensor on its memory."""
    kind = type(value)
    if kind is np.ndarray:
        kind, value = Tensor, torch.from_numpy(value)
    if kind is Tensor or kind is torch.nn.Parameter:
        tensors.append(value.contiguous())
        return Tensor, value.shape, value.dtype, value.is_cpu
    if kind in _CONSTANT:
        return kind, value
    if kind is TensorDict:
        return kind, split(value._tensordict, tensors), value.batch_size, value.device
    if isinstance(value, dict):
        return dict, tuple(value), tuple([split(each, tensors) for each in value.values()])
    if isinstance(value, tuple | list):
        return kind, tuple([split(each, tensors) for each in value])
    if kind is NonTensorData and type(value.data) in _CONSTANT:
        return kind, value.data, value.batch_size
    if kind is Varying:
        return kind, value.read
    if isinstance(value, np.generic):
        return split(value.item(), tensors)
    raise UnrecordableError(f"takes or returns a {kind.__name__}")


def join(structure: Structure, tensors: Iterator[Tensor]) -> Any:
    """Undo `split` with other tensors. A `Varying` becomes the plain number that it stands for now."""
    kind, content = structure[0], structure[1]
    if kind is Tensor:
        return next(tensors)
    if kind is dict:
        return {name: join(each, tensors) for name, each in zip(content, structure[2], strict=True)}
    if kind is TensorDict:
        return TensorDict._new_unsafe(join(content, tensors), structure[2], structure[3])
    if kind in _CONSTANT:
        return content
    if kind is Varying:
        return content()
    if kind is NonTensorData:
        return NonTensorData(content, batch_size=structure[2])
    parts = [join(each, tensors) for each in content]
    return kind(*parts) if hasattr(kind, "_fields") else kind(parts)
