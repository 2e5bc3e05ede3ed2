"""This file builds Gymnasium environments from their settings."""

import inspect
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pkgutil import resolve_name
from typing import Any

from voltrl.core.env_config import FROM_PYTHON, EnvConfig, EnvFromPython, is_lab_batch, is_torchrl
from voltrl.core.spec import Spec
from voltrl.envs.checks import Checks
from voltrl.envs.masks import has_mask_key
from voltrl.envs.spaces import action_space, within_bounds
from voltrl.envs.suites import robotics
from voltrl.envs.suites.defaults import action_repeat, in_actions, is_atari, registered_time_limit, suite_of
from voltrl.envs.suites.procgen_levels import is_procgen
from voltrl.errors import UserError, did_you_mean, require
from voltrl.system.console import say_once
from voltrl.system.extras import install_extra
from voltrl.system.imports import import_named, load_class

_REGISTER = "Register the environment, and set env.id=my_module:MyEnv-v0."


class IsABatchError(UserError):
    """What was built as one copy has turned out to hold a batch of them."""


def check_settings(config: EnvConfig) -> None:
    for key in () if is_procgen(config) else ("num_levels", "start_level", "difficulty"):
        require(getattr(config, key) is None, f"env.{key} is for Procgen, and not for {config.id}. Set it to null.")


def make_env(config: EnvConfig, *, render: bool = False, is_training: bool = False) -> Any:
    """Build one environment. Its wrappers are, innermost first: time limit, the user's, action repeat, and images."""
    import gymnasium

    from voltrl.envs.gym_api import with_api_checks
    from voltrl.envs.own_reward import OwnReward
    from voltrl.envs.wrappers import ActionRepeat, FrameStack, MaskAside, MaskBack

    check_settings(config)
    env = _make_simulator(config, render, is_training)
    env = with_user_wrappers(env, config, gymnasium.Wrapper)
    env = with_api_checks(env, config.id)
    env.action_space = within_bounds(env.action_space, config)
    env = env if is_training else OwnReward(env)
    if is_atari(config):  # it repeats actions and sizes its images itself
        return env if config.frame_stack == 1 else FrameStack(env, config.frame_stack or 4, config.id)
    if action_repeat(config) > 1:
        env = ActionRepeat(env, action_repeat(config))
    if not config.has_pixels and config.image_size is None and config.frame_stack in (None, 1):
        return env
    observes_mask = config.action_masks is not False and has_mask_key(env.observation_space)
    if observes_mask and action_space(env.action_space, config.id).choices:
        return MaskBack(_with_images(MaskAside(env), config))
    return _with_images(env, config)


def env_facts(env: Any, config: EnvConfig, *, is_registered: bool = True) -> Spec:
    """Return the spec of an environment from `make_env`. Gymnasium does not say which of its tasks never terminate."""
    from voltrl.envs.state.layers import layers_of

    is_registered = is_registered and env.spec is not None and not isinstance(config, EnvFromPython)
    limit = env.spec.max_episode_steps if is_registered else _time_limit(layers_of(env))
    length = limit if is_atari(config) else in_actions(limit, config)
    terminates = (suite := suite_of(config)) is None or suite.terminates
    return replace(spec_of(env, config.id), episode_length=length, terminates=terminates)


def spec_of(env: Any, name: str) -> Spec:
    return Checks(name, env.observation_space, env.action_space).spec


def resolve(config: EnvConfig) -> Any:
    """Import what the config names. Return Gymnasium's registration, a TorchRL class, or else an id to look up."""
    import gymnasium
    from gymnasium.envs.registration import EnvSpec

    require(
        not config.id.endswith(FROM_PYTHON),
        f"A script gave {config.id} as an object, so it cannot be built from its name. Set env.id to a registered one.",
    )
    module, _, name = config.id.rpartition(":")
    entry_point = config.entry_point
    if entry_point is not None:
        import_named(entry_point.partition(":")[0])  # its package may register the id
        name = config.id
    elif module and isinstance(getattr(import_named(module), name, None), type):
        entry_point = config.id
    elif module and name not in gymnasium.registry and callable(getattr(sys.modules[module], name, None)):
        raise UserError(
            f"{config.id} is a function, and env.id takes an id or a class, because a checkpoint stores it.\n"
            f'Add gymnasium.register("Task-v0", {name}) to its module, and set env.id={module}:Task-v0.'
        )
    robotics.prepare(name, entry_point)
    if name.startswith("voltrl/"):
        import_named("voltrl.envs.tasks")
    if name in gymnasium.registry or entry_point is None:
        return gymnasium.registry.get(name, name)
    module, _, attribute = entry_point.rpartition(":")
    if is_torchrl(kind := getattr(sys.modules.get(module), attribute, None)):
        return kind
    if not is_batch_class(kind):
        load_class(entry_point, gymnasium.Env, _REGISTER)
    return EnvSpec(name, entry_point)


def is_batch_class(kind: Any) -> bool:
    """Whether the class is a Gymnasium vector environment, or follows rsl_rl's `VecEnv`."""
    from gymnasium.vector import VectorEnv

    return isinstance(kind, type) and (issubclass(kind, VectorEnv) or hasattr(kind, "get_observations"))


def with_user_wrappers(env: Any, config: EnvConfig, base: type) -> Any:
    for wrapper in config.wrappers or []:
        require("entry_point" in wrapper, f"Each of env.wrappers needs an entry_point, and one is {wrapper}.")
        others = sorted(wrapper.keys() - {"entry_point", "kwargs", "name"})
        require(not others, f"{wrapper['entry_point']} in env.wrappers has {others}. Put its arguments under kwargs.")
        kind = load_class(wrapper["entry_point"], base, "Check env.wrappers.")
        try:
            env = _wrapped(env, kind, wrapper.get("kwargs") or {})
        except Exception as error:
            if not (isinstance(error, TypeError) or kind.__module__.startswith("gymnasium.")):
                raise  # a bug in the user's own wrapper keeps its traceback
            raise UserError(
                f"Cannot apply the wrapper {wrapper['entry_point']}: {error}\nCheck env.wrappers."
            ) from None
    return env


def _how_to_get(config: EnvConfig, error: Exception) -> str:
    if suite := suite_of(config):
        return f"To install it, run: {suite.install()}"
    if ".py:" in config.id:
        return f"Leave out .py, and write env.id={config.id.replace('.py:', ':')}."
    for package, extra in {"box2d": "box2d", "gymnasium_robotics": "robotics", "mujoco": "mujoco"}.items():
        if package in str(error).lower():
            return f"To install it, run: {install_extra(extra)}"
    return "Install that package. If it is your own module, put it in the working folder or on PYTHONPATH."


@contextmanager
def explaining_failures(config: EnvConfig, *, render: bool = False) -> Iterator[None]:
    """Turn the usual reasons why an environment cannot be built into messages."""
    import gymnasium

    try:
        yield
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise UserError(
            f"Cannot build {config.id}: {error}\n{_how_to_get(config, error)}\n"
            "If you train on a dataset, env.id=null goes on without evaluation."
        ) from None
    except gymnasium.error.Error as error:
        raise UserError(
            f"Unknown environment {config.id}. {error}\nSet env.id to a Gymnasium id, my_module:MyEnv-v0, "
            "dmc/walker-walk, metaworld/reach, atari/pong, procgen/coinrun or envpool/CartPole-v1."
        ) from None
    except TypeError as error:
        if render and "render_mode" in str(error):
            raise UserError(f"{config.id} takes no render_mode, so it gives no pixels and no videos.") from None
        if "inherit from the gymnasium.Env" in str(error) or "gym.Env" in str(error):
            fix = "If it is a batch, give the function that makes it an argument named num_envs."
            raise UserError(f"{config.id} must be a subclass of gymnasium.Env. {error}\n{fix}") from None
        if not config.kwargs:
            raise
        cause = str(error).partition(" was raised from")[0]  # Gymnasium goes on to list every argument, ours too
        raise UserError(f"{config.id} does not take env.kwargs={config.kwargs}: {cause}.{_closest(config)}") from None


def _closest(config: EnvConfig) -> str:
    """Offer the constructor's argument that is closest to a misspelt one."""
    import gymnasium

    source = suite_of(config) or gymnasium.registry.get(config.id.rpartition(":")[2])
    if (entry_point := getattr(source, "entry_point", None)) is None:
        return ""
    known = inspect.signature(resolve_name(entry_point) if isinstance(entry_point, str) else entry_point).parameters
    return "".join(did_you_mean(key, known, cutoff=0.35) for key in config.kwargs if key not in known)


def _make_simulator(config: EnvConfig, render: bool, is_training: bool) -> Any:
    import gymnasium

    if isinstance(config, EnvFromPython):
        env = config.make()
        return _from_torchrl(env, config, is_training) if is_torchrl(type(env)) else env
    render = render or (config.has_pixels and not is_atari(config))
    kwargs, limit = {**config.kwargs, **({"render_mode": "rgb_array"} if render else {})}, config.max_episode_steps
    with explaining_failures(config, render=render):
        if (suite := suite_of(config)) is None:
            target = resolve(config)
        else:
            if config.entry_point not in (None, suite.entry_point):
                say_once(f"Warning: env.entry_point has no effect, because voltrl builds {config.id} itself.")
            name = {"name": config.id.partition("/")[2]}
            target = gymnasium.envs.registration.EnvSpec(config.id, suite.entry_point, kwargs=name)
            kwargs = {**suite.for_video, **kwargs} if render and not config.has_pixels else kwargs
            limit = limit or suite.time_limit_of(config.id)
        if is_atari(config):
            kwargs, limit = kwargs | _atari_settings(config, is_training), registered_time_limit(config)
        if isinstance(target, type):
            return _from_torchrl(target(**config.kwargs), config, is_training)
        with _without_deprecations(target):
            env = gymnasium.make(target, max_episode_steps=limit, disable_env_checker=True, **kwargs)
    if is_lab_batch(env):
        env.close()
        raise IsABatchError(f"{config.id} is a batch of copies, and only a single environment will do here.")
    return env


def _with_images(env: Any, config: EnvConfig) -> Any:
    from voltrl.envs.wrappers import FrameStack, Pixels, with_image_size

    if config.has_pixels:
        return Pixels(env, config.image_size or 64, config.frame_stack or 1, with_state=config.obs == "both")
    if config.image_size is not None:
        env = with_image_size(env, config.image_size, config.id)
    return FrameStack(env, config.frame_stack, config.id) if config.frame_stack not in (None, 1) else env


def _atari_settings(config: EnvConfig, is_training: bool) -> dict[str, Any]:
    require(config.obs in (None, "pixels"), f"{config.id} gives only its screen. Set env.obs=null.")
    ours = {"action_repeat": action_repeat(config), "image_size": config.image_size or 84, "is_training": is_training}
    for key in ours.keys() & config.kwargs.keys():
        fix = "voltrl sets it" if key == "is_training" else f"Set env.{key} instead"
        raise UserError(f"{config.id} does not take env.kwargs.{key}. {fix}.")
    return ours


def _from_torchrl(env: Any, config: EnvConfig, is_training: bool) -> Any:
    from gymnasium.wrappers import TimeLimit

    from voltrl.envs.torch_rl import TorchRLEnv

    adapted = TorchRLEnv(env, config, is_training)
    limit = min(filter(None, (config.max_episode_steps, adapted.time_limit)), default=None)
    return adapted if limit is None else TimeLimit(adapted, limit)


def _wrapped(env: Any, kind: type, kwargs: dict[str, Any]) -> Any:
    """YAML has no tuples. A list becomes one if its argument is annotated as one, or if the wrapper refuses a list."""
    tuples = {key: _as_tuple(value) for key, value in kwargs.items() if isinstance(value, list)}
    hints = {name: str(each.annotation).lower() for name, each in inspect.signature(kind).parameters.items()}
    annotated = {key: tuples[key] for key in tuples if "tuple" in hints.get(key, "") and "list" not in hints[key]}
    try:
        return kind(env, **kwargs | annotated)
    except (TypeError, ValueError, AssertionError):
        if annotated.keys() == tuples.keys():
            raise
    return kind(env, **kwargs | tuples)


def _as_tuple(value: Any) -> Any:
    return tuple(map(_as_tuple, value)) if isinstance(value, list) else value


def _time_limit(layers: list[Any]) -> int | None:
    """An environment that was not registered has no spec, but its `TimeLimit` wrapper knows the limit."""
    return next((layer._max_episode_steps for layer in layers if hasattr(layer, "_max_episode_steps")), None)


@contextmanager
def _without_deprecations(registration: Any) -> Iterator[None]:
    """Hide the deprecation warnings that Gymnasium and MuJoCo give for each copy of a v4 task. D4RL's data needs v4."""
    with warnings.catch_warnings(), ExitStack() as restore:
        warnings.filterwarnings("ignore", ".*is out of date")
        if str(getattr(registration, "entry_point", "")).startswith("gymnasium.envs.mujoco"):
            import mujoco

            restore.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
            mujoco.set_mju_user_warning(
                lambda text: None if "deprecated" in text else warnings.warn(text, stacklevel=1)
            )
        yield
