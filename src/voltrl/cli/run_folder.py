"""Choosing a run's folder, holding it against other processes, and deciding what to do with what it holds."""

import hashlib
import itertools
import json
import os
import time
import uuid
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from voltrl.cli.compose import Config
from voltrl.cli.settings import budget, check_changes
from voltrl.core.checkpoint import Checkpoint, read_checkpoint
from voltrl.core.files import write_error, write_file
from voltrl.errors import UserError, require

_OUTPUTS = ("config.yaml", "metrics.csv", "result.json", "checkpoints/last.ckpt", "checkpoints/best.ckpt")


@dataclass
class Plan:
    """What a training command is going to do. `config` has its `run_dir` and `run_id` filled in."""

    config: Config
    checkpoint: Path | None = None
    updates: int = 0
    finished: bool = False
    changes: list[str] = field(default_factory=list)

    @property
    def folder(self) -> Path:
        return Path(self.config["run_dir"])


def plan_run(config: Config, cleanup: ExitStack) -> Plan:
    """Lock the run's folder until `cleanup` closes, and work out where the run stands. Changes nothing in it."""
    given = None if config["ckpt_path"] is None else Path(config["ckpt_path"]).expanduser()
    require(not (given and config["init_from"]), "Give ckpt_path to resume a run, or init_from to start one; not both.")
    require(given is None or given.exists(), f"There is no checkpoint at {given}. Check ckpt_path.")
    folder = _choose_folder(config, given)
    _lock(folder, cleanup)
    stored = _stored_config(folder)
    source = _resume_point(folder, given, stored)
    checkpoint = source and _read_resumable(source)
    is_own = source is not None and source.resolve().parent.parent == folder.resolve()
    saved = (checkpoint and checkpoint["run"]["config"]) or stored
    config = {
        **config,
        "run_dir": str(folder),
        "run_id": stored.get("run_id") or config["run_id"] or uuid.uuid4().hex[:12],
        "ckpt_path": str(source.resolve()) if source and not is_own else stored.get("ckpt_path"),  # its branching point
        "init_from": config["init_from"] or saved.get("init_from"),
    }
    if stored:  # a checkpoint from elsewhere must not bring another experiment into this folder
        check_changes(stored, config, folder)
    plan = Plan(config, source, changes=check_changes(saved, config, source or folder) if saved else [])
    if checkpoint:
        plan.updates, plan.finished = checkpoint["global_step"], _is_finished(checkpoint, config)
        require(
            is_own or not plan.finished,
            f"{source} is the end of its run, at update {plan.updates:,}. Give a larger budget to go on from it.",
        )
    return plan


def continued_config(config: Config) -> Config:
    """The saved config of the run that this command continues, or an empty one."""
    if config["ckpt_path"] is not None and (given := Path(config["ckpt_path"]).expanduser()).is_file():
        return _read_resumable(given)["run"]["config"] or {}
    return {} if config["run_dir"] is None else _stored_config(Path(config["run_dir"]).expanduser())


def begin_run(plan: Plan) -> None:
    """Make the folder this run's, now that every check has passed."""
    write_file(plan.folder / "config.yaml", yaml.safe_dump(plan.config, sort_keys=False, allow_unicode=True).encode())
    (plan.folder / "media").mkdir(exist_ok=True)
    (plan.folder / "result.json").unlink(missing_ok=True)  # of the smaller budget that this run extends
    for name in ("metrics.csv", "times.csv") if plan.checkpoint else ():
        history = plan.checkpoint and plan.checkpoint.resolve().parent.parent / name
        if history and history.is_file() and not (plan.folder / name).exists():
            write_file(plan.folder / name, history.read_bytes())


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


def _choose_folder(config: Config, given: Path | None) -> Path:
    if config["run_dir"] is not None:
        return Path(config["run_dir"]).expanduser()
    if given is not None and given.resolve().match("checkpoints/last.ckpt"):
        own = given.parents[1] if len(given.parents) > 2 else given.resolve().parents[1]
        if (own / "config.yaml").exists():
            return own
    if job := os.environ.get("SLURM_JOB_ID"):  # a requeued job has the same id, and so finds its folder again
        digest = hashlib.sha256(json.dumps(config, sort_keys=True).encode()).hexdigest()[:6]
        return Path(f"runs/{config['experiment']}-slurm{job}-{digest}")
    return new_folder(str(config["experiment"]))


def _lock(folder: Path, cleanup: ExitStack) -> None:
    """The operating system releases the lock however its process ends."""
    lock = FileLock(folder / ".lock")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=2)  # the ranks of a killed job take a moment to go
    except Timeout:
        raise UserError(f"Another process is training in {folder}. Stop it first, or give another run_dir.") from None
    except OSError as error:
        raise write_error(folder, error) from None
    cleanup.callback(lock.release)
    cleanup.callback(_remove_if_unused, folder)


def _remove_if_unused(folder: Path) -> None:
    """A command that was refused leaves no folder behind."""
    with suppress(OSError):
        if os.listdir(folder) == [".lock"]:
            (folder / ".lock").unlink()
            folder.rmdir()


def _stored_config(folder: Path) -> Config:
    """The config of the run in the folder, or an empty one. Refuses to write over files that are not a run's."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        stored = yaml.safe_load((folder / "config.yaml").read_text(encoding="utf-8"))
        if isinstance(stored, dict) and {"experiment", "run_id", "ckpt_path"} <= stored.keys():
            return stored
    if (last := folder / "checkpoints" / "last.ckpt").exists() and (stored := _read_resumable(last)["run"]["config"]):
        return stored
    found = [name for name in _OUTPUTS if (folder / name).exists()]
    require(not found, f"{folder} has {', '.join(found)}, which no `voltrl train` wrote. Give another run_dir.")
    return {}


def _resume_point(folder: Path, given: Path | None, stored: Config) -> Path | None:
    last, best = folder / "checkpoints" / "last.ckpt", folder / "checkpoints" / "best.ckpt"
    if last.exists():
        require(
            given is None or given.resolve() == last.resolve() or stored.get("ckpt_path") == str(given.resolve()),
            f"{folder} holds a run that resuming from {given} would write over.\n"
            "Leave out ckpt_path to continue that run, or give another run_dir.",
        )
        return last
    require(
        not (folder / "result.json").exists(),
        f"{folder} holds a finished run whose checkpoints/last.ckpt is missing. Give another run_dir.",
    )
    # Killed before its first last.ckpt: a branch starts again at its origin, and another run may have saved its best.
    origin = given or stored.get("ckpt_path")
    return Path(origin) if origin else best if best.exists() else None


def _read_resumable(path: Path) -> Checkpoint:
    checkpoint = read_checkpoint(path)
    require(
        "run" in checkpoint,
        f"{path} holds weights, but not a run to resume. Start a new run from it with init_from= instead.",
    )
    return checkpoint


def _is_finished(checkpoint: Checkpoint, config: Config) -> bool:
    run, updates = checkpoint["run"], checkpoint["global_step"]
    env_steps, max_steps = budget(config)
    out_of_updates = 0 <= max_steps <= updates
    if run["finished"]:
        same_budget = run["config"] is not None and budget(run["config"]) == budget(config)
        return same_budget or out_of_updates or (env_steps is not None and env_steps <= run["env_steps"])
    require(
        not out_of_updates and (env_steps is None or env_steps >= run["env_steps"]),
        f"The run is at update {updates:,} and {run['env_steps']:,} environment steps, which is past this budget.\n"
        "Give a larger trainer.max_steps or env_steps.",
    )
    return False
