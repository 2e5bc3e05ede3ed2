"""Action distributions. Those of torch.distributions take longer to build than a small actor takes to run."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus

LOG_ROOT_TAU = math.log(2 * math.pi) / 2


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
