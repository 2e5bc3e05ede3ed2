"""Linear layers, plain ReLU networks as in denisyarats/pytorch_sac, and a standardiser of inputs."""

from collections.abc import Collection, Iterable
from itertools import pairwise

import torch
from torch import Tensor, nn

from voltrl.errors import require

EPSILON = 0.01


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


def mlp(inputs: int, width: int, layers: int, outputs: int, *, layer_norm: bool = False) -> nn.Sequential:
    """`layers` hidden ReLU layers, with orthogonal weights and zero biases. Any LayerNorm comes before the ReLU."""
    modules: list[nn.Module] = []
    for index, sizes in enumerate(pairwise([inputs, *[width] * layers, outputs])):
        linear = Float32Linear(*sizes) if index == layers else nn.Linear(*sizes)
        nn.init.orthogonal_(linear.weight)
        nn.init.zeros_(linear.bias)
        modules.append(linear)
        if index < layers:
            modules += [nn.LayerNorm(width), nn.ReLU(inplace=True)] if layer_norm else [nn.ReLU(inplace=True)]
    return nn.Sequential(*modules)


class Critics(nn.Module):
    """Independent Q-functions."""

    def __init__(
        self, state_size: int, action_size: int, width: int, layers: int, count: int = 2, *, layer_norm: bool = False
    ) -> None:
        super().__init__()
        inputs = state_size + action_size
        self.members = nn.ModuleList(mlp(inputs, width, layers, 1, layer_norm=layer_norm) for _ in range(count))

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """The values, `[count, B, 1]`."""
        pair = torch.cat([state, action], -1)
        return torch.stack([member(pair) for member in self.members])


class Standardizer(nn.Module):
    """Subtracts a dataset's mean, and divides by its deviation σ. Does nothing until it is fitted.

    A value that hardly varies in the data may shift later, so it must not be magnified. The divisor is σ + ε²/σ, as in
    ridge regression. That is σ where σ is well above ε, and it rises again below ε, up to 1 for a constant.
    The entries at the `ignored` positions always become 0.
    """

    mean: Tensor
    std: Tensor
    is_read: Tensor | None

    def __init__(self, size: int, ignored: Collection[int] = ()) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("std", torch.ones(size))
        require(
            all(position < size for position in ignored),
            f"model.ignored_inputs={sorted(ignored)} must lie below {size}, the length of the state's vector.",
        )
        is_read = torch.tensor([position not in ignored for position in range(size)]) if ignored else None
        self.register_buffer("is_read", is_read, persistent=False)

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
        scaled = (states - self.mean) / self.std
        return scaled if self.is_read is None else scaled.where(self.is_read, 0)
