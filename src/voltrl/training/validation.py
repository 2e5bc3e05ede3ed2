"""After each epoch, Lightning's validation loop measures any offline algorithm on the held-out episodes.

The losses are those of the algorithm's own `training_step`. It runs on a copy whose `optimize` only records the loss,
so the model, its target networks and its running statistics stay as they are.
"""

import copy
from collections.abc import Mapping
from typing import Any

import pytorch_lightning as pl
import torch
from pytorch_lightning.trainer.states import TrainerFn
from pytorch_lightning.utilities.model_helpers import is_overridden
from tensordict import TensorDict
from torch import Tensor

from voltrl.system import distributed
from voltrl.system.temporary import setting
from voltrl.training.lightning_logs import publish
from voltrl.training.loop import data_of, log_metrics
from voltrl.training.metrics import Means, merge
from voltrl.training.trainer_settings import TrainerSettings


class Validation(pl.Callback):
    """Logs `val/NAME` for all that `training_step` records, and `val/action_error`. `Algorithm` adds it.

    A model with a `validation_step` of its own gets the held-out batches there. A `val_dataloader` replaces them.
    """

    only_observes = True

    def __init__(self, settings: TrainerSettings) -> None:
        self._settings, self._latest = settings, dict[str, float]()
        self._copy: Any = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        data: Any = data_of(trainer)
        self._held_out, self._is_ours = data.held_out, False
        has_loader = any(is_overridden("val_dataloader", owner) for owner in (data, pl_module))
        if self._held_out is None or has_loader or stage not in ("fit", "validate"):
            return
        loop = trainer.fit_loop.epoch_loop.val_loop if stage == "fit" else trainer.validate_loop
        changes = [setting(loop._data_source, instance=data.validation_batches())]
        changes.append(setting(trainer, num_sanity_val_steps=0))
        self._is_ours = type(pl_module).validation_step is pl.LightningModule.validation_step
        if self._is_ours:
            changes.append(setting(pl_module, validation_step=self._step))
        for change in changes:
            self._settings.enter_context(change)

    def on_train_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        publish(trainer, self._latest)

    def on_validation_start(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if self._is_ours:
            self._copy = model = copy.deepcopy(pl_module)
            model.trainer, model.metrics = trainer, Means()
            model.optimize = lambda name, loss: model.record(**{f"{name}_loss": loss})
            model.log = lambda *_, **__: None

    def _step(self, batch: TensorDict, batch_idx: int) -> None:
        with torch.enable_grad():  # a loss may itself take gradients
            self._copy.training_step(batch)
        if self._copy.validation_monitor == "action_error":
            policy = self._copy.policy()
            self._copy.record(action_error=action_error(policy, self._held_out.steps_to_imitate(policy)))

    def on_validation_epoch_end(self, trainer: pl.Trainer, pl_module: Any) -> None:
        if self._copy is None:
            return
        totals, self._copy = merge(distributed.gather(self._copy.metrics.totals())), None
        means = {f"val/{name}": total / count for name, (total, count) in totals.items()}
        if trainer.state.fn != TrainerFn.FITTING:
            return pl_module.log_dict(means, sync_dist=True)
        self._latest = means
        log_metrics(trainer, means)
        publish(trainer, means)

    def state_dict(self) -> dict[str, Any]:
        """A run that is stopped in the evaluation after a validation still needs these to choose its best weights."""
        return self._latest

    def load_state_dict(self, state_dict: Mapping[str, float]) -> None:
        self._latest = dict(state_dict)


def action_error(policy: Any, steps: TensorDict) -> Tensor:
    """Let the policy act along windows `[B, T]`, and compare its actions with the data's.

    The error is the mean over an action's values: squared for an amount in [−1, 1], and 1 for a wrong choice.
    """
    steps, amounts = steps.to(policy.device), policy.spec.action.continuous
    state, errors = policy.initial_state(len(steps)), []
    for time, step in enumerate(steps.unbind(1)):
        observation = step["observation"]
        observation = observation.to_dict() if isinstance(observation, TensorDict) else observation
        is_init = torch.full([len(step)], time == 0, device=policy.device)
        task = step.get("task", None) if policy.spec.tasks else None
        output, state = policy.act_batch(observation, is_init, state, explore=False, task=task)
        chosen, taken = (each["action"].reshape(len(step), -1).float() for each in (output, step))
        squared, is_wrong = (chosen - taken)[:, :amounts].square(), (chosen != taken)[:, amounts:]
        errors.append(torch.cat([squared, is_wrong], 1).mean(1)[step["mask"]])
    return torch.cat(errors).mean()
