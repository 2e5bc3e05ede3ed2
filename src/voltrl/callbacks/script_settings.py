"""A run that a Python script starts has no config. Its checkpoints get one, so that a report can place the run."""

import inspect
import textwrap
from contextlib import suppress
from os import PathLike, fspath
from typing import Any

import numpy as np
import torch

from voltrl.identity import Identity
from voltrl.system.arguments import defaults_of
from voltrl.system.source import digest_of_code, modules_named
from voltrl.system.tree import texts_in
from voltrl.training.loop import UpdateLoop, data_of
from voltrl.training.observers import only_observes


def script_settings(trainer: Any) -> dict[str, Any]:
    """Return the run's settings under the keys of a config. Its experiment is named after the model's class."""
    model, data = trainer.lightning_module, data_of(trainer)
    arguments = defaults_of(type(data)) | data.constructor_arguments
    return {
        "experiment": type(model).__name__,
        "seed": data.seed,
        "env": data.env.to_dict() if data.env else {"id": None},
        "env_steps": _plain(arguments.get("env_steps")),
        "model": dict(model.hparams),
        "data": {name: _plain(value) for name, value in arguments.items() if name not in ("env", "seed")},
        "callbacks": {kind.__name__: True for kind in _acting(trainer)},
        "optimizers": dict(model.optimizer_settings),
        "matmul_precision": torch.get_float32_matmul_precision(),
        "trainer": {"max_steps": trainer.max_steps, "precision": trainer.precision, **model.trainer_settings.given},
    }


def script_identity(trainer: Any) -> Identity:
    """Of the script itself only the classes count, because its other lines may be edited to choose the seed."""
    data, callbacks = data_of(trainer), _acting(trainer)
    classes = [base for kind in (type(trainer.lightning_module), type(data), *callbacks) for base in kind.__mro__]
    named = modules_named(texts_in([dict(trainer.lightning_module.hparams), data.env and data.env.to_dict()]))
    in_script = {}
    for kind in classes:
        with suppress(OSError, TypeError):  # a notebook's classes have no source
            if kind.__module__ == "__main__":
                in_script[kind.__qualname__] = digest_of_code(textwrap.dedent(inspect.getsource(kind)))
    others = in_script | {f"callbacks.{kind.__name__}": True for kind in callbacks}
    return Identity.of(sorted({*named, *(kind.__module__ for kind in classes)}), (), others)


def _acting(trainer: Any) -> list[type]:
    return [kind for kind in map(type, trainer.callbacks) if not (only_observes(kind) or kind is UpdateLoop)]


def _plain(value: Any) -> Any:
    """An object, such as a dataset in memory, is described by the name of its class."""
    if isinstance(value, dict):
        return {str(name): _plain(part) for name, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, PathLike):
        return fspath(value)
    return value if value is None or type(value) in (bool, int, float, str) else type(value).__name__
