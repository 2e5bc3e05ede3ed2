"""This task's dataset can be solved only by joining the parts of different episodes."""

from typing import Any

import gymnasium
import numpy as np

START, SIDE_DOOR, GOAL = (-1.0, 0.0), (0.0, -1.0), (0.0, 1.0)
SPEED = 0.3
_GOAL_RADIUS, _START_NOISE, _PIT_EDGE = 0.25, 0.05, 0.3


class Crossing(gymnasium.Env):
    """A point moves in a plane. It starts left of the centre, and reaching the goal above the centre earns 1.

    A pit between the two ends the episode, so no constant action gets there.

    Args:
        side_door: The share of episodes that start below the centre instead. Only the dataset has any.
    """

    def __init__(self, side_door: float = 0.0) -> None:
        self.side_door = side_door
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (2,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        door = SIDE_DOOR if self.np_random.random() < self.side_door else START
        self._position = self.np_random.normal(door, _START_NOISE)
        return self._position.astype(np.float32), {}

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        self._position = self._position + SPEED * np.clip(action, -1, 1)
        has_arrived = bool(np.hypot(*(self._position - GOAL)) < _GOAL_RADIUS)
        has_ended = has_arrived or bool(self._position[0] < -_PIT_EDGE and self._position[1] > _PIT_EDGE)
        return self._position.astype(np.float32), float(has_arrived), has_ended, False, {"success": has_arrived}
