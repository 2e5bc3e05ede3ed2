"""Soft Actor-Critic."""

from voltrl.algorithms.sac.module import SAC, SACDataModule

__all__ = ["SAC", "SACDataModule"]
