"""PPO, and the methods that change how its critic is trained: DAAC, PPG, DCPG and DDCPG."""

from voltrl.algorithms.dcpg.base import PolicyGradient
from voltrl.algorithms.dcpg.callbacks import ValueStatistics
from voltrl.algorithms.dcpg.module import DAAC, DCPG, DDCPG, PPG, PPO

__all__ = ["DAAC", "DCPG", "DDCPG", "PPG", "PPO", "PolicyGradient", "ValueStatistics"]
