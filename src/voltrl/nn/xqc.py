"""The networks of XQC (Palenicek et al., 2025): normalised batches, weights of norm 1, and distributions."""

from itertools import pairwise

import torch
from torch import Tensor, nn

from voltrl.nn.layers import Float32Linear

ATOMS, LIMIT = 101, 5.0
"""A critic gives probabilities to so many returns, evenly spaced from −LIMIT to LIMIT."""


class BatchNorm(nn.Module):
    """Standardises `[B, size]`. The caller chooses the statistics, because one update needs both kinds."""

    mean: Tensor
    variance: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.zeros(size))
        self.register_buffer("mean", torch.zeros(size))
        self.register_buffer("variance", torch.ones(size))

    def forward(self, values: Tensor, by_batch: bool) -> Tensor:
        """Use the running statistics, or else the batch's own, which the running ones then follow."""
        values, mean, variance = values.float(), self.mean, self.variance
        if by_batch:
            mean = values.mean(0)
            variance = (values - mean).square().mean(0)
            self.mean.lerp_(mean.detach(), 0.01)
            self.variance.lerp_(variance.detach(), 0.01)
        return (values - mean) * (self.weight * (variance + 1e-3).rsqrt()) + self.bias


class NormalizedMLP(nn.Module):
    """Normalises its input. Each hidden layer is linear, then batch normalisation, then ReLU.

    Args:
        initial_scale: About the size of the first outputs. An actor that starts with large ones throws a robot over.
    """

    def __init__(self, inputs: int, width: int, layers: int, outputs: int, initial_scale: float = 1.0) -> None:
        super().__init__()
        sizes = [inputs, *[width] * layers]
        self.norms = nn.ModuleList(BatchNorm(size) for size in sizes)
        self.hidden = nn.ModuleList(nn.Linear(*pair, bias=False) for pair in pairwise(sizes))
        self.output = Float32Linear(sizes[-1], outputs)
        for weight in self._unit_weights():
            nn.init.orthogonal_(weight)
        nn.init.zeros_(self.output.bias)
        nn.init.constant_(self.norms[-1].get_parameter("weight"), initial_scale)
        self.rescale_weights()

    def forward(self, values: Tensor, by_batch: bool = False, rows: slice = slice(None)) -> Tensor:
        """Return the outputs of these `rows`. The other rows only add to the batch's statistics."""
        first, *norms = self.norms
        values = first(values, by_batch)
        for linear, norm in zip(self.hidden, norms, strict=True):
            values = norm(linear(values), by_batch).relu()
        return self.output(values[rows])

    @torch.no_grad()
    def rescale_weights(self) -> None:
        """Give each unit's weights a norm of 1. Weights that grew would lower the effective learning rate."""
        for weight in self._unit_weights():
            weight.div_(weight.norm(dim=1, keepdim=True))

    def _unit_weights(self) -> list[Tensor]:
        return [layer.get_parameter("weight") for layer in (*self.hidden, self.output)]


class CategoricalCritics(nn.Module):
    """Independent Q-functions, each of which gives probabilities to the `atoms`."""

    atoms: Tensor

    def __init__(self, state_size: int, action_size: int, width: int, layers: int, count: int = 2) -> None:
        super().__init__()
        inputs = state_size + action_size
        self.members = nn.ModuleList(NormalizedMLP(inputs, width, layers, ATOMS) for _ in range(count))
        self.register_buffer("atoms", torch.linspace(-LIMIT, LIMIT, ATOMS), persistent=False)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        """The values, `[count, B, 1]`."""
        return self.mean(self.logits(state, action).softmax(-1))

    def logits(self, state: Tensor, action: Tensor, by_batch: bool = False, rows: slice = slice(None)) -> Tensor:
        """`[count, B, ATOMS]`. The last two arguments are those of `NormalizedMLP`."""
        pair = torch.cat([state, action], -1)
        return torch.stack([member(pair, by_batch, rows) for member in self.members])

    def mean(self, probabilities: Tensor) -> Tensor:
        return (probabilities * self.atoms).sum(-1, keepdim=True)


def onto_atoms(returns: Tensor, probabilities: Tensor) -> Tensor:
    """Split each return's probability between the two nearest atoms (Bellemare et al., 2017). All are `[B, ATOMS]`."""
    place = (returns.clamp(-LIMIT, LIMIT) + LIMIT) * ((ATOMS - 1) / (2 * LIMIT))
    below = place.long().clamp(0, ATOMS - 2)  # a NaN stays in the result, and must not become an index
    upper = probabilities * (place - below)
    return torch.zeros_like(upper).scatter_add(-1, below, probabilities - upper).scatter_add(-1, below + 1, upper)


class RewardScale(nn.Module):
    """Scales rewards so that returns fit the atoms.

    A step that was repeated for ever would return r / (1 − γ), or r if it terminates. The largest such return so far
    becomes LIMIT. It fades by a ten-thousandth with each batch, because a learned reward may shrink.
    """

    largest: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("largest", torch.zeros(()))

    def forward(self, reward: Tensor, continuation: Tensor) -> Tensor:
        """Take this batch into account, and return its scaled rewards. `continuation` is γ(1 − terminated)."""
        self.largest.copy_((reward.abs() / (1 - continuation)).max().maximum(0.9999 * self.largest))
        return self.scaled(reward)

    def scaled(self, reward: Tensor) -> Tensor:
        return reward * (LIMIT / self.largest.clamp(min=1e-8))
