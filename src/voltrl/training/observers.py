"""A callback may change anything about a run, unless its class declares `only_observes = True`."""

from typing import Any

from pytorch_lightning import callbacks

_OF_LIGHTNING: set[type] = {callbacks.DeviceStatsMonitor, callbacks.LearningRateMonitor, callbacks.ThroughputMonitor}
_OF_LIGHTNING |= {callbacks.ModelCheckpoint, callbacks.OnExceptionCheckpoint, callbacks.ModelSummary}
_OF_LIGHTNING |= {callbacks.RichModelSummary, callbacks.TQDMProgressBar, callbacks.RichProgressBar}
_AT_EACH_UPDATE = ["on_train_batch_start", "on_train_batch_end", "next_batch", "after_update"]
_AT_EACH_UPDATE += ["on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"]


def only_observes(kind: type) -> bool:
    """The declaration is not inherited, because a subclass of an observer may act."""
    return vars(kind).get("only_observes", kind in _OF_LIGHTNING)


def acting_at_each_update(trainer: Any) -> list[str]:
    """Name the hooks that run between any two updates, and are not known to only observe."""
    names = []
    for owner in (*trainer.callbacks, trainer.lightning_module, trainer.datamodule):
        ours = () if isinstance(owner, callbacks.Callback) else ("voltrl.",)
        for hook in [] if only_observes(type(owner)) else _AT_EACH_UPDATE:
            definer = next((kind for kind in type(owner).__mro__ if hook in vars(kind)), None)
            is_known = definer is None or only_observes(definer)
            is_known = is_known or definer.__module__.startswith(("pytorch_lightning.", *ours))
            if hook in vars(owner) or not is_known:
                names.append(f"{type(owner).__name__}.{hook}")
    return names
