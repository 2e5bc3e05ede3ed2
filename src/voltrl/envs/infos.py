"""The numbers in an environment's `info` are summed up for each episode, so that they can be logged.

`NAME` is the last value that the episode reported, and `NAME/per_step` is the mean over the steps that reported one.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voltrl.core.record import on_host
from voltrl.limits import MAX_INFO_NAMES

IS_SHAPED = "reward_is_shaped"
"""Outside training, an info has this key if wrappers have changed the reward that it comes with."""

_NUMBERS = (float, int, np.floating, np.integer, np.bool_)
# `episode` is from RecordEpisodeStatistics. We log its return and length already, and its time differs from run to run.
_NOT_LOGGED = {"skipped_repeats", "episode", "final_obs", "final_observation", "final_info"}
_DEEPEST = 4


class EpisodeInfo:
    """Sums up the infos of one episode of one copy."""

    def __init__(self) -> None:
        self._totals: dict[str, list[float]] = {}  # the last value, the sum and the count

    def add(self, info: Mapping[Any, Any], prefix: str = "") -> None:
        for key, value in info.items():
            if not isinstance(value, _NUMBERS):
                if isinstance(value, dict) and key not in _NOT_LOGGED and prefix.count("/") < _DEEPEST:
                    self.add(value, f"{prefix}{key}/")
                value = as_number(value)
            if key not in _NOT_LOGGED and math.isfinite(value):
                if totals := self._totals.get(name := f"{prefix}{key}"):
                    totals[:] = value, totals[1] + float(value), totals[2] + 1
                elif len(self._totals) < MAX_INFO_NAMES:
                    self._totals[name] = [value, float(value), 1]

    def summary(self) -> dict[str, float]:
        return _summary(self._totals)


class BatchInfo:
    """Sums up the infos of a batched simulator, which have a column for each name."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._totals: dict[str, np.ndarray] = {}  # the last values, the sums and the counts: [3, copies]

    def add(self, indices: np.ndarray, columns: dict[str, np.ndarray]) -> None:
        for name, values in columns.items():
            if name not in self._totals and len(self._totals) < MAX_INFO_NAMES:
                self._totals[name] = np.zeros((3, self._count))
            if (totals := self._totals.get(name)) is not None:
                given, values = indices[np.isfinite(values)], values[np.isfinite(values)]
                totals[:, given] = values, totals[1, given] + values, totals[2, given] + 1

    def clear(self, indices: np.ndarray) -> None:
        for totals in self._totals.values():
            totals[:, indices] = 0

    def summary(self, index: int) -> dict[str, float]:
        return _summary({name: totals[:, index] for name, totals in self._totals.items() if totals[2, index]})

    def state_dict(self) -> dict[str, Tensor]:
        return {name: torch.tensor(totals) for name, totals in self._totals.items()}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        self._totals = {name: totals.numpy().copy() for name, totals in state.items()}


def as_number(value: Any) -> float:
    """Return NaN unless `value` is a number, or an array or tensor of one number."""
    if isinstance(value, np.ndarray | Tensor) and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, _NUMBERS) else math.nan


def success_in(numbers: Mapping[str, Any]) -> Any:
    return numbers.get("success", numbers.get("is_success"))


def columns_of(info: Mapping[Any, Any], count: int, prefix: str = "") -> Iterator[tuple[str, np.ndarray]]:
    """Yield each entry of a vector environment's info that has one number for each copy, with NaN for a gap.

    By Gymnasium's convention, the entry `_NAME` says which copies have reported `NAME`.
    """
    for key, values in info.items():
        if key in _NOT_LOGGED or str(key).startswith("_"):
            continue
        if isinstance(values, Mapping) and prefix.count("/") < _DEEPEST:
            yield from columns_of(values, count, f"{prefix}{key}/")
        elif isinstance(values, np.ndarray | Tensor) and values.shape in ((count,), (count, 1)):
            array = on_host(values).numpy() if isinstance(values, Tensor) else values
            if array.dtype.kind in "fiub":
                is_given = on_host(torch.as_tensor(info.get(f"_{key}", True))).numpy()
                yield f"{prefix}{key}", np.where(is_given, array.reshape(count).astype(np.float64), np.nan)


def _summary(totals: Mapping[str, Any]) -> dict[str, float]:
    summary: dict[str, float] = {}
    for name, (last, total, count) in totals.items():
        summary |= {name: float(last), f"{name}/per_step": float(total / count)}
    return summary
