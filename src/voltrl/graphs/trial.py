"""A `Trial` makes one call of a function, and can undo what the call did to tensors and to torch's generators."""

import pickle
import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from voltrl.graphs import private
from voltrl.graphs.snapshot import restore
from voltrl.graphs.structure import copied, split


class Trial:
    """The code under trial finds it in `Trial.current`.

    Args:
        tensors: Their `.grad` is put back too.
        settings: These dicts are put back too. They are an optimiser's, which counts its steps in them.

    Attributes:
        reason: Why the call cannot be a graph, if it cannot. It ends a sentence that begins with "it".
    """

    current: ClassVar["Trial | None"] = None

    def __init__(self, device: torch.device, tensors: Iterable[Tensor], settings: Iterable[dict[Any, Any]]) -> None:
        self.device, self.journal, self.reason = device, Journal(), ""
        self._gradients = [(tensor, tensor.grad) for tensor in tensors if tensor.is_leaf]
        self._settings = [(each, dict(each)) for each in settings]
        self._generators = self._generator_states()

    def run(self, function: Callable[..., Any], arguments: Sequence[Any], *modes: AbstractContextManager[Any]) -> None:
        others, copies = _other_generators(), copied(arguments)
        with ExitStack() as stack:
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))  # a probe sees only this thread
            torch.clear_autocast_cache()  # a weight that autocast had cast before would be frozen into a tape
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(_without_validation())
            stack.callback(setattr, Trial, "current", None)
            Trial.current = self
            for mode in modes:
                stack.enter_context(mode)
            self.result = function(*copies)
        if others != _other_generators():
            self.refuse("draws from NumPy's or Python's generator, and not from torch's")

    def refuse(self, reason: str) -> None:
        self.reason = self.reason or reason

    def follow(self, value: Any, read: Callable[[], Any], *, is_coarse: bool = True) -> Any:
        """Return what the call gets for a value that `read` gives anew at later calls."""
        return value

    @torch.no_grad()
    def outcome(self, *, with_generators: bool = False) -> dict[Any, Tensor]:
        """Return copies of all that the call has returned or overwritten."""
        results: list[Tensor] = []
        structure = repr(split(self.result, results))
        results += [each for each in self._generator_states() if with_generators and each is not None]
        outcome: dict[Any, Tensor] = {address: memory for address, (memory, _) in self.journal.saved.items()}
        outcome |= {structure: torch.zeros(())} | {str(place): each for place, each in enumerate(results)}
        return {key: each.clone() for key, each in outcome.items()}

    @torch.no_grad()
    def undo(self) -> None:
        for memory, content in self.journal.saved.values():
            memory.copy_(content)
        for tensor, gradient in self._gradients:
            tensor.grad = gradient
        for holder, before in self._settings:
            restore(holder, before)
        torch.set_rng_state(self._generators[0])
        if self.device.type == "cuda":
            torch.cuda.set_rng_state(self._generators[1], self.device)

    def _generator_states(self) -> list[Tensor]:
        return [torch.get_rng_state(), *([torch.cuda.get_rng_state(self.device)] if self.device.type == "cuda" else [])]


class Journal(private.TorchDispatchMode):
    """`saved` has the memory that operations have overwritten, by its address, with its earlier content.

    Args:
        rounds: Adds noise of the size of a rounding error to each result, to show how much rounding can matter.
    """

    supports_higher_order_operators = True

    def __init__(self, *, rounds: bool = False) -> None:
        super().__init__()
        self.saved: dict[int, tuple[Tensor, Tensor]] = {}
        self.draws, self._mark, self._noise = False, object(), torch.Generator() if rounds else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not private.is_plain(func) or not {Tensor, torch.nn.Parameter}.issuperset(types):
            assert Trial.current is not None
            Trial.current.refuse(f"calls {func} in a way that a graph cannot hold")
            return func(*args, **kwargs)
        self.draws |= torch.Tag.nondeterministic_seeded in func.tags
        for tensor in private.written_by(func, args, kwargs):
            self.save(tensor)
        result, given = func(*args, **kwargs), {0, *map(_address, _tensors_in([*args, *kwargs.values()]))}
        if func is torch.ops.aten.lift_fresh.default and result.untyped_storage().resizable():
            given = {0}  # torch.tensor has just made it, unlike the memory that from_numpy borrows
        for tensor in [each for each in _tensors_in([result]) if _address(each) not in given]:
            vars(tensor.untyped_storage())["_made_in"] = self._mark  # an address would be used again
            if self._noise is not None and tensor.is_floating_point():
                signs = torch.randint(-1, 2, tensor.shape, generator=self._noise).to(tensor.device)
                is_exact = (tensor == tensor.round()) | ~tensor.isfinite()  # a whole number may become an index
                tensor.mul_(1 + (signs * ~is_exact).to(tensor.dtype) * torch.finfo(tensor.dtype).eps)
        return result

    def save(self, tensor: Tensor) -> None:
        address = _address(tensor)
        is_new = not address or getattr(tensor.untyped_storage(), "_made_in", None) is self._mark
        if not is_new and address not in self.saved:
            memory = tensor.new_empty(0).set_(tensor.untyped_storage())
            self.saved[address] = memory, memory.clone()


@contextmanager
def _without_validation() -> Iterator[None]:
    """A distribution would read its arguments' values in Python."""
    earlier = Distribution._validate_args
    Distribution.set_default_validate_args(False)
    try:
        yield
    finally:
        Distribution.set_default_validate_args(earlier)


def _other_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state(legacy=False)))


def _tensors_in(values: Iterable[Any]) -> list[Tensor]:
    parts = [part for each in values for part in (each if isinstance(each, list | tuple) else [each])]
    return [part for part in parts if isinstance(part, Tensor)]


def _address(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
