"""This package puts simulators behind one batched interface. It knows nothing of policies.

Its names are imported on their first use, so that a command that builds no environment starts quickly.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from voltrl.envs.factory import env_for_spec, env_spec, make_envs
    from voltrl.envs.protocol import BatchedEnv, Outcome
    from voltrl.envs.state.statistics import freeze
    from voltrl.envs.suites.defaults import action_repeat

__all__ = ["BatchedEnv", "Outcome", "action_repeat", "env_for_spec", "env_spec", "freeze", "make_envs"]

_MODULES = {
    "action_repeat": "voltrl.envs.suites.defaults",
    **dict.fromkeys(["env_for_spec", "env_spec", "make_envs"], "voltrl.envs.factory"),
    **dict.fromkeys(["BatchedEnv", "Outcome"], "voltrl.envs.protocol"),
    "freeze": "voltrl.envs.state.statistics",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
