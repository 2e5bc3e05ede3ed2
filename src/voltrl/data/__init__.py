"""Datasets, replay, and the DataModules that algorithms build on."""

from voltrl.data.episodes import Episodes
from voltrl.data.mixed import MixedDataModule
from voltrl.data.offline import OfflineDataModule
from voltrl.data.online import ReplayDataModule
from voltrl.data.rollouts.module import RolloutDataModule
from voltrl.data.sampler import Window

__all__ = ["Episodes", "MixedDataModule", "OfflineDataModule", "ReplayDataModule", "RolloutDataModule", "Window"]
