"""This module reads d3rlpy's HDF5 files (Seno and Imai, 2022).

Version 1 stores flat arrays, and version 2 stores separate arrays for each episode.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from voltrl.core.spec import Spec
from voltrl.datasets.formats import flat
from voltrl.datasets.formats.columns import choose, open_column, unused_role_notes
from voltrl.datasets.formats.source import Block, Column, Source, as_array, whole_episode
from voltrl.datasets.settings import Reading
from voltrl.errors import require

_FLAGS = ("terminals", "episode_terminals")


def recognizes(arrays: Any) -> bool:
    return isinstance(arrays, Mapping) and (all(key in arrays for key in _FLAGS) or _is_version_2(arrays))


def read(arrays: Mapping[str, Any], file: object, reading: Reading, spec: Spec | None) -> Source:
    if _is_version_2(arrays):
        return replace(_read_episodes(arrays, file), notes=unused_role_notes(reading.columns))
    return _read_flat(arrays, file, reading, spec)


def _is_version_2(arrays: Mapping[str, Any]) -> bool:
    return hasattr(arrays, "attrs") and "columns" in arrays and "num_episodes" in arrays


def _read_flat(arrays: Mapping[str, Any], file: object, reading: Reading, spec: Spec | None) -> Source:
    """`episode_terminals` ends episodes. The published files also set `terminals` on the row before a termination."""
    choice = choose(arrays, file, reading.columns, spec)
    choice.notes.append("episode_terminals ends episodes, and terminals counts only on an episode's last row.")
    if "discrete_action" in arrays and "version" not in arrays:
        choice.questions.append(
            "The file has no version, and d3rlpy before 1.0 stored each reward one row late. If a row has the reward "
            "of its own action, set data.strict=false. Otherwise move the rewards up a row."
        )
    source = flat.read(arrays, file, choice, format="d3rlpy", terminals_continue=True)
    if reading.terminals == "continue":
        return source

    def blocks() -> Iterator[Block]:
        return (block._replace(terminals=None) for block in source.blocks())

    return replace(source, blocks=blocks, has_terminals=False, choices=str(choice.keys))


def _read_episodes(arrays: Mapping[str, Any], file: object) -> Source:
    count = int(_scalar(arrays, "num_episodes", file))
    require(count > 0, f"{file} holds no steps. Give a dataset with at least one episode.")

    def observations(number: int) -> Column:
        key = f"observations_{number}"
        parts = list(itertools.takewhile(arrays.__contains__, (f"{key}_{part}" for part in itertools.count())))
        if parts:  # the observation is a tuple of arrays
            return Column({str(index): arrays[part] for index, part in enumerate(parts)}, key, file)
        return open_column(arrays, key, file)

    def blocks() -> Iterator[Block]:
        for number in range(count):
            seen = observations(number)
            actions, rewards = (open_column(arrays, f"{key}_{number}", file) for key in ("actions", "rewards"))
            for column in (seen, rewards):
                column.require_rows(actions.rows, actions.key)
            terminated = bool(_scalar(arrays, f"terminated_{number}", file))
            yield whole_episode(seen.read(), actions.read(), rewards.scalars(), terminated)

    steps = sum(open_column(arrays, f"actions_{number}", file).rows for number in range(count))
    actions = open_column(arrays, "actions_0", file).require_array()
    return Source("d3rlpy", steps, observations(0).empty, actions.empty, blocks, end_flags="two")


def _scalar(arrays: Mapping[str, Any], key: str, file: object) -> Any:
    value = as_array(arrays.get(key))
    require(value.shape == () and value.dtype.kind in "fiub", f"{file} lacks the number {key} of d3rlpy's layout.")
    return np.asarray(value).item()
