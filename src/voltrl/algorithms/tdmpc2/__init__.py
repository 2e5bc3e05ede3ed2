"""TD-MPC2: a latent world model, and planning in it."""

from voltrl.algorithms.tdmpc2.data import TDMPC2DataModule, TDMPC2OfflineDataModule
from voltrl.algorithms.tdmpc2.module import TDMPC2

__all__ = ["TDMPC2", "TDMPC2DataModule", "TDMPC2OfflineDataModule"]
