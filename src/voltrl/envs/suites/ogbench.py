"""This file adapts OGBench's single tasks (Park et al., 2025). It is imported only when used."""

import functools
import importlib
import sys
import warnings
from typing import Any

import gymnasium
import numpy as np

from voltrl.envs.rendering import DEFAULT_SIZE, enable_opengl, resized
from voltrl.errors import UserError, did_you_mean, require
from voltrl.system.extras import install_extra


def import_ogbench() -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):  # GLFW complains of a machine without a screen
            import ogbench
    except ImportError as error:
        raise UserError(f"OGBench needs its package: {error}\nTo install it, run: {install_extra('ogbench')}") from None
    return ogbench


def registration(name: str) -> Any:
    """A task with several goals is refused, because its observation does not show the goal."""
    import_ogbench()
    known = [each for each in gymnasium.registry if "-singletask" in each]
    require(
        name in known,
        f"OGBench has no single task {name}.{did_you_mean(name, known)} "
        "Ids look like ogbench/cube-single-singletask-task2-v0.",
    )
    return gymnasium.spec(name)


@functools.cache
def _choose_renderer(back_end: str) -> None:
    """MuJoCo's `Renderer` has chosen its back end on import, and must choose again."""
    import mujoco

    importlib.reload(sys.modules[mujoco.Renderer.__module__].gl_context)


class OGBenchEnv(gymnasium.Env):
    """A step from a solved state earns 0, terminates, and sets `info["success"]`."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 20}  # noqa: RUF012 (Gymnasium's own convention)

    def __init__(self, name: str, render_mode: str | None = None) -> None:
        task = registration(name)
        if name.startswith("visual-"):
            _choose_renderer(enable_opengl())
        with warnings.catch_warnings(action="ignore"):  # it makes a space from float64 bounds at each use
            self.simulator: Any = gymnasium.make(task, disable_env_checker=True).unwrapped
            self.observation_space, self.action_space = self.simulator.observation_space, self.simulator.action_space
        self.name, self.render_mode = name, render_mode

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        self.action_space.seed(seed)  # a maze takes random steps in its reset
        with warnings.catch_warnings(action="ignore"):
            return self.simulator.reset(seed=seed)[0], {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, _, info = self.simulator.step(action)
        return observation, float(reward), bool(terminated), False, {"success": float(info["success"])}

    def label(self, states: dict[str, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return the reward of each recorded state, and whether it is solved, from `qpos` and any `button_states`."""
        with warnings.catch_warnings(action="ignore"):
            import_ogbench().relabel_utils.relabel_dataset(self.name, self.simulator, labelled := dict(states))
        return labelled["rewards"], labelled["masks"] == 0

    def draw(self, size: int) -> np.ndarray:
        _choose_renderer(enable_opengl())
        return resized(self.simulator.render(), size)

    def render(self) -> Any:
        return self.draw(DEFAULT_SIZE)

    def close(self) -> None:
        for name in ("_renderer", "custom_renderer"):  # the package leaves the arm's and the maze's open
            if renderer := getattr(self.simulator, name, None):
                renderer.close()
        self.simulator.close()
