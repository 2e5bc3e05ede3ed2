"""This file adapts TorchRL's `EnvBase` to Gymnasium. It is imported only when used.

An environment without a batch size becomes a `gymnasium.Env`, so workers and wrappers work with it. A batched one, or
one on a GPU, becomes a vector environment that gives and takes tensors on its own device.
"""

import inspect
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor
from torchrl import data
from torchrl.envs import EnvBase, StepCounter, TransformedEnv

from voltrl.core.env_config import EnvConfig, is_native_batch
from voltrl.core.spec import MASK
from voltrl.envs.masks import mask_method
from voltrl.errors import UserError, require
from voltrl.system.console import say_once
from voltrl.system.threads import keeping_thread_count
from voltrl.system.tree import Tree, map_tree

_BOOKKEEPING = ("step_count", "is_init", "episode_reward")
_SIZE_ARGUMENTS = ("num_envs", "batch_size")


@keeping_thread_count()
def is_batched(kind: type, config: EnvConfig) -> bool:
    if _size_argument(kind):
        return True
    env = kind(**config.kwargs)
    env.close(raise_if_closed=False)
    return is_native_batch(env)


def build(kind: Any, config: EnvConfig, count: int) -> EnvBase:
    """A class that takes `num_envs` or `batch_size` is built with `count` copies."""
    if (name := _size_argument(kind)) is None:
        return kind(**config.kwargs)
    require(name not in config.kwargs, f"Set data.num_envs in place of env.kwargs.{name}.")
    return kind(**config.kwargs, **{name: count if name == "num_envs" else torch.Size([count])})


class _Adapter:
    """Holds the TensorDict that TorchRL carries from step to step. `axes` is the number of its batch axes."""

    def _adapt(self, env: EnvBase, name: str) -> tuple[spaces.Space, spaces.Space]:
        transforms = list(env.transform.modules()) if isinstance(env, TransformedEnv) else []
        require(
            not any(type(each).__name__.startswith("VecNorm") for each in transforms),
            f"{name} has a VecNorm transform, whose statistics voltrl cannot pass on to evaluation. Leave it out.",
        )
        require(
            len(env.batch_size) <= 1 and len(env.action_keys) == 1 and env.reward_keys == ["reward"],
            f"{name} has the batch size {list(env.batch_size)}, the actions {env.action_keys} and the rewards "
            f"{env.reward_keys}. voltrl takes at most one batch axis, one action, and one reward named reward.",
        )
        if any(type(each).__name__ == "ObservationNorm" for each in transforms):
            self.normalizes = True  # so evaluation takes the state of the transforms from training
        for key in {each.in_keys[1] for each in transforms if type(each).__name__ == "ActionMask"} - {MASK}:
            say_once(f"Warning: {name} has its action mask under {key!r}, so it is ignored. Rename it to {MASK!r}.")
        self.action_masks = _mask_method(env)
        self._name = name
        self.simulator, self._axes = env, len(env.batch_size)
        self._now: Any = None
        self.time_limit = min((each.max_steps for each in transforms if getattr(each, "max_steps", None)), default=None)
        parts = {key: part for key, part in env.observation_spec.items() if key not in _BOOKKEEPING}
        self._keys = {key: _keys_of(part) for key, part in parts.items()}
        observation = [self._space(part, name, is_action=False) for part in parts.values()]
        self._action = env.full_action_spec[env.action_key]
        whole = observation[0] if len(parts) == 1 else spaces.Dict(dict(zip(parts, observation, strict=True)))
        return whole, self._space(self._action, name, is_action=True)

    @keeping_thread_count()  # a ParallelEnv starts at its first reset
    def _reset(self, seed: int | None, mask: Any = None) -> Tree:
        if seed is not None:
            self.simulator.set_seed(seed)
        if mask is None:
            self._now = self.simulator.reset()
        else:
            done = self._now[self.simulator.done_keys[0]]
            marked = self._now.set("_reset", torch.as_tensor(mask, device=done.device).reshape(done.shape))
            self._now = self.simulator.reset(marked).exclude("_reset")
        return self._observation(self._now)

    def _reset_info(self) -> dict[str, Any]:
        return {MASK: self._now[MASK]} if MASK in self._now and MASK not in self._keys else {}

    @torch.no_grad()
    def _step(self, action: Tensor) -> tuple[Tree, Tensor, Tensor, Tensor, dict[str, Any]]:
        if isinstance(self._action, data.OneHot):
            action = torch.nn.functional.one_hot(action, self._action.shape[-1])
        action = action.to(self._action.device, self._action.dtype).reshape(self._action.shape)
        stepped = self.simulator.step(self._now.set(self.simulator.action_key, action))
        after, self._now = stepped["next"], self.simulator.step_mdp(stepped)
        terminated = after["terminated"]
        truncated = after.get("truncated", after["done"] & ~terminated)
        known = {*self._keys, *_BOOKKEEPING, "reward", "done", "terminated", "truncated"}
        info = {key: value for key, value in after.items() if key not in known}
        return self._observation(after), after["reward"], terminated, truncated, info

    def state_dict(self) -> dict[str, Any]:
        """TorchRL's own batches cannot save the state of their copies."""
        return {} if hasattr(self.simulator, "num_workers") else dict(self.simulator.state_dict())

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self.simulator.load_state_dict(state)

    def render(self) -> Any:
        """TorchRL has no rendering of its own, but its `GymEnv` passes the call on."""
        require(hasattr(self.simulator, "render"), f"{self._name} has no render(), so it gives no pixels or videos.")
        return self.simulator.render()

    @keeping_thread_count()
    def close(self, **_: Any) -> None:
        self.simulator.close(raise_if_closed=False)

    def _observation(self, tensors: Any) -> Tree:
        parts = {key: _picked(tensors.get(key, None), keys) for key, keys in self._keys.items()}
        return next(iter(parts.values())) if len(parts) == 1 else parts

    def _space(self, spec: Any, name: str, *, is_action: bool) -> spaces.Space:
        """Return the space of one copy."""
        if isinstance(spec, data.Composite):
            return spaces.Dict({key: self._space(part, name, is_action=is_action) for key, part in spec.items()})
        shape = tuple(spec.shape[self._axes :])
        if type(spec) is data.OneHot and is_action and len(shape) == 1:
            return spaces.Discrete(shape[0])
        if type(spec) is data.Categorical and shape in ((), (1,)):
            return spaces.Discrete(spec.n)
        if type(spec) is data.MultiCategorical and is_action:
            return spaces.MultiDiscrete(spec.nvec.expand(spec.shape)[(0,) * self._axes].cpu().numpy())
        if type(spec) is data.Binary and is_action:
            return spaces.MultiBinary(shape)
        dtype: Any = {torch.uint8: np.uint8, torch.float64: np.float64}.get(spec.dtype, np.float32)
        if isinstance(spec, data.Bounded) and (spec.dtype.is_floating_point or not is_action):
            low, high = (
                bound.expand(spec.shape)[(0,) * self._axes].cpu() for bound in (spec.space.low, spec.space.high)
            )
            return spaces.Box(low.double().numpy().astype(dtype), high.double().numpy().astype(dtype), shape, dtype)
        if not is_action and not isinstance(spec, data.NonTensor):
            return spaces.Box(0, 255, shape, dtype) if dtype == np.uint8 else spaces.Box(-np.inf, np.inf, shape, dtype)
        takes = "a Bounded float, Categorical, MultiCategorical, Binary or OneHot action" if is_action else "tensors"
        raise UserError(f"{name} has a {type(spec).__name__} spec of shape {list(shape)}, and voltrl takes {takes}.")


class TorchRLEnv(_Adapter, gymnasium.Env):
    def __init__(self, env: EnvBase, name: str) -> None:
        self.observation_space, self.action_space = self._adapt(env, name)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tree, dict[str, Any]]:
        super().reset(seed=seed)
        return map_tree(_as_array, self._reset(seed)), self._reset_info()

    def step(self, action: Any) -> tuple[Tree, Any, Any, Any, dict[str, Any]]:
        observation, *others = self._step(torch.tensor(action))
        return map_tree(_as_array, observation), *others  # type: ignore[return-value]


class TorchRLBatch(_Adapter, VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012 (Gymnasium's own convention)

    def __init__(self, env: EnvBase, name: str, time_limit: int | None) -> None:
        self.num_envs = env.batch_size.numel()
        env = env if time_limit is None else TransformedEnv(env, StepCounter(time_limit))
        self.single_observation_space, self.single_action_space = self._adapt(env, name)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tree, dict[str, Any]]:
        return self._reset(seed, options and options["reset_mask"]), self._reset_info()

    def step(self, actions: Tensor) -> Any:
        return self._step(actions)


def _mask_method(env: EnvBase) -> Any:
    """TorchRL's own batches pass any unknown name on to their copies, so only a class is asked."""
    base = env.base_env if isinstance(env, TransformedEnv) else env
    if hasattr(type(base), "action_masks"):
        return base.action_masks
    return mask_method(inner) if isinstance(inner := vars(base).get("_env"), gymnasium.Env) else None


def _size_argument(kind: type) -> str | None:
    return next((name for name in _SIZE_ARGUMENTS if name in inspect.signature(kind.__init__).parameters), None)  # type: ignore[misc]


def _keys_of(spec: Any) -> Tree:
    return {key: _keys_of(part) for key, part in spec.items()} if isinstance(spec, data.Composite) else None


def _picked(tensors: Any, keys: Tree) -> Tree:
    if keys is None or tensors is None:
        return tensors
    return {key: _picked(tensors.get(key, None), inner) for key, inner in keys.items()}


def _as_array(tensor: Tensor | None) -> np.ndarray | None:
    return None if tensor is None else tensor.numpy(force=True)
