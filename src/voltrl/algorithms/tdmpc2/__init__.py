"""TD-MPC2: a latent world model, and planning in it."""

from voltrl.algorithms.tdmpc2.data import TDMPC2DataModule, TDMPC2OfflineDataModule
from voltrl.algorithms.tdmpc2.module import TDMPC2
from voltrl.algorithms.tdmpc2.networks import PriorSample, Sizes, WorldModel
from voltrl.algorithms.tdmpc2.planner import Plan, Planner, TDMPC2Policy

__all__ = [
    "TDMPC2",
    "Plan",
    "Planner",
    "PriorSample",
    "Sizes",
    "TDMPC2DataModule",
    "TDMPC2OfflineDataModule",
    "TDMPC2Policy",
    "WorldModel",
]
