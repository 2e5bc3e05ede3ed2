"""This module reads ManiSkill's trajectories (Tao et al., 2024), which have a group `traj_N` for each episode.

An episode of T steps has T + 1 observations. Its recording may go on after `terminated` or `truncated` is set.
"""

import re
from collections.abc import Iterator
from typing import Any

from voltrl.datasets.containers.hdf5 import require_no_links
from voltrl.datasets.formats import episodic, robomimic
from voltrl.datasets.formats.columns import choose, unused_role_notes
from voltrl.datasets.formats.source import Source
from voltrl.datasets.settings import Reading
from voltrl.errors import require


def recognizes(arrays: Any) -> bool:
    is_hdf5 = hasattr(arrays, "attrs") and len(arrays) > 0
    return is_hdf5 and all(re.fullmatch(r"traj_\d+", name) for name in arrays)


def read(arrays: Any, file: object, reading: Reading) -> Source:
    require_no_links(arrays, file)
    names = sorted(arrays, key=lambda name: int(name.removeprefix("traj_")))
    first, notes = arrays[names[0]], list(unused_role_notes(reading.columns, *robomimic.ROLES))
    require(
        "observations" in reading.columns or len(first.get("obs", ())),
        f"{file} has no observations, as ManiSkill's demonstrations have none until they are replayed.\nRun: python -m "
        f"mani_skill.trajectory.replay_trajectory --traj-path {file} --save-traj -o state",
    )
    given = robomimic.given_keys(first, reading.columns)
    if "success" in first and "rewards" not in first and "rewards" not in given:
        given["rewards"] = "success"
        notes.append("It has no rewards, so a step gets 1 if success is set.")
    if "success" in first and "terminated" not in first:  # ManiSkill 2 has no other flag
        given.setdefault("terminals", "success")
    choice, stops_early = choose(first, f"{file}: {names[0]}", given), reading.terminals == "terminate"

    def episodes() -> Iterator[episodic.Episode]:
        return (robomimic.episode_in(arrays[name], f"{file}: {name}", choice) for name in names)

    return episodic.read(
        "maniskill",
        file,
        episodes,
        stops_early=stops_early,
        has_terminals=True,
        choices=f"{choice.keys} {stops_early}",
        notes=(*notes, *choice.notes),
    )
