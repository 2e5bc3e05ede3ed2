"""Building Gymnasium environments, and reading their spaces."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from voltrl.core.spec import Box, Discrete, EnvConfig, Spec
from voltrl.errors import UserError, require, require_positive


def make_env(config: EnvConfig) -> Any:
    import gymnasium

    require_positive(max_episode_steps=config.max_episode_steps)
    try:
        with _without_deprecations(gymnasium.registry.get(config.id)):
            return gymnasium.make(
                config.id, max_episode_steps=config.max_episode_steps, disable_env_checker=True, **config.kwargs
            )
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise UserError(
            f"Cannot build {config.id}: {error}\n"
            'Simulators are extras (pip install ".[mujoco]"), and a module of your own must be on PYTHONPATH.'
        ) from None
    except gymnasium.error.Error as error:
        raise UserError(
            f"Unknown environment {config.id}. {error}\nSet env.id to a Gymnasium id, or to my_module:MyEnv-v0."
        ) from None
    except TypeError as error:
        if not config.kwargs:
            raise
        raise UserError(f"{config.id} does not take env.kwargs={config.kwargs}: {error}") from None


@contextmanager
def _without_deprecations(registration: Any) -> Iterator[None]:
    """D4RL's data needs the v4 tasks, which Gymnasium and MuJoCo would each call old, for every copy."""
    with warnings.catch_warnings(), ExitStack() as restore:
        warnings.filterwarnings("ignore", ".*is out of date")
        if str(getattr(registration, "entry_point", "")).startswith("gymnasium.envs.mujoco"):
            import mujoco

            restore.callback(mujoco.set_mju_user_warning, mujoco.get_mju_user_warning())
            mujoco.set_mju_user_warning(
                lambda text: None if "deprecated" in text else warnings.warn(text, stacklevel=1)
            )
        yield


def spec_of(env: Any, name: str) -> Spec:
    return Spec(_observation_space(env.observation_space, name), _action_space(env.action_space, name))


def _observation_space(space: Any, name: str) -> Any:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: _observation_space(part, name) for key, part in sorted(space.items())}
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    require(
        isinstance(space, spaces.Box),
        f"{name} observes a {type(space).__name__} space, and voltrl takes Box, Discrete and Dict.\n"
        "Register the environment wrapped in gymnasium.wrappers.FlattenObservation.",
    )
    return Box(tuple(map(int, space.shape)), "uint8" if space.dtype == np.uint8 else "float32")


def _action_space(space: Any, name: str) -> Box | Discrete:
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    require(
        isinstance(space, spaces.Box) and space.is_bounded() and np.issubdtype(space.dtype, np.floating),
        f"{name} acts in {space}, and voltrl takes Discrete or a float Box with finite bounds.\n"
        "Register the environment wrapped in gymnasium.wrappers.TransformAction.",
    )
    low, high = (tuple(bound.ravel().tolist()) for bound in (space.low, space.high))
    return Box(tuple(map(int, space.shape)), low=low, high=high)
