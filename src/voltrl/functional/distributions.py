"""Action distributions. Those of torch.distributions take longer to build than a small actor takes to run."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, softplus

LOG_ROOT_TAU = math.log(2 * math.pi) / 2
NEVER = -1e9
"""This is the logit of an option that is not allowed. With −inf, an entropy would be NaN."""


def draw_category(weights: Tensor) -> Tensor:
    """An index `[...]` by the weights `[..., K]`: `multinomial`'s draw, without its checks, which wait for a GPU."""
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1)


def squashed_normal(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(mean + std · noise), `[..., A]`, and its log-density, `[..., 1]`, for standard normal noise.

    log(1 − tanh²u) is written as 2(log 2 − u − softplus(−2u)), which stays finite where tanh rounds to ±1.
    """
    unsquashed = mean + log_std.exp() * noise
    log_normal = -0.5 * noise.square() - log_std - LOG_ROOT_TAU
    log_slope = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))
    return unsquashed.tanh(), (log_normal - log_slope).sum(-1, keepdim=True)


class Categorical:
    """Its sums avoid `vecdot` and matrix products, which autocast would run in bf16."""

    def __init__(self, logits: Tensor) -> None:
        self.log_probs = logits.log_softmax(-1)

    @property
    def mode(self) -> Tensor:
        return self.log_probs.argmax(-1)

    def sample(self) -> Tensor:
        return draw_category(self.log_probs.exp())

    def log_prob(self, action: Tensor) -> Tensor:
        return self.log_probs.gather(-1, action.unsqueeze(-1)).squeeze(-1)

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum(-1)

    def kl(self, other: "Categorical") -> Tensor:
        return (self.log_probs.exp() * (self.log_probs - other.log_probs)).sum(-1)


class Normal:
    """Independent along the last axis. `log_std` may lack the batch's axes."""

    def __init__(self, mean: Tensor, log_std: Tensor) -> None:
        self.mode, self.log_std, self.std = mean, log_std, log_std.exp()

    def sample(self) -> Tensor:
        return torch.addcmul(self.mode, self.std, torch.randn_like(self.mode)).detach()

    def log_prob(self, action: Tensor) -> Tensor:
        noise = (action - self.mode) / self.std
        return -torch.addcmul(self.log_std + LOG_ROOT_TAU, noise, noise, value=0.5).sum(-1)

    def entropy(self) -> Tensor:
        return (self.log_std + (LOG_ROOT_TAU + 0.5)).sum(-1).expand(self.mode.shape[:-1])

    def kl(self, other: "Normal") -> Tensor:
        spread = (self.std.square() + (self.mode - other.mode).square()) / other.std.square()
        return ((spread - 1) / 2 + other.log_std - self.log_std).sum(-1)


class MaskedCategorical(Categorical):
    """Gives no probability to the options where `allowed` is False."""

    def __init__(self, logits: Tensor, allowed: Tensor | None = None) -> None:
        super().__init__(logits if allowed is None else logits.where(allowed, NEVER))

    def sample(self) -> Tensor:
        """The Gumbel noise is bounded, so that even a random number of exactly 0 cannot lift a masked option."""
        return (self.log_probs - torch.empty_like(self.log_probs).exponential_().log().clamp(-50, 50)).argmax(-1)


class Joint:
    """An action of independent parts, `[..., C + D]`: C values from `amounts`, and then D choices as floats.

    Args:
        amounts: A distribution such as `Normal`, or None if there are only choices.
        logits, allowed: `[..., sum(choices)]`, for the options of each choice in turn.
    """

    def __init__(self, amounts: Any, logits: Tensor, choices: tuple[int, ...], allowed: Tensor | None = None) -> None:
        self.amounts, self.count = amounts, len(choices)
        self.options = MaskedCategorical(
            by_choice(logits if allowed is None else logits.where(allowed, NEVER), choices)
        )

    @property
    def mode(self) -> Tensor:
        chosen = self.options.mode.float()
        return chosen if self.amounts is None else torch.cat([self.amounts.mode, chosen], -1)

    def sample(self) -> Tensor:
        chosen = self.options.sample().float()
        return chosen if self.amounts is None else torch.cat([self.amounts.sample(), chosen], -1)

    def log_prob(self, action: Tensor) -> Tensor:
        total = self.options.log_prob(action[..., -self.count :].long()).sum(-1)
        return total if self.amounts is None else total + self.amounts.log_prob(action[..., : -self.count])

    def entropy(self) -> Tensor:
        total = self.options.entropy().sum(-1)
        return total if self.amounts is None else total + self.amounts.entropy()

    def kl(self, other: "Joint") -> Tensor:
        total = self.options.kl(other.options).sum(-1)
        return total if self.amounts is None else total + self.amounts.kl(other.amounts)


def by_choice(values: Tensor, choices: tuple[int, ...], width: int | None = None, fill: float = NEVER) -> Tensor:
    """Lay `[..., sum(choices)]` out as `[..., len(choices), width]`. Shorter choices are padded with `fill`."""
    width = width or max(choices)
    if set(choices) == {width}:
        return values.unflatten(-1, (len(choices), width))
    return torch.stack(
        [pad(part, (0, width - part.shape[-1]), value=fill) for part in values.split(list(choices), -1)], -2
    )
