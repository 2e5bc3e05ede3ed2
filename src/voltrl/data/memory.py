"""Room for data, in RAM or on disk. What would run out of it hours later is refused at the start."""

import shutil
from pathlib import Path

import psutil
import pytorch_lightning as pl
import torch

from voltrl.core import distributed
from voltrl.core.console import format_bytes
from voltrl.errors import require

_SCRATCH = ".replay-scratch"
_CGROUP_ROOT = Path("/sys/fs/cgroup")
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def available_memory() -> int:
    """Free RAM in bytes, within the limit of the container or scheduler job if there is one."""
    ours = psutil.Process().memory_info().rss
    return min([psutil.virtual_memory().available, *(max(0, limit - ours) for limit in _cgroup_limits())])


def require_memory(size: int, subject: str, fix: str) -> None:
    free = available_memory()
    require(size <= free, f"{subject} needs {format_bytes(size)}, and {format_bytes(free)} of RAM is free.\n{fix}")


def require_disk(size: int, directory: Path, subject: str, fix: str) -> None:
    free = shutil.disk_usage(directory).free
    room = f"{format_bytes(free)} of disk is free in {directory}"
    require(size <= free, f"{subject} needs {format_bytes(size)}, and {room}.\n{fix}")


def require_gpu_memory(size: int, device: torch.device, subject: str, keys: str) -> None:
    free = torch.cuda.mem_get_info(device)[0]
    room = f"{format_bytes(free)} is free on {device}"
    require(
        size <= free, f"{subject} needs {format_bytes(size)}, and {room}.\nLower {keys}, or set data.storage=memory."
    )


def check_fits(size: int, directory: Path | None, what: str, keys: str) -> None:
    """Refuse `what` if its `size` bytes will not fit on this machine, in RAM or in `directory`. `keys` set the size."""
    subject = f"On this machine, {what}"
    if directory is None:
        require_memory(size, subject, f"Lower {keys}, or keep it in a memory-mapped file with data.storage=disk.")
    else:
        require_disk(size, directory, subject, f"Lower {keys}, or choose a run_dir on a larger disk.")


def new_scratch(trainer: pl.Trainer, storage: str) -> Path | None:
    """An empty folder for this rank's memory-mapped files, if the `storage` is `disk`. Every rank must call this."""
    distributed.on_first_rank(lambda: remove_scratch(trainer))
    if storage != "disk":
        return None
    directory = Path(trainer.default_root_dir) / _SCRATCH / f"rank{distributed.rank()}"
    directory.mkdir(parents=True)
    return directory


def remove_scratch(trainer: pl.Trainer) -> None:
    """Also a killed run's: checkpoints have their own copy of the data."""
    shutil.rmtree(Path(trainer.default_root_dir) / _SCRATCH, ignore_errors=True)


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
