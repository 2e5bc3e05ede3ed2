"""`TaskSetEnv` is one environment that plays any task of a set."""

import functools
import json
from typing import Any

import gymnasium
import numpy as np

from voltrl.core.env_config import EnvConfig
from voltrl.core.spec import Box, Spec, Task
from voltrl.envs.checks import Checks, one_observation
from voltrl.envs.gym import env_facts, make_env
from voltrl.envs.rendering import draw
from voltrl.envs.state.layers import StatefulLayers
from voltrl.envs.state.statistics import normalizers_of
from voltrl.envs.task_sets import fingerprint, task_names
from voltrl.errors import require


class TaskSetEnv(gymnasium.Env):
    """`reset(options={"task": id})` chooses the task. Observations are padded with zeros, and actions are in [−1, 1].

    Only the current task's simulator exists, so that many copies of a large set stay small.
    """

    def __init__(self, name: str, tasks: list[EnvConfig], *, render: bool = False) -> None:
        self._configs, self._render = tasks, render
        members = tuple(
            Task(title, _spec(fingerprint(task))) for title, task in zip(task_names(tasks), tasks, strict=True)
        )
        for task in members:
            observation, action = task.spec.observation, task.spec.action
            require(
                isinstance(observation, Box) and len(observation.shape) == 1 and isinstance(action, Box),
                f"{task.name} in {name} has {task.spec}. A task set takes state vectors and continuous actions.",
            )
        self.task_spec = Spec.of_tasks(members)
        self.observation_space = gymnasium.spaces.Box(-np.inf, np.inf, (self.task_spec.feature_size,), np.float32)
        self.action_space = gymnasium.spaces.Box(-1, 1, self.task_spec.action.shape, np.float32)
        self._task = self._steps = 0
        self._env: Any = None

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[np.ndarray, dict[str, Any]]:
        task = int(options["task"]) if options else self._task
        if self._env is None or task != self._task:
            self.close()
            self._task, self._env = task, make_env(self._configs[task], render=self._render)
            self.metadata = self._env.metadata
            self._checks = Checks(self._configs[task].id, self._env.observation_space, self._env.action_space)
        observation, info = self._env.reset(seed=seed)
        self._steps = 0
        return self._padded(observation), info

    def step(self, action: np.ndarray) -> Any:
        observation, *outcome = self._env.step(
            self._checks.actions.each(action[None, : self._checks.spec.action.size])[0]
        )
        self._steps += 1
        return self._padded(observation), *outcome

    def draw(self, size: int) -> np.ndarray:
        return draw(self._env, size)

    def close(self) -> None:
        if self._env is not None:
            self._env.close()
            self._env = None

    def _padded(self, observation: np.ndarray) -> np.ndarray:
        padded = np.zeros(self.task_spec.feature_size, np.float32)
        padded[: self._checks.spec.feature_size] = one_observation(self._checks, observation, self._steps)
        return padded


@functools.cache
def _spec(config: str) -> Spec:
    task = EnvConfig(**json.loads(config))
    with make_env(task) as env:
        require(
            not normalizers_of(env, StatefulLayers(env)),
            f"{task.id} has a normalising wrapper, and a task set is learned offline, which gathers no statistics.\n"
            "Leave the wrapper out.",
        )
        return env_facts(env, task)
