"""Running statistics, for data that arrives while a run goes on."""

import torch
from torch import Tensor, nn

from voltrl.system import distributed


class Moments(nn.Module):
    """Tracks the mean and population variance of all ranks' values in float64, starting from a prior of weight 1e-4."""

    count: Tensor
    mean: Tensor
    variance: Tensor

    def __init__(self, *shape: int) -> None:
        super().__init__()
        self.register_buffer("count", torch.tensor(1e-4, dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(shape, dtype=torch.float64))
        self.register_buffer("variance", torch.ones(shape, dtype=torch.float64))

    def update(self, values: Tensor) -> Tensor:
        """Add values `[T, B, *shape]` in time order, and return the variance after each step: `[T, *shape]`."""
        offsets = values.double() - self.mean  # centring keeps the sums precise when the mean is large
        sums = torch.stack([torch.ones_like(offsets), offsets, offsets.square()]).sum(2).cumsum(1)
        distributed.average_([sums])
        counts, firsts, seconds = sums * distributed.world_size()
        counts = counts + self.count
        variances = (self.count * self.variance + seconds) / counts - (firsts / counts).square()
        self.mean += firsts[-1] / counts[-1]
        self.variance.copy_(variances[-1])
        self.count += values.shape[0] * values.shape[1] * distributed.world_size()
        return variances

    def standardize(self, values: Tensor) -> Tensor:
        return self.scale(values - self.mean, self.variance).float()

    @staticmethod
    def scale(values: Tensor, variance: Tensor) -> Tensor:
        return (values / (variance + 1e-8).sqrt()).clamp(-10, 10)
