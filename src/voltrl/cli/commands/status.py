"""`voltrl status` shows what each run, or each job of a sweep, is doing. This file imports no torch."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from voltrl.cli.config.compose import Config, Job
from voltrl.cli.run import states
from voltrl.cli.run.job_folders import digest_in
from voltrl.cli.run.run_files import stored_config, stored_result
from voltrl.errors import UserError, require
from voltrl.paths import folders_down_to, user_path
from voltrl.system.console import say
from voltrl.system.metrics_file import read_metrics

STATES = ("queued", "running", "stopped", "failed", "finished")


class Row(NamedTuple):
    run: str
    state: str
    progress: str = ""
    latest_return: str = ""
    cause: str = ""


def run(config: Config, job: Job) -> None:
    given = config["runs"] if isinstance(config["runs"], list) else [config["runs"]]
    tops = [user_path(str(folder)) for folder in given]
    for top in tops:
        require(top.is_dir(), f"There is no folder {top}. Name one that has runs in it: runs=DIR.")
    rows = sorted({row for top in tops for row in _rows(top)})
    require(rows, f"There are no runs in {', '.join(map(str, tops))}.")
    table = [Row("Run", "State", "Progress", "Return"), *rows]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        say("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    counts = Counter(row.state for row in rows)
    say("\n" + ", ".join(f"{counts[state]} {state}" for state in STATES if counts[state]))


def _rows(top: Path) -> Iterator[Row]:
    under = list(folders_down_to(_is_run, top))
    sweeps = [sweep for folder in under for sweep in folder.glob(".sweep-*") if states.is_alive(sweep)]
    jobs = [sweep.with_name(note.stem) for sweep in sweeps for note in sweep.glob("*.queued")]
    folders, waiting = filter(_is_run, under), {(job.parent, digest_in(job.name)): job for job in jobs}
    for folder in sorted(folders, reverse=True):  # a job that waits goes on in the latest version of its folder
        row = _row(folder)
        is_waiting = waiting.pop((folder.parent, digest_in(folder.name)), None)
        yield row._replace(state="queued", cause="") if is_waiting and row.state != "running" else row
    yield from (Row(str(job), "queued") for job in waiting.values())


def _is_run(folder: Path) -> bool:
    """This includes a job that failed before it had a config."""
    marks = [states.FILE], [states.LOCK], ["config.yaml", "metrics.csv"]
    return any(all((folder / name).is_file() for name in names) for names in marks)


def _row(folder: Path) -> Row:
    state, cause = states.noted_state(folder)
    if states.is_alive(folder):
        state, cause = "running", ""
    elif stored_result(folder):
        state, cause = "finished", ""
    elif state == "running":
        state, cause = "failed", "It was killed, or its machine went down."
    elif state != "failed":  # this includes a run whose result is lost, which the same command writes again
        state = "stopped"
    rows: list[dict[str, str]] = []
    with suppress(UserError):
        rows = read_metrics(folder / "metrics.csv")
    returns = [f"{float(row['eval/return_mean']):.1f}" for row in rows if "eval/return_mean" in row]
    progress = _progress(rows, stored_config(folder))
    return Row(str(folder), state, progress, "".join(returns[-1:]), cause)


def _progress(rows: list[dict[str, str]], config: Config) -> str:
    """Count in the unit of the budget."""
    steps, updates = config.get("env_steps"), config.get("trainer", {}).get("max_steps", -1)
    column, total, unit = ("env_steps", steps, "steps") if steps else ("step", updates, "updates")
    done = next((int(float(row[column])) for row in reversed(rows) if column in row), 0)
    if isinstance(total, int) and total > 0:
        return f"{done:,}/{total:,} {unit}"
    return f"{done:,} {unit}" if rows else ""
