"""SAC's actor and critics."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from voltrl.functional.distributions import squashed_normal
from voltrl.nn import Float32Linear

LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0


def mlp(inputs: int, width: int, layers: int, outputs: int) -> nn.Sequential:
    """`layers` hidden ReLU layers, with orthogonal weights and zero biases."""
    modules: list[nn.Module] = []
    for index, sizes in enumerate(pairwise([inputs, *[width] * layers, outputs])):
        linear = Float32Linear(*sizes) if index == layers else nn.Linear(*sizes)
        nn.init.orthogonal_(linear.weight)
        nn.init.zeros_(linear.bias)
        modules += [linear, nn.ReLU(inplace=True)]
    return nn.Sequential(*modules[:-1])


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


class Critics(nn.Module):
    """Two independent Q-functions."""

    def __init__(self, state_size: int, action_size: int, width: int, layers: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(mlp(state_size + action_size, width, layers, 1) for _ in range(2))

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Both values, `[2, B, 1]`."""
        pair = torch.cat([state, action], -1)
        return torch.stack([member(pair) for member in self.members])
