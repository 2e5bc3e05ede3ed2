"""This module chooses which features of a LeRobot dataset are read, and says what it assumes where one is missing."""

import math
from dataclasses import dataclass
from typing import Literal

from voltrl.datasets.formats.columns import unused_role_notes
from voltrl.datasets.formats.lerobot_meta import Feature
from voltrl.datasets.settings import Reading
from voltrl.datasets.texts import INSTRUCTION
from voltrl.errors import did_you_mean, require

_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_SPELLINGS = {
    "actions": ("action", "actions"),
    "rewards": ("next.reward", "reward", "rewards"),
    "terminals": ("next.terminated", "terminated", "is_terminal"),
    "timeouts": ("next.truncated", "truncated"),
    "dones": ("next.done", "done"),
    "success": ("next.success", "success", "is_success"),
}


@dataclass(frozen=True)
class Chosen:
    """The keys of the features to read.

    Attributes:
        observations: The key of each part, by its name. A bare array has the name "", and the task has the key None.
        rewards: If it is None, each episode's last step gets `final_reward`.
        terminals: If it is None, `always_terminates` says how every episode ends.
        timeouts: It overrules `terminals`.
    """

    observations: dict[str, str | None]
    actions: list[str]
    rewards: str | None
    final_reward: float
    terminals: str | None
    timeouts: str | None
    always_terminates: bool
    end_flags: Literal["exact", "two", "one", "none"]

    @property
    def keys(self) -> list[str]:
        keys = (*self.observations.values(), *self.actions, self.rewards, self.terminals, self.timeouts)
        return list(dict.fromkeys(key for key in keys if key is not None))


def choose_features(features: dict[str, Feature], root: object, reading: Reading) -> tuple[Chosen, list[str]]:
    given = reading.columns
    notes = list(unused_role_notes(given, "observations", *_SPELLINGS))
    found = {role: _keys(role, features, root, reading) for role in _SPELLINGS}
    require(
        found["actions"],
        f"{root} lacks actions: it has {', '.join(features)}.\nName their features with +data.columns.actions=[KEY,…].",
    )
    rewards, terminals, timeouts, dones, success = (next(iter(found[role]), None) for role in list(_SPELLINGS)[1:])
    is_demonstration = not (rewards or success or "rewards" in given)
    otherwise = "+data.columns.rewards=KEY reads another feature, and =null reads every reward as 0."
    if is_demonstration:
        notes.append(f"It has no rewards, so each episode is taken to succeed: its last step gets 1. {otherwise}")
    elif not rewards and "rewards" in given:
        notes.append("Every reward is read as 0.")
    elif not rewards:
        rewards = success
        notes.append(f"It has no rewards, so a step gets 1 if {success} is set. {otherwise}")
    end_flags: Literal["exact", "two", "one", "none"] = "exact"
    prefers_dones = dones and (timeouts or "dones" in given or reading.terminals == "terminate")
    if not terminals and success and not prefers_dones and "terminals" not in given:
        terminals = success
        ending = f"An episode is read as terminated if {success} is set in its last step, and otherwise as cut short."
        notes += [f"{ending} +data.columns.terminals=KEY names another flag."] * (reading.terminals != "truncate")
    elif not terminals and (rewards or dones or timeouts):
        terminals, end_flags = dones, "none" if not dones else "two" if timeouts else "one"
    elif not terminals and reading.terminals is None:
        notes.append("It has no flags, so every episode is read as terminated. data.terminals=truncate changes that.")
    observations = _observations(features, root, given.get("observations"))
    always = terminals is None and end_flags == "exact"
    chosen = Chosen(observations, found["actions"], rewards, is_demonstration, terminals, timeouts, always, end_flags)
    if unread := [key for key in features if key not in (*chosen.keys, *_BOOKKEEPING)]:
        notes.append(f"These features are not read: {', '.join(unread)}.")
    if None not in observations.values():
        notes.append(f"The tasks are left out. To read them, list {INSTRUCTION} in data.columns.observations.")
    return chosen, notes


def _keys(role: str, features: dict[str, Feature], root: object, reading: Reading) -> list[str]:
    given = reading.columns.get(role, [key for key in _SPELLINGS[role] if key in features][:1])
    keys = [given] if isinstance(given, str) else given or []
    require(role == "actions" or len(keys) < 2, f"data.columns.{role} takes one key, not {len(keys)}.")
    for key in keys:
        require(key in features, f"{root} has no feature {key}: it has {', '.join(features)}.")
        is_numbers = not features[key].is_image and features[key].dtype != "string"
        require(
            is_numbers and (role == "actions" or math.prod(features[key].shape) == 1),
            f"{root}: {key} is {features[key].dtype} {list(features[key].shape)}, which cannot be the {role}.\n"
            f"Name another feature with +data.columns.{role}=KEY.",
        )
    return keys


def _observations(features: dict[str, Feature], root: object, given: str | list[str] | None) -> dict[str, str | None]:
    """Name each part by the last word of its key, such as `wrist` for `observation.images.wrist`, if that is unique."""
    usual = [
        key
        for key, feature in features.items()
        if key.startswith("observation") or key == "state" or (feature.is_image and not key.startswith("next"))
    ]
    require(usual or given, f"{root} lacks observations. Name them with +data.columns.observations=[KEY,…].")
    words = [key.rpartition(".")[2] for key in usual]
    names: dict[str | None, str] = {key: key.replace(".", "_").replace("/", "_") for key in features}
    for key, word in zip(usual, words, strict=True):
        names[key] = word if words.count(word) == 1 and word != INSTRUCTION and "/" not in word else names[key]
    names[None] = INSTRUCTION
    known = {name: key for key, name in names.items()} | {key: key for key in features if key != INSTRUCTION}
    for name in [given] if isinstance(given, str) else given or []:
        require(
            name in known,
            f"{root} has no feature {name}.{did_you_mean(name, known)} It has {', '.join(features)} and {INSTRUCTION}.",
        )
    if isinstance(given, str):
        return {"": known[given]}
    keys = [known[name] for name in given] if given else [*usual, None]
    return {names[key]: key for key in sorted(keys, key=names.__getitem__)}
