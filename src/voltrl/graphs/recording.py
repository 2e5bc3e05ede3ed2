"""A `Recording` repeats a probe's call with stand-ins for the numbers that change, and keeps its tape."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from voltrl.errors import UserError
from voltrl.graphs import private
from voltrl.graphs.numbers import Numbers, Varying, is_number
from voltrl.graphs.probe import ANOTHER_PATH, Path, Tracer
from voltrl.graphs.recorder import Bypasses, Recorder
from voltrl.graphs.snapshot import Snapshot
from voltrl.graphs.structure import Structure, joiner, split
from voltrl.graphs.tape import Layout, UnrecordableError
from voltrl.graphs.trial import Trial


class Recording(Trial):
    """It leaves no trace, except for tensors that are made while it is `paused`. The graph takes those as inputs.

    Attributes:
        arguments: The copies of the arguments' tensors that the function got.
        results: The structure of what it returned, and of the gradients that it gave to `weights`.
        reads: More dicts that the tape depends on, such as an optimiser's, each with the keys that do not count.
    """

    paused = staticmethod(private.without_dispatch_modes)

    def __init__(self, device: torch.device) -> None:
        super().__init__(device, (), ())
        self.recorder, self.numbers = Recorder(), Numbers(device)
        self.tape = self.recorder.tape
        self.reads: list[tuple[str, dict[Any, Any], Collection[str]]] = []

    def make(self, function: Callable[..., Any], structure: Structure, tensors: list[Tensor], path: Path) -> None:
        self.arguments = [tensor.detach().clone() for tensor in tensors]
        bypasses, tracer, outputs = Bypasses(), Tracer(self, Snapshot(), path), list[Tensor]()
        try:
            self.run(function, joiner(structure)(self.arguments), self.journal, self.recorder, bypasses, tracer)
            self.weights = list(bypasses.gradients)
            with self.recorder, torch.no_grad():
                gradients = [weight.grad for weight in self.weights]
                self.results = split((self.result, gradients) if gradients else self.result, outputs)
                self.tape.outputs = [self.recorder.slot(each.detach().clone()) for each in outputs]
        except (UnrecordableError, UserError):
            raise
        except Exception as error:
            summary = "".join(str(error).splitlines()[:1])
            raise UnrecordableError(f"fails when it is recorded ({type(error).__name__}: {summary})") from error
        finally:
            self._gradients = list(bypasses.gradients.items())
            self.undo()
        if tracer.path != path:
            self.refuse(ANOTHER_PATH)
        self.written = self.recorder.inputs_at(self.journal.saved)
        if self.numbers.count:
            self.tape.inputs[self.recorder.slot(self.numbers.vector)] = Layout.of(self.numbers.used)

    def refuse(self, reason: str) -> None:
        raise UnrecordableError(reason)

    def follow(self, value: Any, read: Callable[[], Any], *, is_coarse: bool = True) -> Any:
        return Varying(self.numbers, value, read, is_coarse) if is_number(value) else self.numbers.fix(read, value)
