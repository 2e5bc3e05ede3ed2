"""These rules relate the keys of a training config, and compare two configs."""

import json
from typing import Any

from voltrl.cli.config.compose import Config, Job, experiment_list, flatten
from voltrl.errors import require
from voltrl.identity import decides_the_result
from voltrl.system.imports import open_project
from voltrl.system.variables import concealed


def settle_budget(config: Config, job: Job) -> None:
    """Let the user's budget replace the recipe's. If the user gives both kinds, the first one reached ends the run."""
    require("model" in config and "data" in config, f"Choose an experiment with experiment=NAME.\n{experiment_list()}")
    trainer, online = config["trainer"], "env_steps" in config["data"]
    require(
        online or config["env_steps"] is None,
        f"{config['experiment']} learns offline, so env_steps has no meaning for it. Set trainer.max_steps instead.",
    )
    if "trainer.max_steps" in job.typed and "env_steps" not in job.typed and trainer["max_steps"] != -1:
        config["env_steps"] = None
    if "env_steps" in job.typed and "trainer.max_steps" not in job.typed and config["env_steps"] is not None:
        trainer["max_steps"] = -1
    require("data.env_steps" not in job.typed, "Set env_steps, not data.env_steps.")
    if online:
        config["data"]["env_steps"] = config["env_steps"]
    require(trainer["max_steps"] != 0, "trainer.max_steps must be at least 1.")
    require(budget(config) != (None, -1), "The run has no end. Set trainer.max_steps or env_steps.")


def budget(config: Config) -> tuple[int | None, int]:
    return config["env_steps"], config["trainer"]["max_steps"]


def learning_settings(config: Config) -> dict[str, Any]:
    """Return the settings that decide what a run learns, by dotted key. A run's identity has its callbacks apart."""
    return {key: value for key, value in flatten(concealed(config)).items() if decides_the_result(key)}


def are_same_settings(ours: dict[str, Any], theirs: dict[str, Any], config: Config) -> bool:
    """Compare two sets of dotted keys. A setting that only one of them lists must be at its default.

    That is the default of the class in `config` for an argument of the model or the data, and otherwise null.
    """
    ours = json.loads(json.dumps(ours, default=repr))  # as an identity stores them
    if not all(is_same(ours[key], theirs[key]) for key in ours.keys() & theirs.keys()):
        return False
    listed_once = sorted(ours.keys() ^ theirs.keys(), key=lambda key: key.startswith(("model.", "data.")))
    return all(_is_default(key, (ours | theirs)[key], config) for key in listed_once)


def _is_default(key: str, value: Any, config: Config) -> bool:
    section, _, name = key.partition(".")
    if section not in ("model", "data"):
        return value is None and "." not in name
    from voltrl.cli.config.build import default_settings  # only now, as it imports torch

    open_project()
    return is_same(value, flatten(default_settings(section, config[section])).get(name))


def is_same(first: Any, second: Any) -> bool:
    """Compare two settings. A tuple equals a list, as in YAML, and NaN equals NaN."""
    if isinstance(first, dict) and isinstance(second, dict):
        return first.keys() == second.keys() and all(is_same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple):
        return len(first) == len(second) and all(map(is_same, first, second))
    return (first == second) is True or (isinstance(first, float) and repr(first) == repr(second))
