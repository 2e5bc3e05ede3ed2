"""Scales that are measured on the dataset once, and then stay with the weights."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


class StateScale(nn.Module):
    """Standardises states. Does nothing until it is fitted."""

    mean: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    def fit(self, chunks: Iterable[Tensor]) -> None:
        count, (total, squares) = 0, self.mean.new_zeros(2, len(self.mean), dtype=torch.float64, device="cpu")
        for chunk in chunks:
            count, total, squares = (
                count + len(chunk),
                total + chunk.double().sum(0),
                squares + chunk.double().square().sum(0),
            )
        mean = total / count
        self.mean.copy_(mean)
        self.std.copy_((squares / count - mean.square()).clamp(min=0).sqrt() + 1e-3)  # a column may be constant

    def forward(self, states: Tensor) -> Tensor:
        return (states - self.mean) / self.std


class ValueScale(nn.Module):
    """Maps returns from [R_min, R_min + Δ] to the sigmoid's [0, 1], and rewards so that they add up to those."""

    minimum: Tensor
    span: Tensor

    def __init__(self, discount: float) -> None:
        super().__init__()
        self.discount = discount
        self.register_buffer("minimum", torch.tensor(0.0))
        self.register_buffer("span", torch.tensor(1.0))

    def fit(self, returns: Tensor) -> None:
        self.minimum.copy_(returns.min())
        self.span.fill_(float(returns.max() - returns.min()) or 1.0)

    def returns(self, returns: Tensor, tail_discount: Tensor | float = 0.0) -> Tensor:
        """G̃ = (G − R_min)/Δ.

        An episode that was cut short had a future, whose weight is `tail_discount`. It is valued at R_min, because
        leaving it out would make G̃ too high for a floor where rewards are negative.
        """
        return (returns + (tail_discount - 1) * self.minimum) / self.span

    def rewards(self, rewards: Tensor, terminated: Tensor) -> Tensor:
        """r̃ = (r − R_min·(1 − γ(1 − d)))/Δ, so that G̃_t = r̃_t + γ(1 − d_t)·G̃_{t+1}."""
        return (rewards - self.minimum * (1 - self.discount * ~terminated)) / self.span
