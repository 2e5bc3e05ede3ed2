"""Lightning's own logging and monitoring count batches and optimisers. This file makes them follow our updates."""

import warnings
from collections.abc import Mapping
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import torch
from pytorch_lightning.callbacks import LearningRateMonitor
from pytorch_lightning.trainer.connectors.logger_connector.logger_connector import _LoggerConnector
from pytorch_lightning.utilities.types import LRSchedulerConfig

from voltrl.training.optimizers import Optimization

_FALSE_ALARMS = (
    r"Found \d+ module\(s\) in eval mode",  # target networks are meant to be
    r"The number of training batches .* is smaller than the logging interval",  # rows go on across epochs
    r".*LeafSpec.*is deprecated",  # Lightning's own use of torch
)


def quieten_false_alarms() -> None:
    for message in _FALSE_ALARMS:
        warnings.filterwarnings("ignore", message)


def publish(trainer: Any, metrics: Mapping[str, float]) -> None:
    """Show metrics to the callbacks that monitor one, such as `EarlyStopping`."""
    trainer.callback_metrics.update({name: torch.tensor(value) for name, value in metrics.items()})


class _CountingFromOne(_LoggerConnector):
    @property
    def should_update_logs(self) -> bool:
        trainer: Any = self.trainer
        if not (trainer.training and (period := trainer.log_every_n_steps)):
            return super().should_update_logs
        update = trainer.fit_loop.epoch_loop._batches_that_stepped
        return update % period == 0 or trainer.should_stop or update == trainer.lightning_module.total_updates


def align_lightning_logs(trainer: Any, undo: ExitStack) -> None:
    """Put `self.log` on the rows of `self.record`. Lightning would log the hundredth update as step 99."""
    for logger in trainer.loggers:
        if "resume_after" in vars(logger):  # `MetricsCSV` keeps the rows up to there
            logger.resume_after = max(logger.resume_after, trainer.global_step)
    loop, connector = trainer.fit_loop.epoch_loop, trainer._logger_connector
    undo.callback(setattr, connector, "__class__", type(connector))
    undo.callback(lambda: setattr(loop, "_batches_that_stepped", trainer.global_step))
    connector.__class__, loop._batches_that_stepped = _CountingFromOne, trainer.global_step + 1


def count_unseen_batch(trainer: Any) -> None:
    trainer.fit_loop.epoch_loop._batches_that_stepped += 1


def name_learning_rates(trainer: Any, optimizations: Mapping[str, Optimization]) -> None:
    """`LearningRateMonitor` takes names only from schedulers, so each optimiser gets one that does nothing."""
    if any(isinstance(callback, LearningRateMonitor) for callback in trainer.callbacks):
        for name, optimization in optimizations.items():
            idle: Any = SimpleNamespace(optimizer=optimization.optimizer, state_dict=dict, load_state_dict=dict)
            trainer.lr_scheduler_configs.append(LRSchedulerConfig(idle, f"lr-{name}", interval="step"))
