"""The scale of values, which is measured on the dataset once, and then stays with the weights."""

import torch
from torch import Tensor, nn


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
        """Returns that differ only by rounding count as equal."""
        low, high = returns.aminmax()
        self.minimum.copy_(low)
        self.span.fill_(1.0 if low.isclose(high) else float(high - low))

    def returns(self, returns: Tensor, tail_discount: Tensor | float = 0.0) -> Tensor:
        """G̃ = (G − R_min)/Δ.

        An episode that was cut short had a future, whose weight is `tail_discount`. It is valued at R_min, because
        leaving it out would make G̃ too high for a floor where rewards are negative.
        """
        return (returns + (tail_discount - 1) * self.minimum) / self.span

    def rewards(self, rewards: Tensor, terminated: Tensor) -> Tensor:
        """r̃ = (r − R_min·(1 − γ(1 − d)))/Δ, so that G̃_t = r̃_t + γ(1 − d_t)·G̃_{t+1}."""
        return (rewards - self.minimum * (1 - self.discount * ~terminated)) / self.span
