"""Saving a replay as files of consecutive rows. Rows never change, so a save writes only the new ones.

Their states do change, if the replay keeps any. Those have files of their own, which each save writes anew.
"""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from voltrl.core.checkpoint import read_tensors, write_tensors
from voltrl.core.tree import map_tree
from voltrl.data.replay import Replay, Rows
from voltrl.errors import require

SHARD_BYTES = 16_000_000  # bounds the memory that saving and loading need beyond the replay itself


class Shards:
    """Knows which rows of one replay are already on disk."""

    def __init__(self, replay: Replay, row_bytes: int) -> None:
        self._replay = replay
        self._rows_per_shard = max(1, SHARD_BYTES // row_bytes)
        self._directory: Path | None = None
        self._shards: list[dict[str, Any]] = []

    def save(self, directory: Path) -> list[str]:
        """Write the rows that `directory` lacks, and return the names of all the files that the replay needs."""
        if directory.resolve() != self._directory:
            self._directory, self._shards = directory.resolve(), []
        self._shards = [shard for shard in self._shards if shard["stop"] > self._replay.oldest]
        for shard in self._cut(self._shards[-1]["stop"] if self._shards else self._replay.oldest):
            name = write_new_file(directory, f"{shard['start']:012}", shard.pop("rows"))
            self._shards.append({**shard, "file": name})
        if self._replay.blank_state:
            self._shards = [
                {**shard, "state_file": write_new_file(directory, f"{shard['start']:012}-state", self._states(shard))}
                for shard in self._shards
            ]
        return [shard[key] for shard in self._shards for key in ("file", "state_file") if key in shard]

    def state_dict(self, *, in_files: bool) -> dict[str, Any]:
        """Names the files that `save` has just written, or else holds the rows themselves."""
        replay = self._replay
        shards = list(self._shards if in_files else self._cut(replay.oldest))
        if replay.blank_state and not in_files:
            shards = [{**shard, "state": self._states(shard)} for shard in shards]
        return {"capacity": replay.capacity, "oldest": replay.oldest, "written": replay.written, "shards": shards}

    def restore(self, state: dict[str, Any], directory: Path) -> None:
        """Fill an empty replay whose first row is `state["oldest"]`."""
        for rows in read_rows(state, directory):
            self._replay.append(rows)
        self._directory, self._shards = directory.resolve(), [shard for shard in state["shards"] if "file" in shard]

    def _cut(self, first: int) -> Iterator[dict[str, Any]]:
        for start in range(first, self._replay.written, self._rows_per_shard):
            stop = min(start + self._rows_per_shard, self._replay.written)
            yield {"start": start, "stop": stop, "rows": map_tree(torch.from_numpy, self._replay.rows(start, stop))}

    def _states(self, shard: dict[str, Any]) -> dict[str, Any]:
        numbers = np.arange(max(shard["start"], self._replay.oldest), shard["stop"])
        return map_tree(torch.from_numpy, self._replay.states(numbers))


def write_new_file(directory: Path, stem: str, columns: dict[str, Any]) -> str:
    """A name is never used twice: an older checkpoint may hold other rows with the same numbers."""
    name = f"replay/{stem}-{uuid.uuid4().hex[:12]}.pt"
    write_tensors(directory / name, columns)
    return name


def read_rows(state: dict[str, Any], directory: Path) -> Iterator[Rows]:
    """The rows of a saved replay, oldest first, a shard at a time."""
    return (read_shard(shard, state["oldest"], directory) for shard in state["shards"])


def read_shard(shard: dict[str, Any], oldest: int, directory: Path) -> Rows:
    """The shard's rows from number `oldest` on. The replay had overwritten the earlier ones."""
    rows = read_file(directory / shard["file"]) if "file" in shard else shard["rows"]
    rows = map_tree(lambda column: column[max(0, oldest - shard["start"]) :].numpy(), rows)
    states = read_file(directory / shard["state_file"]) if "state_file" in shard else shard.get("state")
    return {**rows, "state": map_tree(torch.Tensor.numpy, states)} if states else rows


def read_file(path: Path) -> dict[str, Any]:
    require(
        path.is_file(),
        f"The checkpoint's replay is missing: there is no {path}.\n"
        "Keep the replay/ folder beside the checkpoint, or start a new run from its weights with init_from=.",
    )
    return read_tensors(path)
