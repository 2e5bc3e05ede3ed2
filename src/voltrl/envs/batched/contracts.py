"""Robot simulators hold a batch in one of two shapes. These adapters make each a Gymnasium vector environment."""

from collections.abc import Mapping
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorWrapper
from gymnasium.vector.utils import batch_space
from torch import Tensor

from voltrl.core.env_config import close
from voltrl.errors import require
from voltrl.system.tree import Tree


class EnvAsVector(VectorWrapper):
    """Takes a `gymnasium.Env` whose results have a row for each copy, as Isaac Lab's are."""

    def __init__(self, env: Any) -> None:
        self.env = env  # the base class would insist on a vector environment
        self._single_observation_space, self._single_action_space = self._spaces()
        self._observation_space = batch_space(self._single_observation_space, self.num_envs)
        self._action_space = batch_space(self._single_action_space, self.num_envs)
        self._metadata = None

    @property
    def unwrapped(self) -> Any:
        return getattr(self.env, "unwrapped", self.env)

    @property
    def num_envs(self) -> int:  # type: ignore[override]
        return int(self.unwrapped.num_envs)

    def close(self, **_: Any) -> None:
        close(self.env)

    def _spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return self.unwrapped.single_observation_space, self.unwrapped.single_action_space


class VecEnvAsVector(EnvAsVector):
    """Takes rsl_rl's `VecEnv`. It declares no spaces, so its observations show theirs. Its actions are unbounded."""

    metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}  # noqa: RUF012 (Gymnasium's own convention)
    env: Any

    @property
    def render_mode(self) -> str | None:  # type: ignore[override]
        return getattr(self.env, "render_mode", None)

    def render(self) -> Any:
        return self.unwrapped.render()

    def reset(self, *, seed: Any = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        """The contract itself has no reset. Without one, every episode is brought to its time limit."""
        env = self.env
        if callable(getattr(env, "seed", None)):
            env.seed(seed)
        if hasattr(env, "reset"):
            result = env.reset()
            return _as_dict(result[0] if isinstance(result, tuple) else result), {}
        env.episode_length_buf[:] = env.max_episode_length
        observation, _, dones, _ = env.step(torch.zeros(self.num_envs, env.num_actions, device=env.device))
        require(dones.all(), f"{type(env).__name__} cannot be made to start new episodes. Give it a reset() method.")
        return _as_dict(observation), {}

    def step(self, actions: Any) -> Any:
        observation, reward, dones, extras = self.env.step(actions)
        dones = dones.reshape(-1).bool()
        truncated = dones & extras["time_outs"].reshape(-1).bool() if "time_outs" in extras else dones & False
        return _as_dict(observation), reward, dones & ~truncated, truncated, extras

    def _spaces(self) -> tuple[spaces.Space, spaces.Space]:
        return _space_of(_as_dict(self.env.get_observations())), spaces.Box(-np.inf, np.inf, (self.env.num_actions,))


def as_vector(env: Any) -> Any:
    if isinstance(env, gymnasium.vector.VectorEnv):
        return env
    return EnvAsVector(env) if isinstance(env, gymnasium.Env) else VecEnvAsVector(env)


def _as_dict(groups: Any) -> Tree:
    return {name: _as_dict(part) for name, part in groups.items()} if isinstance(groups, Mapping) else groups


def _space_of(groups: Tree) -> spaces.Space:
    if isinstance(groups, dict):
        return spaces.Dict({name: _space_of(part) for name, part in groups.items()})
    require(isinstance(groups, Tensor), f"get_observations() must give a TensorDict, not a {type(groups).__name__}.")
    shape = tuple(groups.shape[1:])
    return spaces.Box(0, 255, shape, np.uint8) if groups.dtype == torch.uint8 else spaces.Box(-np.inf, np.inf, shape)
