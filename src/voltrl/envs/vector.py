"""Several environments behind one batched interface."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from voltrl.core.spec import EnvConfig, Spec
from voltrl.core.tree import Tree, map_tree
from voltrl.envs.gym import make_env, spec_of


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

    def __init__(self, env: EnvConfig | str, count: int = 1) -> None:
        self.config = EnvConfig.of(env)
        self._envs = [make_env(self.config) for _ in range(count)]
        self.spec: Spec = spec_of(self._envs[0], self.config.id)
        self.max_episode_steps: int | None = self._envs[0].spec.max_episode_steps

    def __len__(self) -> int:
        return len(self._envs)

    def reset(self, indices: np.ndarray, seeds: Sequence[int]) -> Tree:
        return self._stack([self._envs[i].reset(seed=seed)[0] for i, seed in zip(indices, seeds, strict=True)])

    def step(self, indices: np.ndarray, actions: np.ndarray) -> Outcome:
        decoded = self.spec.action.decode(actions)
        results = [self._envs[i].step(action) for i, action in zip(indices, decoded, strict=True)]
        observations, rewards, terminated, truncated, _ = zip(*results, strict=True)
        return Outcome(
            self._stack(observations),
            np.array(rewards, np.float64).reshape(-1),
            np.array(terminated, bool).reshape(-1),
            np.array(truncated, bool).reshape(-1),
        )

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def __enter__(self) -> VectorEnv:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _stack(self, observations: Sequence[Tree]) -> Tree:
        return map_tree(lambda space, *values: space.encode(np.array(values)), self.spec.observation, *observations)


def env_spec(env: EnvConfig | str) -> Spec:
    with VectorEnv(env) as envs:
        return envs.spec
