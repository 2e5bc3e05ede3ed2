"""This file checks that `reset` and `step` follow Gymnasium's API, before a wrapper stumbles over what they return."""

import inspect
from typing import Any

import gymnasium
import numpy as np

from voltrl.envs.arrays import as_array, as_flags, describe
from voltrl.errors import UserError

_API = (
    "reset(self, *, seed=None, options=None) must return (observation, info), and step(self, action) must return "
    "(observation, reward, terminated, truncated, info).\n"
    "See https://gymnasium.farama.org/introduction/migration_guide/ if the code was written for the older Gym."
)
_NUMBERS, _FLAGS, _SEQUENCES = (float, int, np.floating, np.integer), (bool, np.bool_), (tuple, list)
_CHANGE_NOTHING = ("TimeLimit", "OrderEnforcing", "PassiveEnvChecker")


def with_api_checks(env: gymnasium.Env, name: str) -> gymnasium.Env:
    """Check what each layer of `env` returns to us, or to one of Gymnasium's wrappers.

    Nothing is put directly under a user's wrapper, which may be there to translate an older API.
    """
    layer = top = _CheckedApi(env, name)
    while isinstance(layer, gymnasium.Wrapper):
        inner = layer.env
        if type(layer).__module__.startswith("gymnasium.") and type(inner).__name__ not in _CHANGE_NOTHING:
            layer.env = _CheckedApi(inner, name)
        layer = inner  # type: ignore[assignment]
    return env if type(env).__name__ in _CHANGE_NOTHING else top


def reset_result(name: str, env: Any, **arguments: Any) -> tuple[Any, dict[str, Any]]:
    """Reset an environment or a vector environment, and return its observation and info."""
    try:
        result = env.reset(**arguments)
    except TypeError:
        try:
            inspect.signature(env.reset).bind(**arguments)
        except TypeError:
            raise UserError(f"{name} has reset{inspect.signature(env.reset)}.\n{_API}") from None
        raise
    if not (isinstance(result, _SEQUENCES) and len(result) == 2 and isinstance(result[1], dict | None)):
        raise UserError(f"{name} returned {describe(result)} from reset().\n{_API}")
    return result[0], result[1] or {}


def step_result(name: str, result: Any) -> tuple[Any, Any, Any, Any, dict[str, Any]]:
    if not (isinstance(result, _SEQUENCES) and len(result) == 5):
        came = f"{len(result)} values" if isinstance(result, _SEQUENCES) else describe(result)
        raise UserError(f"{name} returned {came} from step().\n{_API}")
    return result if isinstance(result[4], dict) else (*result[:4], {})  # type: ignore[return-value]


class _CheckedApi(gymnasium.Wrapper):
    """Passes on a reward that is one number, and flags that are booleans."""

    def __init__(self, env: gymnasium.Env, name: str) -> None:
        super().__init__(env)
        self._name = name

    @property
    def spec(self) -> Any:  # type: ignore[override]
        """A dataset records the wrappers that are in the spec, and this one is not a part of the task."""
        return self.env.spec

    def reset(self, **kwargs: Any) -> tuple[Any, dict[str, Any]]:  # Gymnasium's checker looks for that name
        return reset_result(self._name, self.env, **kwargs)

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = step_result(self._name, self.env.step(action))
        if not isinstance(reward, _NUMBERS):
            reward = float(as_array(self._name, "reward", reward, ()))
        if not (isinstance(terminated, _FLAGS) and isinstance(truncated, _FLAGS)):
            terminated = bool(as_flags(self._name, "terminated", terminated))
            truncated = bool(as_flags(self._name, "truncated", truncated))
        return observation, reward, terminated, truncated, info
