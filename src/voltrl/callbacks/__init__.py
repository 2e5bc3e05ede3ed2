"""Callbacks and loggers. They observe a run, and never change what it learns."""

from voltrl.callbacks.checkpoints import Checkpoints
from voltrl.callbacks.evaluation import Evaluation
from voltrl.callbacks.loggers import MetricsCSV
from voltrl.callbacks.progress import Progress
from voltrl.callbacks.video import Video

__all__ = ["Checkpoints", "Evaluation", "MetricsCSV", "Progress", "Video"]
