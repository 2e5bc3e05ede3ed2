"""A `Stepper` does the work of `Algorithm.optimize`: backward pass, average over ranks, clipping and step."""

import math
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from pytorch_lightning.plugins import Precision
from pytorch_lightning.profilers import PassThroughProfiler
from pytorch_lightning.strategies import ParallelStrategy, SingleDeviceStrategy
from pytorch_lightning.utilities.model_helpers import is_overridden
from torch import Tensor
from torch.optim import Optimizer

from voltrl.errors import DivergedError, require
from voltrl.graphs.recording import Recording
from voltrl.graphs.trial import Trial
from voltrl.system import distributed
from voltrl.system.console import say
from voltrl.system.temporary import setting
from voltrl.training.graph_optimizers import record_step
from voltrl.training.optimizers import Optimization

_NO_LENGTH = "The learning-rate schedule needs the length of the run. Set trainer.max_steps."


class Stepper:
    """Steps the optimisers of one `Algorithm` during one `fit`."""

    def __init__(self, model: Any, optimizations: dict[str, Optimization]) -> None:
        self.model, self.optimizations = model, optimizations
        self.needs_lightning = _needs_lightning(model)
        self._scaler = getattr(model.trainer.precision_plugin, "scaler", None)
        _warn_of_untrained_weights(model, optimizations)

    def optimize(self, name: str, loss: Tensor) -> None:
        self.step(name, self.backward(name, loss))

    def backward(self, name: str, loss: Tensor) -> Tensor:
        """Give the named optimiser's weights the gradients of this rank's `loss`, and return that loss's value."""
        parameters = self.optimizations[name].parameters
        for parameter in parameters:
            parameter.grad = None
        if not (parameters := [parameter for parameter in parameters if parameter.requires_grad]):
            return loss.detach().float().clone()
        if Trial.current is not None or not self.needs_lightning:
            loss.backward(inputs=parameters)
            return loss.detach().float().clone() if self.needs_lightning else loss
        strategy = self.model.trainer.strategy
        # DDP's own reduction expects one backward pass through every parameter, so `step` reduces by hand.
        unsynced = strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) else nullcontext()
        with unsynced, self.model.trainer.profiler.profile(f"{name}.backward"):
            self.model.manual_backward(loss, inputs=parameters)
        return loss.detach().float().clone()

    def step(self, name: str, loss: Tensor) -> None:
        optimization = self.optimizations[name]
        if self.needs_lightning:
            distributed.average_([loss, *(p.grad for p in optimization.parameters if p.grad is not None)])
        self.model.record(**{f"{name}_loss": loss})
        if not any(parameter.requires_grad for parameter in optimization.parameters):
            return
        if isinstance(trial := Trial.current, Recording):
            self.clip(optimization.optimizer)
            record_step(trial, name, optimization.optimizer)
            return
        if loss.is_cpu:  # this would make the host wait for a GPU, whose losses are checked when they are logged
            self._require_finite(name, loss.item())
        self._is_clipped = False
        if self.needs_lightning and trial is None:  # unlike Lightning's wrapper, this counts no `global_step`
            hook = partial(self._before_step, self.model.on_before_optimizer_step)
            profile = self.model.trainer.profiler.profile(f"{name}.optimizer_step")
            with setting(self.model, on_before_optimizer_step=hook), profile:
                self.model.trainer.strategy.optimizer_step(optimization.optimizer, closure=lambda: None)
        else:
            self._before_step(self.model.on_before_optimizer_step, optimization.optimizer)
            optimization.optimizer.step()

    def _before_step(self, hook: Callable[[Optimizer], None], optimizer: Optimizer) -> None:
        """`Algorithm`'s own hook clips. A subclass's may not call it."""
        hook(optimizer)
        if not self._is_clipped:
            self.clip(optimizer)

    def clip(self, optimizer: Optimizer) -> None:
        """Log the gradient's norm, and then clip it."""
        self._is_clipped = True
        name, optimization = next(item for item in self.optimizations.items() if item[1].optimizer is optimizer)
        if self._scaler is not None and optimizer.defaults.get("fused"):
            self._scaler.unscale_(optimizer)  # Lightning has done this for the others, and leaves it to a fused step
        weights = optimization.parameters
        if not (gradients := [weight.grad for weight in weights if weight.grad is not None]):
            return
        norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
        self.model.record(**{f"{name}_grad_norm": norm.nan_to_num(0, 0)})  # the scaler skips a step that overflowed
        if optimization.max_grad_value is not None:
            torch.nn.utils.clip_grad_value_(weights, optimization.max_grad_value, foreach=True)
        if optimization.max_grad_norm is not None:
            if optimization.max_grad_value is not None:  # that clipping has changed the norm
                norm = torch.nn.utils.get_total_norm(gradients, foreach=True)
            torch.nn.utils.clip_grads_with_norm_(weights, optimization.max_grad_norm, norm, foreach=True)

    def require_finite_losses(self) -> None:
        """Check all losses since the last row of metrics. On a GPU this is their only check, because it waits."""
        totals = self.model.metrics.totals()
        for name in self.optimizations:
            self._require_finite(name, totals.get(f"{name}_loss", (0, 0))[0])

    def require_finite(self, recorded: Iterable[tuple[str, float]]) -> None:
        """Check the losses among what a compiled update has recorded."""
        for name, value in recorded:
            if not math.isfinite(value) and name.removesuffix("_loss") in self.optimizations and name.endswith("_loss"):
                self._require_finite(name.removesuffix("_loss"), value)

    def _require_finite(self, name: str, loss: float) -> None:
        if not math.isfinite(loss):
            raise DivergedError(f"The {name} loss is {loss} at update {self.model.global_step}.")

    def apply_schedules(self) -> None:
        """Set the learning rates for the current update."""
        for name, optimization in self.optimizations.items():
            if optimization.schedule is not None:
                total, groups = self.model.total_updates, optimization.optimizer.param_groups
                require(total is not None, _NO_LENGTH)
                factor = optimization.schedule(self.model.global_step - 1, total)
                for group in groups:
                    group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
                self.model.record(**{f"{name}_lr": groups[0]["lr"]})


def _needs_lightning(model: Any) -> bool:
    """Return whether Lightning has any work in a backward pass or a step: devices, precision, a profiler or a hook.

    With none, going through it would only call empty hooks, which add 8% to a small update.
    """
    trainer, plain = model.trainer, (SingleDeviceStrategy, Precision, PassThroughProfiler)
    kinds = type(trainer.strategy), type(trainer.precision_plugin), type(trainer.profiler)
    return kinds != plain or bool(hooks_within_an_update(model))


def hooks_within_an_update(model: Any) -> list[str]:
    """Name the hooks of the model and the callbacks that only Lightning's own backward pass and step would call."""
    hooks = ("on_before_backward", "on_after_backward")
    owners: list[tuple[Any, tuple[str, ...]]] = [(model, (*hooks, "backward", "manual_backward"))]
    owners += [(each, (*hooks, "on_before_optimizer_step")) for each in model.trainer.callbacks]
    return [f"{type(each).__name__}.{hook}" for each, names in owners for hook in names if is_overridden(hook, each)]


def _warn_of_untrained_weights(model: torch.nn.Module, optimizations: dict[str, Optimization]) -> None:
    trained = {id(parameter) for optimization in optimizations.values() for parameter in optimization.parameters}
    names = [name for name, weight in model.named_parameters() if weight.requires_grad and id(weight) not in trained]
    if names:
        more = f" and {len(names) - 4} more" if len(names) > 4 else ""
        say(
            f"Warning: no optimiser has {', '.join(names[:4])}{more}, so these weights will never train. "
            "Add them in optimizations(), or freeze them with requires_grad_(False).",
            style="yellow",
        )
