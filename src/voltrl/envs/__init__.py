"""This package puts simulators behind one batched interface. It knows nothing of policies."""

from voltrl.envs.factory import env_for_spec, env_spec, make_envs
from voltrl.envs.protocol import BatchedEnv, Outcome
from voltrl.envs.state.statistics import freeze

__all__ = ["BatchedEnv", "Outcome", "env_for_spec", "env_spec", "freeze", "make_envs"]
