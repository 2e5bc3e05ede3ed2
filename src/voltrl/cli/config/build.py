"""From a config to objects, with each value checked against the annotation of the argument that it is for."""

import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from hydra.errors import InstantiationException
from hydra.utils import instantiate

from voltrl.cli.config.compose import Config
from voltrl.core import EnvConfig
from voltrl.envs.task_sets import with_tasks
from voltrl.errors import UserError, require
from voltrl.system import trust
from voltrl.system.arguments import call, defaults_of
from voltrl.system.console import already_said
from voltrl.system.imports import load_class
from voltrl.system.tree import texts_in

T = TypeVar("T")

_HYDRA_KEYS = ("_target_", "_partial_", "_convert_", "_recursive_")


def build(key: str, node: Config, **extra: Any) -> Any:
    """Call the `_target_` of the config node at `key` with the node's values and `extra`.

    Hydra gets only the values that have a `_target_` of their own, which `require_data` keeps out of what a file gives.
    All others are passed on as they are, so a `${…}` in them stays text.
    """
    target = target_of(key, node)
    values = {name: value for name, value in node.items() if name not in _HYDRA_KEYS}
    with _explained(key):
        values = with_objects(values) if node.get("_recursive_", True) else values
    return call(target, values, prefix=f"{key}.", **extra)


def target_of(key: str, node: Config) -> Callable[..., Any]:
    require(isinstance(node, dict) and "_target_" in node, f"There is no setting {key}. A new one needs a _target_.")
    with _explained(key):
        return instantiate({"_target_": node["_target_"]}, _partial_=True).func


def with_objects(value: Any) -> Any:
    """`value`, with an object in place of each part of it that has a `_target_`."""
    if isinstance(value, list):
        return [with_objects(item) for item in value]
    if not isinstance(value, dict):
        return value
    if "_target_" in value:
        return instantiate(value, _convert_="all")
    return {name: with_objects(item) for name, item in value.items()}


def require_data(value: T, key: str, file: object) -> T:
    """`value`, which comes from a file and is about to enter a config. It must not ask for an object to be built."""
    require(
        not (isinstance(value, dict) and "_target_" in value),
        f"{file} gives {key} a _target_. A file's values are only data, so voltrl does not call it.\n"
        f"If you trust it, type the value yourself: {key}=…",
    )
    for part in value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ():
        require_data(part, key, file)
    return value


def default_settings(section: str, node: Config) -> Config:
    """The values that the `model`, `data` or `env` of a config takes for the arguments that it leaves out."""
    return defaults_of(EnvConfig if section == "env" else target_of(section, node))


def callback_acts(name: str, node: Config) -> bool:
    """Whether this callback may change what a run learns. The node may come from a checkpoint."""
    import pytorch_lightning as pl  # only now, because `describe` does without Lightning

    from voltrl.training.observers import only_observes

    if isinstance(node, dict) and isinstance(target := node.get("_target_"), str):
        if file := trust.file_of(target):
            load_class(target, pl.Callback, f"{file} names it as callbacks.{name}.")
        trust.require_trusted_arguments(target, node, [text for key, text in texts_in(node) if key != "_target_"])
    kind = target_of(f"callbacks.{name}", node)
    return not (isinstance(kind, type) and only_observes(kind))


@contextmanager
def _explained(key: str) -> Iterator[None]:
    try:
        yield
    except InstantiationException as error:
        cause = " ".join(str(error.__cause__ or error).splitlines())
        raise UserError(f"Cannot build {key}. {cause}\nCheck {key}._target_.") from None


def build_env(node: Config) -> EnvConfig | None:
    return None if node["id"] is None else with_tasks(call(EnvConfig, node, prefix="env."))


def overlay_env(found: Config | None, node: Config) -> Config:
    """The environment that a dataset or checkpoint names, with the `env` settings that are not at their defaults."""
    base = found or {**EnvConfig("").to_dict(), "id": None}
    changed = {key: value for key, value in node.items() if key != "id" and value is not None}
    merged = {**base, **changed, "kwargs": {**base["kwargs"], **(node.get("kwargs") or {})}}
    return json.loads(json.dumps(merged))  # tuples become lists, as in YAML


def quieten_libraries() -> None:
    """Hide the stack's tips and notices, and keep its warnings. `python -W default` shows everything."""
    already_said.clear()  # a new command begins
    if sys.warnoptions:
        return
    for name in ("pytorch_lightning", "lightning_fabric", "tensordict"):
        logging.getLogger(name).setLevel(logging.WARNING)
    logging.getLogger("torchrl").addFilter(_is_a_warning)  # it may be imported later, and would then set its own level
    logging.getLogger("pytorch_lightning.profilers").setLevel(logging.INFO)  # a profiler reports through its log
    for hint in ("GPU available but not used", "The `srun` command is available"):  # the run prints its devices
        warnings.filterwarnings("ignore", hint)
    logging.getLogger("matplotlib").setLevel(logging.ERROR)


def _is_a_warning(record: logging.LogRecord) -> bool:
    return record.levelno >= logging.WARNING
