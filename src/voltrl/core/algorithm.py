"""The base of every LightningModule. A subclass only learns: it states its networks, losses and policy."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import ClassVar

import pytorch_lightning as pl
import torch
from pytorch_lightning.strategies import ParallelStrategy
from torch import Tensor
from torch.optim import Optimizer

from voltrl.core import distributed
from voltrl.core.checkpoint import FORMAT_VERSION, Checkpoint
from voltrl.core.compiling import compile_function, compile_policy, prepare_compiler
from voltrl.core.loop import UpdateLoop, needs_lightning, require_finite
from voltrl.core.metrics import Means
from voltrl.core.policy import Policy
from voltrl.core.spec import Spec
from voltrl.errors import UserError, require


@dataclass(frozen=True)
class Optimization:
    """An optimiser and how to step it.

    Args:
        max_grad_norm: Clips the norm of all its gradients together.
        schedule: Maps (updates done, updates in the whole run) to a factor on the learning rate.
    """

    optimizer: Optimizer
    max_grad_norm: float | None = None
    schedule: Callable[[int, int], float] | None = None


class Algorithm(pl.LightningModule):
    """Subclasses write `optimizations`, `policy` and `training_step(batch)`, which calls `optimize` once per loss.

    The constructor takes the spec first. Its other arguments must be primitives: the checkpoint keeps them, to build
    the model again. `global_step` is the number of the current update, counted from 1.
    """

    compiled: tuple[str, ...] = ()
    """The methods that `compile=true` makes one graph each. They may `record`, but not branch on a tensor's value."""
    held_fixed: ClassVar[dict[str, str]] = {}
    """For such a method, a network that it uses and does not train. Its graph then leaves out those gradients."""
    is_compiled = False

    def __init__(self, spec: Spec) -> None:
        super().__init__()
        self.save_hyperparameters(ignore="spec", logger=False)
        self.automatic_optimization = False
        self.spec = spec
        self.metrics = Means()
        self.total_updates: int | None = None
        self._optimizations: dict[str, Optimization] = {}

    def optimizations(self) -> dict[str, Optimization]:
        """The optimisers, by the names that `optimize` takes."""
        raise NotImplementedError

    def policy(self) -> Policy:
        """A policy that shares this module's live weights and normalisers."""
        raise NotImplementedError

    def record(self, **values: Tensor | float) -> None:
        """Log each value's mean as `train/NAME`. This is far cheaper than `self.log`, and survives a resume."""
        self.metrics.add(values)

    def enable_compile(self, backend: str = "inductor") -> None:
        """Compile the policy and the methods in `compiled`. Weights and checkpoints stay as they are."""
        prepare_compiler(backend)
        for name in self.compiled:
            fixed = list(self.get_submodule(self.held_fixed[name]).parameters()) if name in self.held_fixed else []
            setattr(
                self, name, compile_function(getattr(self, name), backend, lambda: self.device, self.metrics, fixed)
            )
        compile_policy(policy := self.policy(), backend)
        self.policy, self.is_compiled = (lambda: policy), True  # type: ignore[method-assign]

    def optimize(self, name: str, loss: Tensor) -> None:
        """Take one step of the named optimiser on `loss`, averaged over ranks. No other weights get gradients."""
        optimizer = self._optimizations[name].optimizer
        parameters = _parameters(optimizer)
        for parameter in parameters:
            parameter.grad = None
        loss = self._backward(loss, parameters)
        self.record(**{f"{name}_loss": loss})
        if loss.is_cpu:  # this would make the host wait for a GPU, whose losses are checked when they are logged
            require_finite(name, loss.item(), self)
        self._apply_schedule(name)
        if self._needs_lightning:  # this still bypasses its count of one step for each optimiser
            self.trainer.strategy.optimizer_step(optimizer, closure=lambda: None)
        else:
            self.on_before_optimizer_step(optimizer)
            optimizer.step()

    def _backward(self, loss: Tensor, parameters: list[Tensor]) -> Tensor:
        """Leaves the gradients averaged over ranks, and gives the loss likewise."""
        if not self._needs_lightning:
            loss.backward(inputs=parameters)
            return loss
        strategy = self.trainer.strategy
        # DDP's own reduction expects one backward pass through every parameter, so we reduce ours by hand.
        with strategy.block_backward_sync() if isinstance(strategy, ParallelStrategy) else nullcontext():
            self.manual_backward(loss, inputs=parameters)
        mean_loss = loss.detach().float().clone()
        distributed.average_([mean_loss, *(p.grad for p in parameters if p.grad is not None)])
        return mean_loss

    def _apply_schedule(self, name: str) -> None:
        optimization = self._optimizations[name]
        if optimization.schedule is None:
            return
        if self.total_updates is None:
            raise UserError("The learning-rate schedule needs the length of the run. Set trainer.max_steps.")
        factor = optimization.schedule(self.global_step - 1, self.total_updates)
        for group in optimization.optimizer.param_groups:
            group["lr"] = group.setdefault("initial_lr", group["lr"]) * factor
        self.record(**{f"{name}_lr": optimization.optimizer.param_groups[0]["lr"]})

    def on_before_optimizer_step(self, optimizer: Optimizer) -> None:
        name, optimization = next(item for item in self._optimizations.items() if item[1].optimizer is optimizer)
        if optimization.max_grad_norm is None:
            return
        scaler = getattr(self.trainer.precision_plugin, "scaler", None)
        if scaler is not None and optimizer.defaults.get("fused"):
            scaler.unscale_(optimizer)  # Lightning has done this for the others, and leaves it to a fused step
        norm = torch.nn.utils.clip_grad_norm_(_parameters(optimizer), optimization.max_grad_norm, foreach=True)
        self.record(**{f"{name}_grad_norm": norm.nan_to_num(0, 0)})  # the scaler skips a step that overflowed

    def configure_optimizers(self) -> list[Optimizer]:
        self._optimizations, self._needs_lightning = self.optimizations(), needs_lightning(self)
        return [optimization.optimizer for optimization in self._optimizations.values()]

    def configure_callbacks(self) -> list[pl.Callback]:
        return [UpdateLoop(self.metrics)]

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        checkpoint["voltrl"] = {
            "format": FORMAT_VERSION,
            "algorithm": f"{type(self).__module__}.{type(self).__qualname__}",
            "arguments": dict(self.hparams),
            "spec": self.spec.to_dict(),
            "policy": self.policy().state_dict(),  # shares its storage with `state_dict`, so it takes no space
        }

    def on_load_checkpoint(self, checkpoint: Checkpoint) -> None:
        # The optimisers are about to get their saved settings back, which would drop a new learning rate in silence.
        saved = checkpoint["voltrl"]["arguments"]
        changed = [f"{key}={saved[key]}" for key, value in self.hparams.items() if saved.get(key, value) != value]
        require(not changed, f"The checkpoint's model has {', '.join(changed)}. Build this one the same way.")


def _parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
