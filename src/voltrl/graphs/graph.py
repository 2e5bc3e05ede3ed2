"""A `Graph` is a compiled recording. It knows when it applies, and gathers its inputs."""

from collections.abc import Callable
from copy import copy
from operator import attrgetter
from typing import Any, TypeAlias

import torch
from torch import Tensor

from voltrl.graphs.recording import Recording
from voltrl.graphs.structure import joiner

Runner: TypeAlias = Callable[[list[Tensor]], Any]
_for_autograd = attrgetter("requires_grad", "_backward_hooks")


class Graph:
    """`build` takes the lasting inputs, which are the weights and their like, and returns the compiled tape."""

    def __init__(self, recording: Recording, build: Callable[[list[Tensor]], Runner]) -> None:
        self.numbers, self.watch, self._join = recording.numbers, recording.watch, joiner(recording.results)
        self._gradients, self._device = list(recording.gradients.items()), recording.device
        inputs, vector = recording.recorder.inputs, self.numbers.vector
        places = {id(tensor): place for place, tensor in enumerate(inputs)}
        self._places = [(places[id(each)], n) for n, each in enumerate(recording.arguments) if id(each) in places]
        self._vector_place = places.get(id(vector))
        passing = {self._vector_place, *(place for place, _ in self._places)}
        self._lasting = [tensor for place, tensor in enumerate(inputs) if place not in passing]
        self._weights = [tensor for tensor in self._lasting if isinstance(tensor, torch.nn.Parameter)]
        addresses, flags = self._state_of_tensors()
        self._found = addresses, [(is_trained, copy(hooks)) for is_trained, hooks in flags]
        self._inputs: list[Any] = [None if place in passing else each.detach() for place, each in enumerate(inputs)]
        self._vector = torch.zeros(self.numbers.count, dtype=torch.float64)
        self._array = self._vector.numpy() if self._device.type == "cpu" else None
        self._has_casts = torch.is_autocast_enabled(self._device.type)
        self._run = build([each for each in self._inputs if each is not None])
        self.watch.freeze()

    def applies(self) -> bool:
        return self.numbers.hold() and self.watch.holds() and self._state_of_tensors() == self._found

    def __call__(self, arguments: list[Tensor]) -> Any:
        inputs = self._inputs.copy()
        for place, number in self._places:
            inputs[place] = arguments[number]
        if self._vector_place is not None:
            inputs[self._vector_place] = self._numbers()
        if self._has_casts:  # they are on the tape already
            with torch.autocast(self._device.type, enabled=False):
                outputs = self._run(inputs)
        else:
            outputs = self._run(inputs)
        for weight, gradient in self._gradients:
            weight.grad = gradient
        return self._join(outputs)

    def _numbers(self) -> Tensor:
        values = [value for source in self.numbers.sources for value in source()]
        if self._array is None:  # through pinned memory, so that the host does not wait for the GPU
            return torch.tensor(values, dtype=torch.float64).pin_memory().to(self._device, non_blocking=True)
        self._array[:] = values
        return self._vector

    def _state_of_tensors(self) -> tuple[list[int], list[tuple[bool, Any]]]:
        """This changes when a network is moved to another device or type, is frozen, or gets a hook on a gradient."""
        return list(map(Tensor.data_ptr, self._lasting)), list(map(_for_autograd, self._weights))
