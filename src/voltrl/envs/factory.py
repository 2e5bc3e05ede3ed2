"""`make_envs` chooses the implementation of `BatchedEnv` that an environment needs, and settles its spec."""

import re
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from voltrl.core import EnvConfig, Spec
from voltrl.core.env_config import AnyEnv
from voltrl.core.spec import MASK
from voltrl.envs.batched.pools import envpool_task
from voltrl.envs.batched.procgen import procgen_game
from voltrl.envs.batched.vector import native_batch
from voltrl.envs.gym import check_settings, explaining_failures, resolve
from voltrl.envs.probing import may_have_masks, settle_masks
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
    """Make `count` copies. A batched simulator whose size is fixed may have another number, so ask `len`.

    Args:
        render: Prepares the copies for `draw`. They then stay in this process.
        can_resume: Keeps the actions that `state_dict` needs.
        is_training: Otherwise the rewards and the episodes are the simulator's own, whatever shapes them in training.
        seed: Decides what a constructor draws from the global generators.
    """
    config = with_tasks(EnvConfig.of(env))
    options: dict[str, Any] = {"render": render, "can_resume": can_resume, "is_training": is_training, "seed": seed}
    with ExitStack() as on_failure:
        envs = on_failure.enter_context(_build(config, count, **options))
        envs.made_with = options
        settle_masks(envs, lambda: _build(replace(config, workers=None), 1, **options | {"render": False}))
        on_failure.pop_all()
    return envs


def _build(config: EnvConfig, count: int, *, render: bool, **options: Any) -> BatchedEnv:
    check_settings(config)
    for task in tasks_of(config) or [config]:
        _require_trusted(task)
    if is_procgen(config):
        return procgen_game(config, count, can_resume=options["can_resume"])
    if is_in_envpool(config):
        return envpool_task(config, count, can_resume=options["can_resume"], is_training=options["is_training"])
    if (batch := native_batch(config, count, render=render, **options)) is not None:
        return batch
    if config.workers and not render:
        from voltrl.envs.workers import WorkerEnvs

        return WorkerEnvs(config, count, env_spec(config), **options)
    return SequentialEnvs(config, count, render=render, **options)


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
        target = resolve(config)
    return not isinstance(target, type) and getattr(target, "entry_point", "") is not None


def is_in_envpool(config: EnvConfig) -> bool:
    return config.id.startswith("envpool/") or is_procgen(config)


def env_spec(env: AnyEnv) -> Spec:
    config = EnvConfig.of(env)
    check_settings(config)
    config = with_tasks(replace(config, workers=None))
    with _build(config, 1, render=False, can_resume=False, is_training=False, seed=0) as envs:
        settle_masks(envs, None)
        return envs.spec


def env_for_spec(env: AnyEnv, spec: Spec) -> EnvConfig:
    """Return the environment's settings for a model or a dataset that has this spec.

    If the spec has no action mask, as in all files from before voltrl read them, the environment's are turned off.
    """
    config = EnvConfig.of(env)
    if config.action_masks is not None or spec.has_mask or not spec.action.choices or not may_have_masks(config):
        return config
    if not (MASK in spec.parts or env_spec(config).has_mask):
        return config
    say_once(f"The stored spec has no action mask, so those of {config.id} are ignored, as by env.action_masks=false.")
    return replace(config, action_masks=False)
