"""D4RL's HDF5 layout (Fu et al., 2020): flat arrays, among which `infos` and `metadata` are not read."""

import io
from dataclasses import replace
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from voltrl.core.files import write_file
from voltrl.core.spec import Spec
from voltrl.core.tree import leaves, map_tree
from voltrl.data.episodes import Episodes
from voltrl.data.formats import flat, header
from voltrl.data.formats.columns import choose
from voltrl.data.formats.source import Column, Source
from voltrl.data.reading import Columns, Reading

_ANTMAZE_SHAPES = (29,), (8,)


def recognizes(arrays: Any) -> bool:
    return isinstance(arrays, h5py.File) and all(
        k in arrays for k in ("observations", "actions", "rewards", "terminals")
    )


def read(arrays: h5py.File, file: object, reading: Reading, spec: Spec | None) -> Source:
    unused: Columns = dict.fromkeys(
        ["dones", "starts", "episode_ids", *([] if "voltrl" in arrays.attrs else ["tasks"])]
    )
    choice = choose(arrays, file, unused | reading.columns, prefer_first=True)
    goes_on = reading.terminals == "continue"
    if reading.terminals is None and _is_antmaze(arrays, file):
        goes_on = True
        choice.notes.append(
            "This is antmaze data, whose recording goes on at the goal. So terminals stop bootstrapping, and only "
            "timeouts end episodes. data.terminals=terminate reads each terminal as an end."
        )
    source = flat.read(arrays, file, choice, format="d4rl", terminals_continue=goes_on)
    if "voltrl" not in arrays.attrs:
        return source
    recorded_spec, env = header.load(arrays.attrs["voltrl"], file)
    return replace(source, spec=None if reading.columns else recorded_spec, env=env, end_flags="exact")


def write(path: Path, episodes: Episodes, origin: dict[str, Any]) -> None:
    """Write episodes that have final observations and a spec. The file appears whole or not at all."""
    assert episodes.spec is not None

    def following(observations: np.ndarray, final: np.ndarray) -> np.ndarray:
        shifted = np.roll(observations, -1, 0)
        shifted[episodes.last_steps] = final
        return shifted

    terminals, timeouts = episodes.flags()
    arrays = {
        "observations": episodes.observations,
        "next_observations": map_tree(following, episodes.observations, episodes.final_observations),
        "actions": episodes.actions,
        "rewards": episodes.rewards,
        "terminals": terminals,
        "timeouts": timeouts,
    }
    if episodes.tasks is not None:
        arrays["tasks"] = np.repeat(episodes.tasks, episodes.lengths)
    buffer = io.BytesIO()  # the HDF5 library does not recover from a full disk
    with h5py.File(buffer, "w") as file:
        file.attrs["voltrl"] = header.dump(episodes.spec, origin)
        for name, array in leaves(arrays):
            file[name] = array
    write_file(path, buffer.getbuffer())


def _is_antmaze(arrays: h5py.File, file: object) -> bool:
    """Two of three signs: recorded goals, the ant's shapes, and runs of terminals that equal the rewards."""
    shapes = tuple(getattr(arrays[key], "shape", ())[1:] for key in ("observations", "actions"))
    signs = ("infos/goal" in arrays) + (shapes == _ANTMAZE_SHAPES)
    if signs != 1 or "voltrl" in arrays.attrs:
        return signs == 2
    rewards, terminals = (Column(arrays[key], key, file).scalars(0, 1 << 21) for key in ("rewards", "terminals"))
    return bool((terminals[1:] * terminals[:-1]).any()) and np.array_equal(rewards, terminals)
