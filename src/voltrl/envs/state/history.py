"""A batched simulator without a state API is restored by making the same calls to it again."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

_STEP, _RESET = 1, 2


class CallLog:
    """Records the calls to a simulator of `count` copies. The actions stay on their device until they are saved.

    Attributes:
        size: The number of values in all actions.
    """

    def __init__(self, count: int) -> None:
        self.size, self._count = 0, count
        self._calls: list[tuple[np.ndarray, Tensor | None]] = []

    def __len__(self) -> int:
        return len(self._calls)

    def __iter__(self) -> Iterator[tuple[np.ndarray, Tensor | None]]:
        """Yield the copies that took part in each call, with their actions, or with None for a reset."""
        return iter(self._calls)

    def add(self, indices: np.ndarray, actions: Tensor | None = None) -> None:
        self._calls.append((indices, None if actions is None else actions.clone()))
        self.size += 0 if actions is None else actions.numel()

    def state_dict(self) -> dict[str, Any]:
        calls = np.zeros((len(self._calls), self._count), np.uint8)
        for row, (indices, actions) in zip(calls, self._calls, strict=True):
            row[indices] = _RESET if actions is None else _STEP
        steps = [actions for _, actions in self._calls if actions is not None]
        return {"calls": torch.from_numpy(calls), "actions": torch.cat(steps or [torch.empty(0)]).cpu()}


def saved_calls(state: dict[str, Any]) -> Iterator[tuple[np.ndarray, Tensor | None]]:
    """Yield the calls in a `CallLog`'s state, as the log itself did."""
    steps = 0
    for row in state["calls"].numpy():
        indices = np.flatnonzero(row)
        is_step = row[indices[0]] == _STEP
        yield indices, state["actions"][steps : steps + len(indices)] if is_step else None
        steps += len(indices) * is_step
