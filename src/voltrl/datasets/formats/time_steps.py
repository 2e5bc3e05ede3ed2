"""This module reads dm_env's time steps, back to back, as V-D4RL has them.

A row holds an observation with the action and reward that led to it, so those of an episode's first row are padding.
`step_type` is 0 in that row. A `discount` of 0 marks a termination.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from voltrl.datasets.formats import episodic
from voltrl.datasets.formats.columns import SPELLINGS, choose, open_column, unused_role_notes
from voltrl.datasets.formats.source import Source
from voltrl.datasets.settings import Reading
from voltrl.errors import require

_ROLES = ("observations", "actions", "rewards")
_SHIFT = "As step_type shows, a row holds the action and reward that led to it. Those of a first row are dropped."
_REWRITE = "Save it with a row for each step, as docs/how-to/own-dataset.md shows."


def recognizes(arrays: Any) -> bool:
    return isinstance(arrays, Mapping) and "step_type" in arrays


def read(arrays: Mapping[str, Any], file: object, reading: Reading) -> Source:
    others = dict.fromkeys(SPELLINGS.keys() - set(_ROLES))
    choice = choose(arrays, file, reading.columns | others)
    columns = choice.open(arrays, file) | {key: open_column(arrays, key, file) for key in ("step_type", "discount")}
    actions = columns["actions"].require_array()
    for column in columns.values():
        column.require_rows(actions.rows, actions.key)
    kinds = columns["step_type"].scalars()
    starts = np.flatnonzero(kinds == 0).tolist()
    require(
        np.isin(kinds, (0, 1, 2)).all() and starts[:1] == [0] and (kinds[1:][kinds[:-1] == 2] == 0).all(),
        f"{file}: step_type is not dm_env's, which is 0 in an episode's first row, 2 in its last, and 1 between.\n"
        + _REWRITE,
    )

    rewards, terminals = columns.get("rewards"), columns["discount"].flags()
    for start in starts:
        require(
            not any(column.read(start, start + 1).any() for column in (actions, rewards) if column),
            f"{file} has dm_env's step_type, but row {start} starts an episode with an action or a reward. So it "
            f"is not known which observation they belong to.\n{_REWRITE}",
        )

    def episodes() -> Iterator[episodic.Episode]:
        for start, stop in itertools.pairwise([*starts, actions.rows]):
            seen, acted = columns["observations"].part(start, stop), actions.part(start + 1, stop)
            yield episodic.Episode(seen, acted, rewards and rewards.part(start + 1, stop), terminals[stop - 1])

    notes = (_SHIFT, *choice.notes, *unused_role_notes(reading.columns, *_ROLES))
    return episodic.read("time_steps", file, episodes, choices=f"time steps {choice.keys}", notes=notes)
