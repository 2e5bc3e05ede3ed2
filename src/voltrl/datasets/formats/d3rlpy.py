"""This module reads d3rlpy's HDF5 files (Seno and Imai, 2022).

Version 1 stores flat arrays, and version 2 stores separate arrays for each episode.
"""

import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from voltrl.datasets.formats import episodic, flat
from voltrl.datasets.formats.columns import choose, open_column, unused_role_notes
from voltrl.datasets.formats.source import Column, Source, as_array
from voltrl.datasets.settings import Reading
from voltrl.errors import require

_FLAGS = ("terminals", "episode_terminals")


def recognizes(arrays: Any) -> bool:
    return isinstance(arrays, Mapping) and (all(key in arrays for key in _FLAGS) or _is_version_2(arrays))


def read(arrays: Mapping[str, Any], file: object, reading: Reading) -> Source:
    if not _is_version_2(arrays):
        return _read_flat(arrays, file, reading)
    notes = unused_role_notes(reading.columns)
    return episodic.read("d3rlpy", file, lambda: _episodes(arrays, file), end_flags="two", notes=notes)


def _is_version_2(arrays: Mapping[str, Any]) -> bool:
    return hasattr(arrays, "attrs") and "columns" in arrays and "num_episodes" in arrays


def _read_flat(arrays: Mapping[str, Any], file: object, reading: Reading) -> Source:
    """`episode_terminals` ends episodes. The published files also set `terminals` on the row before a termination."""
    choice = choose(arrays, file, reading.columns)
    choice.notes.append("episode_terminals ends episodes, and terminals counts only on an episode's last row.")
    source = flat.read(arrays, file, choice, format="d3rlpy", terminals_continue=True)
    if "discrete_action" in arrays and "version" not in arrays:
        question = (
            "The file has no version, and d3rlpy before 1.0 stored each reward one row late. If a row has the reward "
            "of its own action, set data.strict=false. Otherwise move the rewards up a row."
        )
        source = replace(source, questions=(question,))
    return source if reading.terminals == "continue" else replace(source, has_terminals=False, choices=str(choice.keys))


def _episodes(arrays: Mapping[str, Any], file: object) -> Iterator[episodic.Episode]:
    for number in range(int(_scalar(arrays, "num_episodes", file))):
        key = f"observations_{number}"
        parts = itertools.takewhile(arrays.__contains__, (f"{key}_{part}" for part in itertools.count()))
        as_tuple = {str(index): arrays[part] for index, part in enumerate(parts)}
        yield episodic.Episode(
            Column(as_tuple, key, file) if as_tuple else open_column(arrays, key, file),
            open_column(arrays, f"actions_{number}", file),
            open_column(arrays, f"rewards_{number}", file),
            bool(_scalar(arrays, f"terminated_{number}", file)),
        )


def _scalar(arrays: Mapping[str, Any], key: str, file: object) -> Any:
    value = as_array(arrays.get(key))
    require(value.shape == () and value.dtype.kind in "fiub", f"{file} lacks the number {key} of d3rlpy's layout.")
    return np.asarray(value).item()
