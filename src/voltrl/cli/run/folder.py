"""This file chooses a run's folder, locks it against other processes, and finds the checkpoint to continue from."""

import hashlib
import itertools
import json
import os
import shlex
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from voltrl.checkpoint.format import Checkpoint, DamagedCheckpointError, read_checkpoint
from voltrl.cli.config.compose import Config, Job
from voltrl.cli.run.run_files import stored_config
from voltrl.cli.run.states import LOCK
from voltrl.errors import UserError, require
from voltrl.identity import Identity
from voltrl.paths import user_path
from voltrl.system.files import locked, write_error

_OUTPUTS = (
    *("config.yaml", "metrics.csv", "times.csv", "result.json", "identity.json", "provenance.json", "reward.pt"),
    *("checkpoints", "media", "source"),
)


@dataclass
class FoundRun:
    """What a training command finds before it starts.

    Attributes:
        checkpoint: The checkpoint to continue from, if any. `updates` is its update count.
        header, run: Its "voltrl" entry without the policy's weights, and its "run" entry.
        own: The config of the run in `folder`, or an empty one.
        replaces_last: Whether `checkpoint` stands in for a damaged `last.ckpt`.
    """

    folder: Path
    run_id: str
    own: Config
    checkpoint: Path | None = None
    updates: int = 0
    header: dict[str, Any] | None = None
    run: dict[str, Any] | None = None
    replaces_last: bool = False

    @property
    def stored(self) -> Config:
        """The settings to continue on, or an empty config for a new run."""
        return (self.run and self.run["config"]) or self.own

    @property
    def identity(self) -> Identity | None:
        """The identity of the run that continues, if the command line started it and recorded one."""
        saved = self.run["identity"] if self.run and self.run["config"] else None
        return Identity.from_dict(saved, self.checkpoint)

    @property
    def is_own_checkpoint(self) -> bool:
        return self.checkpoint is not None and run_of(self.checkpoint) == self.folder.resolve()


def find_run(config: Config, job: Job, cleanup: ExitStack) -> FoundRun:
    """Lock the run's folder until `cleanup` closes, and work out where the run stands. Leave its files unchanged."""
    chosen = None if config["ckpt_path"] is None else user_path(config["ckpt_path"])
    require(chosen is None or chosen.exists(), f"There is no checkpoint at {chosen}. Check ckpt_path.")
    folder = _choose_folder(config, job, chosen)
    busy = f"Another process is training in {folder}. Stop it first, or give another run_dir."
    cleanup.enter_context(locked(folder / LOCK, busy, seconds=2))  # the ranks of a killed job take a moment to go
    cleanup.callback(_remove_if_unused, folder)
    last = folder / "checkpoints" / "last.ckpt"
    latest = _read_last(last, chosen) if last.exists() else None
    own = (latest and latest["run"]["config"]) or stored_config(folder)
    if not (own or Identity.read(folder) or (chosen and run_of(chosen) == folder.resolve())):
        names = ", ".join(name for name in _OUTPUTS if _holds_anything(folder / name))
        require(not names, f"{folder} has {names}, which no `voltrl train` wrote. Give another run_dir.")
    if latest:
        require(
            chosen is None or str(chosen.resolve()) in (str(last.resolve()), own.get("ckpt_path")),
            f"{folder} holds a run that resuming from {chosen} would write over.\n"
            "Leave out ckpt_path to continue that run, or give another run_dir.",
        )
    source = last if latest else _without_last(folder, chosen, own)
    checkpoint = latest or (source and _read_resumable(source))
    found = FoundRun(folder, "", own, source, replaces_last=last.exists() and not latest)
    if checkpoint:
        found.updates, found.run = checkpoint["global_step"], checkpoint["run"]
        found.header = checkpoint["voltrl"] | {"policy": {}}
        found.own = own or (found.stored if found.is_own_checkpoint else {})
    require(
        not (chosen and config["init_from"]) or found.stored.get("init_from"),  # the command that began it may have one
        "Give ckpt_path to resume a run, or init_from to start a new one from its weights, but not both.",
    )
    found.run_id = str(found.own.get("run_id") or config["run_id"] or uuid.uuid4().hex[:12])
    return found


def new_folder(name: str) -> Path:
    """Create a folder under `runs/` that no other process has."""
    stem = f"runs/{name.replace('/', '-')}-{time.strftime('%Y%m%d-%H%M%S')}"
    for attempt in itertools.count(1):
        folder = Path(stem if attempt == 1 else f"{stem}-{attempt}")
        try:
            folder.mkdir(parents=True)
            break
        except OSError as error:
            if not folder.is_dir():
                raise write_error(folder, error) from None
    return folder


def run_of(checkpoint: Path) -> Path:
    return checkpoint.resolve().parent.parent


def _holds_anything(path: Path) -> bool:
    return any(path.iterdir()) if path.is_dir() else path.exists()


def _choose_folder(config: Config, job: Job, chosen: Path | None) -> Path:
    if config["run_dir"] is not None:
        return user_path(config["run_dir"])
    if chosen is not None and chosen.resolve().match("checkpoints/last.ckpt"):
        own = chosen.parents[1] if len(chosen.parents) > 2 else run_of(chosen)
        if (own / "config.yaml").exists():
            return own
    if number := os.environ.get("SLURM_JOB_ID"):
        return _slurm_folder(f"{config['experiment']}-slurm{number}-", config, job)
    return new_folder(str(config["experiment"]))


def _slurm_folder(stem: str, config: Config, job: Job) -> Path:
    """A requeued job keeps its id. It finds its folder by its config, or after an upgrade by its command."""
    named = Path("runs", stem + hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:6])
    if named.exists() or not int(os.environ.get("SLURM_RESTART_COUNT") or 0):
        return named
    others = [folder for folder in sorted(named.parent.glob("*")) if folder.name[:-6] == named.name[:-6]]
    stored = {folder: theirs for folder in others if (theirs := stored_config(folder))}
    ours = job.typed, config["seed"]
    return next((folder for folder, run in stored.items() if (run["stored"]["typed"], run["seed"]) == ours), named)


def _remove_if_unused(folder: Path) -> None:
    """A command that was refused leaves no folder behind."""
    with suppress(OSError):
        if os.listdir(folder) == [LOCK]:
            (folder / LOCK).unlink()
            folder.rmdir()


def _read_last(last: Path, chosen: Path | None) -> Checkpoint | None:
    """Read `last.ckpt`. Return None if it is damaged and the user has chosen another checkpoint."""
    try:
        return _read_resumable(last)
    except DamagedCheckpointError:
        if chosen is not None and chosen.resolve() != last.resolve():
            return None
    fix = "Copy it again, or start the run again in another run_dir."
    with suppress(UserError):
        best = last.with_name("best.ckpt")
        words = shlex.join([f"ckpt_path={best}", f"run_dir={last.parents[1]}"])
        updates = _read_resumable(best)["global_step"]
        fix = f"Copy it again, or continue from update {updates:,}, without -m, by adding: {words}"
    raise UserError(f"{last} is damaged or cut off.\n{fix}")


def _without_last(folder: Path, chosen: Path | None, own: Config) -> Path | None:
    """Return the checkpoint to continue from when the folder has no intact `last.ckpt`."""
    is_damaged, best = (folder / "checkpoints" / "last.ckpt").exists(), folder / "checkpoints" / "best.ckpt"
    require(
        is_damaged or not (folder / "result.json").exists(),
        f"{folder} holds a finished run whose checkpoints/last.ckpt is missing. Give another run_dir.",
    )
    # If a run was killed before its first last.ckpt, a branch restarts at its origin, and any other run at best.ckpt.
    origin = chosen or own.get("ckpt_path")
    return Path(origin) if origin else best if best.exists() else None


def _read_resumable(path: Path) -> Checkpoint:
    checkpoint = read_checkpoint(path)
    require(
        "run" in checkpoint and "optimizer_states" in checkpoint,
        f"{path} holds weights, but not a run to resume. Start a new run from it with init_from= instead.",
    )
    return checkpoint
