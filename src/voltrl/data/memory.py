"""Refusing at the start what would run out of room hours later."""

import shutil
from pathlib import Path

import psutil

from voltrl.core.console import format_bytes
from voltrl.errors import require

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def available_memory() -> int:
    """Free RAM in bytes, within the limit of the container or scheduler job if there is one."""
    ours = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(max(0, limit - ours) for limit in _cgroup_limits())])


def check_replay_fits(size: int, directory: Path | None) -> None:
    """Refuse a replay of `size` bytes on this machine, in RAM or in `directory`, if it will not fit when full."""
    needs = f"The full replay needs {format_bytes(size)} on this machine"
    if directory is None:
        free = available_memory()
        fix = "Lower data.capacity, or keep the replay in a memory-mapped file with data.storage=disk."
        require(size <= free, f"{needs}, and {format_bytes(free)} of RAM is free.\n{fix}")
    else:
        free = shutil.disk_usage(directory).free
        fix = "Lower data.capacity, or choose a run_dir on a larger disk."
        require(size <= free, f"{needs}, and {format_bytes(free)} is free in {directory}.\n{fix}")


def _cgroup_limits() -> list[int]:
    """The memory limits of this process's control groups and their parents, in versions 1 and 2."""
    limits = []
    for line in _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            name = "memory.limit_in_bytes" if controllers else "memory.max"
            path = Path(group.lstrip("/"))
            files = [_CGROUP_ROOT / controllers / folder / name for folder in (path, *path.parents)]
            limits += [file.read_text().strip() for file in files if file.exists()]
    return [int(limit) for limit in limits if limit.isdigit()]
