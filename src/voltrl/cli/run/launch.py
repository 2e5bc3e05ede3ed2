"""This file starts one process for each device of this machine, and ends them together.

Lightning's own launcher runs the whole command again in each process, which repeats a sweep and its folders, and it
reports a rank's failure as the other ranks' lost connections. Ranks started here look to Lightning like torchrun's.
"""

import contextlib
import math
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Any, NamedTuple

from voltrl.errors import DivergedError, Interrupted, UserError, require
from voltrl.system.processes import STOP_SIGNALS, how_it_ended, ignore_submitit_s_signal, leave_joblib_s_start_method

START_METHOD = "spawn"  # a fork of a process that has touched CUDA cannot use it

_CLOSING_SECONDS = 120  # for a logger to upload what it still holds


class RankError(Exception):
    """A bug or a crash in one rank. The message has that rank's traceback."""


class _Failure(NamedTuple):
    time: float
    error: BaseException
    grace: float = 2  # seconds that the other ranks get to end by themselves


def started_ranks() -> int | None:
    """Return the number of ranks if torchrun, srun or `launch` started this process as one of them, or else None."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ.get("WORLD_SIZE", 1))
    tasks = int(os.environ.get("SLURM_STEP_NUM_TASKS", 1))
    return tasks if tasks > 1 and not _is_in_srun_shell() else None


def _is_in_srun_shell() -> bool:
    """`srun -n 4 --pty bash` counts four tasks, but only one has the shell, and so only one runs this command."""
    is_the_task = os.environ.get("SLURM_TASK_PID") == str(os.getpid())
    return "SLURM_PTY_PORT" in os.environ and not is_the_task and any(map(os.isatty, range(3)))


def is_started_by_srun() -> bool:
    return "LOCAL_RANK" not in os.environ and started_ranks() is not None


def take_gpus(slot: int, count: int) -> None:
    """Hide all GPUs except this slot's, where each job uses `count` of them. Call this before torch touches a GPU."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = [name for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",") if name]
    else:
        import torch

        gpus = [str(number) for number in range(torch.cuda.device_count())]  # this asks NVML, and does not start CUDA
    if len(gpus) >= count:
        os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus[(slot * count + n) % len(gpus)] for n in range(count))


def launch(
    function: Callable[..., None],
    arguments: tuple[Any, ...],
    processes: int,
    nodes: int = 1,
    start_method: str | None = None,
) -> int:
    """Call `function(*arguments)` in each of `processes` new ranks, and raise the error of the first one that fails.

    Return the number of a signal that came too late to stop the ranks, or 0.
    """
    context = process_context(start_method)
    environment = {**os.environ, **_rendezvous(processes, nodes)}
    workers: list[BaseProcess] = []
    reports: list[Connection] = []
    with _forwarding_signals(workers) as forwarded:
        try:
            for rank in range(processes):
                receiver, sender = context.Pipe(duplex=False)
                variables = {**environment, "LOCAL_RANK": str(rank)}
                worker = context.Process(target=_work, args=(function, arguments, variables, sender))
                worker.start()
                sender.close()
                workers.append(worker)
                reports.append(receiver)
            failures = _wait_for_failures(workers, reports)
        finally:
            for started in workers:
                started.kill()
                started.join()
    if failures:
        raise min(failures, key=lambda failure: failure.time).error
    return forwarded[0] if forwarded else 0


def process_context(start_method: str | None = None) -> Any:
    leave_joblib_s_start_method()
    return multiprocessing.get_context(start_method or START_METHOD)


def _rendezvous(processes: int, nodes: int) -> dict[str, str]:
    sizes = {"WORLD_SIZE": str(processes * nodes), "LOCAL_WORLD_SIZE": str(processes)}
    if nodes > 1:
        require(
            {"MASTER_ADDR", "MASTER_PORT", "NODE_RANK"} <= os.environ.keys(),
            f"trainer.num_nodes={nodes} needs a process on each machine. Start it with torchrun or srun: see "
            "docs/scaling.md.",
        )
        return sizes
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return {**sizes, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "NODE_RANK": "0"}


@contextlib.contextmanager
def _forwarding_signals(workers: list[BaseProcess]) -> Iterator[list[int]]:
    """Pass each signal that stops a run on to the processes that are in `workers` by then, and yield those signals."""
    forwarded: list[int] = []

    def forward(number: int, _: Any) -> None:
        forwarded.append(number)
        if not workers:
            raise SystemExit(128 + number)
        for worker in workers:
            if worker.pid is not None and worker.exitcode is None:
                os.kill(worker.pid, number)

    is_main = threading.current_thread() is threading.main_thread()
    earlier = {number: signal.signal(number, forward) for number in STOP_SIGNALS if is_main}
    try:
        yield forwarded
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def _wait_for_failures(workers: list[BaseProcess], reports: list[Connection]) -> list[_Failure]:
    """Wait until all ranks succeed or one fails. After a failure, give the others a moment to end by themselves."""
    running, failures, deadline = dict(enumerate(reports)), [], None
    while running and (ready := wait(running.values(), deadline and max(0.0, deadline - time.monotonic()))):
        for rank in [rank for rank, report in running.items() if report in ready]:
            try:
                failure = running.pop(rank).recv()
            except EOFError:
                workers[rank].join()
                failure = _Failure(0, _death(rank, workers[rank].exitcode or 0))  # time 0 sorts it first
            if failure is not None:
                failures.append(failure)
                deadline = min(deadline or math.inf, time.monotonic() + failure.grace)
    for worker in workers:  # a rank that has reported is only closing its loggers
        worker.join(0 if running else _CLOSING_SECONDS)
    return failures


def _death(rank: int, exit_code: int) -> BaseException:
    if -exit_code in STOP_SIGNALS:
        return SystemExit(128 - exit_code)
    return UserError(f"Rank {rank} {how_it_ended(exit_code)}\nThe run can be resumed from its last checkpoint.")


def _work(
    function: Callable[..., None], arguments: tuple[Any, ...], variables: dict[str, str], report: Connection
) -> None:
    for number in STOP_SIGNALS:
        if callable(signal.getsignal(number)):  # a fork has its parent's handlers
            signal.signal(number, signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL)
    ignore_submitit_s_signal()
    os.environ.clear()
    os.environ.update(variables)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        function(*arguments)
        report.send(None)
    except BaseException as error:
        failure = _Failure(time.monotonic(), _portable(error, variables["LOCAL_RANK"]))
        report.send(failure._replace(grace=_CLOSING_SECONDS) if isinstance(error, Interrupted) else failure)
        sys.exit(1)


def _portable(error: BaseException, rank: str) -> BaseException:
    """Convert the error to a form that can be sent to the parent process."""
    if isinstance(error, DivergedError):
        return DivergedError(*error.args)
    if isinstance(error, UserError):
        return UserError(str(error))
    if isinstance(error, SystemExit | KeyboardInterrupt):
        return SystemExit(getattr(error, "code", 128 + signal.SIGINT))
    return RankError(f"rank {rank} failed:\n\n{''.join(traceback.format_exception(error))}")


def _end_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    os._exit(1)
