"""Metrics are summed where they arise, and reach the loggers rarely: one `self.log` costs as much as a small update."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

Totals = dict[str, tuple[float, int]]


class Means:
    """Keeps running means by name. GPU tensors are summed on the GPU, with no synchronisation."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Tensor | float, int]] = {}

    def add(self, values: Mapping[str, Tensor | float]) -> None:
        self.add_means([(name, _number(mean_of(value))) for name, value in values.items()])

    def add_means(self, means: Iterable[tuple[str, Tensor | float]]) -> None:
        """Add values that are already single numbers: Python's, or scalars on a GPU."""
        for name, mean in means:
            total, count = self._totals.get(name, (0.0, 0))
            self._totals[name] = (total + mean, count + 1)

    def totals(self) -> Totals:
        return {name: (float(total), count) for name, (total, count) in self._totals.items()}

    def reset(self, parts: Iterable[Totals] = ()) -> None:
        """Start again, from the sum of earlier totals if given."""
        self._totals = dict(merge(parts))


def merge(parts: Iterable[Totals]) -> Totals:
    merged: Totals = {}
    for part in parts:
        for name, (total, count) in part.items():
            earlier_total, earlier_count = merged.get(name, (0.0, 0))
            merged[name] = (earlier_total + total, earlier_count + count)
    return merged


def _number(mean: Tensor | float) -> Tensor | float:
    return mean.item() if isinstance(mean, Tensor) and mean.is_cpu else mean


def mean_of(value: Tensor | float) -> Tensor | float:
    if not isinstance(value, Tensor):
        return float(value)
    return value.detach().mean(dtype=torch.float32) if value.ndim else value.detach().float()
