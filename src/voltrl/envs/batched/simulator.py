"""This file recognises an environment that is a batch of its own, builds it, and shares it where only one may exist."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pkgutil import resolve_name
from typing import Any

import torch

from voltrl.core.composite import named_parts
from voltrl.core.env_config import EnvConfig, EnvFromPython, is_native_batch, is_torchrl
from voltrl.core.seeding import episode_seed
from voltrl.envs.generators import OwnGenerators
from voltrl.envs.gym import explaining_failures, is_batch_class, resolve
from voltrl.envs.suites.defaults import suite_of
from voltrl.errors import require
from voltrl.system.threads import keeping_thread_count

_SHARED: list["Simulator"] = []


class Simulator:
    """Holds a batched simulator, as a Gymnasium vector environment, for the batches that play in it.

    Isaac Lab allows one instance in a process, and a second would double the memory of any other. So one that gives
    tensors, or is no `VectorEnv`, is built once and shared. Gymnasium's own and TorchRL's are not, because
    evaluation changes their insides.

    Attributes:
        device: That of its tensors, or None if it takes and gives NumPy arrays.
        users: The number of open batches that play in it.
        player: The one of those whose episodes it holds now.
    """

    def __init__(self, config: EnvConfig, count: int, seed: int, *, render: bool, is_training: bool) -> None:
        from voltrl.envs.batched.contracts import as_vector

        self._task, self._size, self._is_borrowed = (
            _task_of(config),
            (count, seed),
            getattr(config, "is_borrowed", False),
        )
        make = partial(_make, config, count, render, is_training)
        self._made, _ = OwnGenerators(always=True).build(episode_seed(seed, "construction"), make)
        self.env, self.users, self._is_closed = as_vector(self._made), 0, False
        self.player: Any = None
        self.device: torch.device | None = None
        require(
            hasattr(self.env, "single_observation_space") and hasattr(self.env, "single_action_space"),
            f"{config.id} is a batch, so it must have a single_observation_space and a single_action_space.",
        )

    @classmethod
    def of(cls, config: EnvConfig, count: int, seed: int, **options: Any) -> "Simulator":
        """Reuse a shared one that is in use, whatever its size. One that waits must have this count and seed."""
        for each in list(_SHARED):
            if each._task == _task_of(config) and (each.users or each._size == (count, seed)):
                return each
            each.release()
        return cls(config, count, seed, **options)

    @property
    def is_shared(self) -> bool:
        return self in _SHARED

    @property
    def time_limit(self) -> int | None:
        """Isaac Lab and rsl_rl declare a `max_episode_length`, which may be a tensor."""
        declared = getattr(self.env, "time_limit", None) or getattr(self._made, "max_episode_length", None)
        declared = getattr(self.env.unwrapped, "max_episode_length", None) if declared is None else declared
        return None if declared is None else int(torch.as_tensor(declared).max())

    def settle(self, observation: Any) -> None:
        """Learn from the observation of a reset where the simulator lives, and so whether it is shared."""
        tensors = [part for _, part in named_parts(observation) if isinstance(part, torch.Tensor)]
        self.device = tensors[0].device if tensors else None
        holds_others = type(self.env.unwrapped).__module__.startswith(("gymnasium.", "voltrl."))
        if (self.env is not self._made or (tensors and not holds_others)) and not self.is_shared:
            _SHARED.append(self)

    def release(self, wrapped: Any = None) -> None:
        """Close the simulator, through any wrappers around it, unless a batch still plays in it."""
        if not (self.users or self._is_closed):
            _SHARED[:], self._is_closed = [each for each in _SHARED if each is not self], True
            if not self._is_borrowed:
                (self.env if wrapped is None else wrapped).close()

    def separate_copies(self, config: EnvConfig, count: int) -> Sequence[Callable[[], Any]]:
        """Return the functions that make the copies of a plain `SyncVectorEnv`, which are better stepped one by one."""
        from gymnasium.vector import SyncVectorEnv

        if type(self.env) is not SyncVectorEnv or config.wrappers:
            return ()
        if isinstance(self.env.env_fns, Sequence):
            return self.env.env_fns
        unused = dict[int, Any]()  # it has used up a generator, as from make_vec before Gymnasium 1.4

        def take(index: int) -> Any:
            if index not in unused:
                unused.update(enumerate(_make(config, count, False, True).envs))
            return unused.pop(index)

        return [partial(take, index) for index in range(self.env.num_envs)]


def is_batched(config: EnvConfig) -> bool:
    """Whether that shows before it is built. Otherwise `make_env` finds it out, and raises `IsABatchError`."""
    if isinstance(config, EnvFromPython):
        return config.is_batched
    if suite_of(config) is not None or config.tasks is not None:
        return False
    with explaining_failures(config):
        if isinstance(target := resolve(config), str):
            return False
        if isinstance(target, type):
            from voltrl.envs import torch_rl

            return torch_rl.is_batched(target, config)
        if target.entry_point is None:
            return True
        creator = _loaded(target.entry_point)
    declares = getattr(creator, "is_vector_env", False) or "autoreset_mode" in getattr(creator, "metadata", ())
    return bool(declares) or is_batch_class(creator) or "num_envs" in inspect.signature(creator).parameters


def _make(config: EnvConfig, count: int, render: bool, is_training: bool) -> Any:
    with explaining_failures(config, render=render), keeping_thread_count():
        if isinstance(config, EnvFromPython):
            env = config.make()
        elif isinstance(target := resolve(config), type):
            from voltrl.envs.torch_rl import build

            env = build(target, config, count)
        else:
            env = _registered(target, config, count, render)
    require(is_native_batch(env), f"{config.id} takes num_envs, but declares no num_envs and single_action_space.")
    if is_torchrl(type(env)):
        from voltrl.envs.torch_rl import TorchRLBatch

        return TorchRLBatch(env, config, is_training)
    return env


def _registered(target: Any, config: EnvConfig, count: int, render: bool) -> Any:
    """Gymnasium's `make` would add wrappers for one copy, and its `make_vec` refuses ManiSkill's registrations."""
    require("num_envs" not in config.kwargs, "Set data.num_envs in place of env.kwargs.num_envs.")
    creator = _loaded(target.vector_entry_point or target.entry_point)
    kwargs = {**target.kwargs, **config.kwargs, **({"render_mode": "rgb_array"} if render else {})}
    parameters = inspect.signature(creator).parameters
    takes_any = target.vector_entry_point and any(each.kind == each.VAR_KEYWORD for each in parameters.values())
    for name, value in {"num_envs": count, "max_episode_steps": time_limit_of(config)}.items():
        if value is not None and (name in parameters or takes_any):
            kwargs[name] = value
    env = creator(**kwargs)
    if hasattr(env, "spec") and env.spec is None:
        env.unwrapped.spec = replace(target, kwargs=kwargs)
    return env


def time_limit_of(config: EnvConfig) -> int | None:
    """Return the time limit that the settings or the registration ask for."""
    if config.max_episode_steps or isinstance(config, EnvFromPython):
        return config.max_episode_steps
    return getattr(resolve(config), "max_episode_steps", None)


def _loaded(entry_point: Any) -> Any:
    return resolve_name(entry_point) if isinstance(entry_point, str) else entry_point


def _task_of(config: EnvConfig) -> tuple[Any, ...]:
    return config.id, config.kwargs, config.entry_point, getattr(config, "make", None)
