"""Lightning's loop calls about twenty hooks around each batch, and that takes as long as a small compiled update.

Where most of them would do nothing, this file has the loop call only the others.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import pytorch_lightning as pl
from pytorch_lightning.loops.optimization.manual import ManualResult
from pytorch_lightning.plugins import Precision
from pytorch_lightning.profilers import PassThroughProfiler
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.utilities.model_helpers import is_overridden

from voltrl.system.temporary import setting


def shorten_loop(trainer: Any, undo: ExitStack) -> None:
    """This does nothing unless the run is in float32 on one CPU, with no profiler and no hook that changes a batch."""
    kinds = type(trainer.strategy), type(trainer.precision_plugin), type(trainer.profiler)
    model, data = trainer.lightning_module, trainer.datamodule
    transfers = ("on_before_batch_transfer", "on_after_batch_transfer")
    if (
        kinds == (SingleDeviceStrategy, Precision, PassThroughProfiler)
        and model.device.type == "cpu"
        and data.transfer_batch_to_device.__qualname__ == "DataModule.transfer_batch_to_device"
        and not any(is_overridden(hook, each) for hook in transfers for each in (model, data))
        and not any(is_overridden(hook, model) for hook in ("transfer_batch_to_device", "on_train_batch_start"))
        and not trainer.lr_scheduler_configs
        and not trainer.enable_validation
    ):
        loop = _ShortLoop(trainer)
        undo.enter_context(setting(trainer.fit_loop.epoch_loop, advance=loop.advance, on_advance_end=loop.end))


class _ShortLoop:
    """Keeps the counters, the order of the hooks and `self.log` as Lightning's `_TrainingEpochLoop` has them."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._loop, self._model = trainer, trainer.fit_loop.epoch_loop, trainer.lightning_module
        self._whole_end = self._loop.on_advance_end
        self._takes_index = len(self._loop._build_kwargs({}, None, 0)) > 1
        self._at_start, self._at_end = (self._hooks(f"on_train_batch_{when}") for when in ("start", "end"))
        self._at_end += [self._model.on_train_batch_end] * is_overridden("on_train_batch_end", self._model)

    def advance(self, fetcher: Any) -> None:
        progress, logs, attributes = self._loop.batch_progress, self._trainer._logger_connector, vars(self._model)
        batch, index = next(fetcher)[0], self._loop.batch_idx + 1
        progress.is_last_batch = fetcher.done
        progress.increment_ready()
        logs.on_batch_start(batch)
        attributes["_current_fx_name"] = "on_train_batch_start"  # `self.log` asks which hook it is called from
        for hook in self._at_start:
            hook(batch, index)
        progress.increment_started()
        attributes["_current_fx_name"] = "training_step"
        output = self._model.training_step(batch, index) if self._takes_index else self._model.training_step(batch)
        output = {} if output is None else ManualResult.from_training_step_output(output).asdict()
        progress.increment_processed()
        attributes["_current_fx_name"] = "on_train_batch_end"
        for hook in self._at_end:
            hook(output, batch, index)
        attributes["_current_fx_name"] = None
        progress.increment_completed()
        if self._loop._results:
            logs.on_batch_end()
            logs.update_train_step_metrics()

    def end(self, fetcher: Any) -> None:
        if self._trainer.should_stop or self._trainer.received_sigterm:
            self._whole_end(fetcher)
        else:
            self._loop._batches_that_stepped += 1

    def _hooks(self, name: str) -> list[Callable[..., Any]]:
        hooks = [getattr(callback, name) for callback in self._trainer.callbacks]
        used = [hook for hook in hooks if getattr(hook, "__func__", None) is not getattr(pl.Callback, name)]
        return [partial(hook, self._trainer, self._model) for hook in used]
