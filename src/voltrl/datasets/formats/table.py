"""This module reads a table with a row for each step. Its columns become flat arrays.

Columns such as `obs_0`, `obs_1` are one array `obs`. So are the columns that `data.columns` lists for a role.
"""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from voltrl.datasets.containers.tables import Table
from voltrl.datasets.formats import flat
from voltrl.datasets.formats.columns import SPELLINGS, choose
from voltrl.datasets.formats.source import Source
from voltrl.datasets.settings import Reading
from voltrl.datasets.texts import INSTRUCTION
from voltrl.errors import require
from voltrl.system.tree import map_tree

_NUMBERED = re.compile(r"(.*?[^\W\d_])[_. \[]?(\d+)\]?")
_VECTORS = ("observations", "next_observations", "actions")
_OTHER_SPELLINGS = {
    "observations": "observation.state",
    "rewards": "next.reward",
    "dones": "next.done",
    "episode_ids": "episode",
}


def recognizes(content: Any) -> bool:
    return isinstance(content, Table)


def read(table: Table, file: object, reading: Reading) -> Source:
    arrays, given = _Arrays(table, file), map_tree(_in_lower_case, reading.columns)
    for role, other in _OTHER_SPELLINGS.items():
        if other in arrays and other not in given.values() and not any(key in arrays for key in SPELLINGS[role]):
            given.setdefault(role, other)
    if isinstance(keys := given.get("observations"), list) and keys and all(f"next_{key}" in arrays for key in keys):
        given.setdefault("next_observations", [f"next_{key}" for key in keys])
    elif isinstance(keys, list):
        given.setdefault("next_observations", None)
    for role in _VECTORS:
        if isinstance(keys := given.get(role), list):
            given[role] = arrays.join(role, keys)
    choice = choose(arrays, file, given)
    if isinstance(key := choice.keys.get("episode_ids"), str) and key in arrays:
        ids = arrays.as_ids(key)
        require(
            np.count_nonzero(np.diff(ids)) == ids.max(initial=0),
            f"{file}: the rows of an episode are not together. Sort the table by {key}, and then by time.",
        )
    for keys in choice.keys.values():
        for key in [keys] if isinstance(keys, str) else keys:
            arrays.require_numbers(key)
    choice.notes += arrays.notes(choice.keys)
    source = flat.read(arrays, file, choice, format="table", terminals_continue=reading.terminals == "continue")
    return replace(source, choices=f"{source.choices} {reading.columns}")


def _in_lower_case(keys: str | list[str] | None) -> str | list[str] | None:
    return [key.lower() for key in keys] if isinstance(keys, list) else keys and keys.lower()


class _Arrays(Mapping[str, Any]):
    def __init__(self, table: Table, file: object) -> None:
        self._table, self._file, self._made = table, file, dict[str, Any]()
        numbered = [found for name in table.names if (found := _NUMBERED.fullmatch(name))]
        self._columns: dict[str, list[str]] = {}
        for found in sorted(numbered, key=lambda found: int(found[2])):
            self._columns.setdefault(found[1], []).append(found[0])
        self._columns |= {name: [name] for name in table.names}

    def __iter__(self) -> Iterator[str]:
        parts = {name for names in self._columns.values() if len(names) > 1 for name in names}
        return (key for key in self._columns if key not in parts)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __contains__(self, key: object) -> bool:
        return key in self._columns and not (key == "obs2" and key in self._columns["obs"])  # else it follows obs

    def __getitem__(self, key: str) -> Any:
        if key not in self._made:
            names = self._columns[key]
            if names == [key]:
                self._made[key] = self._table.texts(key) if self._table.is_text(key) else self._table.numbers(key)
            else:
                parts = [self._table.numbers(name) for name in names]
                self._made[key] = np.concatenate([part.reshape(len(part), -1) for part in parts], 1)
        return self._made[key]

    def join(self, role: str, keys: list[str]) -> str | list[str]:
        """Make one vector of these columns, and return its key. An instruction stays a part of its own."""
        for key in keys:
            require(key in self._columns, f"{self._file} has no column {key}: it has {', '.join(self)}.")
        name = "state" if role == "observations" else f"listed_{role}"
        self._columns[name] = [each for key in keys if key != INSTRUCTION for each in self._columns[key]]
        require(self._columns[name], f"data.columns.{role} must list at least one column of numbers.")
        return [name, INSTRUCTION] if INSTRUCTION in keys else name

    def as_ids(self, key: str) -> np.ndarray:
        self._made[key] = np.unique(self[key], return_inverse=True)[1]
        return self._made[key]

    def require_numbers(self, key: str) -> None:
        """One stray cell makes a CSV's whole column text, which must not pass for language."""
        if key in self and key != INSTRUCTION and self[key].dtype.kind == "U":
            self._table.numbers(key)

    def notes(self, keys: dict[str, Any]) -> list[str]:
        read = [key for each in keys.values() for key in ([each] if isinstance(each, str) else each)]
        used = {name for key in read for name in self._columns.get(key, ())}
        unread = ", ".join(name for name in self._table.names if name not in used)
        return [f"These columns are not read: {unread}."] if unread else []
