"""A `Tape` is a straight list of torch's operations. It holds no tensors, so it can be hashed or sent to a process."""

import copyreg
import hashlib
import operator
from dataclasses import dataclass, field
from functools import reduce
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx.node import map_aggregate

# Left to itself, pickle finds a memory format through whichever module has imported torch, such as the user's.
copyreg.pickle(torch.memory_format, lambda each: (resolve_name, (str(each),)))


class UnrecordableError(Exception):
    """The function did something that a graph cannot repeat. The message ends a sentence that begins with "it"."""


@dataclass(frozen=True, slots=True)
class Slot:
    """Stands for one tensor of a tape."""

    number: int


class Layout(NamedTuple):
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device

    @classmethod
    def of(cls, tensor: Tensor) -> "Layout":
        return cls(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device)

    def blank(self) -> Tensor:
        return torch.empty_strided(self.shape, self.stride, dtype=self.dtype, device=self.device)


class Operation(NamedTuple):
    """`name` is a path in `torch.ops`, such as `aten.add.Tensor`. `results` is a slot, a list of them, or None."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any


@dataclass
class Tape:
    inputs: dict[Slot, Layout] = field(default_factory=dict)
    operations: list[Operation] = field(default_factory=list)
    outputs: list[Slot] = field(default_factory=list)

    def digest(self) -> str:
        return hashlib.sha256(repr(self).encode()).hexdigest()[:24]

    def module(self) -> torch.fx.GraphModule:
        """Return a module that takes the inputs in their order, and returns a tuple of the outputs."""
        graph = torch.fx.Graph()
        nodes = {slot: graph.placeholder(f"input_{slot.number}") for slot in self.inputs}
        for name, args, kwargs, results in self.operations:
            filled: Any = map_aggregate((args, kwargs), lambda each: nodes[each] if isinstance(each, Slot) else each)
            target: Any = reduce(getattr, name.split("."), torch.ops)
            node = graph.call_function(target, *filled)
            if isinstance(results, Slot):
                nodes[results] = node
                continue
            for index, slot in enumerate(results or ()):
                if slot is not None:
                    nodes[slot] = graph.call_function(operator.getitem, (node, index))
        graph.output(tuple(nodes[slot] for slot in self.outputs))
        return torch.fx.GraphModule(torch.nn.Module(), graph)
