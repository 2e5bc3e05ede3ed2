"""Slow copies of networks."""

import copy
from typing import Any

import torch
from torch import nn


class Target(nn.Module):
    """A copy of a network that takes no gradients and no dropout, and follows the original at `rate`."""

    def __init__(self, network: nn.Module, rate: float) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).requires_grad_(False)
        self.rate = rate

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.network.training:
            self.network.eval()
        return self.network(*args, **kwargs)

    @torch.no_grad()
    def track(self, network: nn.Module) -> None:
        """θ̄ ← (1 − rate)·θ̄ + rate·θ. Buffers are copied."""
        torch._foreach_lerp_(list(self.network.parameters()), list(network.parameters()), self.rate)
        for ours, theirs in zip(self.network.buffers(), network.buffers(), strict=True):
            ours.copy_(theirs)
