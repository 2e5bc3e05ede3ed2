"""The store of experience, for offline and online data alike."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torchrl.data import LazyMemmapStorage, LazyTensorStorage, ReplayBuffer

from voltrl.core.record import step_record
from voltrl.core.spec import Discrete, Spec
from voltrl.core.tree import leaves, map_tree
from voltrl.data.sampler import Window, WindowSampler

Rows = dict[str, Any]
"""NumPy columns with one row per observation, so an episode of T steps has T + 1 rows.

`observation`; the `action`, `reward`, `terminated` and `truncated` of the step that led to it, which are zero in an
episode's first row; `step_count`, the steps taken so far; and `back`, the distance to the episode's previous row, or 0.
Any further column is passed on to the batches under its own name. A row never changes once it is written.
"""

_LINKS = ("back", "step_count")


def blank_rows(spec: Spec, count: int) -> Rows:
    """The columns of `count` first rows, without their observations."""
    discrete = isinstance(spec.action, Discrete)
    return {
        "action": np.zeros(count, np.int64) if discrete else np.zeros((count, spec.action.size), np.float32),
        "reward": np.zeros(count, np.float32),
        "terminated": np.zeros(count, bool),
        "truncated": np.zeros(count, bool),
        "back": np.zeros(count, np.int32),
        "step_count": np.zeros(count, np.int32),
    }


def row_bytes(spec: Spec) -> int:
    observation = map_tree(lambda space: space.encode(np.zeros(space.shape)), spec.observation)
    columns = {"observation": observation, "ahead": np.int32(0), **blank_rows(spec, 1)}
    return sum(array.nbytes for _, array in leaves(columns))


class Replay:
    """A ring of `capacity` rows in a TorchRL replay buffer, sampled as step records.

    Args:
        window: The shape of a sample. Batches are `[B, T]` with a `mask`, or `[B]` single steps if this is None.
        directory: Keeps the rows in memory-mapped files there, instead of in RAM.
        first_row: The number of the first row that will be appended.
    """

    def __init__(
        self, capacity: int, window: Window | None = None, directory: Path | None = None, first_row: int = 0
    ) -> None:
        self.capacity, self.window = capacity, window
        self._sampler = WindowSampler(capacity, window or Window(), first_row)
        storage = (
            LazyTensorStorage(capacity) if directory is None else LazyMemmapStorage(capacity, scratch_dir=directory)
        )
        self._buffer = ReplayBuffer(storage=storage, sampler=self._sampler, collate_fn=lambda rows: rows)

    @property
    def oldest(self) -> int:
        """The number of the oldest row that is still held."""
        return self._sampler.oldest

    @property
    def written(self) -> int:
        """The number that the next row will get."""
        return self._sampler.written

    def __len__(self) -> int:
        return self.written - self.oldest

    def append(self, rows: Rows) -> np.ndarray:
        """Add at most `capacity` rows, overwriting the oldest, and return their numbers."""
        count = len(rows["back"])
        if count > self.capacity:
            raise ValueError(f"{count} rows do not fit a replay of {self.capacity}")
        self._buffer.extend(TensorDict({key: rows[key] for key in rows if key not in _LINKS}, [count]))
        return self._sampler.link(rows["back"], rows["step_count"])

    def rows(self, start: int, stop: int) -> Rows:
        """A copy of the rows with these numbers."""
        slots = self._sampler.slots(np.arange(start, stop))
        columns = map_tree(torch.Tensor.numpy, self._buffer.storage[torch.from_numpy(slots)].to_dict())
        return {**columns, "back": self._sampler.back[slots], "step_count": self._sampler.step_count[slots]}

    def sample(self, batch_size: int) -> TensorDict:
        rows, info = self._buffer.sample(batch_size, return_info=True)
        slots, columns = info["index"], rows.to_dict()
        origin, result = (0, 1) if self.window is None else (slice(None, -1), slice(1, None))
        observation = columns.pop("observation")
        steps = {key: column[:, result] for key, column in columns.items()}
        if self.window is not None:
            steps["mask"] = slots[:, origin] != slots[:, result]
        return step_record(
            observation=map_tree(lambda column: column[:, origin], observation),
            next_observation=map_tree(lambda column: column[:, result], observation),
            step_count=torch.from_numpy(self._sampler.step_count[slots[:, origin].numpy()]).long(),
            **steps,
        )
