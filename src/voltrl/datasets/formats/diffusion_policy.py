"""This module reads the zarr store of Diffusion Policy's `ReplayBuffer` (Chi et al., 2023).

Each array in `data` has a row for each step. `meta/episode_ends` has the row after each episode's last.
"""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from voltrl.datasets.formats import flags, flat
from voltrl.datasets.formats.columns import SPELLINGS, choose, find, ignores, open_column
from voltrl.datasets.formats.source import Source
from voltrl.datasets.settings import Reading
from voltrl.errors import require
from voltrl.system.tree import leaves

_NOT_OBSERVED = ("timestamp", *(key for role, keys in SPELLINGS.items() if role != "observations" for key in keys))


def recognizes(arrays: Any) -> bool:
    return isinstance(find(arrays, "data"), Mapping) and find(arrays, "meta/episode_ends") is not None


def read(store: Mapping[str, Any], file: object, reading: Reading) -> Source:
    arrays, ends = dict(store["data"]), open_column(store, "meta/episode_ends", file).scalars().astype(np.int64)
    observed = [key for key in arrays if key not in (*_NOT_OBSERVED, *reading.columns.values())]
    observed = [key for key in observed if not ignores(reading.columns, key)]
    given = {"observations": observed[0] if len(observed) == 1 else observed, **reading.columns}
    lengths, steps = np.diff(ends, prepend=0), open_column(arrays, given["observations"] or [], file).rows
    require(
        len(ends) and lengths.min() > 0 and ends[-1] == steps,
        f"{file}: meta/episode_ends must rise, and end at the {steps:,} rows of data. The recording may be unfinished.",
    )
    arrays["episode_ids"], given["episode_ids"] = np.arange(len(ends)).repeat(lengths), "episode_ids"
    is_demonstration = "rewards" not in given and not any(key in arrays for key in SPELLINGS["rewards"])
    if is_demonstration:
        arrays["rewards"] = np.isin(np.arange(1, steps + 1), ends)
    choice = choose(arrays, file, given)
    always_terminates = is_demonstration and not choice.keys.keys() & flags.ROLES
    if is_demonstration:
        choice.notes.append(
            "It has no rewards, so each episode is taken to succeed: its last step gets 1. "
            "+data.columns.rewards=null reads every reward as 0."
        )
    if always_terminates:
        choice.keys["terminals"] = "rewards"
    continues = reading.terminals == "continue"
    source = flat.read(arrays, file, choice, format="diffusion_policy", terminals_continue=continues)
    source = replace(source, questions=tuple(_missing_chunks(store["data"])))
    return replace(source, end_flags="exact") if always_terminates else source


def _missing_chunks(data: Mapping[str, Any]) -> Iterator[str]:
    """zarr reads an absent chunk as zeros. It may leave out such a chunk, but vectors are seldom all zero."""
    for key, array in leaves(dict(data)):
        if hasattr(array, "nchunks") and array.size > array.shape[0] and array.nchunks_initialized < array.nchunks:
            yield f"Some chunks of {key} are missing. Copy it again. If they are all zeros, set data.strict=false."
