"""A run continues with the settings that it stored. A value that the user types either changes one or is refused.

A change to the run's recipe, or to one of voltrl's defaults, therefore does not affect the run.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from voltrl.cli.config.build import default_settings, require_data, target_of
from voltrl.cli.config.compose import Config, Given
from voltrl.cli.config.rules import BOOKKEEPING, BUDGET, STAY_AS_TYPED, follows_the_command, is_incidental, is_same
from voltrl.compat.old_arguments import upgraded
from voltrl.core import Algorithm, DataModule
from voltrl.errors import require
from voltrl.system.imports import load_class

_NOT_SET: Any = object()  # unlike null, which is a value
_CLASSES = {"model": Algorithm, "data": DataModule}
_NEW_RUN = "To start a new run, give another run_dir. With init_from=FILE, that run starts from saved weights."


class StoredSettings:
    """Reconciles the stored settings of the run at `where` with the `config` and `given` keys of a new command.

    Args:
        earlier: What the user typed when the run last started, if that is known.
        callbacks: The names of the run's callbacks that may change what it learns. They stay, as its model does.
    """

    def __init__(
        self,
        stored: Config,
        where: Path,
        config: Config,
        given: Given,
        earlier: dict[str, str] | None,
        callbacks: Sequence[str] = (),
    ) -> None:
        self._callbacks = [f"callbacks.{name}" for name in callbacks]
        staying = tuple(f"{key}." for key in (*self._callbacks, *STAY_AS_TYPED))
        earlier = earlier and {key: value for key, value in earlier.items() if not f"{key}.".startswith(staying)}
        require_same_experiment(stored, config, where)
        require(
            all(isinstance(stored.get(section), dict) for section in ("model", "data", "env", "trainer"))
            and isinstance(stored.get("inherited", []), list),
            f"{where} has damaged settings. Start a new run from its weights with init_from=.",
        )
        self._stored, self._where = upgraded(stored, config), where
        self._typed = _typed_keys(config, given, earlier) - _typed_in_vain(stored, self._stored, config, given, earlier)
        self.kept: dict[str, str] = {}
        """Describes both values of each setting that keeps its stored value although the new config has another."""
        for section in _CLASSES:
            self._stored = {**self._stored, section: self._with_own_class(section, config[section])}

    def applied_to(self, config: Config, *, with_env: bool) -> Config:
        """Return the config, with the stored value of each setting that the user did not type.

        A command's `env` can be compared only once its dataset has filled it in. Until then, `with_env` is False.
        """
        stored = {**config, **self._stored}  # a key at the top that the run does not know comes from a later release
        if not with_env:
            inherited = {name: value for name, value in stored["env"].items() if self._is_inherited(f"env.{name}")}
            stored["env"] = {**config["env"], **inherited}
        merged = self._merge(_with_defaults(stored, like=config), config, "")
        return merged | {key: self._stored[key] for key in ("inherited",) if key in self._stored}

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
    stored = upgraded(stored, config)
    old, new = _with_defaults({**config, **stored}, like=config), _with_defaults(config, like=stored)
    changed = [change for change in differences(old, new) if change[0] not in (*BOOKKEEPING, "data.env_steps")]
    refused = [
        (key, was, now) for key, was, now in changed if not (is_incidental(key) or _is_moved_dataset(key, was, now))
    ]
    lines = "".join("\n  {} is {}, but was {}".format(key, *_shown(now, was)) for key, was, now in refused[:8])
    more = f"\n  and {len(refused) - 8} more" if len(refused) > 8 else ""
    advice = f"To continue this run, set them back. {_NEW_RUN}"
    require(not refused, f"These settings cannot change in the run at {where}:{lines}{more}\n{advice}")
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


def _typed_keys(config: Config, given: Given, earlier: dict[str, str] | None) -> set[str]:
    """Return the keys that this command sets.

    If a setting may change and was typed last time, then leaving it out sets it back to the recipe's value.
    """
    last = {"debug": given.values.get("debug")} if earlier is None else earlier
    groups = {"debug", "model", "data", "env", "trainer", "callbacks"}
    typed = {key for key in given if key not in groups or last.get(key) != given.values[key]}
    typed |= {key for key in last if is_incidental(key) and key not in given}
    typed |= set(BUDGET) if typed & set(BUDGET) else set()
    return typed | set(config) if "debug" in typed else typed


def _typed_in_vain(
    stored: Config, today: Config, config: Config, given: Given, earlier: dict[str, str] | None
) -> set[str]:
    """Return the `env` keys that the first release ignored, and that the run's own command still has.

    `today` is the stored config without their values. Once the run has been saved again, `stored` lacks them too.
    """
    keys = [key for key in given if key.startswith("env.") and not today["env"].get(key.split(".")[1], True)]
    return {
        key
        for key in keys
        if not is_incidental(key)
        and (
            (earlier or {}).get(key) == given.values[key]
            or is_same(*(each["env"].get(key.split(".")[1]) for each in (stored, config)))
        )
    }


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


def _is_moved_dataset(key: str, was: Any, now: Any) -> bool:
    """Whether `data.dataset` has the same file names as before. The DataModule compares their content."""
    names = [[Path(str(file)).name for file in (each if isinstance(each, list) else [each])] for each in (was, now)]
    return key == "data.dataset" and names[0] == names[1]


def _shown(*values: Any) -> list[str]:
    unset = "not set" if any(value is None for value in values) else "null"
    return ["null" if value is None else unset if value is _NOT_SET else str(value) for value in values]
