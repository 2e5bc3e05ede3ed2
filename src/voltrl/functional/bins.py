"""Equal-width bins on [−1, 1]."""

from torch import Tensor


def to_bins(values: Tensor, count: int) -> Tensor:
    """The int64 number of the bin that holds each value. Both ends of the range belong to the outer bins."""
    return ((values + 1) / 2 * count).floor().long().clamp(0, count - 1)


def from_bins(bins: Tensor, count: int) -> Tensor:
    """The centre of each bin."""
    return (2 * bins + 1) / count - 1
