"""Dreamer has a recurrent world model, and an actor and a critic that learn in its imagination."""

from voltrl.algorithms.dreamer.base import Filtered
from voltrl.algorithms.dreamer.callbacks import Dreams
from voltrl.algorithms.dreamer.data import DreamerDataModule
from voltrl.algorithms.dreamer.offline import DreamerOfflineDataModule
from voltrl.algorithms.dreamer.v1 import DreamerV1, V1Parts
from voltrl.algorithms.dreamer.v3 import DreamerV3, V3Parts

__all__ = [
    "DreamerDataModule",
    "DreamerOfflineDataModule",
    "DreamerV1",
    "DreamerV3",
    "Dreams",
    "Filtered",
    "V1Parts",
    "V3Parts",
]
