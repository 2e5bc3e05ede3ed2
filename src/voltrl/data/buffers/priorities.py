"""Prioritised replay (Schaul et al., 2016) draws a step more often if its last TD error was large."""

from typing import Any

import numpy as np
import torch

from voltrl.data.buffers.replay import Replay
from voltrl.errors import require

_BRANCHES = 32
_LEAST_ERROR = 1e-6  # so that a step whose error was 0 can still be drawn


class SumTree:
    """Draws an index in proportion to its weight. A draw and a change both take logarithmic time.

    A node is always summed anew from its children, so the tree depends on the weights and not on their history.
    TorchRL's tree is in a C++ extension, which loads only with the one version of torch that it was built for.
    """

    def __init__(self, size: int) -> None:
        self._levels: list[np.ndarray] = []
        while not self._levels or size > 1:
            size = -(-size // _BRANCHES)
            self._levels.append(np.zeros((size, _BRANCHES)))
        self.weights = self._levels[0].reshape(-1)

    @property
    def total(self) -> float:
        return self._levels[-1].sum()

    def set(self, indices: np.ndarray, weights: np.ndarray | float) -> None:
        self.weights[indices] = weights
        for children, parents in zip(self._levels, self._levels[1:], strict=False):
            indices = indices // _BRANCHES if len(indices) < len(children) else np.arange(len(children))
            parents.reshape(-1)[indices] = children[indices].sum(1)

    def draw(self, count: int) -> np.ndarray:
        indices, uniform = np.zeros(count, np.int64), torch.rand(len(self._levels), count, 1, dtype=torch.float64)
        for level, share in zip(reversed(self._levels), uniform.numpy(), strict=True):
            ends = level.cumsum(1)[indices] if len(level) < count else level[indices].cumsum(1)
            indices = indices * _BRANCHES + (ends > share * ends[:, -1:]).argmax(1)
        return indices


class Priorities:
    """A step is drawn with probability P ∝ |δ|^`exponent`. A new step gets the highest priority so far.

    A step's priority is kept under the number of the row that it led to.
    """

    def __init__(self, replay: Replay, exponent: float) -> None:
        self._replay, self._exponent, self._tree = replay, exponent, SumTree(replay.capacity)
        self._highest, self._seen = 1.0, replay.oldest
        self._drawn = np.zeros(0, np.int64)

    def draw(self, count: int, correction: float) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows `[count, 2]` of the steps, and their importance weights P^−`correction`, at most 1."""
        self._admit_new_rows()
        while True:
            require(self._tree.total > 0, "The replay holds no step yet. Raise data.warmup_steps or data.capacity.")
            self._drawn, oldest = self._tree.draw(count), self._replay.oldest
            rows = oldest + (self._drawn - oldest) % self._replay.capacity
            if len(steps := self._replay.windows_from(rows)) == count:
                weights = self._tree.weights[self._drawn]
                return steps, ((weights.min() / weights) ** correction).astype(np.float32)
            self._set(self._drawn[~np.isin(rows, steps[:, 1])], 0)  # the rows that they started from are overwritten

    def update(self, errors: np.ndarray) -> None:
        """Take the absolute TD errors of the latest draw. One that is not finite changes nothing."""
        is_finite = np.isfinite(errors)
        priorities = (errors[is_finite].astype(np.float64) + _LEAST_ERROR) ** self._exponent
        self._set(self._drawn[is_finite], priorities)
        self._highest = float(priorities.max(initial=self._highest))

    def state_dict(self) -> dict[str, Any]:
        weights = self._tree.weights[: min(self._seen, self._replay.capacity)].astype(np.float32)
        return {"weights": torch.from_numpy(weights), "highest": self._highest, "seen": self._seen}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._set(np.arange(len(state["weights"])), state["weights"].numpy())
        self._highest, self._seen = state["highest"], state["seen"]

    def _admit_new_rows(self) -> None:
        rows, self._seen = np.arange(max(self._seen, self._replay.oldest), self._replay.written), self._replay.written
        if len(rows):
            self._set(rows % self._replay.capacity, self._highest * (self._replay.backs(rows) > 0))

    def _set(self, indices: np.ndarray, weights: Any) -> None:
        self._tree.set(indices, np.asarray(weights, np.float32))  # as a checkpoint stores them
