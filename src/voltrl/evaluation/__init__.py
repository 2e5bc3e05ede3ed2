"""This package measures and films a policy."""

from voltrl.evaluation.filming import film, write_mp4
from voltrl.evaluation.playing import EpisodeResult, evaluate

__all__ = ["EpisodeResult", "evaluate", "film", "write_mp4"]
