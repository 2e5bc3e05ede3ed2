"""The replay buffer of off-policy learning."""

import tempfile
from functools import reduce
from operator import getitem
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.core.record import Window, step_record, to_device
from voltrl.core.spec import Spec
from voltrl.data.buffers.windows import WindowSampler
from voltrl.data.collector import Transition
from voltrl.system.tree import Tree, leaves, map_tree

Rows = dict[str, Any]
"""NumPy columns with one row per observation, so an episode of T steps has T + 1 rows.

`observation`; the `action`, `reward`, `terminated` and `truncated` of the step that led to it, which are zero in an
episode's first row; `step_count`, the steps taken so far; and `back`, the distance to the episode's previous row, or 0.
Where windows cross episodes, a first row's `back` leads to the environment's previous episode.
Any further column is passed on to the batches under its own name, and is zero in a row that came without it.
A row never changes once it is written, apart from its `state`: a dict of columns, in a replay that keeps the policy's
state after each observation.
"""

_KEPT_APART = ("back", "step_count", "state")
RESERVED = (
    *_KEPT_APART,
    *("observation", "is_init", "task", "reward", "terminated", "truncated"),
    *("mask", "next", "next_observation", "from_policy"),
)


def blank_rows(spec: Spec, count: int) -> Rows:
    """The columns of `count` first rows, without their observations."""
    return {
        "action": spec.blank_actions(count),
        "reward": np.zeros(count, np.float32),
        "terminated": np.zeros(count, bool),
        "truncated": np.zeros(count, bool),
        "back": np.zeros(count, np.int32),
        "step_count": np.zeros(count, np.int32),
    }


def row_bytes(spec: Spec, blank_state: Rows | None = None) -> int:
    observation = spec.blank_observations(1)
    columns = {"observation": observation, "ahead": np.int32(0), "state": blank_state or {}, **blank_rows(spec, 1)}
    return sum(array.nbytes for _, array in leaves(columns))


class Replay:
    """A ring of `capacity` rows, sampled as step records.

    Its tensors are read and written directly. TorchRL's `ReplayBuffer` would cost a tenth of a small update.

    Args:
        window: The shape of a sample. Batches are `[B, T]` with a `mask`, or `[B]` single steps if this is None.
        directory: Keeps the rows in memory-mapped files there, instead of in RAM.
        first_row: The number of the first row that will be appended.
        blank_state: One row of the `state` columns, if there are any. Rows that come without a state get this one.
        device: Keeps the rows there. Their links and states stay on the host.
    """

    def __init__(
        self,
        capacity: int,
        window: Window | None = None,
        directory: Path | None = None,
        first_row: int = 0,
        blank_state: Rows | None = None,
        device: torch.device | str = "cpu",
    ) -> None:
        self.capacity, self.window, self.blank_state = capacity, window, blank_state or {}
        self._sampler = WindowSampler(capacity, window or Window(), first_row)
        self.device = torch.device(device)
        self._directory = directory
        self._columns: dict[str, Tree] = {}
        self.last_rows: dict[int, int] = {}
        """The number of each environment's latest row."""
        self._states = {
            name: _column(capacity, blank, directory and directory / f"state-{name}.npy")
            for name, blank in self.blank_state.items()
        }

    @property
    def joins_episodes(self) -> bool:
        return self.window is not None and self.window.across_episodes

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

    def add_starts(self, indices: np.ndarray, observation: Tree, spec: Spec) -> Rows:
        """Store the first observations of new episodes in these environments, and return their rows."""
        rows = {"observation": observation, **blank_rows(spec, len(indices))}
        return self._follow(indices, rows, is_linked=self.joins_episodes)

    def add(self, transition: Transition, states: Rows) -> Rows:
        """Store a transition, and return its rows. `states` are the policy's, after it saw the observation."""
        indices = transition.indices
        if states:
            previous = np.array([self.last_rows[index] for index in indices.tolist()])
            self.set_states(previous[previous >= 0], {name: column[previous >= 0] for name, column in states.items()})
        rows = {
            "observation": transition.next_observation,
            "action": transition.action,
            "reward": transition.reward.astype(np.float32),
            "terminated": transition.terminated,
            "truncated": transition.truncated,
            "step_count": transition.step_count + 1,
            **transition.extras,
        }
        if transition.extras:
            rows["from_policy"] = np.ones(len(indices), bool)
        return self._follow(indices, rows, is_linked=True)

    def expect(self, extras: Rows) -> None:
        """Given one row of a policy's outputs, add their columns before a transition brings any."""
        if extras and "from_policy" not in self._columns:
            self._allocate(TensorDict({**extras, "from_policy": np.zeros(1, bool)}, [1])[0])

    def append(self, rows: Rows) -> np.ndarray:
        """Add at most `capacity` rows, overwriting the oldest, and return their numbers."""
        count = len(rows["back"])
        if count > self.capacity:
            raise ValueError(f"{count} rows do not fit a replay of {self.capacity}")
        if new := {name: rows[name] for name in rows if name not in self._columns and name not in _KEPT_APART}:
            self._allocate(TensorDict(new, [count])[0])
        numbers = self._sampler.link(rows["back"], rows["step_count"])
        self._write(self._columns, rows, self._sampler.slots(numbers))
        self.set_states(numbers, rows.get("state", self.blank_state))
        return numbers

    def append_episodes(self, rows: Rows) -> None:
        """Add episodes that lie back to back. Where windows cross episodes, each is linked to the row before it."""
        follows = (rows["step_count"] == 0) & (self.written + np.arange(len(rows["back"])) > self.oldest)
        self.append({**rows, "back": np.where(follows & self.joins_episodes, 1, rows["back"])})

    def rows(self, start: int, stop: int) -> Rows:
        """A copy of the rows with these numbers, without their states."""
        slots = self._sampler.slots(np.arange(start, stop))
        columns = map_tree(lambda column: column.cpu().numpy(), self._take(slots, self._columns))
        return {**columns, "back": self._sampler.back[slots], "step_count": self._sampler.step_count[slots]}

    def backs(self, numbers: np.ndarray) -> np.ndarray:
        return self._sampler.back[self._sampler.slots(numbers)]

    def states(self, numbers: np.ndarray) -> Rows:
        return {name: column[self._sampler.slots(numbers)] for name, column in self._states.items()}

    def set_states(self, numbers: np.ndarray, states: Rows) -> None:
        """Of several values for one row, the last counts."""
        for name, column in self._states.items():
            column[self._sampler.slots(numbers)] = states[name]

    def sample(self, batch_size: int) -> TensorDict:
        return self.read(self.draw(batch_size))

    def draw(self, count: int) -> np.ndarray:
        """The numbers `[count, T + 1]` of the rows of random windows, for `read`."""
        return self._sampler.draw(count)

    def windows_from(self, numbers: np.ndarray) -> np.ndarray:
        """Likewise, the windows whose first steps led to these rows. Those that are not whole are left out."""
        return self._sampler.whole_windows(numbers[numbers >= self.oldest])

    def onward(self, numbers: np.ndarray, count: int) -> np.ndarray:
        """Return these rows and the next ones of their episodes, `[..., count]`. An episode's newest row repeats."""
        rows = [numbers]
        for _ in range(count - 1):
            rows.append(rows[-1] + self._sampler.ahead[self._sampler.slots(rows[-1])])
        return np.stack(rows, -1)

    def column(self, path: tuple[str, ...], numbers: np.ndarray) -> Tree:
        """Return a copy of one column in these rows, such as `("reward",)` or `("observation", "camera")`."""
        return self._take(self._sampler.slots(numbers), reduce(getitem, path, self._columns))

    def read(self, windows: np.ndarray) -> TensorDict:
        slots = self._sampler.slots(windows)
        columns, counts = self._take(slots, self._columns), self._sampler.step_count[slots]
        origin, result = (0, 1) if self.window is None else (slice(None, -1), slice(1, None))
        observation = columns.pop("observation")
        steps = map_tree(lambda column: column[:, result], columns)
        if self.window is not None:
            steps["mask"] = self._send((windows[:, origin] != windows[:, result]) & (counts[:, result] > 0))
        return step_record(
            observation=map_tree(lambda column: column[:, origin], observation),
            next_observation=map_tree(lambda column: column[:, result], observation),
            step_count=self._send(counts[:, origin].astype(np.int64)),
            **steps,
        )

    def _follow(self, indices: np.ndarray, rows: Rows, *, is_linked: bool) -> Rows:
        """Append one row for each of these environments, and link it to that environment's previous row."""
        if is_linked:
            previous = enumerate([self.last_rows.get(index, -1) for index in indices.tolist()], self.written)
            rows["back"] = np.array([number - last if last >= 0 else 0 for number, last in previous], np.int64)
        self.last_rows.update(zip(indices.tolist(), self.append(rows).tolist(), strict=True))
        return rows

    def _write(self, columns: dict[str, Tree], rows: Rows, slots: np.ndarray) -> None:
        """A column that the rows lack gets zeros."""
        for name, kept in columns.items():
            if isinstance(kept, dict):
                self._write(kept, rows.get(name, {}), slots)
            elif kept.is_cpu:  # for a few rows, NumPy takes a fraction of the time
                kept.numpy()[slots] = rows.get(name, 0)
            elif name in rows:
                kept.index_copy_(0, self._send(slots), self._send(rows[name]).to(kept.dtype))
            else:
                kept.index_fill_(0, self._send(slots), 0)

    def _allocate(self, row: TensorDict) -> None:
        """Add columns with the shapes and types of this row. They are zero in the rows that are there already."""
        if self._directory is None:
            storage: TensorDict = torch.empty_like(row.to(self.device).expand(self.capacity))
        else:
            storage = row.cpu().expand(self.capacity).memmap_like(tempfile.mkdtemp(dir=self._directory))
        columns = map_tree(lambda column: column.as_subclass(torch.Tensor), storage.to_dict())
        map_tree(lambda column: column[: len(self)].zero_(), columns)
        self._columns |= columns

    def _take(self, slots: np.ndarray, columns: Tree) -> Tree:
        flat = self._send(slots.ravel())
        return map_tree(lambda kept: kept.index_select(0, flat).view(*slots.shape, *kept.shape[1:]), columns)

    def _send(self, array: np.ndarray | torch.Tensor) -> torch.Tensor:
        """A simulator on a GPU gives its observations as tensors."""
        return to_device(torch.from_numpy(array) if isinstance(array, np.ndarray) else array, self.device)


def _column(capacity: int, blank: np.ndarray, file: Path | None) -> np.ndarray:
    shape = (capacity, *blank.shape[1:])
    return np.empty(shape, blank.dtype) if file is None else np.lib.format.open_memmap(file, "w+", blank.dtype, shape)
