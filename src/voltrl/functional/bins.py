"""Values as bins: equal ones on [−1, 1], or two-hot over bins that are even after symlog (Hafner et al., 2023)."""

import torch
from torch import Tensor


def to_bins(values: Tensor, count: int) -> Tensor:
    """The int64 number of the bin that holds each value. Both ends of the range belong to the outer bins."""
    return ((values + 1) / 2 * count).floor().long().clamp(0, count - 1)


def from_bins(bins: Tensor, count: int) -> Tensor:
    """The centre of each bin."""
    return (2 * bins + 1) / count - 1


def symlog(x: Tensor) -> Tensor:
    return x.sign() * x.abs().log1p()


def symexp(x: Tensor) -> Tensor:
    return x.sign() * x.abs().expm1()


def two_hot_loss(logits: Tensor, value: Tensor, limit: float = 10.0) -> Tensor:
    """The cross-entropy of `logits` `[..., bins]` against the two bins around `value` `[..., 1]`, as `[..., 1]`.

    The bins span ±`limit` in symlog space, and each of the two is weighted by how near it is.
    """
    last = logits.shape[-1] - 1
    position = (symlog(value.float()).clamp(-limit, limit) + limit) * (last / (2 * limit))
    below = position.floor().nan_to_num().clamp(max=last - 1)  # a NaN must give a NaN loss, not an index out of range
    index = torch.cat([below, below + 1], -1).long().expand(*logits.shape[:-1], 2)
    lower, upper = logits.float().log_softmax(-1).gather(-1, index).split(1, -1)
    return -torch.lerp(lower, upper, position - below)


def two_hot_value(logits: Tensor, limit: float = 10.0) -> Tensor:
    """`[..., bins]` to `[..., 1]`: the bins are averaged in symlog space, as TD-MPC2 does, and then mapped back."""
    bins = torch.linspace(-limit, limit, logits.shape[-1], device=logits.device)
    return symexp((logits.float().softmax(-1) * bins).sum(-1, keepdim=True))
