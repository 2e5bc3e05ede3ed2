"""Fits Lightning's loop to RL: a step is an update, an epoch is the stretch between evaluations."""

import math
import warnings
from functools import partial
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins import Precision
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.utilities.model_helpers import is_overridden

from voltrl.core import distributed
from voltrl.core.checkpoint import Checkpoint
from voltrl.core.compiling import release_graphs
from voltrl.core.datamodule import DataModule
from voltrl.core.memory import require_batch_fits
from voltrl.core.metrics import Means, merge
from voltrl.errors import DivergedError, UserError


def data_of(trainer: pl.Trainer) -> DataModule:
    data = getattr(trainer, "datamodule", None)
    if not isinstance(data, DataModule):
        raise UserError("A voltrl algorithm trains on a voltrl DataModule: call trainer.fit(model, datamodule).")
    return data


def is_finished(trainer: pl.Trainer) -> bool:
    """Whether the current update is the last of the run."""
    return trainer.should_stop or trainer.global_step == data_of(trainer).total_updates


def log_metrics(trainer: pl.Trainer, metrics: dict[str, float]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({"env_steps": data_of(trainer).env_steps, **metrics}, step=trainer.global_step)


def needs_lightning(model: Any) -> bool:
    """Whether Lightning has any work in a backward pass or an optimiser's step: devices, precision, or a hook.

    With none, going through it would only call empty hooks, which takes a tenth of a small update.
    """
    trainer, hooks = model.trainer, ("on_before_backward", "on_after_backward")
    return (
        (type(trainer.strategy), type(trainer.precision_plugin)) != (SingleDeviceStrategy, Precision)
        or any(is_overridden(hook, model) for hook in (*hooks, "backward", "manual_backward"))
        or any(is_overridden(hook, each) for each in trainer.callbacks for hook in (*hooks, "on_before_optimizer_step"))
    )


def require_finite(name: str, loss: float, model: pl.LightningModule) -> None:
    if not math.isfinite(loss):
        raise DivergedError(f"The {name} loss is {loss} at update {model.global_step}.")


def require_finite_losses(model: Any) -> None:
    """Check all losses since the last row of metrics. On a GPU this is their only check, as it waits for the device."""
    totals = model.metrics.totals()
    for name in model._optimizations:
        require_finite(name, totals.get(f"{name}_loss", (0, 0))[0], model)


class UpdateLoop(pl.Callback):
    """Counts updates, logs what was recorded, and puts a resumed loop at the right place. `Algorithm` adds it."""

    def __init__(self, model_metrics: Means) -> None:
        self._means = {"train": model_metrics}

    def setup(self, trainer: pl.Trainer, pl_module: Any, stage: str) -> None:
        warnings.filterwarnings("ignore", r"Found \d+ module\(s\) in eval mode")  # target networks are meant to be
        self._means["collect"] = data_of(trainer).metrics
        pl_module.total_updates = data_of(trainer).total_updates
        if trainer.strategy.root_device.type == "cpu":
            require_batch_fits(pl_module, data_of(trainer).steps_in_batch() // trainer.num_nodes)

    def on_train_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        pl_module.total_updates = data_of(trainer).total_updates  # again, as it can depend on the restored state

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, *_: Any) -> None:
        _count_update(trainer)
        if pl_module.is_compiled:
            torch.compiler.cudagraph_mark_step_begin()  # the last update's outputs may now be overwritten

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        data_of(trainer).after_update(outputs)
        period = trainer.log_every_n_steps  # type: ignore[attr-defined]
        due = period > 0 and trainer.global_step % period == 0
        if not due and not is_finished(trainer):
            return
        logged = {
            f"{prefix}/{name}": total / count
            for prefix, ranks in self.state_dict().items()
            for name, (total, count) in merge(ranks).items()
        }
        require_finite_losses(pl_module)
        log_metrics(trainer, logged)
        if due:  # otherwise a larger budget carries on with the same means as a run that had it from the start
            for means in self._means.values():
                means.reset()

    def on_fit_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if pl_module.is_compiled and distributed.world_size() > 1:
            release_graphs()

    def on_exception(self, trainer: pl.Trainer, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, DivergedError):  # on a GPU, an action or a weight can show it before the loss does
            try:
                require_finite_losses(pl_module)
            except DivergedError as cause:
                exception.args = cause.args
        self.on_fit_end(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {prefix: distributed.gather(means.totals()) for prefix, means in self._means.items()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for prefix, ranks in state_dict.items():
            self._means[prefix].reset(ranks[distributed.rank() :: distributed.world_size()])

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Checkpoint) -> None:
        """Replace Lightning's saved counters by those of a loop that stands between two updates.

        The saved ones depend on the hook that was running, and resuming from them can repeat an epoch's end or run a
        one-batch epoch. Deriving them also lets the evaluation period change.

        A run that was stopped in an evaluation goes back into that epoch, and ends it again without another update.
        """
        data, updates = data_of(trainer), checkpoint["global_step"]
        ends_epoch = updates % data.eval_every == 0 or updates == data.total_updates
        if checkpoint.get("run", {}).get("owes_evaluation") and ends_epoch:
            updates, data.instead_of_batch = updates - 1, partial(_end_epoch, trainer)
        epochs, position = divmod(updates, data.eval_every)
        loop = trainer.fit_loop.state_dict()
        for name, total, current in (
            ("epoch_progress", epochs, epochs),
            ("epoch_loop.batch_progress", updates, position),
            ("epoch_loop.manual_optimization.optim_step_progress", updates, position),
        ):
            loop[name]["total"] = dict.fromkeys(loop[name]["total"], total)
            loop[name]["current"] = dict.fromkeys(loop[name]["current"], current)
        if position:  # Lightning keeps the position only in an epoch that it sees as begun
            for counters in loop["epoch_progress"].values():
                counters.update(ready=epochs + 1, started=epochs + 1)
        loop["epoch_loop.state_dict"]["_batches_that_stepped"] = checkpoint["global_step"]
        checkpoint["loops"] = {"fit_loop": loop}


def _count_update(trainer: pl.Trainer) -> None:
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()


def _end_epoch(trainer: pl.Trainer) -> None:
    _count_update(trainer)
    trainer.should_stop = is_finished(trainer)
