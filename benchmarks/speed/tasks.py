"""Tasks that cost nothing to step, for the rows that time an update. They have the walker's spaces."""

from typing import Any

import gymnasium
import numpy as np

STATE_SIZE, ACTION_SIZE = 24, 6


class Noise(gymnasium.Env):
    action_space = gymnasium.spaces.Box(-1, 1, (ACTION_SIZE,))

    def __init__(self, images: bool, render_mode: str | None = None) -> None:
        image, vector = gymnasium.spaces.Box(0, 255, (64, 64, 3), np.uint8), gymnasium.spaces.Box(-1, 1, (STATE_SIZE,))
        self.observation_space = image if images else vector

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        return self.observation_space.sample(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        return self.observation_space.sample(), float(action[0]), False, False, {}


gymnasium.register("Vectors-v0", Noise, max_episode_steps=500, kwargs={"images": False})
gymnasium.register("Images-v0", Noise, max_episode_steps=500, kwargs={"images": True})
