"""Many environments draw from `np.random`, `random` or `torch.rand`, and not from a generator of their own.

Such draws would depend on what else runs in the process: on the other copies, on the number of workers, and on the
learner. So each copy gets its own state of these global generators, which the seed of its episode decides.
"""

import random
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
import torch

from voltrl.core.seeding import episode_seed

T = TypeVar("T")
_States = tuple[tuple[Any, ...], dict[torch.Generator, torch.Tensor]]

WATCHED_STEPS = 200
_NUMPY: Any = np.random  # its type stubs lack the two functions that swap a generator


class OwnGenerators:
    """Swaps one copy's generators in for the length of a call.

    NumPy's is always swapped. Swapping the others takes longer than a step of a small simulator. So unless `always` is
    set, that stops if the copy draws from none of them in the first `WATCHED_STEPS` steps of its first episode.

    Args:
        is_alone: Nothing else in this process draws, so the generators can stay in place between calls.
    """

    def __init__(self, *, always: bool = False, is_alone: bool = False) -> None:
        self.has_drawn = False
        self._always, self._is_alone, self._swaps_all = always, is_alone, True
        self._numpy, self._resets, self._calls = np.random.MT19937(0), 0, 0

    def build(self, seed: int, make: Callable[[], T]) -> tuple[T, bool]:
        """Call a constructor. Return its result, and whether it drew from any of the generators."""
        self.seed(seed)
        before = self._numpy.state["state"]
        made, after = self.call(make), self._numpy.state["state"]
        return made, self._is_used() or before["pos"] != after["pos"] or (before["key"] != after["key"]).any()

    def seed(self, seed: int) -> None:
        seed = episode_seed(seed, "global generators")
        outer = _NUMPY.get_bit_generator()
        _NUMPY.set_bit_generator(self._numpy)
        np.random.seed(seed)  # this takes a tenth of the time of making a generator
        _NUMPY.set_bit_generator(outer)
        if self._swaps_all:
            seeded = {each: torch.Generator(each.device).manual_seed(seed).get_state() for each in _torch_generators()}
            self._states = self._unused = random.Random(seed).getstate(), seeded
            if self._is_alone:
                _install(self._states)

    def reset(self, seed: int, function: Callable[[], T]) -> T:
        """Call the function that starts an episode."""
        self._resets += 1
        if self._resets == 2 and self._calls < WATCHED_STEPS:
            self._judge()
        self.seed(seed)
        return self.step(function)

    def step(self, function: Callable[..., T], *arguments: Any) -> T:
        self._calls += 1
        if self._calls == WATCHED_STEPS and self._resets == 1:
            self._judge()
        return self.call(function, *arguments)

    def call(self, function: Callable[..., T], *arguments: Any) -> T:
        outer, others = _NUMPY.get_bit_generator(), _states() if self._swaps_all and not self._is_alone else None
        _NUMPY.set_bit_generator(self._numpy)
        if others is not None:
            _install(self._states)
        try:
            return function(*arguments)
        finally:
            _NUMPY.set_bit_generator(outer)
            if others is not None:
                self._states = _states()
                _install(others)

    def _judge(self) -> None:
        self.has_drawn = self.has_drawn or self._is_used()
        self._swaps_all = self.has_drawn or self._always

    def _is_used(self) -> bool:
        python, tensors = _states() if self._is_alone else self._states
        return python != self._unused[0] or not all(tensors[key].equal(was) for key, was in self._unused[1].items())


def _torch_generators() -> list[torch.Generator]:
    if not torch.cuda.is_initialized():
        return [torch.default_generator]
    return [torch.default_generator, torch.cuda.default_generators[torch.cuda.current_device()]]


def _states() -> _States:
    return random.getstate(), {generator: generator.get_state() for generator in _torch_generators()}


def _install(states: _States) -> None:
    random.setstate(states[0])
    for generator, state in states[1].items():
        generator.set_state(state)
