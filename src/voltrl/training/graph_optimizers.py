"""An optimiser's step, written as plain operations that a compiler can fuse with the backward pass.

Each works on the optimiser's own state, in the form that torch gives it, so a run can move between compiled and eager.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from voltrl.graphs.recording import Recording
from voltrl.graphs.tape import UnrecordableError
from voltrl.nn import LaProp

Group = dict[str, Any]


def obstacle_in(optimizations: Mapping[str, Any]) -> str:
    """Say why these optimisers cannot be part of a graph, if they cannot."""
    for name, optimization in optimizations.items():
        optimizer = optimization.optimizer
        if type(optimizer) not in _STEPS:
            return f"steps {type(optimizer).__name__}, and only Adam, AdamW, SGD and LaProp are compiled"
        is_replaced = "step" in vars(optimizer) and not hasattr(optimizer.step, "_wrapped_by_lr_sched")
        if is_replaced or any(_hooks_of(optimizer)):
            return f"steps the {name} optimiser, which has a hook"
    return ""


@torch.no_grad()
def record_step(recording: Recording, name: str, optimizer: Optimizer) -> None:
    """The learning rates are inputs of the graph, so schedules and callbacks may change them."""
    for number, group in enumerate(optimizer.param_groups):
        recording.reads.append((f"optimizers.{name}.{number}", group, ("lr", "initial_lr", "step")))
        if weights := [weight for weight in group["params"] if weight.grad is not None]:
            _STEPS[type(optimizer)](recording, optimizer, group, weights)
    recording.reads.append((f"optimizers.{name}", vars(optimizer), ("_opt_called",)))
    recording.reads += [("the optimisers' hooks", hooks, ()) for hooks in _hooks_of(optimizer)]


def _adam(recording: Recording, optimizer: Optimizer, group: Group, weights: list[Any]) -> None:
    """Each weight has its own count of steps, because it may have had no gradient in some updates."""
    moments = ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * group["amsgrad"]]
    with recording.paused():
        for weight in weights:
            if not (state := optimizer.state[weight]):
                state.update({"step": torch.zeros(()), **{name: torch.zeros_like(weight) for name in moments}})
            state["step"] = state["step"].to(weight.device)  # only a fused Adam has it there already
    (first, second), rate, decay = group["betas"], _rate(recording, group), group["weight_decay"]
    steps = torch.stack([optimizer.state[weight]["step"] for weight in weights]).double() + 1
    sizes, scales = (rate / (1 - first**steps)).float(), (1 - second**steps).rsqrt().float()
    for index, weight in enumerate(weights):
        state, gradient = optimizer.state[weight], -weight.grad if group["maximize"] else weight.grad
        if decay and group["decoupled_weight_decay"]:
            weight.mul_((1 - rate * decay).float())
        elif decay:
            gradient = gradient + decay * weight
        state["step"].add_(1)
        mean = state["exp_avg"].add_((1 - first) * (gradient - state["exp_avg"]))
        square = state["exp_avg_sq"].mul_(second).add_((1 - second) * gradient * gradient)
        if group["amsgrad"]:
            square = state["max_exp_avg_sq"].clamp_(min=square)
        weight.sub_(sizes[index] * mean / (square.sqrt() * scales[index] + group["eps"]))


def _sgd(recording: Recording, optimizer: Optimizer, group: Group, weights: list[Any]) -> None:
    if group["dampening"]:  # without it, the first step is like any other that starts from a momentum of 0
        raise UnrecordableError("steps SGD with dampening")
    rate, momentum = _rate(recording, group).float(), group["momentum"]
    for weight in weights:
        gradient = -weight.grad if group["maximize"] else weight.grad
        gradient = gradient + group["weight_decay"] * weight if group["weight_decay"] else gradient
        if momentum:
            with recording.paused():
                velocity = optimizer.state[weight].setdefault("momentum_buffer", torch.zeros_like(weight))
            velocity.mul_(momentum).add_(gradient)
            gradient = gradient + momentum * velocity if group["nesterov"] else velocity
        weight.sub_(rate * gradient)


def _laprop(recording: Recording, optimizer: Any, group: Group, weights: list[Any]) -> None:
    with recording.paused():
        optimizer.add_state(weights)
    size, correction = recording.numbers.feed(lambda: optimizer.advance(group), optimizer.advance(dict(group)))
    optimizer.move(group, weights, size.float(), correction.float())


def _rate(recording: Recording, group: Group) -> Tensor:
    return recording.numbers.feed(lambda: (group["lr"],), [group["lr"]])[0]


def _hooks_of(optimizer: Any) -> list[dict[int, Any]]:
    own = [optimizer._optimizer_step_pre_hooks, optimizer._optimizer_step_post_hooks]
    return [*own, _global_optimizer_pre_hooks, _global_optimizer_post_hooks]


_STEPS: dict[type, Callable[[Recording, Any, Group, list[Any]], None]] = {
    torch.optim.Adam: _adam,
    torch.optim.AdamW: _adam,
    torch.optim.SGD: _sgd,
    LaProp: _laprop,
}
