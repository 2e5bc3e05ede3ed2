"""SAC's actor."""

import torch
from torch import Tensor, nn

from voltrl.functional.distributions import squashed_normal
from voltrl.nn import mlp

LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0


class Actor(nn.Module):
    """A tanh-squashed Gaussian over actions."""

    def __init__(self, state_size: int, action_size: int, width: int, layers: int) -> None:
        super().__init__()
        self.trunk = mlp(state_size, width, layers, 2 * action_size)

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log standard deviation before squashing, each `[B, A]`."""
        mean, scale = self.trunk(state).chunk(2, -1)
        return mean, LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) / 2 * (scale.tanh() + 1)

    def sample(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """A reparameterised action `[B, A]` and its log-density `[B, 1]`."""
        mean, log_std = self(state)
        return squashed_normal(mean, log_std, torch.randn_like(mean))
