"""These distributions describe the scalars and actions that are predicted from a state.

Each one is built from a network's float32 output.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voltrl import functional
from voltrl.functional import LOG_ROOT_TAU, squashed_normal, symexp


class Head(nn.Module):
    """A network whose output describes a distribution of this `kind`."""

    def __init__(self, network: nn.Module, kind: Callable[..., Any]) -> None:
        super().__init__()
        self.network, self.kind = network, kind

    def forward(self, features: Tensor, allowed: Tensor | None = None) -> Any:
        """`allowed` is an action mask."""
        output = self.network(features)
        if allowed is None:
            return self.kind(output)
        is_one_choice = isinstance(self.kind, type) and issubclass(self.kind, Categorical)
        return Masked(self.kind(output).log_probs, allowed) if is_one_choice else self.kind(output, allowed)


class Scalar(Protocol):
    """A predicted reward or value, of shape `[...]`."""

    @property
    def mean(self) -> Tensor: ...

    def loss(self, *targets: Tensor) -> Tensor:
        """Return the negative log-likelihood, summed over the targets. No gradient reaches the targets."""


class UnitGaussian:
    def __init__(self, output: Tensor) -> None:
        self.mean = output.squeeze(-1)

    def loss(self, *targets: Tensor) -> Tensor:
        return ((self.mean - torch.stack(targets).detach()).square() / 2 + LOG_ROOT_TAU).sum(0)


class Bernoulli:
    def __init__(self, output: Tensor) -> None:
        self.logit = output.squeeze(-1)

    @property
    def mean(self) -> Tensor:
        return self.logit.sigmoid()

    def loss(self, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.logit, target.detach(), reduction="none")


class Flags:
    """Each option of an action mask, `[..., options]`, is allowed or not by a chance of its own."""

    def __init__(self, choices: tuple[int, ...], logits: Tensor) -> None:
        self.choices, self.logits = choices, logits

    def loss(self, allowed: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(self.logits, allowed.float(), reduction="none").sum(-1)

    def sample(self) -> Tensor:
        """A chance within 5% of 0 or 1 counts as certain. Each choice keeps its likeliest option."""
        parts = self.logits.split(list(self.choices), -1)
        is_likeliest = torch.cat([part == part.amax(-1, keepdim=True) for part in parts], -1)
        return is_likeliest | (self.logits.sigmoid() > 0.05 + 0.9 * torch.rand_like(self.logits))


class TwoHot:
    """A distribution over 255 exponentially spaced bins from −e²⁰ to e²⁰.

    Unlike TD-MPC2's version, it computes the two-hot weights and the mean from raw values.
    """

    BINS, LOG_LIMIT = 255, 20

    def __init__(self, logits: Tensor) -> None:
        self.logits = logits
        upper = symexp(torch.linspace(0, self.LOG_LIMIT, self.BINS // 2 + 1, device=logits.device))
        self.bins = torch.cat([-upper[1:].flip(0), upper])

    @property
    def mean(self) -> Tensor:
        """Subtract mirrored bins first. Otherwise the rounding error of the outer bins would swamp the sum."""
        middle, probabilities = self.BINS // 2, self.logits.softmax(-1)
        surplus = probabilities[..., middle + 1 :] - probabilities[..., :middle].flip(-1)
        return (surplus * self.bins[middle + 1 :]).sum(-1)

    def loss(self, *targets: Tensor) -> Tensor:
        """Return the cross-entropy against the two bins around each target."""
        target = torch.stack(targets, -1).detach().contiguous()
        below = (torch.bucketize(target, self.bins, right=True) - 1).clamp(0, self.BINS - 2)
        share = ((target - self.bins[below]) / (self.bins[below + 1] - self.bins[below])).clamp(0, 1)
        log_probs = self.logits.log_softmax(-1).gather(-1, torch.cat([below, below + 1], -1))
        return -(log_probs * torch.cat([1 - share, share], -1)).sum(-1)


class TanhNormal:
    """V1's action is the tanh of a Normal whose standard deviation starts at about 5. Samples pass gradients."""

    def __init__(self, output: Tensor) -> None:
        mean, raw_std = output.chunk(2, -1)
        self.mean, self.std = 5 * (mean / 5).tanh(), F.softplus(raw_std + math.log(math.expm1(5))) + 1e-4

    def sample(self) -> Tensor:
        return torch.addcmul(self.mean, self.std, torch.randn_like(self.mean)).tanh()

    def for_evaluation(self) -> Tensor:
        """Return the most probable of 100 samples."""
        actions, log_probs = self._samples(100)
        return actions.gather(0, log_probs.argmax(0, keepdim=True).expand_as(actions[:1]))[0]

    def entropy(self) -> Tensor:
        """Estimate the entropy from one sample."""
        return -self._samples(1)[1][0, ..., 0]

    def _samples(self, count: int) -> tuple[Tensor, Tensor]:
        return squashed_normal(self.mean, self.std.log(), torch.randn(count, *self.mean.shape, device=self.mean.device))


class BoundedNormal:
    """V3's continuous action is a Normal with a mean within ±1 and a standard deviation from 0.1 to 1."""

    def __init__(self, output: Tensor) -> None:
        mean, raw_std = output.chunk(2, -1)
        self.mean, self.std = mean.tanh(), 0.1 + 0.9 * (raw_std + 2).sigmoid()

    def sample(self) -> Tensor:
        """A sample may lie outside ±1. It is clipped before the model or the environment uses it."""
        return torch.addcmul(self.mean, self.std, torch.randn_like(self.mean))

    for_evaluation = sample

    def log_prob(self, action: Tensor) -> Tensor:
        return -(((action - self.mean) / self.std).square() / 2 + self.std.log() + LOG_ROOT_TAU).sum(-1)

    def entropy(self) -> Tensor:
        return (self.std.log() + LOG_ROOT_TAU + 0.5).sum(-1)


class Categorical(functional.Categorical):
    """V3's discrete action is an int64. A sample costs one random number, which matters as imagination draws many."""

    def sample(self) -> Tensor:
        return (self.log_probs[..., :-1].exp().cumsum(-1) <= torch.rand_like(self.log_probs[..., :1])).sum(-1)

    for_evaluation = sample


class Masked(functional.MaskedCategorical):
    for_evaluation = functional.MaskedCategorical.sample


class Mixed(functional.Joint):
    """An action of several parts has a `BoundedNormal` for its continuous values, and a categorical for each choice."""

    def __init__(self, choices: tuple[int, ...], output: Tensor, allowed: Tensor | None = None) -> None:
        amounts, logits = output[..., : -sum(choices)], output[..., -sum(choices) :]
        super().__init__(BoundedNormal(amounts) if amounts.shape[-1] else None, logits, choices, allowed)

    for_evaluation = functional.Joint.sample
