"""This module reads dm_env's time steps, back to back, as V-D4RL has them.

A row holds an observation with the action and reward that led to it, so those of an episode's first row are padding.
`step_type` is 0 in that row. A `discount` of 0 marks a termination.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from voltrl.core.spec import Spec
from voltrl.datasets.formats.columns import SPELLINGS, choose, open_column, unused_role_notes
from voltrl.datasets.formats.source import Block, Source, whole_episode
from voltrl.datasets.settings import Reading
from voltrl.errors import require

_ROLES = ("observations", "actions", "rewards")
_SHIFT = "As step_type shows, a row holds the action and reward that led to it. Those of a first row are dropped."
_REWRITE = "Save it with a row for each step, as docs/how-to/own-dataset.md shows."


def recognizes(arrays: Any) -> bool:
    return isinstance(arrays, Mapping) and "step_type" in arrays


def read(arrays: Mapping[str, Any], file: object, reading: Reading, spec: Spec | None) -> Source:
    others = dict.fromkeys(SPELLINGS.keys() - set(_ROLES))
    choice = choose(arrays, file, reading.columns | others, spec)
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

    def blocks() -> Iterator[Block]:
        for start, stop in itertools.pairwise([*starts, actions.rows]):
            acted = actions.read(start, stop)
            rewards = columns["rewards"].scalars(start, stop) if "rewards" in columns else np.zeros(stop - start)
            require(
                not (acted[0].any() or rewards[0]),
                f"{file} has dm_env's step_type, but row {start} starts an episode with an action or a reward. So it "
                f"is not known which observation they belong to.\n{_REWRITE}",
            )
            if stop - start > 1:
                terminated = columns["discount"].flags(stop - 1, stop)[0]
                yield whole_episode(columns["observations"].read(start, stop), acted[1:], rewards[1:], terminated)

    return Source(
        "time_steps",
        actions.rows - len(starts),
        columns["observations"].empty,
        actions.empty,
        blocks,
        choices=f"time steps {choice.keys}",
        notes=(_SHIFT, *choice.notes, *unused_role_notes(reading.columns, *_ROLES)),
        questions=tuple(choice.questions),
    )
