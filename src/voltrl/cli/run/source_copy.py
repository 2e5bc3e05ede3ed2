"""A run's `source/` folder holds what it takes to repeat the run: the user's own code, and a recipe of its settings."""

import re
from pathlib import Path
from typing import Any

import yaml

from voltrl.cli.config.compose import CONFIGS, Config
from voltrl.cli.config.rules import BOOKKEEPING
from voltrl.cli.run.provenance import committed_files
from voltrl.identity import Identity
from voltrl.system.files import write_file
from voltrl.system.imports import is_library
from voltrl.system.source import relative_path, source_of
from voltrl.system.variables import concealed

_GROUPS = ("model", "data", "env", "trainer", "callbacks", "logger")


def copy_source(folder: Path, identity: Identity, config: Config) -> None:
    """Of voltrl's own files, only those are copied that differ from the commit in `provenance.json`."""
    source, committed = folder / "source", committed_files()
    code = source / f"version-{len(identity.earlier) + 1}" if identity.earlier else source
    for module, path in source_of(identity.modules).items():
        if not is_library(path) and path.resolve() not in committed:
            write_file(code / relative_path(module, path), path.read_bytes())
    ours = {*yaml.safe_load((CONFIGS / "train.yaml").read_bytes()), *_GROUPS} - {*BOOKKEEPING, "experiment"}
    settings = {key: value for key, value in config.items() if key in ours}  # the user's keys are filled in by now
    recipe = yaml.safe_dump(_escaped(settings, concealed(settings)), sort_keys=False, allow_unicode=True)
    header = "# @package _global_\n# The settings of the run that this folder belongs to\n"
    write_file(source / "configs" / "experiment" / f"{config['experiment']}.yaml", (header + recipe).encode())


def _escaped(value: Any, stored: Any) -> Any:
    """Hydra is to fill in the references to secrets, and to leave any other `${` as text."""
    if isinstance(value, dict):
        return {key: _escaped(part, stored[key]) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_escaped, value, stored))
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) and value == stored else stored
