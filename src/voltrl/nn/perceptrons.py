"""Plain ReLU networks, as in denisyarats/pytorch_sac."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from voltrl.nn.linear import Float32Linear


def mlp(inputs: int, width: int, layers: int, outputs: int) -> nn.Sequential:
    """`layers` hidden ReLU layers, with orthogonal weights and zero biases."""
    modules: list[nn.Module] = []
    for index, sizes in enumerate(pairwise([inputs, *[width] * layers, outputs])):
        linear = Float32Linear(*sizes) if index == layers else nn.Linear(*sizes)
        nn.init.orthogonal_(linear.weight)
        nn.init.zeros_(linear.bias)
        modules += [linear, nn.ReLU(inplace=True)]
    return nn.Sequential(*modules[:-1])


class Critics(nn.Module):
    """Two independent Q-functions."""

    def __init__(self, state_size: int, action_size: int, width: int, layers: int) -> None:
        super().__init__()
        self.members = nn.ModuleList(mlp(state_size + action_size, width, layers, 1) for _ in range(2))

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """Both values, `[2, B, 1]`."""
        pair = torch.cat([state, action], -1)
        return torch.stack([member(pair) for member in self.members])
