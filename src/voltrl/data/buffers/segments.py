"""A replay is saved as segments: files of consecutive rows. Rows never change, so a save writes only the new ones.

If the replay keeps recurrent states, those do change. They have their own files, which each save writes anew.
A checkpoint lists one rank's segments under the key `shards`.
"""

import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from voltrl.checkpoint.format import read_tensors, write_tensors
from voltrl.data.buffers.replay import Replay, Rows
from voltrl.errors import require
from voltrl.system.tree import map_tree

SEGMENT_BYTES = 16_000_000  # bounds the memory that saving and loading need beyond the replay itself


class SavedReplay:
    """Knows which rows of one replay are already on disk."""

    def __init__(self, replay: Replay, row_bytes: int) -> None:
        self._replay = replay
        self._rows_per_segment = max(1, SEGMENT_BYTES // row_bytes)
        self._directory: Path | None = None
        self._segments: list[dict[str, Any]] = []

    def save(self, directory: Path) -> list[str]:
        """Write the rows that `directory` lacks, and return the names of all the files that the replay needs."""
        if directory.resolve() != self._directory:
            self._directory, self._segments = directory.resolve(), []
        self._segments = [segment for segment in self._segments if segment["stop"] > self._replay.oldest]
        for segment in self._cut(self._segments[-1]["stop"] if self._segments else self._replay.oldest):
            name = write_new_file(directory, f"{segment['start']:012}", segment.pop("rows"))
            self._segments.append({**segment, "file": name})
        if self._replay.blank_state:
            self._segments = [
                {
                    **segment,
                    "state_file": write_new_file(directory, f"{segment['start']:012}-state", self._states(segment)),
                }
                for segment in self._segments
            ]
        return [segment[key] for segment in self._segments for key in ("file", "state_file") if key in segment]

    def state_dict(self, *, in_files: bool) -> dict[str, Any]:
        """Return a state that names the files that `save` just wrote. Without `in_files`, it holds the rows."""
        replay = self._replay
        segments = list(self._segments if in_files else self._cut(replay.oldest))
        if replay.blank_state and not in_files:
            segments = [{**segment, "state": self._states(segment)} for segment in segments]
        return {"capacity": replay.capacity, "oldest": replay.oldest, "written": replay.written, "shards": segments}

    def restore(self, state: dict[str, Any], directory: Path) -> None:
        """Fill an empty replay whose first row is `state["oldest"]`."""
        for rows in read_rows(state, directory):
            self._replay.append(rows)
        self._directory, self._segments = (
            directory.resolve(),
            [segment for segment in state["shards"] if "file" in segment],
        )

    def _cut(self, first: int) -> Iterator[dict[str, Any]]:
        for start in range(first, self._replay.written, self._rows_per_segment):
            stop = min(start + self._rows_per_segment, self._replay.written)
            yield {"start": start, "stop": stop, "rows": map_tree(torch.from_numpy, self._replay.rows(start, stop))}

    def _states(self, segment: dict[str, Any]) -> dict[str, Any]:
        numbers = np.arange(max(segment["start"], self._replay.oldest), segment["stop"])
        return map_tree(torch.Tensor.cpu, self._replay.states(numbers))


def write_new_file(directory: Path, stem: str, columns: dict[str, Any]) -> str:
    """Write a file under a new name, because an older checkpoint may hold other rows with the same numbers."""
    name = f"replay/{stem}-{uuid.uuid4().hex[:12]}.pt"
    write_tensors(directory / name, columns)
    return name


def read_rows(state: dict[str, Any], directory: Path) -> Iterator[Rows]:
    """Yield the rows of a saved replay, oldest first, one segment at a time."""
    return (read_segment(segment, state["oldest"], directory) for segment in state["shards"])


def read_segment(segment: dict[str, Any], oldest: int, directory: Path) -> Rows:
    """Return the segment's rows from number `oldest` on. The replay had overwritten the earlier ones."""
    rows = read_file(directory / segment["file"]) if "file" in segment else segment["rows"]
    rows = map_tree(lambda column: column[max(0, oldest - segment["start"]) :].numpy(), rows)
    states = read_file(directory / segment["state_file"]) if "state_file" in segment else segment.get("state")
    return {**rows, "state": map_tree(torch.Tensor.numpy, states)} if states else rows


def read_file(path: Path) -> dict[str, Any]:
    require(
        path.is_file(),
        f"The checkpoint's replay is missing: there is no {path}.\n"
        "Keep the replay/ folder beside the checkpoint, or start a new run from its weights with init_from=.",
    )
    return read_tensors(path)
