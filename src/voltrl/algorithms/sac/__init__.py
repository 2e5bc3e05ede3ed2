"""Soft Actor-Critic."""

from voltrl.algorithms.sac.data import SACDataModule
from voltrl.algorithms.sac.module import SAC

__all__ = ["SAC", "SACDataModule"]
