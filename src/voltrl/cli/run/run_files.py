"""A run folder's text files are copies of what its checkpoint holds, so these readers allow any of them to be lost."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from voltrl.checkpoint.migrations import upgrade_config
from voltrl.cli.config.compose import Config
from voltrl.errors import UserError
from voltrl.limits import MAX_STORED_NESTING, parse_json, parse_yaml
from voltrl.system.variables import from_file

_UNREADABLE = (OSError, ValueError, LookupError, TypeError, AttributeError, yaml.YAMLError, UserError)
_CONFIG_KEYS = {"experiment", "run_id", "ckpt_path", "model", "data", "env", "trainer", "callbacks", "logger"}
_RESULT_KEYS = {"env", "updates", "episodes", "return_mean", "return_std", "score", "data_return", "wall_seconds"}


def stored_config(folder: Path) -> Config:
    """Return the folder's `config.yaml`, or an empty config if the file is missing or incomplete."""
    with suppress(*_UNREADABLE):
        config = parse_yaml((folder / "config.yaml").read_bytes(), folder, MAX_STORED_NESTING)
        if config.keys() >= _CONFIG_KEYS:
            config = from_file(config, folder / "config.yaml")
            upgrade_config(config, folder)
            return config if config["stored"].keys() >= {"typed", "defaults"} else {}
    return {}


def stored_result(folder: Path) -> dict[str, Any]:
    """Return the folder's `result.json`, or an empty result if the file is missing or incomplete."""
    with suppress(*_UNREADABLE):
        result = parse_json((folder / "result.json").read_bytes(), folder)
        if result.keys() >= _RESULT_KEYS:
            return result
    return {}
