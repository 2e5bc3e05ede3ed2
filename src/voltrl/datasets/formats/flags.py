"""This module reads the arrays that flag terminations and episodes' ends, for every format that has such arrays.

No array that looks like such a mark is passed over. It is read, or it only repeats those that are read. Otherwise the
file is refused.
"""

import re
from collections.abc import Collection, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from voltrl.datasets.formats.columns import Choice, find, open_column
from voltrl.datasets.formats.source import Column, EndFlags, as_array, is_inverted
from voltrl.errors import UserError

ROLES = ("terminals", "timeouts", "dones")

_EPISODE = "(episode|eps?|traj|trajectory|demo|rollout|path)"
_NUMBERING = re.compile(rf"{_EPISODE}s?(_?(id|idx|inde?x|indice|num|number|no|name)s?)?")
_COUNTER = re.compile(rf"({_EPISODE}_)?(time_?)?steps?(_(count|id|idx|index))?|frame_index")
_LENGTHS = re.compile(rf"({_EPISODE}_?)?len(gth)?s?|{_EPISODE}_(end|start|boundarie)s?\w*")
_FLAG = re.compile(
    r"done|termin|trunc|time_?(out|limit)|discount|bootstrap|step_type"
    r"|(^|[_.])(mask|last|first|reset|end|start|cont|continue|valid|alive|finished)s?($|_)"
)
_OF_SOMETHING_ELSE = re.compile(r"action|reward|obs|effector")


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


def unread_marks(arrays: Mapping[str, Any], choice: Choice) -> dict[str, np.ndarray]:
    """Return the arrays that are not read, although their names and shapes are those of marks."""
    marks = {}
    for key in _neighbours(arrays, choice):
        name = key.rpartition("/")[2].lower()
        is_skipped = _is_ignored(key, choice) or key in choice.keys.values()
        is_named = _is_structure(name) or (_FLAG.search(name) and not _OF_SOMETHING_ELSE.search(name))
        if is_skipped or not is_named or isinstance(node := find(arrays, key), Mapping):
            continue
        array = as_array(node)
        if array.shape and array.shape[0] and set(array.shape[1:]) <= {1}:
            values = np.asarray(array[:]).reshape(-1)
            values = values.astype(str) if values.dtype.kind == "O" else values
            is_measurement = values.dtype.kind == "f" and (values % 1).any() and len(np.unique(values)) > 3
            if not is_measurement or "discount" in name:
                marks[key] = values
    return marks


def read_masks(arrays: Mapping[str, Any], file: object, choice: Choice) -> None:
    """Beside one flag for an episode's end, `masks` is 0 at each termination, as in jaxrl, OGBench and FQL."""
    flags = choice.keys.keys() & ROLES
    if len(flags) != 1 or (masks := unread_marks(arrays, choice).get("masks")) is None:
        return
    ends = open_column(arrays, choice.keys[role := flags.pop()], file).flags()
    is_the_same = role != "timeouts" and ends.sum() > 1 and np.array_equal(masks == 0, ends)
    if not is_inverted(str(choice.keys[role])) and len(masks) == len(ends) and not is_the_same:
        choice.keys["timeouts" if role == "timeouts" else "dones"] = choice.keys.pop(role)
        choice.keys["terminals"] = "masks"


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


def require_repeated(marks: dict[str, np.ndarray], file: object, terminals: np.ndarray, ends: np.ndarray) -> None:
    """Refuse the marks that say more than the flags that are read: the terminations, and the episodes' last rows."""
    if others := [key for key, values in marks.items() if not _repeats(key, values, terminals, ends)]:
        advice = [_advice(key, marks[key], len(ends)) for key in others]
        raise UserError(
            "\n".join(
                [
                    f"{file}: {', '.join(others)} may say how episodes end, and would not be read.",
                    *advice,
                    "Each row must be a whole step: an observation, the action taken from it, and that action's "
                    f"reward. If an array means something else, leave it out: '+data.columns.ignore=[{others[0]}]'.",
                ]
            )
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


def _is_structure(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (_NUMBERING, _COUNTER, _LENGTHS))


def _repeats(key: str, values: np.ndarray, terminals: np.ndarray, ends: np.ndarray) -> bool:
    name, inner_ends = key.rpartition("/")[2].lower(), ends[:-1]
    if len(values) != len(ends):  # it has a row for each episode
        return _is_structure(name) and len(values) - inner_ends.sum() in (0, 1, 2)
    if _COUNTER.fullmatch(name) and values.dtype.kind in "fiu":
        return not ((values[1:] < values[:-1]) & ~inner_ends).any()
    if _NUMBERING.fullmatch(name) or "len" in name or values.dtype.kind not in "fiub":
        return not ((values[1:] != values[:-1]) & ~inner_ends).any()
    flags = (values != 0) ^ is_inverted(key)
    if re.search("termin|mask|discount|bootstrap|cont", name):
        return np.array_equal(flags, terminals)
    if re.search("trunc|time", name):  # a termination at the time limit may have both flags
        cut_short = ends & ~terminals
        is_exact = np.array_equal(flags[:-1], cut_short[:-1]) and not (flags & terminals)[-1]
        return is_exact or (cut_short.any() and np.array_equal(flags | terminals, ends))
    shifted = flags[1:] if re.search("first|start", name) else flags[:-1]
    return np.array_equal(shifted, inner_ends) or np.array_equal(flags, terminals) or bool(flags.all())


def _advice(key: str, values: np.ndarray, steps: int) -> str:
    """Suggest only the roles that would read the array rightly."""
    name = key.rpartition("/")[2].lower()
    if len(values) == steps and values.dtype.kind in "fiub":
        flags = (values != 0) ^ is_inverted(key)
        if _NUMBERING.fullmatch(name):
            return f"If {key} numbers the episodes, add +data.columns.episode_ids={key}."
        if is_inverted(key) and not name.startswith("not_"):
            return f"If {key} is 0 where the task ends and nothing follows, add +data.columns.terminals={key}."
        if np.isin(values, (0, 1)).all() and flags.mean() <= 0.5 and not _COUNTER.fullmatch(name):
            return (
                f"If {key} flags where the task ends, add +data.columns.terminals={key}. For an episode that is cut "
                "short, write timeouts in place of terminals, for any last row dones, and for a first row starts."
            )
    return f"{key} cannot be read as it is. In its place, save terminals and timeouts with a flag for each step."
