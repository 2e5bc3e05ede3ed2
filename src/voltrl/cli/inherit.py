"""The settings that a run takes from the weights that it starts with."""

import json
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from voltrl.cli.compose import Config, Given
from voltrl.cli.run_folder import continued_config
from voltrl.core.checkpoint import as_checkpoint, read_content
from voltrl.core.released import importer_for
from voltrl.errors import require

_SECTIONS = ("env", "model", "data")


def inherit(config: Config, given: Given) -> Config:
    """The config with the values that `init_from` decides, unless the user gave them. `inherited` lists their keys.

    A run that continues takes those values from its own config, so it does not need that file again.
    """
    if (earlier := continued_config(config)) and "inherited" in earlier:
        values = {key: value for key, value in _by_key(earlier).items() if key in earlier["inherited"]}
    elif config["init_from"] is not None and Path(config["init_from"]).expanduser().is_file():
        values = _from_file(config, given)
    else:
        return config
    config = {**config, "inherited": sorted(values)}
    for key, value in values.items():
        section, name = key.split(".")
        typed = {word.split(".")[2] for word in given if word.startswith(f"{key}.")}  # such as env.kwargs.NAME
        if key not in given:
            own = {part: config[section][name][part] for part in typed if part in (config[section][name] or {})}
            config[section] = {**config[section], name: {**(value or {}), **own} if own else value}
    return config


def _from_file(config: Config, given: Given) -> dict[str, Any]:
    """A checkpoint gives the keys that `inherit` matches. Another kind of file gives the model's sizes."""
    path = config["init_from"]
    content, ours = read_content(path), _by_key(config)
    if importer := importer_for(content):
        values = _by_key({"model": importer.arguments(content, path)})
        require(
            values.keys() <= ours.keys(),
            f"{path} holds a {importer.ALGORITHM.__name__} model. Choose one of its experiments.",
        )
        env = importer.environment(content) if hasattr(importer, "environment") else None
        return values | _by_key(_env_to_keep(env, config, given))
    run = as_checkpoint(content, path).get("run", {})
    saved = {
        "model": content["voltrl"]["arguments"],
        "data": (run.get("config") or {}).get("data"),
    }
    if "data.dataset" in given and config["data"].get("dataset") != (saved["data"] or {}).get("dataset"):
        del saved["data"]  # how to read it was for that file
    elif (saved["data"] or {}).get("select") == "random" and saved["data"].get("select_seed") is None:
        saved["data"]["select_seed"] = run["seed"]
    values = _by_key(saved | _env_to_keep(run.get("env"), config, given))
    return {key: value for key, value in values.items() if key in ours and _matches(key, config["inherit"])}


def _env_to_keep(saved: Config | None, config: Config, given: Given) -> Config:
    """Nothing if the user has chosen another task, as its other settings were for that one."""
    is_other = "env.id" in given and config["env"]["id"] != (saved or {}).get("id")
    return {} if is_other else {"env": json.loads(json.dumps(saved))}  # tuples become lists, as in YAML


def _by_key(config: Config) -> dict[str, Any]:
    nodes = {section: config.get(section) or {} for section in _SECTIONS}
    return {f"{key}.{name}": value for key, node in nodes.items() for name, value in node.items() if name != "_target_"}


def _matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(key, p) for p in patterns) and not any(fnmatchcase(f"!{key}", p) for p in patterns)
