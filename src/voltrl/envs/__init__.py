"""Simulator adapters, and acting in them."""

from voltrl.envs.evaluation import evaluate
from voltrl.envs.vector import VectorEnv

__all__ = ["VectorEnv", "evaluate"]
