"""This module reads the imitation library's `.npz` (Gleave et al., 2022).

An episode of T steps has T + 1 rows of `obs`.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from voltrl.datasets.formats import episodic
from voltrl.datasets.formats.columns import choose
from voltrl.datasets.formats.source import Column, Source
from voltrl.datasets.settings import Reading
from voltrl.errors import require


def recognizes(arrays: Any) -> bool:
    return isinstance(arrays, Mapping) and all(key in arrays for key in ("obs", "acts", "indices", "terminal"))


def read(arrays: Mapping[str, Any], file: object, reading: Reading) -> Source:
    """`indices` are the rows of `acts` at which a new episode starts. `terminal` has one flag for each episode."""
    choice = choose(arrays, file, reading.columns)
    columns = choice.open(arrays, file)
    observations, actions, rewards = columns["observations"], columns["actions"].require_array(), columns.get("rewards")
    starts = Column(arrays["indices"], "indices", file).scalars().astype(np.int64)
    bounds, terminated = [0, *starts.tolist(), actions.rows], Column(arrays["terminal"], "terminal", file).flags()
    require(min(np.diff(bounds)) > 0, f"{file}: indices must rise, between 0 and the {actions.rows} rows of acts.")
    require(
        len(terminated) == len(starts) + 1,
        f"{file}: terminal has {len(terminated)} rows, and indices makes {len(starts) + 1} episodes. They must match.",
    )
    observations.require_rows(actions.rows + len(terminated), "acts, with one more for each episode,")
    if rewards is not None:
        rewards.require_rows(actions.rows, actions.key)

    def episodes() -> Iterator[episodic.Episode]:
        for number, (start, stop) in enumerate(itertools.pairwise(bounds)):
            seen = observations.part(start + number, stop + number + 1)
            yield episodic.Episode(
                seen, actions.part(start, stop), rewards and rewards.part(start, stop), terminated[number]
            )

    return episodic.read(
        "imitation", file, episodes, end_flags="one", choices=str(choice.keys), notes=tuple(choice.notes)
    )
