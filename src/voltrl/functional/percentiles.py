"""The spread of a batch of values."""

import torch
from torch import Tensor


def outer_percentiles(values: Tensor) -> Tensor:
    """The 5th and 95th, `[2]`, as `quantile` gives them. That checks its arguments' values, which no graph can."""
    ordered = values.flatten().sort().values
    ranks = torch.linspace(0.05, 0.95, 2, device=values.device) * (len(ordered) - 1)
    below = ranks.long()
    return ordered[below].lerp(ordered[ranks.ceil().long()], (ranks - below).to(values.dtype))
