"""On-policy methods use this rollout buffer. It holds one rank's latest rollouts, and saves them as files."""

import itertools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voltrl.core.record import to_device
from voltrl.core.spec import Spec
from voltrl.data.buffers.segments import read_file, write_new_file
from voltrl.system import distributed
from voltrl.system.tree import Tree, leaves, map_tree


def blank_step(spec: Spec) -> Tree:
    """Return the columns of one step, as zeros. `continues` says that the next row is the same episode's next step."""
    return {
        "observation": map_tree(lambda rows: rows[0, ...], spec.blank_observations(1)),
        "action": spec.blank_actions(1)[0, ...],
        "continues": np.False_,
        **dict.fromkeys(("log_prob", "value", "advantage", "target"), np.float32(0)),
    }


def step_bytes(spec: Spec) -> int:
    return sum(array.nbytes for _, array in leaves(blank_step(spec)))


class RolloutBuffer:
    """A ring of `size` rollouts, each of `shape` (environments, steps). They are collected in place, and never copied.

    Rows are ordered by rollout, then by environment, and then by step.

    Args:
        device: Where they are kept.
        directory: If given, the rollouts are kept in memory-mapped files there instead of in RAM.
    """

    def __init__(
        self, spec: Spec, size: int, shape: tuple[int, int], directory: Path | None = None, device: Any = "cpu"
    ) -> None:
        self.device = torch.device(device)
        self.size, self.shape, self.rollout_rows = size, shape, shape[0] * shape[1]
        self._directory, self._file_numbers = directory, itertools.count()
        self._columns = map_tree(lambda blank: self._allocate(torch.tensor(blank)), blank_step(spec))
        self.annotations: dict[str, Tensor] = {}
        """These extra columns cover all rows, and last for one auxiliary phase."""
        self._files: dict[tuple[Path, int], str] = {}

    def __getitem__(self, number: int) -> Tree:
        """Return views of the rollout with this number."""
        return map_tree(lambda c: c.view(self.size, *self.shape, *c.shape[1:])[number % self.size], self._columns)

    def write(self, number: int, columns: dict[str, Tree]) -> None:
        """Copy tensors `[environments, steps, ...]` into a rollout. A name that is new becomes a further column."""
        new = {name: column for name, column in columns.items() if name not in self._columns}
        self._columns |= map_tree(lambda column: self._allocate(column[0, 0]), new)
        map_tree(lambda column, kept: kept.copy_(column.detach()), columns, self[number])

    def first_row(self, number: int) -> int:
        return number % self.size * self.rollout_rows

    def take(self, rows: np.ndarray, batches: int = 1) -> Tree:
        """Return copies of these rows, as tensors. They form so many `batches`, and no step continues into the next."""
        is_next, size = np.append(rows[1:] == rows[:-1] + 1, False), len(rows) // batches
        is_next[size - 1 :: size] = False
        indices = to_device(torch.from_numpy(rows), self.device)
        steps = map_tree(lambda column: column.index_select(0, indices), self._columns | self.annotations)
        steps["continues"] &= to_device(torch.from_numpy(is_next), self.device)
        return steps

    def annotate(self, function: Callable[[Tree], dict[str, Tensor]], pieces: int) -> None:
        """Make the `annotations` from the observations, a piece at a time."""
        count, self.annotations = self.size * self.rollout_rows // pieces, {}
        for start in range(0, count * pieces, count):
            rows = slice(start, start + count)
            observation = map_tree(lambda column, rows=rows: column[rows], self._columns["observation"])
            for name, part in function(observation).items():
                if not start:
                    self.annotations[name] = torch.empty(
                        count * pieces, *part.shape[1:], dtype=part.dtype, device=self.device
                    )
                self.annotations[name][rows] = part

    def save(self, numbers: range, directory: Path) -> list[str]:
        """Write the rollouts that `directory` does not have yet, and return the file names of all these rollouts."""
        keys = [(directory.resolve(), number) for number in numbers]
        self._files = {
            key: self._files.get(key) or write_new_file(directory, f"rollout-{key[1]:08}", self._tensors(key[1]))
            for key in keys
        }
        return list(self._files.values())

    def state_dict(self, numbers: range, *, in_files: bool) -> dict[str, Any]:
        """Return a state that names the files that `save` just wrote. Without `in_files`, it holds the rollouts."""
        files = {number: name for (_, number), name in self._files.items()}
        annotations = self.annotations if numbers else {}
        return {
            "rollouts": {number: files[number] if in_files else self._tensors(number) for number in numbers},
            "annotations": map_tree(
                lambda c: c.cpu().unflatten(0, (self.size, *self.shape)).transpose(0, 1), annotations
            ),
        }

    def restore(self, states: list[dict[str, Any]], directory: Path) -> None:
        """Restore this rank's shard from the saved states of all ranks, however many there were."""
        for number in states[0]["rollouts"]:
            saved = [state["rollouts"][number] for state in states]
            self.write(
                number, _own_shard(saved, lambda part: read_file(directory / part) if isinstance(part, str) else part)
            )
            if len(states) == distributed.world_size() and isinstance(name := saved[distributed.rank()], str):
                self._files[directory.resolve(), number] = name
        annotations = _own_shard([state["annotations"] for state in states])
        self.annotations = map_tree(lambda column: column.transpose(0, 1).flatten(0, 2).to(self.device), annotations)

    def _allocate(self, like: Tensor) -> Tensor:
        shape = (self.size * self.rollout_rows, *like.shape)
        if self._directory is None:
            return torch.empty(shape, dtype=like.dtype, device=self.device)
        path = self._directory / f"{next(self._file_numbers)}.memmap"
        return torch.from_file(str(path), True, math.prod(shape), dtype=like.dtype).view(shape)

    def _tensors(self, number: int) -> Tree:
        """A view would be saved with all of the ring's memory."""
        return map_tree(lambda column: torch.from_numpy(column.cpu().numpy()), self[number])


def _own_shard(saved: list[Any], read: Callable[[Any], Tree] = lambda part: part) -> Tree:
    """Return this rank's shard of the environments, which are on the first axis."""
    rank, ranks = distributed.rank(), distributed.world_size()
    if len(saved) == ranks:
        return read(saved[rank])
    return map_tree(lambda *parts: torch.cat(parts)[rank::ranks], *map(read, saved))
