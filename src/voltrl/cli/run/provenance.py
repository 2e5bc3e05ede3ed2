"""A run records what it was made with.

`provenance.json` has an entry for the start, and one for each resume. `source/` holds what it takes to repeat the run:
the user's own code, and a recipe of its settings.
"""

import json
import os
import platform
import re
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch
import yaml

from voltrl.cli.config.compose import CONFIGS, Config
from voltrl.errors import UserError
from voltrl.identity import BOOKKEEPING, Identity
from voltrl.limits import parse_json
from voltrl.system import distributed
from voltrl.system.console import say
from voltrl.system.files import set_aside, write_file
from voltrl.system.imports import is_library
from voltrl.system.source import relative_path, source_of
from voltrl.system.variables import concealed

FORMAT_VERSION = 2

_PACKAGE = Path(__file__).resolve().parents[2]
_GROUPS = ("model", "data", "env", "trainer", "callbacks", "logger")


def record_start(folder: Path, command: str, updates: int) -> None:
    """Add an entry. It names the uncommitted files, but keeps none of their text, which may hold a secret."""
    starts: list[dict[str, Any]] = []
    path = folder / "provenance.json"
    try:
        starts = [*parse_json(path.read_bytes(), path)["starts"]] if path.exists() else []
    except (ValueError, KeyError, TypeError, UserError):
        say(f"Warning: {path} is damaged. It is kept as {set_aside(path).name}, and a new one starts here.")
    own = _installed_from_git() if is_library(_PACKAGE / "cli") else _checkout(_PACKAGE)
    start = {
        "time": time.strftime("%Y-%m-%dT%H:%M:%S%z"),
        "after_updates": updates,
        "command": command,
        "working_folder": os.getcwd(),
        "git": {"working_folder": _checkout(Path.cwd()), "voltrl": own},
        "hardware": _hardware(),
        "python": platform.python_version(),
        "packages": _packages(),
    }
    write_file(path, json.dumps({"format": FORMAT_VERSION, "starts": [*starts, start]}, indent=2).encode())


def copy_source(folder: Path, identity: Identity, config: Config) -> None:
    """Of voltrl's own files, only those are copied that differ from the commit in `provenance.json`."""
    source, committed = folder / "source", _committed_files()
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


def _committed_files() -> set[Path]:
    """Return voltrl's own files that are as its commit has them."""
    changed = _git(_PACKAGE, "diff", "--name-only", "--relative", "-z", "HEAD")
    tracked = _git(_PACKAGE, "ls-files", "-z")
    return set() if changed is None or tracked is None else {_PACKAGE / name for name in {*tracked} - {*changed}}


def _checkout(place: Path) -> dict[str, Any] | None:
    commit, status = _git(place, "rev-parse", "HEAD"), _git(place, "status", "--porcelain", "--no-renames", "-z")
    return {"commit": commit[0].strip(), "changed": [line[3:] for line in status or ()]} if commit else None


def _git(place: Path, *arguments: str) -> list[str] | None:
    with suppress(OSError, subprocess.CalledProcessError):
        done = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=place, capture_output=True, check=True)
        return [os.fsdecode(entry) for entry in done.stdout.split(b"\0") if entry]
    return None


def _installed_from_git() -> dict[str, Any] | None:
    with suppress(metadata.PackageNotFoundError, KeyError):
        origin = json.loads(metadata.distribution("voltrl").read_text("direct_url.json") or "{}")
        return {"commit": origin["vcs_info"]["commit_id"], "changed": []}
    return None


def _packages() -> dict[str, str]:
    """Read the versions from the names of the metadata folders. Parsing the metadata would take most of a second."""
    found = [entry.stem.rpartition("-") for folder in reversed(sys.path) for entry in Path(folder).glob("*.dist-info")]
    return dict(sorted({name.lower().replace("_", "-"): version for name, _, version in found}.items()))


def _hardware() -> dict[str, Any]:
    processor = platform.processor() or platform.machine()
    with suppress(OSError, StopIteration), open("/proc/cpuinfo", encoding="utf-8") as facts:
        processor = next(line for line in facts if line.startswith("model name")).partition(":")[2].strip()
    return {
        "host": platform.node(),
        "system": platform.platform(),
        "processor": processor,
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "memory_bytes": psutil.virtual_memory().total,
        "gpus": [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())],
        "ranks": distributed.world_size(),
        "threads": torch.get_num_threads(),
    }
