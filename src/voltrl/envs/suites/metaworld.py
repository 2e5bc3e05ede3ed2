"""This file adapts Meta-World's goal-observable tasks (Yu et al., 2020) as TD-MPC2 does.

It is imported only when used.
"""

import warnings
from importlib import metadata
from typing import Any

import gymnasium
import metaworld
import numpy as np
from packaging.version import Version

from voltrl.envs.rendering import DEFAULT_SIZE, enable_opengl, resized
from voltrl.envs.suites.defaults import install_metaworld
from voltrl.errors import did_you_mean, require

_TASKS = {
    name.removesuffix("-v3-goal-observable"): task
    for name, task in getattr(metaworld, "ALL_V3_ENVIRONMENTS_GOAL_OBSERVABLE", {}).items()
}


class MetaWorldEnv(gymnasium.Env):
    """Each reset draws a new goal. No episode terminates, and `info["success"]` is the flag of the current step."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 80}  # noqa: RUF012 (Gymnasium's own convention)

    def __init__(self, name: str, camera: str = "corner2", render_mode: str | None = None) -> None:
        require(
            Version(version := metadata.version("metaworld")) >= Version("3.1.2"),
            f"metaworld {version} fails on current MuJoCo, and pip falls back to it beside a new dm_control.\n"
            f"Install a later one without its pin on MuJoCo: {install_metaworld()}",
        )
        hint = did_you_mean(f"metaworld/{name}", [f"metaworld/{task}" for task in _TASKS])
        require(name in _TASKS, f"Meta-World has no task {name}.{hint} Ids look like metaworld/reach.")
        with warnings.catch_warnings(action="ignore"):
            self.simulator = _TASKS[name](seed=0, render_mode="rgb_array")
        self.simulator._freeze_rand_vec, self.simulator.seeded_rand_vec = False, True
        self.simulator.max_path_length = np.inf  # Gymnasium's wrapper keeps the time
        self.camera, self.render_mode = camera, render_mode
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (39,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, (4,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self.simulator.seed(seed)
        observation = self.simulator.reset()[0].astype(np.float32)
        self.simulator.step(np.zeros(4, np.float32))  # as when the published data was recorded
        return observation, {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, _, _, info = self.simulator.step(action)
        return observation.astype(np.float32), float(reward), False, False, {"success": float(info["success"])}

    def draw(self, size: int) -> np.ndarray:
        enable_opengl()
        self.simulator.mujoco_renderer.camera_id = self.simulator.model.camera(self.camera).id
        image = self.simulator.render()
        return resized(image[::-1] if self.camera.startswith("corner") else image, size)  # those are upside down

    def render(self) -> Any:
        return self.draw(DEFAULT_SIZE)

    def close(self) -> None:
        self.simulator.close()
