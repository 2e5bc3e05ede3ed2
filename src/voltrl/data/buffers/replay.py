"""The replay buffer of off-policy learning."""

import tempfile
from functools import partial, reduce
from operator import getitem, itemgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.core.record import Window, on_host, step_record, take_rows, to_device
from voltrl.core.spec import Spec
from voltrl.data.buffers.windows import WindowSampler
from voltrl.data.collector import Transition
from voltrl.system.tree import Tree, leaves, map_tree

Rows = dict[str, Any]
"""Columns, as arrays or tensors, with one row per observation, so an episode of T steps has T + 1 rows.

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
        device: Keeps the rows there. Their links stay on the host, which draws the windows.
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
        self.last_rows = np.zeros(0, np.int64)
        """The number of the row that each environment's next step follows, or −1."""
        self._states = self._new_columns(self.blank_state) if self.blank_state else {}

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

    def add(self, step: Transition, states: Rows, spec: Spec) -> list[Rows]:
        """Store the usable steps of a transition, each after a first row if it follows none. Return the new rows.

        `states` are the policy's, after it saw the observation.
        """
        added, previous = list[Rows](), self.last_rows
        if len(indices := step.usable.nonzero()[0]) < len(previous):
            self.last_rows[step.valid & ~step.usable] = -1
            step, states = step.rows(indices), map_tree(partial(take_rows, indices), states)
            previous = previous[indices]
        if not len(indices):
            return added
        if len(starts := ((previous < 0) | (step.step_count == 0)).nonzero()[0]):
            observation, counts = map_tree(partial(take_rows, starts), step.observation), step.step_count[starts]
            added.append({**blank_rows(spec, len(starts)), "observation": observation, "step_count": counts})
            previous[starts] = self._follow(
                added[0], previous[starts] if self.joins_episodes else np.full(len(starts), -1)
            )
        if states:
            self.set_states(previous, states)
        rows = {"observation": step.next_observation, "action": step.action, "step_count": step.step_count + 1}
        rows |= {"reward": step.reward, "terminated": step.terminated, "truncated": step.truncated}
        if step.extras:
            rows |= {**step.extras, "from_policy": np.ones(len(indices), bool)}
        self.last_rows[indices] = self._follow(rows, previous)
        return [*added, rows]

    def expect(self, extras: Rows) -> None:
        """Given one row of a policy's outputs, add their columns before a transition brings any."""
        if extras and "from_policy" not in self._columns:
            self._columns |= self._new_columns({**extras, "from_policy": np.zeros(1, bool)})

    def append(self, rows: Rows) -> np.ndarray:
        """Add at most `capacity` rows, overwriting the oldest, and return their numbers."""
        count = len(rows["back"])
        if count > self.capacity:
            raise ValueError(f"{count} rows do not fit a replay of {self.capacity}")
        if new := {name: rows[name] for name in rows if name not in self._columns and name not in _KEPT_APART}:
            self._columns |= self._new_columns(new)
        first = (self.written - self._sampler.first_row) % self.capacity
        self._write(self._columns, rows, first, count)
        if self._states:
            blank = map_tree(lambda row: _as_tensor(row).expand(count, *row.shape[1:]), self.blank_state)
            self._write(self._states, rows.get("state") or blank, first, count)
        return self._sampler.link(rows["back"], rows["step_count"])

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

    def states(self, numbers: np.ndarray) -> dict[str, Tensor]:
        return self._take(self._sampler.slots(numbers), self._states)

    def set_states(self, numbers: np.ndarray, states: Rows) -> None:
        """Of several values for one row, the last counts."""
        slots, from_the_end = np.unique(self._sampler.slots(numbers).ravel()[::-1], return_index=True)
        for name, column in self._states.items():
            values = self._send(states[name]).reshape(numbers.size, *column.shape[1:])
            column[self._send(slots)] = take_rows(numbers.size - 1 - from_the_end, values).to(column.dtype)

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
        slots, others = self._sampler.slots(windows), dict(self._columns)
        observations, counts = others.pop("observation"), self._sampler.step_count[slots]
        origin, result = (0, 1) if self.window is None else (slice(None, -1), slice(1, None))
        steps = self._take(slots[:, result], others)
        if self.window is None:
            before, after = (self._take(slots[:, end], observations) for end in (origin, result))
        else:  # the two overlap, so one copy serves both
            both = self._take(slots, observations)
            before, after = (map_tree(itemgetter((slice(None), end)), both) for end in (origin, result))
            steps["mask"] = self._send((windows[:, origin] != windows[:, result]) & (counts[:, result] > 0))
        step_count = self._send(counts[:, origin].astype(np.int64))
        return step_record(observation=before, next_observation=after, step_count=step_count, **steps)

    def _follow(self, rows: Rows, previous: np.ndarray) -> np.ndarray:
        """Append rows that each follow one of the `previous` rows, or none where that is −1."""
        rows["back"] = (np.arange(self.written, self.written + len(previous)) - previous) * (previous >= 0)
        return self.append(rows)

    def _write(self, columns: dict[str, Tree], rows: Rows, first: int, count: int) -> None:
        """Write from the slot `first` on, and around the ring's end. A column that the rows lack gets zeros."""
        beyond = first + count - self.capacity
        for name, kept in columns.items():
            if isinstance(kept, dict):
                self._write(kept, rows.get(name, {}), first, count)
                continue
            values = rows[name] if name in rows else kept.new_zeros(()).expand(count, *kept.shape[1:])
            if count == 1 and kept.is_cpu:  # NumPy writes one row in a third of the time
                kept.numpy()[first : first + 1] = on_host(values).numpy() if isinstance(values, Tensor) else values
                continue
            values = self._send(values)
            if beyond <= 0:
                kept[first : first + count] = values
            else:
                kept[first:], kept[:beyond] = values[:-beyond], values[-beyond:]

    def _new_columns(self, rows: Rows) -> dict[str, Tree]:
        """Return columns with the shapes and types of these rows. They are zero in the rows that are there already."""
        row = TensorDict(map_tree(lambda column: _as_tensor(column[:1]), rows), [1])[0]
        if "reward" in rows:
            row["reward"] = row["reward"].float()
        if self._directory is None:
            storage: TensorDict = torch.empty_like(row.to(self.device).expand(self.capacity))
        else:
            storage = row.cpu().expand(self.capacity).memmap_like(tempfile.mkdtemp(dir=self._directory))
        columns = map_tree(lambda column: column.as_subclass(torch.Tensor), storage.to_dict())
        map_tree(lambda column: column[: len(self)].zero_(), columns)
        return columns

    def _take(self, slots: np.ndarray, columns: Tree) -> Tree:
        flat = self._send(slots.ravel())
        rows = map_tree(lambda kept: kept.index_select(0, flat), columns)
        return rows if slots.ndim == 1 else map_tree(lambda each: each.view(*slots.shape, *each.shape[1:]), rows)

    def _send(self, values: np.ndarray | Tensor) -> Tensor:
        return to_device(_as_tensor(values), self.device)


def _as_tensor(values: np.ndarray | Tensor) -> Tensor:
    if isinstance(values, Tensor):
        return values
    return torch.from_numpy(values if values.flags.writeable else values.copy())
