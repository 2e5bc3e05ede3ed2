"""A run continues with the settings that it stored. A value that the user types either changes one or is refused.

A change to the run's recipe, or to one of voltrl's defaults, therefore does not affect the run.
"""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from voltrl.cli.config.build import default_settings, require_data, target_of
from voltrl.cli.config.compose import Config, Job
from voltrl.cli.config.rules import is_same
from voltrl.core import Algorithm, DataModule
from voltrl.errors import listing, require
from voltrl.identity import BOOKKEEPING, BUDGET, follows_the_command, is_incidental
from voltrl.system.imports import load_class

FORMAT_VERSION = 2

_NOT_SET: Any = object()  # unlike null, which is a value
_CLASSES = {"model": Algorithm, "data": DataModule}
_READING = ("columns", "terminals", "episode_length", "actions", "action_units")
_NEW_RUN = "To start a new run, give another run_dir. With init_from=FILE, that run starts from saved weights."


class StoredSettings:
    """Reconciles the stored settings of the run at `where` with the `config` and `job` of a new command.

    Args:
        callbacks: The names of the run's callbacks that may change what it learns. They stay, as its model does.
    """

    def __init__(self, stored: Config, where: Path, config: Config, job: Job, callbacks: Sequence[str]) -> None:
        require_same_experiment(stored, config, where)
        require(
            all(isinstance(stored.get(section), dict) for section in ("model", "data", "env", "trainer", "stored"))
            and isinstance(stored.get("inherited", []), list),
            f"{where} has damaged settings. Start a new run from its weights with init_from=.",
        )
        self._stored, self._where = stored, where
        self._callbacks = [f"callbacks.{name}" for name in callbacks]
        self._typed = _typed_keys(config, job, stored["stored"]["typed"])
        self.kept: dict[str, str] = {}
        """Describes both values of each setting that keeps its stored value although the new config has another."""
        for section in _CLASSES:
            node = self._with_own_class(section, config[section])
            self._stored = {**self._stored, section: self._changed_defaults(section, node, config[section]) | node}

    def applied_to(self, config: Config, *, with_env: bool) -> Config:
        """Return the config, with the stored value of each setting that the user did not type.

        A command's `env` can be compared only once its dataset has filled it in. Until then, `with_env` is False.
        """
        stored = {**config, **self._stored}  # a key at the top that the run does not know comes from a later release
        if not with_env:
            inherited = {name: value for name, value in stored["env"].items() if self._is_inherited(f"env.{name}")}
            stored["env"] = {**config["env"], **inherited}
        merged = self._merge(_with_defaults(stored, like=config), config, "")
        return merged | {key: self._stored[key] for key in ("inherited", "stored") if key in self._stored}

    def changes(self, config: Config) -> list[str]:
        return check_changes(self._stored, config, self._where)

    def _merge(self, stored: Any, new: Any, key: str) -> Any:
        if key in self._typed or key in BOOKKEEPING or is_same(stored, new):
            return new
        is_typed = any(typed.startswith(f"{key}.") for typed in self._typed)
        if key in self._callbacks and isinstance(stored, dict) and not is_typed:
            self.kept[key] = "{}, not {}".format(*_shown(stored, new))
            require_data(list(stored.values()), key, self._where)
            return stored
        are_groups = isinstance(stored, dict) and isinstance(new, dict)
        if are_groups and (follows_the_command(key) or "." not in key or "_target_" not in stored | new):
            names, prefix = dict.fromkeys([*new, *stored]), f"{key}." if key else ""
            parts = {n: self._merge(stored.get(n, _NOT_SET), new.get(n, _NOT_SET), f"{prefix}{n}") for n in names}
            return {name: part for name, part in parts.items() if part is not _NOT_SET}
        if is_typed or follows_the_command(key) or _is_moved_dataset(key, stored, new):
            return new
        is_unset = all(value is None or value is _NOT_SET for value in (stored, new)) and is_incidental(key)
        if not (is_unset or self._is_inherited(key) or key in ("init_from", "data.env_steps")):
            self.kept[key] = "{}, not {}".format(*_shown(stored, new))
        return require_data(stored, key, self._where)

    def _changed_defaults(self, section: str, node: Config, ours: Config) -> Config:
        """Return the arguments that the run left at a default which its class no longer has."""
        if node.get("_target_") != ours.get("_target_") and {section, f"{section}._target_"} & self._typed:
            return {}  # another class is refused, and the stored one is never looked up
        today, then = default_settings(section, node), self._stored["stored"]["defaults"][section]
        changed = {name: value for name, value in then.items() if not is_same(today.get(name, value), value)}
        return require_data(changed, section, self._where)

    def _is_inherited(self, key: str) -> bool:
        return ".".join(key.split(".")[:2]) in self._stored.get("inherited", ())

    def _with_own_class(self, section: str, node: Config) -> Config:
        """Return the stored node. Its class may have moved, so look it up like any other class that a file names."""
        stored, key = self._stored[section], f"{section}._target_"
        if stored.get("_target_") == node.get("_target_") or {section, key} & self._typed:
            return stored
        kind = load_class(stored.get("_target_"), _CLASSES[section], f"{self._where} names it as its {key}.")
        name = node["_target_"] if kind is target_of(section, node) else f"{kind.__module__}.{kind.__qualname__}"
        return {**stored, "_target_": name}


def require_same_experiment(stored: Config, config: Config, where: Path) -> None:
    require(
        stored.get("experiment") == config["experiment"],
        f"{where} belongs to experiment={stored.get('experiment')}, not {config['experiment']}.\n{_NEW_RUN}",
    )


def check_changes(stored: Config, config: Config, where: Path) -> list[str]:
    """Describe the settings that differ from the stored ones. Refuse those that would make it another run."""
    require_same_experiment(stored, config, where)
    old, new = _with_defaults({**config, **stored}, like=config), _with_defaults(config, like=stored)
    changed = [change for change in differences(old, new) if not _is_bookkeeping(change[0])]
    ignoring_masks = ("env.action_masks", None, False)  # a model that reads masks would not fit the task then
    refused = [c for c in changed if not (is_incidental(c[0]) or _is_moved_dataset(*c) or c == ignoring_masks)]
    refused = [change for change in refused if not _says_how_to_read(change[0])]
    refused = [change for change in refused if change[0].endswith("._target_")] or refused  # the rest follows from it
    lines = listing(["{} is {}, but was {}".format(key, *_shown(now, was)) for key, was, now in refused])
    advice = f"To continue this run, set them back. {_NEW_RUN}"
    require(not refused, f"These settings cannot change in the run at {where}:{lines}\n{advice}")
    told = [change for change in changed if change[1] is not _NOT_SET or not change[0].startswith("callbacks.")]
    return ["{} {} → {}".format(key, *_shown(was, now)) for key, was, now in told]


def differences(old: Config, new: Config, prefix: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield the dotted key, the old value and the new value of each setting that differs."""
    for name in dict.fromkeys([*old, *new]):
        was, now = old.get(name, _NOT_SET), new.get(name, _NOT_SET)
        if isinstance(was, dict) and isinstance(now, dict):
            yield from differences(was, now, f"{prefix}{name}.")
        elif not is_same(was, now):
            yield f"{prefix}{name}", was, now


def _typed_keys(config: Config, job: Job, first: dict[str, str] | None) -> set[str]:
    """Return the keys that this command sets. A group that it chooses as the run's `first` command did sets none."""
    groups = {"debug", "model", "data", "env", "trainer", "callbacks"}
    typed = {key for key in job.typed if key not in groups or (first is not None and first.get(key) != job.typed[key])}
    typed |= set(BUDGET) if typed & set(BUDGET) else set()
    return typed | set(config) if "debug" in typed else typed


def record_of(config: Config, job: Job) -> Config:
    """Return what a new run stores beside its settings: its command, and the arguments that those leave out."""
    defaults = {
        section: {
            name: json.loads(json.dumps(value))
            for name, value in default_settings(section, config[section]).items()
            if name not in (*config[section], "spec", "env", "seed") and _is_plain(value)
        }
        for section in _CLASSES
    }
    return {"format": FORMAT_VERSION, "typed": job.typed, "defaults": defaults}


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def _with_defaults(config: Config, like: Config) -> Config:
    """Add the default of each argument that only `like` spells out, because `config` runs with that default."""
    filled = dict(config)
    for section in ("model", "data", "env", "trainer"):
        node, other = config[section], like[section]
        # Both must name the same class, so that a class which only the stored file names is never looked up.
        if other.keys() - node.keys() and node.get("_target_") == other.get("_target_"):
            defaults = default_settings(section, node)
            filled[section] = {name: defaults[name] for name in other if name in defaults} | node
    return filled


def _is_bookkeeping(key: str) -> bool:
    return key.partition(".")[0] in BOOKKEEPING or key == "data.env_steps"


def _is_moved_dataset(key: str, was: Any, now: Any) -> bool:
    """Whether `data.dataset` has the same file names as before. The DataModule compares their content."""
    names = [[Path(str(file)).name for file in (each if isinstance(each, list) else [each])] for each in (was, now)]
    return key == "data.dataset" and names[0] == names[1]


def _says_how_to_read(key: str) -> bool:
    """Such a setting may be typed anew, because the DataModule refuses a reading that gives other data."""
    return f"{key}.".startswith(tuple(f"data.{name}." for name in _READING))


def _shown(*values: Any) -> list[str]:
    unset = "not set" if any(value is None for value in values) else "null"
    return ["null" if value is None else unset if value is _NOT_SET else str(value) for value in values]
