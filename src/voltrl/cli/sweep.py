"""`voltrl train -m`: a folder for each job that the same command finds again, and failures that stop no other job."""

import hashlib
import json
import os
import re
import shlex
import shutil
import signal
import sys
import traceback
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString

from voltrl.cli.compose import Config, Given, run_with_config, split_arguments
from voltrl.cli.launch import RankError, started_ranks
from voltrl.cli.settings import is_incidental
from voltrl.errors import UserError, require


def is_sweep(arguments: Sequence[str]) -> bool:
    return bool({"-m", "--multirun", "hydra.mode=MULTIRUN"} & set(arguments))


def run_sweep(arguments: Sequence[str], train: Callable[[Config, Given], None]) -> None:
    """Jobs may run on other machines, so each leaves its failure in a file, and they are reported together."""
    overrides = {word.partition("=")[0].lstrip("+~"): word for word in split_arguments(arguments)[1]}
    swept = {key for key, word in overrides.items() if _parse(word) and _parse(word).is_sweep_override()}
    folder = _parse(overrides.get("run_dir", "run_dir=null"))
    is_plain = folder and not folder.is_sweep_override() and folder.value() and "${" not in str(folder.value())
    scratch = Path(str(folder.value()) if is_plain else "runs").expanduser()
    job = _Job(train, swept, scratch.resolve() / f".failures-{uuid.uuid4().hex[:8]}")
    hydra_folder = (
        []
        if "hydra.sweep.dir" in overrides
        else [f"hydra.sweep.dir={QuotedString(str(scratch), Quote.single).with_quotes()}"]
    )
    try:
        run_with_config("train", [*arguments, *hydra_folder], job)
        failures = [path.read_text(encoding="utf-8") for path in sorted(job.failures.glob("*"))]
    finally:
        shutil.rmtree(job.failures, ignore_errors=True)
    count = f"{len(failures)} job{'s' * (len(failures) > 1)} failed"
    require(not failures, "\n".join([f"{count}, and any others finished. The same command tries again.", *failures]))


def job_name(experiment: str, given: Given, swept: set[str]) -> str:
    """It depends on the job's settings alone, so a sweep with more values finds the runs that it shares."""
    settings = {key: value for key, value in sorted(given.values.items()) if key in swept or _defines(key)}
    parts = [f"{key.rpartition('.')[2]}_{Path(value).name}" for key, value in settings.items() if key != "experiment"]
    digest = hashlib.sha256(json.dumps(settings).encode()).hexdigest()[:6]
    return re.sub(r"[^\w.+-]+", "_", "-".join([experiment, *parts]))[-100:].lstrip(".-") + f"-{digest}"


def _tells_jobs_apart(run_dir: str, swept: set[str]) -> bool:
    """Whether the user has given each job a folder: by sweeping over them, or by a `${…}` for all that is swept."""
    return "run_dir" in swept or "${hydra" in run_dir or all(f"${{{key}}}" in run_dir for key in swept)


def _defines(key: str) -> bool:
    """Precision may change in a run, but two sweeps that differ in it are meant to be compared."""
    return key in ("trainer.precision", "ckpt_path") or not is_incidental(key)


@dataclass
class _Job:
    train: Callable[[Config, Given], None]
    swept: set[str]
    failures: Path

    def __call__(self, config: Config, given: Given) -> None:
        swept = self.swept | given.swept
        name, root = (
            job_name(str(config["experiment"]), given, swept),
            Path(str(config["run_dir"] or "runs")).expanduser(),
        )
        is_named = config["run_dir"] is not None and _tells_jobs_apart(given.run_dir, swept)
        config["run_dir"] = str(root if is_named else root / name)
        given.command += " " + shlex.quote(f"run_dir={config['run_dir']}")
        print(f"Job {config['run_dir']}", flush=True)
        try:
            require(
                is_named or not (root / "config.yaml").exists(),
                f"{root} holds one run. A sweep needs a folder for its runs.",
            )
            with _saving_before_a_requeue():
                self.train(config, given)
        except Exception as error:
            if started_ranks() is not None:  # the other ranks would go on to the next job alone
                raise
            text = str(error) if isinstance(error, UserError | RankError) else traceback.format_exc()
            print(f"Job {config['run_dir']} failed: {text}", file=sys.stderr, flush=True)
            summary = text if isinstance(error, UserError) else text.strip().splitlines()[-1]
            self.failures.mkdir(parents=True, exist_ok=True)
            (self.failures / name).write_text(f"  {config['run_dir']}: {summary.splitlines()[0]}", encoding="utf-8")


@contextmanager
def _saving_before_a_requeue() -> Iterator[None]:
    """submitit requeues on SIGUSR2, at once. The run is stopped and saved first, and then its handler is called."""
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


def _parse(override: str) -> Any:
    """None if it is malformed, which Hydra is about to report."""
    try:
        return OverridesParser.create().parse_overrides([override])[0]
    except Exception:
        return None
