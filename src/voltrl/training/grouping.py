"""Lightning's loop takes as long as a small compiled update. Where nobody can tell, one of its batches makes several.

A group ends at each update that is logged or ends an epoch. How the updates are grouped has no effect on the results.
"""

import time
from collections.abc import Callable
from typing import Any

from voltrl.training.lightning_logs import count_unseen_batch

GROUP_SECONDS = 0.05
"""A signal waits for so long, and for one more update."""

_AROUND_A_BATCH = (
    *("train_dataloader", "on_train_batch_start", "on_train_batch_end"),
    *("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"),
)
_CAN_SKIP_UPDATES = {"Callback", "ModelHooks", "DataHooks", "DataModule", "UpdateLoop", "Checkpoints", "Progress"}


def can_group(trainer: Any) -> bool:
    """Return whether all hooks around a batch are either empty, or ours and content with some of the updates."""
    model = trainer.lightning_module
    owners = (model, trainer.datamodule, *trainer.callbacks)
    hooks = [getattr(owner, name) for owner in owners for name in _AROUND_A_BATCH if hasattr(owner, name)]
    validates_within = trainer.enable_validation and trainer.val_check_batch != trainer.num_training_batches
    return not (model.stepper.needs_lightning or validates_within) and all(
        getattr(hook, "__module__", "").startswith(("pytorch_lightning.", "voltrl."))
        and hook.__qualname__.partition(".")[0] in _CAN_SKIP_UPDATES
        for hook in hooks
    )


def count_update(trainer: Any) -> None:
    """Add one to `global_step`."""
    trainer.fit_loop.epoch_loop.manual_optimization.optim_step_progress.increment_completed()


def run_group(model: Any, step: Callable[..., Any], batch: Any, *index: int) -> Any:
    """Run `step` on this batch and on the next ones. Lightning has begun the first update, and it ends the last."""
    trainer = model.trainer
    data, batches = trainer.datamodule, trainer.train_dataloader
    progress, epoch, device = trainer.fit_loop.epoch_loop.batch_progress, trainer.num_training_batches, model.device
    first, period = trainer.global_step, trainer.log_every_n_steps or epoch
    more = min(-first % period, epoch - progress.current.ready, (model.total_updates or first + epoch) - first)
    deadline = time.monotonic() + GROUP_SECONDS
    progress.is_last_batch = progress.current.ready == epoch  # Lightning counts only the batches that it has fetched
    outputs = step(batch, *index)
    for _ in range(more):
        if trainer.should_stop or time.monotonic() > deadline or not isinstance(outputs, dict | None):
            break
        data.after_update(outputs or {})
        batch = data.transfer_batch_to_device(next(batches), device, 0)
        progress.increment_by(1, is_last_batch=progress.current.ready + 1 == epoch)
        count_unseen_batch(trainer)
        count_update(trainer)
        model.stepper.apply_schedules()
        outputs = step(batch, progress.current.ready - 1) if index else step(batch)
    return outputs
