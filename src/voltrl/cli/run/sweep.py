"""`voltrl train -m` runs a sweep. A failed job stops no other job, and parallel jobs divide a machine's GPUs."""

import itertools
import os
import platform
import shlex
import shutil
import signal
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from voltrl.cli.config.compose import Config, Given, run_with_config
from voltrl.cli.config.overrides import parse, quoted, split_arguments
from voltrl.cli.run.job_folders import job_folder, job_name
from voltrl.cli.run.job_server import CAN_FORK, stop_server
from voltrl.cli.run.launch import RankError, started_ranks
from voltrl.cli.tuning import sweeper
from voltrl.cli.tuning.objective import Failure, objective_column, objective_of
from voltrl.errors import UserError, require
from voltrl.paths import user_path
from voltrl.system.console import say


def run_sweep(arguments: Sequence[str], train: Callable[[Config, Given], None]) -> None:
    """Jobs may run on other machines, so each writes its outcome to a file. The outcomes are reported together."""
    overrides = {word.partition("=")[0].lstrip("+~"): word for word in split_arguments("train", arguments)[1]}
    swept = {key for key, word in overrides.items() if parse(word) and parse(word).is_sweep_override()}
    folder = parse(overrides.get("run_dir", "run_dir=null"))
    is_plain = folder and not folder.is_sweep_override() and folder.value() and "${" not in str(folder.value())
    root = user_path(str(folder.value()) if is_plain else "runs")
    job = _Job(train, swept, root.resolve() / f".sweep-{uuid.uuid4().hex[:8]}")
    require(
        "hydra.sweep.dir" not in overrides or "run_dir" in overrides or "hydra/sweeper" in overrides,
        "hydra.sweep.dir holds only a launcher's logs. Set run_dir for the folder of the runs.",
    )
    hydra_folder = [] if "hydra.sweep.dir" in overrides else [f"hydra.sweep.dir={quoted(str(root))}"]
    sweeper.register()
    try:
        run_with_config("train", [*arguments, *hydra_folder], job, job.fail)
        failures, finished = job.notes("failure"), job.notes("finished")
    finally:
        stop_server()
        shutil.rmtree(job.scratch, ignore_errors=True)
    count = f"{len(failures)} job{'s' * (len(failures) > 1)} failed"
    require(not failures, "\n".join([f"{count}, and any others finished. The same command tries again.", *failures]))
    if finished:
        say(_summary(finished))


def _summary(folders: list[str]) -> str:
    root = Path(os.path.commonpath(folders))
    root = root.relative_to(Path.cwd()) if root.is_relative_to(Path.cwd()) else root
    count = f"{len(folders)} job{'s have' if len(folders) > 1 else ' has'} finished"
    return f"{count}. For a report, run: voltrl report {shlex.quote(f'runs={root}')} out=report"


@dataclass
class _Job:
    """`scratch` is a folder that all jobs of the sweep share while it runs."""

    train: Callable[[Config, Given], None]
    swept: set[str]
    scratch: Path
    working_folder: Path = field(default_factory=Path.cwd)

    def __call__(self, config: Config, given: Given) -> float | None:
        if given.is_parallel and self.working_folder.is_dir():  # joblib reuses the processes of an earlier sweep
            os.chdir(self.working_folder)
        config["run_dir"] = given.folder = str(job_folder(config, given, self.swept | given.swept))
        given.command += " " + shlex.quote(f"run_dir={config['run_dir']}")
        if CAN_FORK and given.launcher in ("basic", "joblib"):  # submitit starts a new process for each job
            given.sweep = self.scratch.name
        if given.launcher == "joblib":  # submitit gives each job its own log
            given.label = _label(given, self.swept | given.swept)
        print(f"Job {config['run_dir']}", flush=True)
        with _saving_before_a_requeue(), self._slot(given):
            self.train(config, given)
        if given.sweeper != "optuna" and Path(given.folder, "result.json").exists():
            with suppress(OSError):  # the working folder may be read-only, and this is only for the closing line
                self._note("finished", "job", os.path.abspath(given.folder))
        is_needed = given.sweeper == "optuna" or "objective" in given
        return objective_of(Path(given.folder), objective_column(config), is_needed=is_needed)

    def fail(self, error: Exception, given: Given) -> Failure:
        if started_ranks() is not None:  # the other ranks would go on to the next job alone
            raise error
        name = job_name(given.values.get("experiment", "job"), given.values, self.swept | given.swept)
        label = given.folder or name
        is_explained = isinstance(error, UserError | RankError)
        text = str(error) if is_explained else "".join(traceback.format_exception(error))
        print(f"Job {label} failed: {text}", file=sys.stderr, flush=True)
        summary = text.strip().splitlines()[0 if isinstance(error, UserError) else -1]
        if given.sweeper != "optuna":  # a study keeps its own record, and expects some trials to fail
            self._note("failure", name, f"  {label}: {summary}")
        return Failure.of(error, summary)

    def notes(self, kind: str) -> list[str]:
        return [path.read_text(encoding="utf-8") for path in sorted(self.scratch.glob(f"*.{kind}"))]

    def _note(self, kind: str, name: str, text: str) -> None:
        self.scratch.mkdir(parents=True, exist_ok=True)
        (self.scratch / f"{name}-{uuid.uuid4().hex[:8]}.{kind}").write_text(text, encoding="utf-8")

    @contextmanager
    def _slot(self, given: Given) -> Iterator[None]:
        """Hold the lowest slot that no running job has. Going by job numbers would put two jobs on one GPU."""
        if not given.is_parallel:
            yield
            return
        for given.slot in itertools.count():
            lock = FileLock(self.scratch / f"{platform.node()}-{given.slot}.lock")
            with suppress(Timeout):
                lock.acquire(timeout=0)
                break
        try:
            yield
        finally:
            lock.release()


def _label(given: Given, swept: set[str]) -> str:
    """Return the job's swept settings, such as `lr=0.001 seed=2`."""
    return " ".join(f"{key.rpartition('.')[2]}={value}" for key, value in given.values.items() if key in swept)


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
