"""Several environments behind one batched interface."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import psutil

from voltrl.core.memory import require_memory
from voltrl.core.spec import EnvConfig, Spec
from voltrl.core.tree import Tree, map_tree
from voltrl.envs.gym import env_facts, make_env
from voltrl.envs.procgen import is_procgen
from voltrl.envs.rendering import draw
from voltrl.envs.tasks import tasks_of, with_tasks

_FLAGS = (int, float, np.number, np.bool_)


class Outcome(NamedTuple):
    """What a step led to, one row per environment that took it."""

    observation: Tree
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class VectorEnv:
    """`count` copies of an environment, in our units. Any subset can be reset or stepped.

    Nothing resets by itself. So the observation of a last step is the true final one, there is no reset pseudo-step,
    and every episode has a seed of its own. Gymnasium's vector environments cannot step a subset, which exact budgets
    and evaluation quotas need.
    """

    repeatable = True
    """Whether an episode's seed and actions bring it back."""

    def __new__(cls, env: EnvConfig | str, *_: Any, **__: Any) -> VectorEnv:
        from voltrl.envs.procgen_pool import ProcgenPool

        return super().__new__(ProcgenPool if is_procgen(EnvConfig.of(env)) else cls)

    def __init__(self, env: EnvConfig | str, count: int = 1, *, render: bool = False) -> None:
        """`render` prepares them for `draw`."""
        self.config = with_tasks(EnvConfig.of(env))
        self._envs: list[Any]
        if tasks := tasks_of(self.config):
            from voltrl.envs.multitask import TaskSetEnv

            self._envs = _copies(lambda: TaskSetEnv(self.config.id, tasks, render=render), count, self.config.id)
            self.spec: Spec = self._envs[0].task_spec
        else:
            self._envs = _copies(lambda: make_env(self.config, render=render), count, self.config.id)
            self.spec = env_facts(self._envs[0], self.config)
        self.max_episode_steps: int | None = self.spec.episode_length
        self.success = np.full(count, np.nan)
        """Each environment's latest `success` or `is_success`, where its info has one."""
        self.steps_cut = np.zeros(count, np.int64)
        """Of each environment's latest action, the repeats that the episode's end left untaken."""

    def __len__(self) -> int:
        return len(self._envs)

    def reset(self, indices: np.ndarray, seeds: Sequence[int], tasks: Sequence[int] | None = None) -> Tree:
        options = [{}] * len(indices) if tasks is None else [{"options": {"task": task}} for task in tasks]
        starts = zip(indices, seeds, options, strict=True)
        return self._stack([self._envs[i].reset(seed=seed, **option)[0] for i, seed, option in starts])

    def step(self, indices: np.ndarray, actions: np.ndarray) -> Outcome:
        decoded = self.spec.action.decode(actions)
        results = [self._envs[i].step(action) for i, action in zip(indices.tolist(), decoded, strict=True)]
        observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        self.success[indices] = [_success(info) if info else np.nan for info in infos]
        self.steps_cut[indices] = [info.get("steps_cut", 0) if isinstance(info, dict) else 0 for info in infos]
        return Outcome(
            self._stack(observations),
            np.array(rewards, np.float64).reshape(-1),
            np.array(terminated, bool).reshape(-1),
            np.array(truncated, bool).reshape(-1),
        )

    def draw(self, index: int, size: int) -> np.ndarray:
        """An image `[size, size, 3]` of one environment."""
        return draw(self._envs[index], size)

    def frames_per_second(self, index: int) -> float:
        """The simulator's steps in a second of its own time."""
        return self._envs[index].metadata.get("render_fps") or 30

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def __enter__(self) -> VectorEnv:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stack(self, observations: Sequence[Tree]) -> Tree:
        return map_tree(lambda space, *values: _encode(space, np.array(values)), self.spec.observation, *observations)


def _encode(space: Any, values: np.ndarray) -> np.ndarray:
    """A cast to whole numbers would hide a NaN from the check that comes after it."""
    becomes_whole = values.dtype.kind == "f" and getattr(space, "dtype", None) != "float32"
    return values if becomes_whole and not np.isfinite(values).all() else space.encode(values)


def _copies(make: Callable[[], Any], count: int, name: str) -> list[Any]:
    """The first copy also loads the simulator. The next ones show what all the others will take."""
    envs, process = [make()], psutil.Process()
    before = process.memory_info().rss
    while len(envs) < count:
        envs.append(make())
        if len(envs) % 32 == 0:
            needed = (process.memory_info().rss - before) // (len(envs) - 1) * (count - len(envs))
            fix = "Lower data.num_envs or callbacks.evaluation.num_envs."
            require_memory(needed, f"Making {count:,} copies of {name}", fix)
    return envs


def _success(info: Any) -> float:
    flag = info.get("success", info.get("is_success")) if isinstance(info, dict) else None
    return float(flag) if isinstance(flag, _FLAGS) else np.nan


def env_spec(env: EnvConfig | str) -> Spec:
    with VectorEnv(env) as envs:
        return envs.spec
