"""This module reads TD-MPC2's chunks (Hansen et al., 2024).

A chunk has `obs`, `action`, `reward` and `task`, each of shape `[episodes, T + 1, ...]`. A row holds an observation
with the action and reward that led to it. In row 0, the action and reward are NaN or uninitialised memory, so they are
dropped whatever their values are. Every episode ends at a time limit.
"""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.datasets.formats import source
from voltrl.datasets.formats.columns import unused_role_notes
from voltrl.datasets.formats.source import Block, Column, Source, as_array, checked
from voltrl.datasets.settings import Reading
from voltrl.errors import UserError, require

PUBLISHED_CHUNKS = {"mt30": 4, "mt80": 20}

_SHIFT = "As in TD-MPC2's data, a row holds the action and reward that led to it, so those of row 0 are dropped."
_KEYS = ("obs", "action", "reward", "task")


def recognizes(arrays: Any) -> bool:
    if not isinstance(arrays, dict) or not set(_KEYS[:3]) <= arrays.keys() <= set(_KEYS):
        return False
    rewards = as_array(arrays["reward"])
    if len(rewards.shape) < 2 or rewards.shape[1] < 2 or rewards.dtype.kind != "f" or not rewards.shape[0]:
        return False
    return "task" in arrays or bool(np.isnan(rewards[0:1][0, 0]).all())


def read(arrays: Mapping[str, Any], file: object, reading: Reading) -> Source:
    columns = {key: Column(arrays[key], key, file).require_array() for key in arrays}
    values = {key: as_array(array) for key, array in arrays.items()}
    count, rows = values["reward"].shape[:2]
    for key, array in values.items():
        fits = array.shape[:2] == (count, rows) and (key in ("obs", "action") or math.prod(array.shape[2:]) == 1)
        require(
            fits or (key == "task" and array.shape == (count,)),
            f"{file}: {key} has shape {array.shape}, and reward has {count} episodes of {rows} rows. They must match.",
        )
    size = max(1, source.BLOCK_BYTES // sum(column.row_bytes for column in columns.values()))

    def steps(key: str, start: int, first_row: int) -> np.ndarray:
        def where(index: tuple[int, ...]) -> str:
            return f"{file}: {key} has {{}} in episode {start + index[0]}, row {first_row + index[1]}"

        return checked(values[key][start : start + size][:, first_row:], where)

    def blocks() -> Iterator[Block]:
        for start in range(0, count, size):
            observations = steps("obs", start, 0)
            actions, rewards = steps("action", start, 1), steps("reward", start, 1)
            yield Block(
                observations[:, :-1].reshape(-1, *observations.shape[2:]),
                actions.reshape(-1, *actions.shape[2:]),
                rewards.reshape(-1),
                last_steps=np.arange(1, len(rewards) + 1) * (rows - 1) - 1,
                terminated=np.zeros(len(rewards), bool),
                final_observations=observations[:, -1],
                tasks=_tasks(columns["task"], start, start + size) if "task" in columns else None,
            )

    observation, action = (columns[key].empty[:, 0] for key in ("obs", "action"))
    facts: dict[str, Any] = {"normalized_actions": True, "has_tasks": "task" in arrays}
    facts["notes"] = (_SHIFT, *unused_role_notes(reading.columns))
    return Source("tdmpc2", count * (rows - 1), observation, action, blocks, **facts)


def require_every_chunk(folder: Path, files: Sequence[Path]) -> None:
    """Refuse a folder with a gap in its chunk numbers, which start at 0."""
    numbers = {int(match[1]) for file in files if (match := re.fullmatch(r"chunk_(\d+)\.pt", file.name))}
    if numbers and (missing := next(n for n in range(len(numbers) + 1) if n not in numbers)) < max(numbers):
        raise UserError(
            f"{folder} has chunk_{max(numbers)}.pt, and lacks chunk_{missing}.pt.\n"
            "Get it, or list the chunks to use: data.dataset=[FILE,FILE]."
        )


def note_on_chunks(folder: Path, count: int) -> tuple[str, ...]:
    """Warn if the folder has fewer chunks than the published dataset. Nothing else shows that the last are missing."""
    published = PUBLISHED_CHUNKS.get(folder.name, 0)
    missing = f"Warning: the published {folder.name} has {published} chunks, and this folder {count}."
    return (missing,) if count < published else ()


def _tasks(column: Column, start: int, stop: int) -> np.ndarray:
    tasks = column.read(start, stop)
    tasks = tasks.reshape(len(tasks), -1)
    wrong = ((tasks != tasks[:, :1]) | (tasks < 0) | (tasks % 1 != 0)).any(1)
    require(
        not wrong.any(), f"{column.file}: task is not one id, from 0, all through episode {start + wrong.argmax()}."
    )
    return tasks[:, 0]
