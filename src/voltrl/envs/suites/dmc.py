"""This file adapts DeepMind's control suite (Tunyasuvunakool et al., 2020) to Gymnasium.

It is imported only when used.
"""

import logging
import math
from typing import Any

import gymnasium
import mujoco  # noqa: F401 (before the variable below, which is for dm_control alone)
import numpy as np

from voltrl.envs.rendering import DEFAULT_SIZE, enable_opengl
from voltrl.errors import did_you_mean, require
from voltrl.limits import Positive
from voltrl.system.arguments import check_arguments
from voltrl.system.temporary import environment

# Left to itself, dm_control tries every OpenGL back end on import, and fails on some machines that have none.
with environment(MUJOCO_GL="disable"):
    from dm_control import suite

    from voltrl.envs.suites.dmc_tasks import EXTRA_TASKS

# MuJoCo would warn for every copy that the stock cheetah's model is deprecated.
logging.getLogger("absl").addFilter(lambda record: "is deprecated" not in record.getMessage())

_DOMAINS = {"cup": "ball_in_cup", "pointmass": "point_mass"}


class ControlEnv(gymnasium.Env):
    """Observations are flattened in dm_control's own order, which published data and checkpoints depend on.

    Args:
        name: `domain-task`, such as `walker-walk` or `cartpole-swingup-sparse`.
        camera: The default is camera 0, or 2 for the quadruped.
        fast_rendering: Turns off shadows, reflections and multisampling. This is several times faster without a GPU,
            but it changes the images.
        friction: Multiplies the sliding friction of every body, to change the dynamics.
    """

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012 (Gymnasium's own convention)

    def __init__(
        self,
        name: str,
        camera: int | None = None,
        fast_rendering: bool = False,
        render_mode: str | None = None,
        friction: Positive = 1.0,
    ) -> None:
        domain, _, task = name.partition("-")
        domain, task = _DOMAINS.get(domain, domain), task.replace("-", "_")
        known = [f"dmc/{d}-{t.replace('_', '-')}" for d, t in (*suite.ALL_TASKS, *EXTRA_TASKS)]
        require(
            (domain, task) in (*suite.ALL_TASKS, *EXTRA_TASKS),
            f"dm_control has no task {name}.{did_you_mean(f'dmc/{name}', known)} Ids look like dmc/walker-walk.",
        )
        if (domain, task) in EXTRA_TASKS:
            self.simulator = EXTRA_TASKS[domain, task]()
        else:
            self.simulator = suite.load(domain, task, {"time_limit": math.inf})  # Gymnasium's wrapper keeps the time
        check_arguments(self, "env.kwargs.")
        self.simulator.physics.model.geom_friction[:, 0] *= friction
        self.camera = (2 if domain == "quadruped" else 0) if camera is None else camera
        self.fast_rendering, self.render_mode = fast_rendering, render_mode
        self.metadata = {**self.metadata, "render_fps": 1 / self.simulator.control_timestep()}
        size = sum(math.prod(part.shape) for part in self.simulator.observation_spec().values())
        self._bounds = self.simulator.action_spec()
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (size,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, self._bounds.shape, np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if seed is not None:
            self.simulator.task.random.seed(seed)
        return _flatten(self.simulator.reset().observation), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        low, high = self._bounds.minimum, self._bounds.maximum
        result = self.simulator.step((action * (high - low) + (high + low)) / 2)
        terminated = result.last() and result.discount == 0
        return _flatten(result.observation), float(result.reward), terminated, result.last() and not terminated, {}

    def draw(self, size: int) -> np.ndarray:
        enable_opengl()
        physics, effects = self.simulator.physics, {}
        if self.fast_rendering:
            physics.model.vis.quality.offsamples = physics.model.vis.quality.shadowsize = 0
            effects = {"shadow": False, "reflection": False}
        buffer = physics.model.vis.global_  # read once, at the first image
        buffer.offwidth, buffer.offheight = max(size, buffer.offwidth), max(size, buffer.offheight)
        return physics.render(size, size, self.camera, render_flag_overrides=effects)

    def render(self) -> Any:
        return self.draw(DEFAULT_SIZE)

    def close(self) -> None:
        self.simulator.physics.free()


def _flatten(observation: dict[str, Any]) -> np.ndarray:
    return np.concatenate([np.ravel(part) for part in observation.values()], dtype=np.float32)
