"""This module reads robomimic's HDF5 (Mandlekar et al., 2021), which has a group for each episode under `data`.

robosuite, RoboCasa and LIBERO write the same layout.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from voltrl.core.spaces import Box
from voltrl.datasets.containers.hdf5 import require_no_links, require_own_values
from voltrl.datasets.formats import episodic, flags
from voltrl.datasets.formats.columns import SPELLINGS, Choice, choose, find, unused_role_notes
from voltrl.datasets.formats.source import Column, Source
from voltrl.datasets.settings import Columns, Reading
from voltrl.datasets.texts import INSTRUCTION
from voltrl.errors import UserError, require
from voltrl.limits import parse_json
from voltrl.system.tree import Tree, leaves

if TYPE_CHECKING:
    import h5py

ROLES = ("observations", "next_observations", "actions", "rewards", *flags.ROLES)


def recognizes(arrays: Any) -> bool:
    import h5py

    if not isinstance(arrays, h5py.File) or any(key in arrays for key in SPELLINGS["actions"]):
        return False
    if isinstance(arrays.get("data", getlink=True), h5py.ExternalLink):
        return True  # it is refused without being followed
    data = arrays.get("data")
    return isinstance(data, h5py.Group) and (
        "env_args" in data.attrs or any(re.fullmatch(r"(demo|episode|traj)\w*\d", name) for name in data)
    )


def env_name(arrays: h5py.File, file: object) -> str | None:
    """Return the name of the simulator's task. This is the first thing that is read, so it also refuses links."""
    require_no_links(arrays, file)
    return _from_json(arrays["data"], "env_args", "env_name", file)


def read(arrays: h5py.File, file: object, reading: Reading) -> Source:
    """robomimic splits all episodes into `mask/train` and `mask/valid`, and a filter key K into K_train and K_valid."""
    require_no_links(arrays, file)
    key = reading.columns.get("episode_ids")
    stem = "mask/" if key is None else str(key).removesuffix("train") if str(key).endswith("train") else f"{key}_"
    if reading.validation and all(f"{stem}{part}" in arrays for part in ("train", "valid")):
        training, held_out = (_read(arrays, file, reading, f"{stem}{part}") for part in ("train", "valid"))
        return replace(training, validation=held_out)
    return _read(arrays, file, reading, key)


def _read(arrays: h5py.File, file: object, reading: Reading, key: str | list[str] | None) -> Source:
    recorded_in = _from_json(arrays["data"], "env_args", "env_name", file)
    notes = list(unused_role_notes(reading.columns, *ROLES, "episode_ids"))
    data, names = arrays["data"], _episode_names(arrays, file, key, notes)
    first, where = data[names[0]], f"{file}: data/{names[0]}"
    choice = choose(first, where, given_keys(first, reading.columns))
    flags.read_masks(first, where, choice)
    observations = _open(first, where, choice)["observations"].empty
    instructions = _instructions(data, names, file, observations, reading.columns, notes)

    def episodes() -> Iterator[episodic.Episode]:
        return (episode_in(data[name], f"{file}: data/{name}", choice, instructions.get(name)) for name in names)

    stops_early = reading.terminals == "terminate"
    if recorded_in:
        notes.append(f"It was recorded in {recorded_in}, which is not built from the file. To evaluate, set env.id.")
    return episodic.read(
        "robomimic",
        file,
        episodes,
        stops_early=stops_early,
        end_flags="two" if choice.keys.keys() & flags.ROLES else "none",  # its `dones` are terminations
        has_terminals=True,
        prefers_disk=any(Box(array.shape[1:], array.dtype.name).image_shape for _, array in leaves(observations)),
        choices=f"{choice.keys} {key} {bool(instructions)} {stops_early}",
        notes=(*notes, *choice.notes),
    )


def _episode_names(arrays: h5py.File, file: object, key: str | list[str] | None, notes: list[str]) -> list[str]:
    """Return the episodes in the order of their numbers. `key` names one of robomimic's filter keys, or several."""
    import h5py

    data, filters = arrays["data"], arrays.get("mask")
    names = [name for name in data if isinstance(data.get(name), h5py.Group)]
    offered = [f"mask/{name}" for name in filters] if isinstance(filters, h5py.Group) else []
    if key is None and offered:
        example = "mask/train" if "mask/train" in offered else offered[0]
        notes.append(
            f"Every episode is read, whatever {', '.join(offered)} list. +data.columns.episode_ids={example} keeps "
            "those of one list."
        )
    elif key is not None:
        listed: set[str] = set()
        for each in [key] if isinstance(key, str) else key:
            require(each in offered, f"{file} has no filter key {each}. It has {', '.join(offered) or 'none'}.")
            require_own_values(arrays[each], f"{file}: {each}")
            listed |= {str(name) for _, part in leaves(Column(arrays[each], each, file).read()) for name in part}
        if missing := sorted(listed - set(names)):
            raise UserError(f"{file}: {key} lists {missing[0]}, and data has no such episode. Make the list again.")
        names = list(listed)
    require(names, f"{file} holds no steps. Give a dataset with at least one episode.")
    return sorted(names, key=lambda name: (re.sub(r"\d+", lambda digits: digits[0].zfill(32), name), name))


def given_keys(episode: h5py.Group, columns: Columns) -> Columns:
    """The user may name an observation as robomimic's configs do, without `obs/`."""

    def full(key: str) -> str:
        return f"obs/{key}" if find(episode, f"obs/{key}") is not None else key

    given: Columns = {role: columns.get(role) for role in SPELLINGS if role in columns or role not in ROLES}
    given |= dict.fromkeys(given.keys() - set(ROLES)) | {"ignore": columns.get("ignore")}
    if isinstance(keys := given.get("observations"), list):
        given["observations"] = [full(key) for key in keys if full(key) != INSTRUCTION]
        require(given["observations"], "data.columns.observations must name at least one of an episode's arrays.")
    elif keys is not None or "obs" in episode:  # `states` is the simulator's, and is read only if there is nothing else
        given["observations"] = full(keys or "obs")
    return given


def _open(episode: h5py.Group, where: str, choice: Choice) -> dict[str, Column]:
    for keys in choice.keys.values():
        for key in [keys] if isinstance(keys, str) else keys:
            require_own_values(find(episode, key), f"{where}/{key}")
    return choice.open(episode, where)


def episode_in(group: h5py.Group, where: str, choice: Choice, instruction: str | None = None) -> episodic.Episode:
    columns = _open(group, where, choice)
    seen, following = (columns.get(role) for role in ("observations", "next_observations"))
    if instruction is not None:
        seen, following = (column and column.with_text(INSTRUCTION, instruction) for column in (seen, following))
    assert seen is not None
    terminals = flags.of_episode(group, where, choice, columns)
    return episodic.Episode(seen, columns["actions"], columns.get("rewards"), terminals, following)


def _instructions(
    data: h5py.Group, names: list[str], file: object, observations: Tree, columns: Columns, notes: list[str]
) -> dict[str, str]:
    """Return each episode's instruction, or nothing if there is none to read. LIBERO has one for the whole file."""
    keys, shared = columns.get("observations"), _from_json(data, "problem_info", "language_instruction", file)
    if isinstance(observations, dict) and INSTRUCTION in observations:
        return {}
    found = {name: _from_json(data[name], "ep_meta", "lang", file) or shared or "" for name in names}
    is_listed = isinstance(keys, list) and INSTRUCTION in keys
    if not any(found.values()):
        require(not is_listed, f"{file} has no {INSTRUCTION}. Remove it from data.columns.observations.")
        return {}
    if not is_listed and (isinstance(keys, list) or not isinstance(observations, dict)):
        notes.append(f"The instructions are left out. To read them, list {INSTRUCTION} in data.columns.observations.")
        return {}
    if lacking := list(found.values()).count(""):
        notes.append(f"{lacking:,} episodes have no instruction, and get an empty one.")
    return found


def _from_json(group: h5py.Group, attribute: str, key: str, file: object) -> str | None:
    if attribute not in group.attrs:
        return None
    where = f"{file}: the attribute {attribute} of {group.name}"
    try:
        value = parse_json(group.attrs[attribute], where).get(key)
        return value.encode().decode() if isinstance(value, str) else None
    except (ValueError, TypeError, AttributeError):
        raise UserError(f"{where} is not a JSON object. Repair it, or delete it.") from None
