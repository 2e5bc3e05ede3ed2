"""The numbers in an environment's `info` are summed up for each episode, so that they can be logged.

`NAME` is the last value that the episode reported, and `NAME/per_step` is the mean over the steps that reported one.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voltrl.core.record import to_device
from voltrl.limits import MAX_INFO_NAMES

IS_SHAPED = "reward_is_shaped"
"""Outside training, an info has this key if wrappers have changed the reward that it comes with."""

_NUMBERS = (float, int, np.floating, np.integer, np.bool_)
# `episode` is from RecordEpisodeStatistics. We log its return and length already, and its time differs from run to run.
_NOT_LOGGED = {"skipped_repeats", "episode", "final_obs", "final_observation", "final_info"}
_NOT_OF_A_COPY = _NOT_LOGGED | {"time_outs", "log", "observations"}  # rsl_rl's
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
        summary: dict[str, float] = {}
        for name, (last, total, count) in self._totals.items():
            summary |= {name: float(last), f"{name}/per_step": total / count}
        return summary


class BatchInfo:
    """Sums up the infos of a batched simulator on its device. They have a column for each name, with NaN for a gap."""

    def __init__(self, count: int, device: torch.device) -> None:
        self._names: list[str] = []
        self._gaps = torch.full([count], math.nan, dtype=torch.float64, device=device)
        self._totals = self._gaps.new_zeros(3, 0, count)  # the last values, the sums and the counts

    def add(self, columns: dict[str, Tensor]) -> None:
        if new := [name for name in columns if name not in self._names][: MAX_INFO_NAMES - len(self._names)]:
            self._names += new
            self._totals = torch.nn.functional.pad(self._totals, (0, 0, 0, len(new)))
        values = torch.stack([columns.get(name, self._gaps) for name in self._names])
        _, total, count = self._totals
        self._totals = torch.stack([values, total + values, count + 1]).where(values.isfinite(), self._totals)

    def clear(self, chosen: np.ndarray) -> None:
        if self._names:
            self._totals = self._totals.masked_fill(to_device(torch.from_numpy(chosen), self._gaps.device), 0)

    def summary(self, indices: np.ndarray) -> dict[str, Tensor]:
        if not self._names:
            return {}
        last, total, count = self._totals[..., to_device(torch.from_numpy(indices), self._gaps.device)]
        summary: dict[str, Tensor] = {}
        for name, value, mean in zip(self._names, last.masked_fill(count == 0, math.nan), total / count, strict=True):
            summary |= {name: value, f"{name}/per_step": mean}
        return summary

    def state_dict(self) -> dict[str, Tensor]:
        return {name: totals.clone() for name, totals in zip(self._names, self._totals.cpu().unbind(1), strict=True)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        if state:
            self._names, self._totals = list(state), torch.stack(list(state.values()), 1).to(self._gaps.device)


def as_columns(summaries: Sequence[dict[str, float]]) -> dict[str, Tensor]:
    names = dict.fromkeys(name for summary in summaries for name in summary)
    return {name: torch.tensor([each.get(name, math.nan) for each in summaries], dtype=torch.float64) for name in names}


def as_number(value: Any) -> float:
    """Return NaN unless `value` is a number, or an array or tensor of one number."""
    if isinstance(value, np.ndarray | Tensor) and math.prod(value.shape) == 1:
        value = value.item()
    return float(value) if isinstance(value, _NUMBERS) else math.nan


def success_in(numbers: Mapping[str, Any]) -> Any:
    return numbers.get("success", numbers.get("is_success"))


def columns_of(
    info: Mapping[Any, Any], count: int, device: torch.device, prefix: str = ""
) -> Iterator[tuple[str, Tensor]]:
    """Yield each entry of a batch's info that has one number for each copy, with NaN for a gap.

    By Gymnasium's convention, the entry `_NAME` says which copies have reported `NAME`.
    """
    for key, values in info.items():
        if key in _NOT_OF_A_COPY or str(key).startswith("_"):
            continue
        if isinstance(values, np.ndarray) and values.size == count and values.dtype.kind in "fiub":
            values = torch.from_numpy(values.astype(np.float64))
        if isinstance(values, Tensor):
            if values.shape in ((count,), (count, 1)):
                column = to_device(values.detach().flatten().double(), device)
                if (is_given := info.get(f"_{key}")) is not None:
                    column = column.where(to_device(torch.as_tensor(is_given).bool(), device), math.nan)
                yield f"{prefix}{key}", column
        elif isinstance(values, Mapping) and prefix.count("/") < _DEEPEST:
            yield from columns_of(values, count, device, f"{prefix}{key}/")


def log_of(info: Mapping[str, Any]) -> dict[str, Any]:
    """Return the numbers that Isaac Lab and rsl_rl's other simulators report for the whole batch."""
    entries = info["log"].items() if isinstance(info.get("log"), dict) else ()
    numbers = {str(name).strip("/"): value for name, value in entries if isinstance(value, (Tensor, *_NUMBERS))}
    return dict(list(numbers.items())[:MAX_INFO_NAMES])
