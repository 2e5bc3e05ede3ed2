"""Standardising a network's inputs."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

EPSILON = 0.01


class Standardizer(nn.Module):
    """Subtracts a dataset's mean, and divides by its deviation σ. Does nothing until it is fitted.

    A value that hardly varies in the data may shift later, so it must not be magnified. The divisor is σ + ε²/σ, as in
    ridge regression. That is σ where σ is well above ε, and it rises again below ε, up to 1 for a constant.
    """

    mean: Tensor
    std: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))

    @property
    def is_fitted(self) -> bool:
        return bool(self.mean.any() or (self.std != 1).any())

    def fit(self, chunks: Iterable[Tensor]) -> None:
        count, (total, squares) = 0, self.mean.new_zeros(2, len(self.mean), dtype=torch.float64, device="cpu")
        for chunk in chunks:
            count += len(chunk)
            total, squares = total + chunk.double().sum(0), squares + chunk.double().square().sum(0)
        mean = total / count
        self.mean.copy_(mean)
        deviation = (squares / count - mean.square()).clamp(min=0).sqrt()
        self.std.copy_(deviation + (EPSILON**2 / deviation).clamp(max=1))

    def forward(self, states: Tensor) -> Tensor:
        return (states - self.mean) / self.std
