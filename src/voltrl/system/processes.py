"""These helpers serve both kinds of process that a run starts: its ranks, and the workers of its environments."""

import multiprocessing
import signal
from contextlib import suppress

import psutil

STOP_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGINT", "SIGUSR1") if hasattr(signal, name)]
"""Each of these asks a run to save and stop."""


def ignore_submitit_s_signal() -> None:
    """SLURM sends it to every process of a job. The job's first process then stops the others, so that they save."""
    if hasattr(signal, "SIGUSR2"):
        signal.signal(signal.SIGUSR2, signal.SIG_IGN)


def how_it_ended(exit_code: int) -> str:
    """Return the rest of a sentence that begins with the name of a process."""
    if exit_code >= 0:
        return f"exited with status {exit_code}."
    advice = " The system does that when memory runs out." if exit_code == -9 else ""
    return f"was killed by {signal.Signals(-exit_code).name}.{advice}"


def leave_joblib_s_start_method() -> None:
    """A worker of joblib has a start method of its own, which a process that it starts would not know."""
    if multiprocessing.get_start_method(allow_none=True) == "loky":
        multiprocessing.set_start_method("spawn", force=True)


def end_with_children(pid: int) -> None:
    """Kill a process that we started, and any that it has started in turn."""
    with suppress(psutil.NoSuchProcess):
        for process in (*psutil.Process(pid).children(recursive=True), psutil.Process(pid)):
            with suppress(psutil.NoSuchProcess):
                process.kill()
