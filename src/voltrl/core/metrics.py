"""Metrics are summed where they arise, and reach the loggers rarely: one `self.log` costs as much as a small update."""

from collections.abc import Iterable, Mapping

from torch import Tensor

Totals = dict[str, tuple[float, int]]


class Means:
    """Running means by name. Tensors are summed on their device, with no synchronisation."""

    def __init__(self) -> None:
        self._totals: dict[str, tuple[Tensor | float, int]] = {}

    def add(self, values: Mapping[str, Tensor | float]) -> None:
        for name, value in values.items():
            total, count = self._totals.get(name, (0.0, 0))
            number = value.detach().float().mean() if isinstance(value, Tensor) else float(value)
            self._totals[name] = (total + number, count + 1)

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
