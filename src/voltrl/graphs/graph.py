"""A `Graph` is a compiled recording. It gathers its inputs, and hands out its results."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from voltrl.graphs import private
from voltrl.graphs.recording import Recording
from voltrl.graphs.snapshot import Snapshot
from voltrl.graphs.structure import joiner

Runner: TypeAlias = Callable[[list[Tensor]], Any]


class Graph:
    """It applies while its `numbers` and its `snapshot` hold.

    Args:
        record_again: Records the same call once more, and returns the digest of that tape.
    """

    def __init__(self, recording: Recording, run: Runner, snapshot: Snapshot, record_again: Callable[[], str]) -> None:
        self.numbers, self.snapshot, self.record_again = recording.numbers, snapshot, record_again
        self.digest, self._run, self._join = recording.tape.digest(), run, joiner(recording.results)
        self._weights, self._device = recording.weights, recording.device
        inputs = recording.recorder.inputs
        places = {id(tensor): place for place, tensor in enumerate(inputs)}
        self._places = [(places[id(each)], n) for n, each in enumerate(recording.arguments) if id(each) in places]
        self._vector_place = places.get(id(self.numbers.vector))
        self._written = [places[id(tensor)] for tensor in recording.written]
        passing = {self._vector_place, *(place for place, _ in self._places)}
        self._inputs: list[Any] = [None if n in passing else private.lasting(each) for n, each in enumerate(inputs)]
        self._vector = torch.zeros(self.numbers.count, dtype=torch.float64)
        self._array = self._vector.numpy() if self._device.type == "cpu" else None
        self._has_casts = torch.is_autocast_enabled(self._device.type)

    def __call__(self, arguments: list[Tensor], before_writing: Callable[[Tensor], None] | None = None) -> Any:
        inputs = self._inputs.copy()
        for place, number in self._places:
            inputs[place] = arguments[number]
        if self._vector_place is not None:
            inputs[self._vector_place] = self._numbers()
        if before_writing is not None:
            for place in self._written:
                before_writing(inputs[place])
        if self._has_casts:  # they are on the tape already
            with torch.autocast(self._device.type, enabled=False):
                outputs = self._run(inputs)
        else:
            outputs = self._run(inputs)
        result = self._join(outputs)
        if not self._weights:
            return result
        result, gradients = result
        for weight, gradient in zip(self._weights, gradients, strict=True):
            weight.grad = gradient
        return result

    def _numbers(self) -> Tensor:
        values = [value for source in self.numbers.sources for value in source()]
        if self._array is None:  # through pinned memory, so that the host does not wait for the GPU
            return torch.tensor(values, dtype=torch.float64).pin_memory().to(self._device, non_blocking=True)
        self._array[:] = values
        return self._vector
