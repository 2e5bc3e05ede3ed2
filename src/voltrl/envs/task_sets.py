"""A task set is a list of environments that one policy learns. A task's id is its position in the list."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any, get_type_hints

import yaml

from voltrl.core.env_config import EnvConfig
from voltrl.errors import UserError, did_you_mean, require
from voltrl.limits import parse_yaml
from voltrl.paths import user_path
from voltrl.system import trust
from voltrl.system.arguments import convert

_BUNDLED = {path.stem: path for path in (Path(__file__).parent / "task_sets").glob("*.yaml")}
_NOT_INHERITED = ("id", "tasks", "kwargs")
_TYPES = {key: annotation for key, annotation in get_type_hints(EnvConfig).items() if key not in ("tasks", "workers")}


def with_tasks(config: EnvConfig) -> EnvConfig:
    """Return the config with its `tasks` filled in, if its id names a bundled set or a YAML file."""
    if config.tasks is not None or not (config.id in _BUNDLED or config.id.endswith((".yaml", ".yml"))):
        return config
    path = _BUNDLED.get(config.id) or user_path(config.id)
    try:
        content = parse_yaml(path.read_bytes(), path)
    except (OSError, ValueError, yaml.YAMLError) as error:
        raise UserError(f"Cannot read the task set {path}: {' '.join(str(error).split())}") from None
    tasks = content.get("tasks") if isinstance(content, dict) else content
    require(
        isinstance(tasks, list),
        f"{path} must hold a list named tasks, such as tasks: [dmc/walker-walk, dmc/cup-catch].",
    )
    if trust.file_of(config.id):  # a checkpoint or a dataset has named this file
        trust.received(tasks, path)
    return replace(config, tasks=tasks)


def tasks_of(config: EnvConfig) -> list[EnvConfig]:
    """Return the environments of a task set in the order of their ids, or `[]` if `config` is one environment.

    A setting of the set applies to each of its tasks, and replaces the task's own.
    """
    entries = with_tasks(config).tasks
    require(entries != [], f"The task set {config.id} has no tasks.")
    if entries is None:
        return []
    shared = {key: value for key, value in config.to_dict().items() if key not in _NOT_INHERITED and value is not None}
    tasks = [_task(entry, shared, config.id) for entry in entries]
    return [replace(task, kwargs=task.kwargs | config.kwargs) for task in tasks]


def task_names(tasks: list[EnvConfig]) -> list[str]:
    """Return each task's environment id. An id that occurs more than once gets the task's position added."""
    ids = [task.id for task in tasks]
    return [name if ids.count(name) == 1 else f"{name}#{position}" for position, name in enumerate(ids)]


def fingerprint(config: EnvConfig) -> str:
    return json.dumps(config.to_dict(), sort_keys=True, default=str)


def _task(entry: Any, shared: dict[str, Any], name: str) -> EnvConfig:
    entry = {"id": entry} if isinstance(entry, str) else entry
    require(
        isinstance(entry, dict) and isinstance(entry.get("id"), str),
        f"A task of {name} is an id, or a dict with an id and other env settings, and not {entry}.",
    )
    for key in entry:
        require(key in _TYPES, f"{entry['id']} in {name} has no setting {key}.{did_you_mean(str(key), _TYPES)}")
    settings, subject = {**entry, **shared}, f"{entry['id']} in {name}"
    return EnvConfig(**{key: convert(f"{subject}: {key}", value, _TYPES[key]) for key, value in settings.items()})
