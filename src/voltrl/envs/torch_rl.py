"""This file adapts TorchRL's `EnvBase` to Gymnasium. It is imported only when used.

An environment without a batch size becomes a `gymnasium.Env`, so workers and wrappers work with it. A batched one, or
one on a GPU, becomes a vector environment that gives and takes tensors on its own device.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import numpy as np
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space
from torch import Tensor
from torchrl import data
from torchrl.envs import EnvBase, ParallelEnv, SerialEnv, StepCounter, TransformedEnv

from voltrl.core.env_config import EnvConfig, is_native_batch
from voltrl.core.record import to_device
from voltrl.core.spec import MASK
from voltrl.envs.infos import IS_SHAPED
from voltrl.envs.masks import mask_method
from voltrl.envs.own_reward import OwnReward, OwnRewards, recording
from voltrl.envs.state.statistics import require_no_normalizer
from voltrl.errors import UserError, require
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

    def _adapt(self, env: EnvBase, config: EnvConfig, is_training: bool) -> tuple[spaces.Space, spaces.Space]:
        name, transforms = config.id, _transforms_of(env)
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
            fix = f"Rename it to {MASK!r}, or set env.action_masks=false."
            require(config.action_masks is False, f"{name} has its action mask under {key!r}. {fix}")
        self.action_masks = _mask_method(env)
        if not is_training:
            _report_own_reward(env, name)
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
            marked = self._now.set("_reset", to_device(torch.from_numpy(mask), done.device).reshape(done.shape))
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
        if vars(self.simulator).get(IS_SHAPED):
            info[IS_SHAPED] = torch.ones_like(terminated)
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
    def __init__(self, env: EnvBase, config: EnvConfig, is_training: bool) -> None:
        self.observation_space, self.action_space = self._adapt(env, config, is_training)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tree, dict[str, Any]]:
        super().reset(seed=seed)
        return map_tree(_as_array, self._reset(seed)), self._reset_info()

    def step(self, action: Any) -> tuple[Tree, Any, Any, Any, dict[str, Any]]:
        observation, *others = self._step(torch.tensor(action))
        return map_tree(_as_array, observation), *others  # type: ignore[return-value]


class TorchRLBatch(_Adapter, VectorEnv):
    metadata = {"autoreset_mode": AutoresetMode.DISABLED}  # noqa: RUF012 (Gymnasium's own convention)

    def __init__(self, env: EnvBase, config: EnvConfig, is_training: bool) -> None:
        self.num_envs = env.batch_size.numel()
        env = TransformedEnv(env, StepCounter(config.max_episode_steps)) if config.max_episode_steps else env
        self.single_observation_space, self.single_action_space = self._adapt(env, config, is_training)
        self.observation_space = batch_space(self.single_observation_space, self.num_envs)
        self.action_space = batch_space(self.single_action_space, self.num_envs)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Tree, dict[str, Any]]:
        return self._reset(seed, options and options["reset_mask"]), self._reset_info()

    def step(self, actions: Tensor) -> Any:
        return self._step(actions)


def _transforms_of(env: EnvBase) -> list[Any]:
    return [*env.transform.modules(), *_transforms_of(env.base_env)] if isinstance(env, TransformedEnv) else []


@keeping_thread_count()
def _report_own_reward(env: EnvBase, name: str) -> EnvBase:
    """Change `env` so that its reward is that from below all transforms and wrappers, as `own_reward.py` describes."""
    if isinstance(env, TransformedEnv):
        if len(_report_own_reward(env.base_env, name).reward_keys) == 1:
            vars(env)["_step"] = partial(_step_with_own_reward, env)
    elif isinstance(env, SerialEnv | ParallelEnv):  # it builds its copies when it next starts
        _require_no_normalizer_in_copies(env, name)
        env.close(raise_if_closed=False)
        env.create_env_fn = [partial(_own_copy, make, name) for make in env.create_env_fn]
    elif isinstance(inner := vars(env).get("_env"), gymnasium.Wrapper | VectorEnv):
        require_no_normalizer(inner, name)
        env._env = OwnRewards(inner, name) if isinstance(inner, VectorEnv) else OwnReward(inner)
    return env


def _step_with_own_reward(env: TransformedEnv, before: Any) -> Any:
    with recording(env.base_env, "_step", lambda after: after[env.base_env.reward_key].clone()) as rewards:
        after = type(env)._step(env, before)
    shaped = after[env.reward_key]
    own = torch.stack(rewards).sum(0).reshape(shaped.shape).to(shaped.device)
    vars(env)[IS_SHAPED] = not own.double().allclose(shaped.double(), atol=0)
    return after.set(env.reward_key, own)


def _own_copy(make: Callable[..., EnvBase], name: str, /, **arguments: Any) -> EnvBase:
    return _report_own_reward(make(**arguments), name)


def _require_no_normalizer_in_copies(env: SerialEnv | ParallelEnv, name: str) -> None:
    copy = env.create_env_fn[0](**env.create_env_kwargs[0])
    found = {type(each).__name__ for each in _transforms_of(copy)} & {"ObservationNorm", "VecNorm", "VecNormV2"}
    if copy is not env.create_env_fn[0]:
        copy.close(raise_if_closed=False)
    require(
        not found,
        f"{name} has {' and '.join(sorted(found))} inside its copies, where evaluation cannot get the statistics of "
        "training.\nPut an ObservationNorm around the whole batch instead.",
    )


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
