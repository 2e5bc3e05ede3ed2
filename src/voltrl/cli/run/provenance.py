"""`provenance.json` records what a run was made with. It has an entry for the start, and one for each resume."""

import json
import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

import psutil
import torch

from voltrl.errors import UserError
from voltrl.limits import parse_json
from voltrl.system import distributed
from voltrl.system.console import say
from voltrl.system.files import set_aside, write_file
from voltrl.system.imports import is_library

FORMAT_VERSION = 2  # In format 1, each checkout has `changes`, the name of a diff, in place of `changed`.

_PACKAGE = Path(__file__).resolve().parents[2]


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


def committed_files() -> set[Path]:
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
