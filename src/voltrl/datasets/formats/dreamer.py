"""This module reads Dreamer's episodes (Hafner et al., 2020). DreamerV2, dreamerv3-torch and DrQ-v2 also write them.

A file holds one episode. A row holds an observation with the action and reward that led to it, so the action and reward
of row 0 are padding.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from voltrl.datasets.formats import episodic, flags
from voltrl.datasets.formats.columns import SPELLINGS, Choice, ignored_keys, open_column, unused_role_notes
from voltrl.datasets.formats.source import Column, Source, as_array
from voltrl.datasets.settings import Reading
from voltrl.errors import require

_NOT_OBSERVED = ("action", "reward", "discount", "is_first", "is_last", "is_terminal", "logprob", "reset", "physics")
_FLAT_ROLES = ("next_observations", *flags.ROLES)
_AS_FLAT = "If a row holds the action taken from its observation, name that array with +data.columns.actions=action."


def recognizes(arrays: Any) -> bool:
    if not (isinstance(arrays, dict) and {"action", "reward"} <= arrays.keys() and _end_key(arrays) in arrays):
        return False
    present = {role for role in _FLAT_ROLES if any(key in arrays for key in SPELLINGS[role])}
    return not present or ("next_observations" not in present and _starts_padded(arrays))


def read(arrays: Mapping[str, Any], file: object, reading: Reading) -> Source:
    require("stepid" not in arrays, f"{file} is a chunk of DreamerV3's replay, not an episode. It is not supported.")
    keys = reading.columns.get("observations") or _observation_keys(arrays)
    observations, actions = open_column(arrays, keys, file), open_column(arrays, "action", file).require_array()
    rewards, end = (open_column(arrays, key, file) for key in ("reward", _end_key(arrays)))
    require(actions.rows > 1, f"{file} holds no steps. Remove it.")
    for column in (observations, rewards, end):
        column.require_rows(actions.rows, "action")

    terminals, rows = end.flags(), actions.rows
    restarts = "is_first" in arrays and Column(arrays["is_first"], "is_first", file).flags()[1:].any()
    require(not (restarts or terminals[1:-1].any()), f"{file} holds several episodes, and not one.\n{_AS_FLAT}")
    require(_starts_padded(arrays), f"{file}: row 0's action and reward are not Dreamer's zeros.\n{_AS_FLAT}")
    others = Choice({"actions": "action", "terminals": end.key}, [*ignored_keys(reading.columns), *_NOT_OBSERVED])
    flags.of_episode(arrays, file, others, {"actions": actions, "terminals": end})
    episode = episodic.Episode(observations, actions.part(1, rows), rewards.part(1, rows), terminals[1:])
    notes = unused_role_notes(reading.columns, "observations")
    return episodic.read(
        "dreamer", file, lambda: [episode], end_flags="two", normalized_actions=True, choices=str(keys), notes=notes
    )


def _starts_padded(arrays: Mapping[str, Any]) -> bool:
    columns = [as_array(arrays[key]) for key in ("action", "reward")]
    return all(a.shape and a.dtype.kind in "fiub" and not np.nan_to_num(a[0:1]).any() for a in columns)


def _end_key(arrays: Mapping[str, Any]) -> str:
    return "is_terminal" if "is_terminal" in arrays else "discount"


def _observation_keys(arrays: Mapping[str, Any]) -> str | list[str]:
    marks = [key for role in _FLAT_ROLES for key in SPELLINGS[role]]
    keys = [key for key in arrays if key not in (*_NOT_OBSERVED, *marks) and not key.startswith("log_")]
    return keys[0] if len(keys) == 1 else keys
