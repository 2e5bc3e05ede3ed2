"""This file fits Lightning's loop to RL: a step is an update, and an epoch is the stretch between two evaluations."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import pytorch_lightning as pl

from voltrl.checkpoint.format import Checkpoint
from voltrl.errors import DivergedError, UserError
from voltrl.system import distributed
from voltrl.system.console import say
from voltrl.system.imports import remember_imported
from voltrl.system.memory import require_batch_fits
from voltrl.training.grouping import count_update
from voltrl.training.lightning_logs import align_lightning_logs, name_learning_rates, publish, quieten_false_alarms
from voltrl.training.metrics import Means, merge
from voltrl.training.trainer_settings import TrainerSettings

if TYPE_CHECKING:
    from voltrl.core import DataModule


def data_of(trainer: pl.Trainer) -> DataModule:
    data: Any = getattr(trainer, "datamodule", None)
    if not hasattr(data, "next_batch"):
        raise UserError("A voltrl algorithm trains on a voltrl DataModule: call trainer.fit(model, datamodule).")
    return data


def is_finished(trainer: pl.Trainer) -> bool:
    """Return whether the current update is the last of the run."""
    stops_early = trainer.should_stop and trainer.fit_loop._can_stop_early
    return stops_early or trainer.global_step == trainer.lightning_module.total_updates


def log_metrics(trainer: pl.Trainer, metrics: dict[str, float]) -> None:
    for logger in trainer.loggers:
        logger.log_metrics({"env_steps": data_of(trainer).env_steps, **metrics}, step=trainer.global_step)


class UpdateLoop(pl.Callback):
    """Counts updates, logs what was recorded, and puts a resumed loop at the right place. `Algorithm` adds it."""

    only_observes = True

    def __init__(self, model_metrics: Means, settings: TrainerSettings) -> None:
        self._means, self._settings = {"train": model_metrics}, settings
        self._latest: dict[str, float] = {}

    def setup(self, trainer: pl.Trainer, pl_module: Any, stage: str) -> None:
        quieten_false_alarms()
        self._means["collect"] = data_of(trainer).metrics
        if stage == "fit":
            remember_imported()
            pl_module.total_updates = data_of(trainer).total_updates
            if trainer.strategy.root_device.type == "cpu":
                require_batch_fits(pl_module, data_of(trainer).steps_in_batch() // trainer.num_nodes)
            if pl_module.compilation is not None:
                pl_module.compilation.decide()

    def on_fit_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        name_learning_rates(trainer, pl_module.stepper.optimizations)

    def on_train_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        pl_module.total_updates = data_of(trainer).total_updates  # again, because it can depend on the restored state
        align_lightning_logs(trainer, self._settings)
        publish(trainer, self._latest)
        if pl_module.compilation is not None:
            pl_module.compilation.start(self._settings)

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, *_: Any) -> None:
        count_update(trainer)
        # `self.log` goes by this count. Lightning also raises it when a resumed run skips a validation.
        trainer.fit_loop.epoch_loop._batches_that_stepped = trainer.global_step
        pl_module.stepper.apply_schedules()

    def on_train_epoch_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        """Any hook may have changed anything since the last epoch, so the graphs are recorded again."""
        if pl_module.is_compiled:
            pl_module.compilation.renew(verify=False)

    on_validation_end = on_train_epoch_start

    def on_train_batch_end(self, trainer: pl.Trainer, pl_module: Any, outputs: Any, *_: Any) -> None:
        data_of(trainer).after_update(outputs)
        period = trainer.log_every_n_steps  # type: ignore[attr-defined]
        is_due, is_last = period > 0 and trainer.global_step % period == 0, is_finished(trainer)
        if not (is_due or is_last or trainer.is_last_batch):
            return
        if is_last and data_of(trainer).held_out is not None:
            trainer.should_stop = True  # Lightning then validates, although the epoch may not be over
        if is_last or trainer.is_last_batch:
            if pl_module.is_compiled:
                pl_module.compilation.renew()
            data_of(trainer).share_statistics()
        means = {
            f"{prefix}/{name}": total / count
            for prefix, ranks in self._totals().items()
            for name, (total, count) in merge(ranks).items()
        }
        pl_module.stepper.require_finite_losses()
        self._latest |= means
        publish(trainer, means)
        if is_due or is_last:
            log_metrics(trainer, means)
        if is_due:  # otherwise a larger budget carries on with the same means as a run that had it from the start
            for recorded in self._means.values():
                recorded.reset()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        if pl_module.is_compiled:
            pl_module.compilation.report()
        total = data_of(trainer).total_updates
        if trainer.should_stop and trainer.global_step != total:
            reasons = [each.stopping_reason_message or "" for each in trainer.early_stopping_callbacks]
            reason = " ".join(reasons).replace("Signaling Trainer to stop.", "")
            position = f"{trainer.global_step:,}{f' of {total:,}' if total else ''}"
            say(f"Training stopped early, at update {position}. {reason}".strip())

    def teardown(self, trainer: pl.Trainer, pl_module: Any, stage: str | None = None) -> None:
        self._settings.close()

    def on_fit_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if pl_module.is_compiled and distributed.world_size() > 1:
            pl_module.compilation.release()

    def on_exception(self, trainer: pl.Trainer, pl_module: Any, exception: BaseException) -> None:
        if isinstance(exception, DivergedError) and trainer.training:  # on a GPU, an action can show it before a loss
            try:
                pl_module.stepper.require_finite_losses()
            except DivergedError as cause:
                exception.args = cause.args
        self.on_fit_end(trainer, pl_module)
        self.teardown(trainer, pl_module)

    def state_dict(self) -> dict[str, Any]:
        return {**self._totals(), "latest": self._latest}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._latest = state_dict.get("latest", {})
        for prefix, means in self._means.items():
            means.reset(state_dict[prefix][distributed.rank() :: distributed.world_size()])

    def on_load_checkpoint(self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: Checkpoint) -> None:
        """Replace Lightning's saved counters by those of a loop that stands between two updates.

        The saved ones depend on the hook that was running, and resuming from them can repeat an epoch's end or run a
        one-batch epoch. Deriving them also lets the evaluation period change.

        A run that was stopped in an evaluation goes back into that epoch, and ends it again without another update.
        """
        if trainer.state.fn != "fit":
            return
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
        checkpoint["loops"] = {"fit_loop": loop}

    def _totals(self) -> dict[str, Any]:
        return {prefix: distributed.gather(means.totals()) for prefix, means in self._means.items()}


def _end_epoch(trainer: pl.Trainer) -> None:
    count_update(trainer)
    trainer.should_stop = is_finished(trainer)
