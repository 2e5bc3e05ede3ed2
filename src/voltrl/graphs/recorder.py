"""A `Recorder` writes the operations of a real call onto a tape."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.overrides import TorchFunctionMode

from voltrl.graphs import private
from voltrl.graphs.tape import Layout, Operation, Slot, Tape, UnrecordableError

_READS_A_VALUE = "reads a tensor's value in Python, as .item() and a branch on a tensor do"
_LEAVE_TORCH = {"item", "tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "data_ptr"}


class Recorder(private.TorchDispatchMode):
    """It sees each operation after autograd and autocast, so the tape has the backward pass and the casts too.

    A tensor that no recorded operation made becomes an input of the tape. `inputs` has those tensors, in order.
    """

    def __init__(self) -> None:
        super().__init__()
        self.tape = Tape()
        self.inputs: list[Tensor] = []
        self._slots: dict[int, Slot] = {}  # of the inputs, by their ids
        self._memory: dict[int, list[Tensor]] = {}  # the inputs that lie in each storage
        self._mark, self._count = object(), 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **kwargs)
        _require_recordable(func, args, kwargs)
        if func is torch.ops.aten.lift_fresh.default:
            func, args, kwargs = _as_constant(args[0])
        slots: Any = map_aggregate((args, kwargs), self._in_place_of)
        for tensor in private.written_by(func, args, kwargs):
            self._keep_views_of(tensor)
        result = _without_other_ranks(func, args) if func.namespace == private.COLLECTIVES else func(*args, **kwargs)
        is_list = isinstance(result, list | tuple)
        results = [self._made(each) for each in result] if is_list else self._made(result)
        self.tape.operations.append(Operation(self._name(func, result), slots[0], dict(slots[1]), results))
        return result

    def slot(self, tensor: Tensor) -> Slot:
        mark, slot = getattr(tensor, "_on_tape", (None, None))
        if slot := slot if mark is self._mark else self._slots.get(id(tensor)):
            return slot
        if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout != torch.strided:
            raise UnrecordableError(f"uses a sparse tensor or a subclass of Tensor ({type(tensor).__name__})")
        storage = tensor.untyped_storage()
        if getattr(storage, "_on_tape", None) is self._mark:
            raise UnrecordableError("makes a tensor out of another one's memory")
        self._slots[id(tensor)] = slot = self._new_slot()
        self._memory.setdefault(storage.data_ptr(), []).append(tensor)
        self.tape.inputs[slot] = Layout.of(tensor)
        self.inputs.append(tensor)
        return slot

    def inputs_at(self, addresses: Collection[int]) -> list[Tensor]:
        """Return the inputs in this overwritten memory. A compiler would miss a change to one through another."""
        groups = [self._memory[address] for address in addresses if address in self._memory]
        if any(len(group) > 1 for group in groups):
            raise UnrecordableError("changes a tensor in place that shares its memory with another")
        return [group[0] for group in groups]

    def _in_place_of(self, argument: Any) -> Any:
        return self.slot(argument) if isinstance(argument, Tensor) else argument

    def _name(self, func: Any, result: Any) -> str:
        """A compiler may lay a tensor out so that it has no such view. Unless it is written to, a copy will do."""
        if str(func) not in ("aten.view.default", "aten._unsafe_view.default"):
            return str(func)
        storage = result.untyped_storage()
        if getattr(storage, "_written_in", None) is self._mark:
            return str(func)
        vars(storage).setdefault("_reshapes", {}).setdefault(self._mark, []).append(len(self.tape.operations))
        return "aten.reshape.default"

    def _keep_views_of(self, tensor: Tensor) -> None:
        storage, operations = tensor.untyped_storage(), self.tape.operations
        storage._written_in = self._mark  # type: ignore[attr-defined]
        for index in getattr(storage, "_reshapes", {}).pop(self._mark, ()):
            operations[index] = operations[index]._replace(name="aten.view.default")

    def _made(self, result: Any) -> Slot | None:
        """The mark is kept on the tensor itself, since a table would keep every tensor of the call alive."""
        if not isinstance(result, Tensor):
            return None
        if id(result) in self._slots:  # an input, changed in place
            return self._slots[id(result)]
        if result.layout != torch.strided:
            raise UnrecordableError("makes a sparse tensor")
        if (storage := result.untyped_storage()).data_ptr() not in self._memory:
            storage._on_tape = self._mark  # type: ignore[attr-defined]
        result._on_tape = self._mark, (slot := self._new_slot())  # type: ignore[attr-defined]
        return slot

    def _new_slot(self) -> Slot:
        self._count += 1
        return Slot(self._count)


class Bypasses(TorchFunctionMode):
    """Watches the calls that do not reach a `Recorder` as operations. `gradients` has each `.grad` before it is set."""

    def __init__(self) -> None:
        super().__init__()
        self.gradients: dict[Tensor, Tensor | None] = {}

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in _LEAVE_TORCH:
            raise UnrecordableError(_READS_A_VALUE)
        if name == "_is_all_true":  # a distribution that is told to validate its arguments
            return True
        if name in ("__get__", "__set__"):
            self._access(func.__self__.__name__, args[0], is_set=name == "__set__")  # type: ignore[attr-defined]
        elif name == "backward" and not all(each in self.gradients for each in kwargs.get("inputs") or [None]):
            raise UnrecordableError("runs a backward pass of its own")
        elif name in ("all_reduce", "all_gather") and _is_plain_collective(kwargs):
            return _collective(name, args)
        elif name == "one_hot" and (classes := kwargs.get("num_classes", args[1] if args[1:] else -1)) > 0:
            # torch's own reads the values in Python, to check their range
            return (args[0][..., None] == torch.arange(classes, device=args[0].device)).long()
        return func(*args, **kwargs)

    def _access(self, attribute: str, tensor: Tensor, *, is_set: bool) -> None:
        if attribute == "data" and is_set:
            raise UnrecordableError("assigns to a tensor's .data")
        if attribute == "grad" and tensor not in self.gradients:
            if not is_set:
                raise UnrecordableError("reads the gradients of an earlier update")
            self.gradients[tensor] = tensor.grad


def _require_recordable(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    if func is torch.ops.aten.index.Tensor:  # its tag covers indexing by a mask
        is_dynamic = any(index is not None and index.dtype == torch.bool for index in args[1])
    else:
        is_dynamic = torch.Tag.dynamic_output_shape in func.tags
    if is_dynamic:
        raise UnrecordableError("makes a tensor whose shape depends on values, as indexing by a mask does")
    if torch.Tag.data_dependent_output in func.tags:
        raise UnrecordableError(_READS_A_VALUE)
    if kwargs.get("generator") is not None:
        raise UnrecordableError("draws from a torch.Generator of its own")
    if func.namespace == "c10d":
        raise UnrecordableError(f"calls {func}, and only sums and gathers over all ranks can be compiled")


def _as_constant(tensor: Tensor) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    """Return the operation that stands for `torch.tensor(values)`. One number is written onto the tape itself."""
    if tensor.ndim:
        return torch.ops.aten.clone.default, (tensor,), {}
    return torch.ops.aten.full.default, ([], tensor.item()), {"dtype": tensor.dtype, "device": tensor.device}


def _is_plain_collective(options: dict[str, Any]) -> bool:
    is_sum = options.get("op", dist.ReduceOp.SUM) == dist.ReduceOp.SUM
    return is_sum and options.get("group") is None and not options.get("async_op")


def _collective(name: str, args: Sequence[Any]) -> None:
    """Put a collective into the form that a compiler knows, which returns its result."""
    if name == "all_reduce":
        args[0].copy_(private.sum_over_ranks(args[0].contiguous()))
        return
    for part, values in zip(args[0], private.join_over_ranks(args[1][None].contiguous()), strict=True):
        part.copy_(values)


def _without_other_ranks(func: Any, args: Sequence[Any]) -> Tensor:
    """The values of a recording are thrown away, so a rank can make one without waiting for the others."""
    return torch.cat([args[0]] * args[1]) if func is private.JOIN else args[0].clone()
