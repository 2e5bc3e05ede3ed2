"""Action distributions."""

import math

import torch
from torch import Tensor
from torch.nn.functional import softplus


def draw_category(weights: Tensor) -> Tensor:
    """An index `[...]` by the weights `[..., K]`: `multinomial`'s draw, without its checks, which wait for a GPU."""
    return (weights / torch.empty_like(weights).exponential_()).argmax(-1)


def squashed_normal(mean: Tensor, log_std: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """The action tanh(mean + std · noise), `[..., A]`, and its log-density, `[..., 1]`, for standard normal noise.

    log(1 − tanh²u) is written as 2(log 2 − u − softplus(−2u)), which stays finite where tanh rounds to ±1.
    """
    unsquashed = mean + log_std.exp() * noise
    log_normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    log_slope = 2 * (math.log(2) - unsquashed - softplus(-2 * unsquashed))
    return unsquashed.tanh(), (log_normal - log_slope).sum(-1, keepdim=True)
