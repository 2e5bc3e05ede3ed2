"""This module reads robomimic's HDF5 (Mandlekar et al., 2021), which has a group for each episode under `data`.

robosuite, RoboCasa and LIBERO write the same layout.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from voltrl.core.spaces import Box
from voltrl.core.spec import Spec
from voltrl.datasets.containers.hdf5 import require_no_links, require_own_values
from voltrl.datasets.formats import flags, source
from voltrl.datasets.formats.columns import SPELLINGS, Choice, choose, find, unused_role_notes
from voltrl.datasets.formats.source import Block, Column, Source
from voltrl.datasets.settings import Columns, Reading
from voltrl.datasets.texts import INSTRUCTION, STRINGS
from voltrl.errors import UserError, require
from voltrl.limits import parse_json
from voltrl.system.tree import Tree, leaves

if TYPE_CHECKING:
    import h5py

_ROLES = ("observations", "next_observations", "actions", "rewards", *flags.ROLES)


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


def read(arrays: h5py.File, file: object, reading: Reading, spec: Spec | None) -> Source:
    recorded_in = env_name(arrays, file)
    notes = list(unused_role_notes(reading.columns, *_ROLES, "episode_ids"))
    data, names = arrays["data"], _episode_names(arrays, file, reading.columns.get("episode_ids"), notes)
    first, where = data[names[0]], f"{file}: data/{names[0]}"
    choice = choose(first, where, _given_keys(first, reading.columns), spec)
    flags.read_masks(first, where, choice)
    model = _open(first, where, choice)
    instructions = _instructions(data, names, file, model["observations"].empty, reading.columns, notes)
    lengths, flagged_early = [], 0
    without_observations = Choice({role: key for role, key in choice.keys.items() if role in ("actions", *flags.ROLES)})
    for name in names:
        columns = _open(data[name], f"{file}: data/{name}", without_observations)
        lengths.append(columns["actions"].rows)
        terminals = flags.terminations(columns, 0, lengths[-1])
        flagged_early += bool(terminals[:-1].any())
        if unread := flags.unread_marks(data[name], choice):
            ends = np.arange(len(terminals)) == len(terminals) - 1
            flags.require_repeated(unread, f"{file}: data/{name}", terminals, ends)
    stops_early = reading.terminals == "terminate"
    if flagged_early and stops_early:
        notes.append(f"{flagged_early:,} episodes go on after a terminal step. Their later steps are left out.")
    elif flagged_early and reading.terminals is None:
        notes.append(
            f"{flagged_early:,} episodes go on after a step that is flagged as done, as robomimic flags each success. "
            "Those steps stop bootstrapping. data.terminals=terminate ends an episode at the first of them."
        )
    if recorded_in and spec is None:
        notes.append(f"It was recorded in {recorded_in}, which is not built from the file. To evaluate, set env.id.")

    def blocks() -> Iterator[Block]:
        for name in names:
            columns = _open(data[name], f"{file}: data/{name}", choice)
            yield from _blocks(columns, instructions.get(name), stops_early)

    observations = _instructed(model["observations"].empty, instructions.get(names[0]))
    return Source(
        "robomimic",
        sum(lengths),
        observations,
        model["actions"].empty,
        blocks,
        end_flags=flags.end_flags(choice.keys),
        has_terminals=True,
        prefers_disk=any(Box(array.shape[1:], array.dtype.name).image_shape for _, array in leaves(observations)),
        choices=f"{choice.keys} {reading.columns.get('episode_ids')} {bool(instructions)} {stops_early}",
        notes=(*notes, *choice.notes),
        questions=tuple(choice.questions),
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


def _given_keys(episode: h5py.Group, columns: Columns) -> Columns:
    """The user may name an observation as robomimic's configs do, without `obs/`."""

    def full(key: str) -> str:
        return f"obs/{key}" if find(episode, f"obs/{key}") is not None else key

    given: Columns = {role: columns.get(role) for role in SPELLINGS if role in columns or role not in _ROLES}
    given |= dict.fromkeys(given.keys() - set(_ROLES)) | {"ignore": columns.get("ignore")}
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
    columns = choice.open(episode, where)
    actions = columns["actions"].require_array()
    for role, column in columns.items():
        if not (role == "observations" and column.rows == actions.rows + 1):  # the last one may be the final one
            column.require_rows(actions.rows, actions.key)
    return columns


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


def _blocks(columns: dict[str, Column], instruction: str | None, stops_early: bool) -> Iterator[Block]:
    """Yield one episode in pieces. Only one row of `next_obs` is read, because the others repeat `obs`."""
    seen, terminals = columns["observations"], flags.terminations(columns, 0, columns["actions"].rows)
    steps = int(terminals.argmax()) + 1 if stops_early and terminals.any() else len(terminals)
    final = None
    if steps and "next_observations" in columns:
        final = _instructed(columns["next_observations"].read(steps - 1, steps), instruction)
    elif seen.rows > steps:
        final = _instructed(seen.read(steps, steps + 1), instruction)
    size = max(1, source.BLOCK_BYTES // max(1, seen.row_bytes))
    for start in range(0, steps, size):
        stop = min(start + size, steps)
        last = np.array([stop - start - 1] if stop == steps else [], np.int64)
        yield Block(
            _instructed(seen.read(start, stop), instruction),
            columns["actions"].read(start, stop),
            columns["rewards"].scalars(start, stop) if "rewards" in columns else np.zeros(stop - start),
            last_steps=last,
            terminated=terminals[start + last],
            final_observations=final if stop == steps else None,
            terminals=terminals[start:stop],
        )


def _instructed(observations: Tree, instruction: str | None) -> Tree:
    if instruction is None:
        return observations
    return {**observations, INSTRUCTION: np.full(len(next(leaves(observations))[1]), instruction, STRINGS)}
