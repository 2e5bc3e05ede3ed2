"""A `Recording` makes one call of a function, keeps its tape and its conditions, and leaves no other trace."""

import random
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from voltrl.graphs import private
from voltrl.graphs.numbers import Numbers, math_on_varying_numbers
from voltrl.graphs.recorder import Bypasses, Recorder
from voltrl.graphs.structure import Structure, joiner, split
from voltrl.graphs.tape import Layout, UnrecordableError
from voltrl.graphs.watch import Entry, Watch


class Recording:
    """The code under record finds it in `Recording.current`, where it must act differently than when it runs eagerly.

    Attributes:
        arguments: The copies of the arguments' tensors that the function got.
        results: The structure of what it returned.
        changes: What it did to Python's state. That has been undone.
        lasting_state: More to watch, such as an optimiser's state, which the call may add to while it is `paused`.
        gradients: For each weight whose `.grad` it set, the lasting tensor to which the tape copies that gradient.
    """

    current: ClassVar["Recording | None"] = None

    def __init__(self, device: torch.device, varying: Collection[str], ignored: Collection[str]) -> None:
        self.device, self.recorder, self.numbers = device, Recorder(), Numbers(device)
        self.tape, self.watch = self.recorder.tape, Watch(self.numbers, varying, ignored)
        self.arguments: list[Tensor] = []
        self.changes: list[Entry] = []
        self.lasting_state: list[Any] = []
        self.gradients: dict[Tensor, Tensor | None] = {}

    def make(self, function: Callable[..., Any], root: Any, structure: Structure, tensors: list[Tensor]) -> None:
        """Record `function(*arguments)`, and watch what it reads of `root`. This may raise whatever the call raises."""
        self.arguments = [tensor.detach().clone() for tensor in tensors]
        arguments, bypasses = joiner(structure)(self.arguments), Bypasses()
        try:
            self.watch.follow(root, "")
            with self._isolated(), self.recorder:
                with bypasses, math_on_varying_numbers(), self.watch.following_calls():
                    returned = function(*arguments)
                outputs: list[Tensor] = []
                self.results = split(returned, outputs)
                with torch.no_grad():
                    self.tape.outputs = [self.recorder.slot(each.detach().clone()) for each in outputs]
                    self._keep_gradients(bypasses.gradients)
        finally:
            self.changes = self.watch.undo()
            with torch.no_grad():
                self.recorder.undo()
            for weight, gradient in bypasses.gradients.items():
                weight.grad = gradient
        self.recorder.require_separate_inputs()
        if self.watch.sets_generator and self.recorder.draws:
            raise UnrecordableError("sets the state of torch's generator, as torch.utils.checkpoint does")
        self.watch.follow(tuple(self.lasting_state), "state")
        if self.numbers.count:
            self.tape.inputs[self.recorder.slot(self.numbers.vector)] = Layout.of(self.numbers.used)

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Tensors made in the block are not on the tape. They last, and the graph takes them as inputs."""
        with private.without_dispatch_modes():
            yield

    def _keep_gradients(self, weights: Collection[Tensor]) -> None:
        for weight in weights:
            self.gradients[weight] = None
            if weight.grad is not None:
                if not hasattr(weight, "_lasting_grad"):  # all graphs share it
                    with self.paused():
                        weight._lasting_grad = torch.zeros_like(weight)  # type: ignore[attr-defined]
                self.gradients[weight] = weight._lasting_grad.copy_(weight.grad)  # type: ignore[attr-defined]

    @contextmanager
    def _isolated(self) -> Iterator[None]:
        python, numpy = random.getstate(), np.random.get_state(legacy=False)
        with ExitStack() as undo:
            undo.enter_context(torch.random.fork_rng([self.device] if self.device.type == "cuda" else []))
            undo.enter_context(torch.autograd.set_multithreading_enabled(False))  # the watch sees only this thread
            undo.callback(random.setstate, python)
            undo.callback(np.random.set_state, numpy)
            torch.clear_autocast_cache()  # a weight that autocast had cast before would be frozen into the tape
            undo.callback(torch.clear_autocast_cache)
            undo.callback(setattr, Recording, "current", None)
            Recording.current = self
            yield
            if repr(np.random.get_state(legacy=False)) != repr(numpy) or random.getstate() != python:
                raise UnrecordableError("draws from NumPy's or Python's generator, and not from torch's")
