"""This module reads the arrays that flag terminations and episodes' ends, for every format that has such arrays.

No array that looks like such a mark is passed over. It is read, or it only repeats those that are read. Otherwise the
file is refused.
"""

import re
from collections.abc import Callable, Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from voltrl.datasets.formats.columns import SPELLINGS, Choice, find, open_column
from voltrl.datasets.formats.source import Column, EndFlags, as_array, is_inverted
from voltrl.errors import UserError

ROLES = ("terminals", "timeouts", "dones")

_MARKS = {  # The names of arrays that would have each role. No reader takes the last two.
    "terminals": r".*termin.*|(mask|discount|bootstrap|cont|continue)s?",
    "timeouts": r".*(trunc|time_?out|time_?limit).*",
    "dones": r".*done.*|(is_|episode_)?(last|end|reset|finished)s?",
    "starts": r"(is_|episode_)?(first|start)s?",
    "episode_ids": r"(episode|ep|traj|trajectory|demo|rollout)s?(_?(id|idx|index|num|number|name|len|length)s?)?",
    "step_counts": r"(episode_|time_?)?steps?(_count)?|frame_index",
    "validity": r"(is_)?(valid|alive)s?",
}


def end_flags(roles: Collection[str]) -> EndFlags:
    """Return what a file with arrays for these roles says about how its episodes end."""
    count = sum(role in roles for role in ROLES)
    if count > 1 or "timeouts" in roles:
        return "two"
    return "one" if count else "none"


def terminations(columns: Mapping[str, Column], start: int, stop: int) -> np.ndarray:
    """Return which of these rows stop bootstrapping: the `terminals`, or else the `dones` that are no `timeouts`."""
    if "terminals" in columns:
        return columns["terminals"].flags(start, stop)
    return _flagged(columns, "dones", start, stop) & ~_flagged(columns, "timeouts", start, stop)


def last_rows(columns: Mapping[str, Column], start: int, stop: int, *, terminals_continue: bool) -> np.ndarray:
    """Return which of these rows are marked as an episode's last."""
    terminals, dones = terminations(columns, start, stop), _flagged(columns, "dones", start, stop)
    if "dones" in columns and not terminals_continue and (clashes := np.flatnonzero(terminals & ~dones)).size:
        done, terminal = columns["dones"], columns["terminals"]
        raise UserError(
            f"{done.file}: {terminal.key} is set in row {start + clashes[0]}, and {done.key} is not.\n"
            "If the recording goes on after a termination, set data.terminals=continue. If one of them is wrong, leave "
            "it out with +data.columns.terminals=null or +data.columns.dones=null."
        )
    marked = _flagged(columns, "timeouts", start, stop)
    if "terminals" in columns:
        marked |= dones
    if not terminals_continue:
        marked |= terminals
    if "starts" in columns:
        starts = columns["starts"].flags(start, stop + 1)[1:]
        marked[: len(starts)] |= starts
    for role in columns.keys() & {"episode_ids", "tasks"}:
        ids = columns[role].scalars(start, stop + 1)
        marked[: len(ids) - 1] |= ids[1:] != ids[:-1]
    return marked


def read_masks(arrays: Mapping[str, Any], file: object, choice: Choice) -> None:
    """Beside one flag for an episode's end, `masks` is 0 at each termination, as in jaxrl, OGBench and FQL."""
    flags = choice.keys.keys() & ROLES
    if len(flags) != 1 or "masks" not in arrays or "masks" not in (marks := _unread_marks(arrays, choice)):
        return
    masks = marks["masks"][1]
    ends = open_column(arrays, choice.keys[role := flags.pop()], file).flags()
    is_the_same = role != "timeouts" and ends.sum() > 1 and np.array_equal(masks == 0, ends)
    if not is_inverted(str(choice.keys[role])) and len(masks) == len(ends) and not is_the_same:
        choice.keys["timeouts" if role == "timeouts" else "dones"] = choice.keys.pop(role)
        choice.keys["terminals"] = "masks"


def of_episode(arrays: Mapping[str, Any], file: object, choice: Choice, columns: Mapping[str, Column]) -> np.ndarray:
    """Return which steps stop bootstrapping, in `arrays` that hold one episode."""
    steps = columns["actions"].rows
    for role in columns.keys() & ROLES:
        columns[role].require_rows(steps, columns["actions"].key)
    terminals = terminations(columns, 0, steps)
    require_no_other_marks(arrays, file, choice, lambda: (terminals, np.arange(steps) == steps - 1))
    return terminals


def require_whole_steps(arrays: Mapping[str, Any], file: object, choice: Choice, actions: Column) -> None:
    """Refuse the layouts of Dreamer and RLDS, in which each episode's first or last row has a blank action.

    No naming of their arrays would read them rightly.
    """
    for key, row in (("is_first", "first"), ("is_last", "last"), ("discount", "first")):
        if key not in arrays or _is_ignored(key, choice) or as_array(arrays[key]).shape[:1] != (actions.rows,):
            continue
        rows = [0] if key == "discount" else np.flatnonzero(open_column(arrays, key, file).flags()).tolist()
        if rows and actions.empty.dtype.kind == "f" and not any(actions.read(at, at + 1).any() for at in rows):
            raise UserError(
                f"{file} has {key}, and a blank action in an episode's {row} row. So its rows seem to be time steps, "
                f"of which the {row} is only an observation.\nSave it with a row for each step, as "
                f"docs/how-to/own-dataset.md shows. If that action is real, add '+data.columns.ignore=[{key}]'."
            )


def require_no_other_marks(
    arrays: Mapping[str, Any], file: object, choice: Choice, flags: Callable[[], tuple[np.ndarray, np.ndarray]]
) -> None:
    """Refuse a mark that says more than `flags()`, which are the terminations and the episodes' last rows."""
    for key, (role, values) in _unread_marks(arrays, choice).items():
        terminals, ends = flags()
        if _repeats(key, role, values, terminals, ends):
            continue
        advice = "In its place, save terminals and timeouts with a flag for each step."
        if role in SPELLINGS and len(values) == len(ends) and values.dtype.kind in "fiub":
            advice = f"If it holds the {role}, add +data.columns.{role}={key}. docs/datasets.md has the other roles."
        raise UserError(
            f"{file}: {key} may say how episodes end, and would not be read.\n{advice}\n"
            f"If it means something else, leave it out: '+data.columns.ignore=[{key}]'."
        )


def _flagged(columns: Mapping[str, Column], role: str, start: int, stop: int) -> np.ndarray:
    return columns[role].flags(start, stop) if role in columns else np.zeros(stop - start, bool)


def _neighbours(arrays: Mapping[str, Any], choice: Choice) -> Iterator[str]:
    """Yield the keys beside the actions, and those in `infos` and `next`."""
    group = str(choice.keys["actions"]).rpartition("/")[0]
    prefix = f"{group}/" if group else ""
    for inner in ("", "infos/", "info/", "next/"):
        path = prefix + inner
        node = find(arrays, path[:-1]) if path else arrays
        for key in node if isinstance(node, Mapping) else ():
            if inner or find(arrays, f"{prefix}next/{key}") is None:  # TorchRL's own flags are the ones in `next`
                yield f"{path}{key}"


def _is_ignored(key: str, choice: Choice) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in choice.ignored)


def _unread_marks(arrays: Mapping[str, Any], choice: Choice) -> dict[str, tuple[str, np.ndarray]]:
    """Return the role and the values of each array that is not read, and has a mark's name and one value in a row."""
    marks = {}
    for key in _neighbours(arrays, choice):
        name = key.rpartition("/")[2].lower()
        role = next((role for role, names in _MARKS.items() if re.fullmatch(names, name)), None)
        if role is None or _is_ignored(key, choice) or key in choice.keys.values():
            continue
        array = np.empty(0) if isinstance(node := find(arrays, key), Mapping) else as_array(node)
        if array.shape and array.shape[0] and set(array.shape[1:]) <= {1}:
            marks[key] = role, np.asarray(array[:]).reshape(-1)
    return marks


def _repeats(key: str, role: str, values: np.ndarray, terminals: np.ndarray, ends: np.ndarray) -> bool:
    """Return whether a mark agrees with the flags that are read. The last row ends an episode, flagged or not."""
    inner_ends = ends[:-1]
    if len(values) != len(ends):  # it has a row for each episode, and perhaps one for the start or the end
        return role not in ("terminals", "timeouts") and len(values) - inner_ends.sum() in (0, 1, 2)
    if role == "episode_ids" or values.dtype.kind not in "fiub":
        return not ((values[1:] != values[:-1]) & ~inner_ends).any()
    if role == "step_counts":
        return not ((values[1:] < values[:-1]) & ~inner_ends).any()
    flags = (values != 0) ^ is_inverted(key)
    if role == "terminals":
        return np.array_equal(flags, terminals)
    if role == "timeouts":  # a termination at the time limit may have both flags, but not every one
        is_exact = np.array_equal((flags | terminals)[:-1], inner_ends)
        return is_exact and bool((ends & ~terminals).any() or not (flags & terminals).any())
    lasts = flags[1:] if role == "starts" else flags[:-1]
    return np.array_equal(lasts, inner_ends) or np.array_equal(flags, terminals) or bool(flags.all())
