"""`voltrl train -m` runs a sweep. A failed job stops no other job, and parallel jobs divide a machine's GPUs."""

import os
import platform
import shlex
import shutil
import signal
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins

from voltrl.cli.config.compose import Config, Job, run_with_config
from voltrl.cli.config.overrides import parse, quoted, split_arguments
from voltrl.cli.run import states
from voltrl.cli.run.job_folders import job_folder, job_name
from voltrl.cli.run.launch import RankError, started_ranks
from voltrl.cli.run.queue import note_of
from voltrl.cli.tuning.objective import Failure, objective_column, objective_of
from voltrl.errors import UserError, require
from voltrl.paths import user_path
from voltrl.system.arguments import call
from voltrl.system.console import plural, say
from voltrl.system.files import locked


def run_sweep(arguments: Sequence[str], train: Callable[[Config, Job], None]) -> None:
    """Jobs may run on other machines, so each writes its outcome to a file. The outcomes are reported together."""
    overrides = {word.partition("=")[0].lstrip("+~"): word for word in split_arguments("train", arguments)[1]}
    swept = {key for key, word in overrides.items() if parse(word) and parse(word).is_sweep_override()}
    folder = parse(overrides.get("run_dir", "run_dir=null"))
    is_plain = folder and not folder.is_sweep_override() and folder.value() and "${" not in str(folder.value())
    root = user_path(str(folder.value()) if is_plain else "runs")
    sweep = _Sweep(train, swept, root.resolve() / f".sweep-{uuid.uuid4().hex[:8]}", Path.cwd())
    require(
        "hydra.sweep.dir" not in overrides or "run_dir" in overrides or "hydra/sweeper" in overrides,
        "hydra.sweep.dir holds only a launcher's logs. Set run_dir for the folder of the runs.",
    )
    hydra_folder = [] if "hydra.sweep.dir" in overrides else [f"hydra.sweep.dir={quoted(str(root))}"]
    # Hydra takes a plugin only under a name in `hydra_plugins`, a package that every Hydra program would import.
    Plugins.instance().class_name_to_class["hydra_plugins.voltrl.OptunaSweeper"] = _optuna_sweeper  # type: ignore[assignment]
    queue = f"+hydra.callbacks.queue={{_target_:voltrl.cli.run.queue.Queue,scratch:{quoted(str(sweep.scratch))}}}"
    with ExitStack() as cleanup:
        cleanup.callback(shutil.rmtree, sweep.scratch, ignore_errors=True)
        with suppress(UserError):  # the jobs may each have a folder elsewhere, while this one is read-only
            cleanup.enter_context(locked(sweep.scratch / states.LOCK, ""))
        run_with_config("train", [*arguments, *hydra_folder, queue], sweep.run, sweep.fail)
        failures, finished = sweep.notes("failure"), sweep.notes("finished")
    headline = f"{plural(len(failures), 'job')} failed, and any others finished. The same command tries again."
    require(not failures, "\n".join([headline, *failures]))
    if finished:
        say(_summary(finished))


def _optuna_sweeper(**settings: Any) -> Any:
    from voltrl.cli.tuning.sweeper import OptunaSweeper  # only a study waits for Optuna's import

    return call(OptunaSweeper, settings, prefix="hydra.sweeper.")


def _summary(folders: list[str]) -> str:
    root = Path(os.path.commonpath(folders))
    root = root.relative_to(Path.cwd()) if root.is_relative_to(Path.cwd()) else root
    count = "1 job has" if len(folders) == 1 else f"{len(folders)} jobs have"
    return f"{count} finished. For a report, run: voltrl report {shlex.quote(f'runs={root}')} out=report"


@dataclass
class _Sweep:
    """Each job gets a copy of this. `scratch` is a folder that they all share while the sweep runs."""

    train: Callable[[Config, Job], None]
    swept_by_the_command: set[str]
    scratch: Path
    working_folder: Path

    @property
    def swept(self) -> set[str]:
        return self.swept_by_the_command | {key.lstrip("+") for key in HydraConfig.get().sweeper.get("params") or ()}

    def run(self, config: Config, job: Job) -> float | None:
        launcher, is_study = _chosen("launcher"), _chosen("sweeper") == "optuna"
        if launcher == "joblib":  # it reuses the processes of an earlier sweep, and they all write to one terminal
            os.chdir(self.working_folder)
            job.label = " ".join(f"{k.rpartition('.')[2]}={value}" for k, value in job.typed.items() if k in self.swept)
        config["run_dir"] = job.folder = str(job_folder(config, job, self.swept))
        job.command += " " + shlex.quote(f"run_dir={job.folder}")
        print(f"Job {job.folder}", flush=True)
        with _saving_before_a_requeue(), ExitStack() as cleanup:
            self._leave_the_queue(job)
            if launcher in ("joblib", "submitit_local"):
                job.slot = self._take_slot(cleanup)
            self.train(config, job)
        if not is_study and Path(job.folder, "result.json").exists():
            with suppress(OSError):  # the working folder may be read-only, and this is only for the closing line
                self._note("finished", "job", os.path.abspath(job.folder))
        return objective_of(Path(job.folder), objective_column(config), is_needed=is_study or "objective" in job.typed)

    def fail(self, error: Exception, job: Job) -> Failure:
        if started_ranks() is not None:  # the other ranks would go on to the next job alone
            raise error
        name = job_name(job.typed.get("experiment", "job"), job.typed, self.swept)
        is_explained = isinstance(error, UserError | RankError)
        text = str(error) if is_explained else "".join(traceback.format_exception(error))
        print(f"Job {job.folder or name} failed: {text}", file=sys.stderr, flush=True)
        summary = text.strip().splitlines()[0 if isinstance(error, UserError) else -1]
        self._leave_the_queue(job)
        if not states.is_alive(folder := Path(job.folder or self.scratch.with_name(name))):
            states.note_state(folder, "failed", summary)
        if _chosen("sweeper") != "optuna":  # a study keeps its own record, and expects some trials to fail
            self._note("failure", name, f"  {job.folder or name}: {summary}")
        return Failure.of(error, summary)

    def notes(self, kind: str) -> list[str]:
        return [path.read_text(encoding="utf-8") for path in sorted(self.scratch.glob(f"*.{kind}"))]

    def _leave_the_queue(self, job: Job) -> None:
        with suppress(OSError):
            note_of(self.scratch, job.typed, self.swept).unlink()

    def _note(self, kind: str, name: str, text: str) -> None:
        self.scratch.mkdir(parents=True, exist_ok=True)
        (self.scratch / f"{name}-{uuid.uuid4().hex[:8]}.{kind}").write_text(text, encoding="utf-8")

    def _take_slot(self, cleanup: ExitStack) -> int:
        """Hold the lowest slot that no running job has. Going by job numbers would put two jobs on one GPU."""
        slot = 0
        while True:
            with suppress(Timeout):
                cleanup.enter_context(FileLock(self.scratch / f"{platform.node()}-{slot}.lock", timeout=0))
                return slot
            slot += 1


def _chosen(plugin: str) -> str:
    return HydraConfig.get().runtime.choices[f"hydra/{plugin}"]


@contextmanager
def _saving_before_a_requeue() -> Iterator[None]:
    """submitit requeues as soon as it gets SIGUSR2. Stop and save the run first, and then call submitit's handler."""
    number = getattr(signal, "SIGUSR2", None)
    if number is None or not callable(requeue := signal.getsignal(number)):
        yield
        return
    calls: list[Any] = []

    def stop(*arguments: Any) -> None:
        calls.append(arguments)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(number, stop)
    try:
        yield
    finally:
        signal.signal(number, requeue)
        if calls:
            requeue(*calls[0])
