"""Datasets, replay, and the DataModules that algorithms build on."""

from voltrl.core.record import Window
from voltrl.data.buffers.episode_sampler import EpisodeSampler
from voltrl.data.buffers.replay import Replay, Rows
from voltrl.data.collector import Collector
from voltrl.data.generated import generating_policy
from voltrl.data.mixed import MixedDataModule
from voltrl.data.off_policy import ReplayDataModule
from voltrl.data.offline import AUTO, OfflineDataModule
from voltrl.data.on_policy import RolloutDataModule
from voltrl.data.replay_options import FOR_SINGLE_STEPS
from voltrl.datasets.episodes import Episodes
from voltrl.datasets.pipeline import Dataset
from voltrl.datasets.selection import select_episodes

__all__ = [
    "AUTO",
    "FOR_SINGLE_STEPS",
    "Collector",
    "Dataset",
    "EpisodeSampler",
    "Episodes",
    "MixedDataModule",
    "OfflineDataModule",
    "Replay",
    "ReplayDataModule",
    "RolloutDataModule",
    "Rows",
    "Window",
    "generating_policy",
    "select_episodes",
]
