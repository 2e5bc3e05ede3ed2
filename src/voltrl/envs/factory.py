"""`make_envs` chooses the implementation of `BatchedEnv` that an environment needs, and settles its spec."""

import re
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

from voltrl.core import EnvConfig, Spec
from voltrl.core.env_config import AnyEnv
from voltrl.core.spec import MASK
from voltrl.envs.batched.base import refuse_settings
from voltrl.envs.batched.pools import envpool_task
from voltrl.envs.batched.procgen import procgen_game
from voltrl.envs.batched.simulator import Simulator, is_batched
from voltrl.envs.gym import IsABatchError, check_settings, explaining_failures, resolve
from voltrl.envs.protocol import BatchedEnv
from voltrl.envs.sequential import SequentialEnvs
from voltrl.envs.suites.defaults import suite_of
from voltrl.envs.suites.procgen_levels import is_procgen
from voltrl.envs.task_sets import tasks_of, with_tasks
from voltrl.system.console import say_once
from voltrl.system.tree import texts_in
from voltrl.system.trust import require_trusted_arguments
from voltrl.system.variables import require_revealed


def make_envs(
    env: AnyEnv,
    count: int = 1,
    *,
    render: bool = False,
    can_resume: bool = True,
    is_training: bool = False,
    seed: int = 0,
) -> BatchedEnv:
    """Make `count` copies. A batched simulator that is shared or of fixed size may have another number, so ask `len`.

    Args:
        render: Prepares the copies for `draw`. They then stay in this process.
        can_resume: Keeps the actions that `state_dict` needs.
        is_training: Otherwise the rewards and the episodes are the simulator's own, whatever shapes them in training.
        seed: Decides what a constructor draws from the global generators.
    """
    config = with_tasks(EnvConfig.of(env))
    options: dict[str, Any] = {"render": render, "can_resume": can_resume, "is_training": is_training, "seed": seed}
    envs = _build(config, count, **options)
    envs.made_with = options
    return envs


def _build(config: EnvConfig, count: int, *, render: bool, is_spare: bool = False, **options: Any) -> BatchedEnv:
    check_settings(config)
    for task in tasks_of(config) or [config]:
        _require_trusted(task)
    if is_procgen(config):
        return procgen_game(config, count, can_resume=options["can_resume"])
    if is_in_envpool(config):
        return envpool_task(config, count, can_resume=options["can_resume"], is_training=options["is_training"])
    if not is_batched(config):
        with suppress(IsABatchError):
            if is_spare or render or not config.workers:
                return SequentialEnvs(config, 1 if is_spare else count, render=render, is_spare=is_spare, **options)
            from voltrl.envs.workers import WorkerEnvs

            return WorkerEnvs(config, count, env_spec(config), **options)
    return _in_lockstep(config, count, render=render, **options)


def _in_lockstep(config: EnvConfig, count: int, *, render: bool, seed: int, **options: Any) -> BatchedEnv:
    from voltrl.envs.batched.lockstep import LockstepEnvs
    from voltrl.envs.batched.pure import PureTorchEnvs

    reason = "is a batched simulator, so voltrl cannot wrap its copies or move them to other processes."
    refuse_settings(config, reason, action_repeat=1, frame_stack=1, image_size=None, obs="state", workers=0)
    simulator = Simulator.of(config, count, seed, render=render, is_training=options["is_training"])
    with ExitStack() as stack:
        stack.callback(simulator.release)
        if not (copies := simulator.separate_copies(config, count)):
            is_pure = getattr(simulator.env.unwrapped, "metadata", {}).get("is_pure_torch")
            return (PureTorchEnvs if is_pure else LockstepEnvs)(config, simulator, **options)
    return SequentialEnvs(config, len(copies), simulators=copies, seed=seed, **options)


def _require_trusted(config: EnvConfig) -> None:
    """A file may not choose an environment's paths, nor any text for a wrapper that could write or connect."""
    require_revealed([config.kwargs, config.wrappers])
    paths = [text for _, text in texts_in(config.kwargs) if re.search(r"[/\\]|^[.~]", text)]
    require_trusted_arguments(config.id, config.kwargs, paths)
    for wrapper in config.wrappers or ():
        name, arguments = str(wrapper.get("entry_point")), wrapper.get("kwargs")
        if not name.startswith("gymnasium.wrappers") or "Video" in name:  # Gymnasium's others only transform
            require_trusted_arguments(name, arguments, [text for _, text in texts_in(arguments)])


def is_gymnasium(config: EnvConfig) -> bool:
    """Whether `gymnasium.make` builds this environment."""
    if is_in_envpool(config) or suite_of(config):
        return not is_in_envpool(config)
    with explaining_failures(config):
        return not isinstance(resolve(config), type) and not is_batched(config)


def is_in_envpool(config: EnvConfig) -> bool:
    return config.id.startswith("envpool/") or is_procgen(config)


def env_spec(env: AnyEnv, *, count: int | None = None, seed: int = 0) -> Spec:
    """With a `count`, a simulator of which only one may exist stays open, for `make_envs` with that count and seed."""
    config = EnvConfig.of(env)
    check_settings(config)
    options: dict[str, Any] = {"render": False, "can_resume": False, "is_training": False, "seed": seed}
    with _build(with_tasks(config), count or 1, is_spare=True, **options) as envs:
        if count is not None:
            envs.keep_simulator()
        return envs.spec


def env_for_spec(env: AnyEnv, spec: Spec) -> EnvConfig:
    """Return the environment's settings for a model or a dataset that has this spec.

    If the spec has no action mask, as in all files from before voltrl read them, the environment's are turned off.
    """
    config = EnvConfig.of(env)
    if config.action_masks is not None or spec.has_mask or not spec.action.choices or is_procgen(config):
        return config
    if not (MASK in spec.parts or env_spec(config).has_mask):
        return config
    say_once(f"The stored spec has no action mask, so those of {config.id} are ignored, as by env.action_masks=false.")
    return replace(config, action_masks=False)
