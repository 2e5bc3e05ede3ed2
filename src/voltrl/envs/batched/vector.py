"""This file finds out whether an environment is a batch of its own, and builds it as a Gymnasium vector environment."""

import warnings
from functools import partial
from typing import Any

from voltrl.core.env_config import EnvConfig, EnvFromPython
from voltrl.envs.batched.base import refuse_settings
from voltrl.envs.gym import explaining_failures, resolve, with_user_wrappers
from voltrl.envs.protocol import BatchedEnv
from voltrl.envs.sequential import SequentialEnvs
from voltrl.envs.suites.defaults import suite_of
from voltrl.errors import require
from voltrl.system.threads import keeping_thread_count


def native_batch(config: EnvConfig, count: int, *, render: bool, **options: Any) -> BatchedEnv | None:
    """Return None for an environment that is a single copy. A simulator of a fixed size ignores `count`."""
    if not _is_batched(config):
        return None
    from voltrl.envs.batched.lockstep import LockstepEnvs

    reason = "is a batched simulator, so voltrl cannot wrap its copies or move them to other processes."
    refuse_settings(config, reason, action_repeat=1, frame_stack=1, image_size=None, obs="state", workers=0)
    batch = LockstepEnvs(config, partial(_make, config, count, render, options["is_training"]), **options)
    if not (simulators := batch.separate_copies()):
        return batch
    batch.close()
    return SequentialEnvs(config, len(simulators), simulators=simulators, **options)


def _is_batched(config: EnvConfig) -> bool:
    if isinstance(config, EnvFromPython):
        return config.is_batched
    if suite_of(config) is not None or config.tasks is not None:
        return False
    with explaining_failures(config):
        target = resolve(config)
        if isinstance(target, type):
            from voltrl.envs.torch_rl import is_batched

            return is_batched(target, config)
    return getattr(target, "entry_point", "") is None


def _make(config: EnvConfig, count: int, render: bool, is_training: bool) -> tuple[Any, int | None]:
    """Return the vector environment, and its time limit."""
    import gymnasium

    target = None if isinstance(config, EnvFromPython) else resolve(config)
    if isinstance(config, EnvFromPython) or isinstance(target, type):
        from voltrl.envs.torch_rl import TorchRLBatch, build

        with explaining_failures(config), keeping_thread_count():
            env: Any = config.make() if isinstance(config, EnvFromPython) else build(target, config, count)
        limit = config.max_episode_steps
        if not isinstance(env, gymnasium.vector.VectorEnv):
            env = TorchRLBatch(env, config, is_training)
            limit = env.time_limit
    else:
        assert isinstance(target, gymnasium.envs.registration.EnvSpec)
        kwargs = {**config.kwargs, **({"render_mode": "rgb_array"} if render else {})}
        kwargs |= {"max_episode_steps": config.max_episode_steps} if config.max_episode_steps else {}
        with explaining_failures(config, render=render), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*AutoresetMode")  # env.autoreset_mode can declare it
            env = gymnasium.make_vec(target, count, "vector_entry_point", **kwargs)
        limit = env.unwrapped.spec.kwargs.get("max_episode_steps")
    require(
        hasattr(env, "single_observation_space") and hasattr(env, "single_action_space"),
        f"{config.id} is a vector environment, so it must have a single_observation_space and a single_action_space.",
    )
    return with_user_wrappers(env, config, gymnasium.vector.VectorWrapper), limit
