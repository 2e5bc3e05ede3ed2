"""A run inherits some of its settings from the weights that it starts with."""

import json
from fnmatch import fnmatchcase
from typing import Any

from voltrl.checkpoint.format import as_checkpoint, read_content
from voltrl.cli.config.build import require_data, target_of
from voltrl.cli.config.compose import Config, Job
from voltrl.cli.config.rules import is_same
from voltrl.core import Algorithm, DataModule
from voltrl.errors import require
from voltrl.loading import importer_for
from voltrl.paths import user_path
from voltrl.system.arguments import convert, parameters_of
from voltrl.system.imports import load_class

_SECTIONS = ("env", "model", "data")


def inherit(config: Config, job: Job) -> Config:
    """Fill in the values that `init_from` decides, except those that the user gave. `inherited` lists their keys."""
    if (path := config["init_from"]) is None or not user_path(path).is_file():
        return config
    values = _from_file(config, job)
    if name := values.pop("model._target_", None):
        config = {**config, "model": {**config["model"], "_target_": name}}
    config = {**config, "inherited": sorted(values)}
    for key, value in values.items():
        section, name = key.split(".", 1)
        ours = config[section].get(name)
        typed = {word.split(".")[2] for word in job.typed if word.startswith(f"{key}.")}  # such as env.kwargs.NAME
        own = {part: ours[part] for part in typed if part in (ours or {})}
        if key not in job.typed and "_target_" not in own and not is_same(value, ours):
            value = require_data(value, key, path)
            merged = {**(value if isinstance(value, dict) else {}), **own} if own else value
            config[section] = {**config[section], name: merged}
    return config


def _from_file(config: Config, job: Job) -> dict[str, Any]:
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
        return values | {key: value for key, value in _by_key(_env_to_keep(env, config, job)).items() if key in ours}
    run = as_checkpoint(content, path).get("run", {})
    data = convert(f"{path}: data", (run.get("config") or {}).get("data") or {}, Config)
    if "data.dataset" in job.typed and config["data"].get("dataset") != data.get("dataset"):
        data = {}  # the saved data settings were for another dataset
    elif data.get("select") == "random" and data.get("select_seed") is None:
        data["select_seed"] = run["seed"]
    saved = {"model": content["voltrl"]["arguments"], "data": data}
    values = _by_key(saved | _env_to_keep(run.get("env"), config, job))
    values = {key: value for key, value in values.items() if _matches(key, config["inherit"])}
    if not any(key.startswith(("model.", "data.")) for key in values):
        return {key: value for key, value in values.items() if key in ours}
    classes = {
        "model": _class_to_train("model", Algorithm, content["voltrl"]["algorithm"], config, job),
        "data": _class_to_train("data", DataModule, data.get("_target_"), config, job),
    }
    taken = {f"{section}.{name}" for section, kind in classes.items() for name in parameters_of(kind)[0]}
    known = ours.keys() | (taken - {"model.spec", "data.env", "data.seed", "data.env_steps"})
    if classes["model"] is not target_of("model", config["model"]):
        values["model._target_"] = content["voltrl"]["algorithm"]
    return {key: value for key, value in values.items() if key in known or key == "model._target_"}


def _class_to_train(section: str, base: type, saved: str | None, config: Config, job: Job) -> Any:
    """A run goes on with the subclass that it was trained with. The user's own class is never dropped in silence."""
    key, ours = f"{section}._target_", target_of(section, config[section])
    if (
        saved is None
        or {section, key} & job.typed.keys()
        or not _matches(key, config["inherit"])
        or not isinstance(ours, type)
    ):
        return ours
    theirs = load_class(saved, base, f"{config['init_from']} names it as its {section}.")
    if section == "model" and issubclass(theirs, ours):
        return theirs
    is_custom = not theirs.__module__.startswith("voltrl.")
    require(
        not is_custom or issubclass(ours, theirs) or not ours.__module__.startswith("voltrl."),
        f"{config['init_from']} was trained with {key}={saved}, and this recipe has {ours.__name__}.\n"
        f"Say which class goes on, with {key}=…",
    )
    return ours


def _env_to_keep(saved: Config | None, config: Config, job: Job) -> Config:
    """Return the saved `env` section, unless the user chose another task, which those settings were not for."""
    is_other = "env.id" in job.typed and config["env"]["id"] != (saved or {}).get("id")
    return {} if is_other else {"env": json.loads(json.dumps(saved))}  # tuples become lists, as in YAML


def _by_key(config: Config) -> dict[str, Any]:
    nodes = {section: config.get(section) or {} for section in _SECTIONS}
    return {f"{key}.{name}": value for key, node in nodes.items() for name, value in node.items() if name != "_target_"}


def _matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(key, p) for p in patterns) and not any(fnmatchcase(f"!{key}", p) for p in patterns)
