"""Gradient Actor-Critic: inverse reinforcement learning on top of SAC."""

from voltrl.algorithms.gac.callbacks import Imitation, RewardFiles
from voltrl.algorithms.gac.data import GACDataModule
from voltrl.algorithms.gac.module import GAC
from voltrl.algorithms.gac.reward import Reward

__all__ = ["GAC", "GACDataModule", "Imitation", "Reward", "RewardFiles"]
