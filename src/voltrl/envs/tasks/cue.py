"""This task can be solved only with a memory."""

from typing import Any

import gymnasium
import numpy as np


class Cue(gymnasium.Env):
    """The first observation shows one of four cues. After `delay` blank steps, naming it earns 1. Chance is 0.25.

    An observation is the one-hot cue, and a flag that asks for the answer.
    """

    def __init__(self, delay: int = 10) -> None:
        self.delay = delay
        self.observation_space = gymnasium.spaces.Box(0, 1, (5,), np.float32)
        self.action_space = gymnasium.spaces.Discrete(4)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self._cue, self._steps = int(self.np_random.integers(4)), 0
        return np.eye(5, dtype=np.float32)[self._cue], {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        observation = np.array([0, 0, 0, 0, self._steps == self.delay + 1], np.float32)
        is_answer = self._steps == self.delay + 2
        return observation, float(is_answer and action == self._cue), is_answer, False, {}
