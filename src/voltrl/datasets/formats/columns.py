"""This module finds the array for each role, such as `rewards`, from the usual spellings of its name."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any

from voltrl.core.spec import Spec
from voltrl.datasets.formats.source import Column, as_array
from voltrl.datasets.settings import Columns
from voltrl.errors import UserError, did_you_mean, require


def _next(key: str) -> tuple[str, ...]:
    return f"next_{key}", f"next/{key}", f"{key}_next"


_OBSERVATIONS = ("observations", "observation", "obs", "obses", "states", "state")
SPELLINGS = {
    "observations": _OBSERVATIONS,
    "next_observations": (*(name for key in _OBSERVATIONS for name in _next(key)), "new_obs", "obs2"),
    "actions": ("actions", "action", "acts", "act"),
    "rewards": ("rewards", "reward", "rews", "rew"),
    "terminals": ("terminals", "terminal", "terminated", "terminateds", "terminations", "termination"),
    "timeouts": ("timeouts", "timeout", "truncated", "truncateds", "truncations", "truncation"),
    "dones": ("dones", "done", "episode_terminals", "not_dones", "not_done"),
    "starts": ("episode_starts", "episode_start", "is_init"),
    "episode_ids": ("episode_ids", "episode_id", "episode_index", "traj_ids", "collector/traj_ids"),
    "tasks": ("tasks", "task", "task_ids", "task_id"),
}
_OUTCOMES = ("rewards", "terminals", "timeouts", "dones")
_REQUIRED = ("observations", "actions", "rewards")


@dataclass
class Choice:
    """Maps each role that the file has an array for to its key, or keys. The `ignored` keys may hold a `*`."""

    keys: dict[str, str | list[str]] = field(default_factory=dict)
    ignored: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def open(self, arrays: Mapping[str, Any], file: object) -> dict[str, Column]:
        columns = {role: open_column(arrays, keys, file) for role, keys in self.keys.items()}
        if isinstance(following := self.keys.get("next_observations"), list):  # they take the observations' names
            group = {
                name: find(arrays, key) for name, key in zip(columns["observations"].empty, following, strict=False)
            }
            columns["next_observations"] = Column(group, "next_observations", file)
        return columns


def choose(arrays: Mapping[str, Any], file: object, given: Columns, *, prefer_first: bool = False) -> Choice:
    """Choose the key of each role. The keys in `given` are used as they are.

    A role that matches several keys is refused. With `prefer_first`, the earlier spelling wins.
    """
    unused_role_notes(given)
    left_out = [key for role, keys in given.items() if keys is None for key in SPELLINGS.get(role, ())]
    choice = Choice(ignored=[*ignored_keys(given), *left_out, *(f"next/{key}" for key in left_out)])
    taken = [*ignored_keys(given), *(key for key in given.values() if isinstance(key, str))]
    for role in SPELLINGS:
        found = [key for key in _candidates(arrays, role, choice) if key not in taken]
        if role not in (*_REQUIRED, "next_observations"):
            found = [key for key in found if _could_be(role, arrays, key, choice)]
        if role in given:
            found = [] if given[role] is None else [given[role]]
        if len(found) > 1 and not prefer_first:
            both = " and ".join(map(str, found))
            raise UserError(f"{file}: {both} could each be the {role}.\nChoose one with +data.columns.{role}=KEY.")
        if found:
            choice.keys[role] = found[0]
        elif role in _REQUIRED and (role != "rewards" or role not in given):
            advice = f"Name their array with +data.columns.{role}=KEY."
            if role == "rewards":
                advice += " For cloning or imitation, +data.columns.rewards=null reads them as 0."
            raise UserError(f"{file} lacks {role}: it has {_listing(arrays)}.\n{advice}")
    if "rewards" not in choice.keys:
        choice.notes.append("Every reward is read as 0.")
    return choice


def ignores(given: Columns, key: str) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in ignored_keys(given))


def ignored_keys(given: Columns) -> list[str]:
    keys = given.get("ignore") or []
    return [keys] if isinstance(keys, str) else keys


def unused_role_notes(given: Columns, *used: str) -> tuple[str, ...]:
    """Refuse unknown roles, and return a note for each given role that a format with fixed keys does not use."""
    roles = [role for role in given if role != "ignore"]
    for role in roles:
        hint = did_you_mean(role, SPELLINGS)
        require(role in SPELLINGS, f"data.columns has no role {role}.{hint} The roles are {', '.join(SPELLINGS)}.")
    return tuple(f"data.columns.{role} does not apply to this format." for role in roles if role not in used)


def find(arrays: Any, key: str) -> Any:
    """Return the array or group at a path such as `next/reward`, or None."""
    if isinstance(arrays, Mapping) and key in arrays:
        return arrays[key]
    group, _, rest = key.partition("/")
    return find(arrays[group], rest) if rest and isinstance(arrays, Mapping) and group in arrays else None


def open_column(arrays: Mapping[str, Any], keys: str | list[str], file: object) -> Column:
    """Open the array or group at one key, or make a group from a list of keys."""
    for key in [keys] if isinstance(keys, str) else keys:
        require(find(arrays, key) is not None, f"{file} has no array {key}: it has {_listing(arrays)}.")
    if isinstance(keys, str):
        return Column(find(arrays, keys), keys, file)
    return Column(_pick(arrays, keys), "", file)


def narrowed(spec: Spec, keys: str | list[str]) -> Spec | None:
    """Return `spec` with only the observations that these keys name, or None if it does not describe them all."""
    spaces = {"observations": spec.observation}
    if any(find(spaces, key) is None for key in ([keys] if isinstance(keys, str) else keys)):
        return None
    return replace(spec, observation=_pick(spaces, keys))


def _pick(tree: Mapping[str, Any], keys: str | list[str]) -> Any:
    if isinstance(keys, str):
        return find(tree, keys)
    names = [key.rpartition("/")[2] for key in keys]
    names = names if len(set(names)) == len(names) else [key.replace("/", "_") for key in keys]
    return {name: find(tree, key) for name, key in zip(names, keys, strict=True)}


def _candidates(arrays: Mapping[str, Any], role: str, choice: Choice) -> list[Any]:
    def present(keys: Any) -> list[str]:
        return [key for key in keys if find(arrays, key) is not None]

    if role in _OUTCOMES:  # in TorchRL's layout, the top-level keys belong to the previous step
        return present(f"next/{key}" for key in SPELLINGS[role]) or present(SPELLINGS[role])
    chosen = choice.keys.get("observations")
    if role != "next_observations" or present(_OBSERVATIONS) == [chosen]:
        return present(SPELLINGS[role])
    if isinstance(chosen, list):
        each = [present(_next(key)) for key in chosen]
        return [[keys[0] for keys in each]] if all(each) else []
    return present(_next(str(chosen)))  # the file has other observations too, so only this key's next values fit


def _could_be(role: str, arrays: Mapping[str, Any], key: str, choice: Choice) -> bool:
    """Return whether `key` could hold this role. Files use the same names for settings, titles and per-episode values.

    A reward or an end flag of the wrong length passes here, so that it is reported as an error later.
    """
    node, actions = find(arrays, key), find(arrays, str(choice.keys["actions"]))
    if isinstance(node, Mapping) or isinstance(actions, Mapping) or actions is None:
        return role in _OUTCOMES
    array = as_array(node)
    if role in _OUTCOMES:
        return bool(array.shape)
    kinds, shape = "iu" if role == "tasks" else "fiub", tuple(array.shape or ())
    return array.dtype.kind in kinds and shape[:1] == as_array(actions).shape[:1] and set(shape[1:]) <= {1}


def _listing(arrays: Mapping[str, Any]) -> str:
    keys = list(arrays)
    return (", ".join(keys[:12]) or "no arrays") + (f" and {len(keys) - 12} more" if len(keys) > 12 else "")
