"""Callbacks and loggers. They observe a run, and never change what it learns."""

from voltrl.callbacks.checkpoints import Checkpoints, stoppable
from voltrl.callbacks.evaluation import Evaluation
from voltrl.callbacks.loggers import MetricsCSV
from voltrl.callbacks.progress import Progress
from voltrl.callbacks.values import ValueStatistics
from voltrl.callbacks.video import Video, log_image, log_video
from voltrl.system.files import replacing, save_figure
from voltrl.training.loop import data_of, log_metrics

__all__ = [
    "Checkpoints",
    "Evaluation",
    "MetricsCSV",
    "Progress",
    "ValueStatistics",
    "Video",
    "data_of",
    "log_image",
    "log_metrics",
    "log_video",
    "replacing",
    "save_figure",
    "stoppable",
]
