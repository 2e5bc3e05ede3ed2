"""DreamerV3's optimiser."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor


class LaProp(torch.optim.Optimizer):
    """LaProp (Ziyin, Wang and Ueda, 2020): normalises the gradient as Adam does, but before the momentum.

    Args:
        clip: Adaptive gradient clipping (Brock et al., 2021). A tensor's gradient has at most this share of its norm.
        warmup: Steps over which the rate rises from 0.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[dict[str, Any]],
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-20,
        clip: float | None = 0.3,
        warmup: int = 0,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "clip": clip, "warmup": warmup, "step": 0})

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure and closure()
        for group in self.param_groups:
            if weights := [weight for weight in group["params"] if weight.grad is not None]:
                self.add_state(weights)
                self.move(group, weights, *self.advance(group))
        return loss

    def add_state(self, weights: list[Tensor]) -> None:
        for weight in weights:
            if not self.state[weight]:
                self.state[weight].update(square=torch.zeros_like(weight), momentum=torch.zeros_like(weight))

    @staticmethod
    def advance(group: dict[str, Any]) -> tuple[float, float]:
        """Count a step. Return its size, and the bias correction of the squares."""
        rate = group["lr"] * (min(1, group["step"] / group["warmup"]) if group["warmup"] else 1)
        group["step"] += 1
        (first, second), step = group["betas"], group["step"]
        return rate / (1 - first**step), 1 - second**step

    def move(self, group: dict[str, Any], weights: list[Any], size: Any, correction: Any) -> None:
        """Take the step. In a compiled update, `size` and `correction` are tensors."""
        grads, (first, second) = [weight.grad for weight in weights], group["betas"]
        if group["clip"] is not None:
            clip_adaptively_(weights, grads, group["clip"])
        squares, momenta = ([self.state[weight][name] for weight in weights] for name in ("square", "momentum"))
        torch._foreach_mul_(squares, second)
        torch._foreach_addcmul_(squares, grads, grads, 1 - second)
        scales = torch._foreach_div(squares, correction)
        torch._foreach_sqrt_(scales)
        torch._foreach_add_(scales, group["eps"])
        torch._foreach_mul_(momenta, first)
        torch._foreach_addcdiv_(momenta, grads, scales, 1 - first)
        if isinstance(size, Tensor):
            torch._foreach_sub_(weights, torch._foreach_mul(momenta, size))
        else:
            torch._foreach_add_(weights, momenta, alpha=-size)


def clip_adaptively_(weights: list[Tensor], grads: list[Tensor], clip: float) -> None:
    """g ← g / max(1, ‖g‖ / (clip·max(0.001, ‖θ‖))), for each tensor as a whole."""
    limits = clip * torch.stack(torch._foreach_norm(weights)).clamp(min=1e-3)
    torch._foreach_div_(grads, (torch.stack(torch._foreach_norm(grads)) / limits).clamp(min=1).unbind())
