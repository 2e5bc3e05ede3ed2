"""Linear layers: one with orthogonal weights, and an output layer for mixed precision."""

import torch
from torch import Tensor, nn


class Float32Linear(nn.Linear):
    """A linear layer that ignores autocast. In bf16, a value near 300 could only move in steps of 2."""

    def forward(self, input: Tensor) -> Tensor:
        if not torch.is_autocast_enabled(input.device.type):
            return super().forward(input)
        with torch.autocast(input.device.type, enabled=False):
            return super().forward(input.float())


def orthogonal_linear(inputs: int, outputs: int, gain: float = 2**0.5, kind: type[nn.Linear] = nn.Linear) -> nn.Linear:
    layer = kind(inputs, outputs)
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer
