"""A callback may change anything about a run, unless its class declares `only_observes = True`."""

from pytorch_lightning import callbacks

_OF_LIGHTNING: set[type] = {callbacks.DeviceStatsMonitor, callbacks.LearningRateMonitor, callbacks.ThroughputMonitor}
_OF_LIGHTNING |= {callbacks.ModelCheckpoint, callbacks.OnExceptionCheckpoint, callbacks.ModelSummary}
_OF_LIGHTNING |= {callbacks.RichModelSummary, callbacks.TQDMProgressBar, callbacks.RichProgressBar}
_BUNDLED = {"Checkpoints", "Evaluation", "Progress", "Video", "Dreams", "Imitation", "RewardFiles", "ValueStatistics"}


def only_observes(kind: type) -> bool:
    """The declaration is not inherited, because a subclass of an observer may act."""
    is_bundled = kind.__module__.startswith("voltrl.") and kind.__name__ in _BUNDLED
    return vars(kind).get("only_observes", is_bundled or kind in _OF_LIGHTNING)
