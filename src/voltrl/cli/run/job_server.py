"""The jobs of a sweep share their imports. A server imports the libraries once, and forks the ranks of each job.

The server computes nothing, so it has no CUDA context and no OpenMP threads, which would not survive a fork. It imports
no simulator and none of the user's modules, so each job begins as it would alone. Every process that runs jobs has a
server of its own: that is the sweep's process, or each of joblib's workers.

The fork server of `multiprocessing` would not do. It keeps the environment and the output that it started with for as
long as the program runs, and it dies of a signal that is sent to the whole process group.
"""

import atexit
import ctypes
import gc
import importlib
import io
import multiprocessing
import multiprocessing.popen_fork
import multiprocessing.util
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Any

from voltrl.cli.run import launch
from voltrl.cli.run.allocator import lasting_imports
from voltrl.system.source import source_of

SHARED_MODULES = ("voltrl.cli.run.fit", "gymnasium", "matplotlib.backends.backend_agg", "matplotlib.figure")
CAN_FORK = sys.platform == "linux"  # macOS's own libraries do not survive a fork

_servers: dict[str, "_Server"] = {}


def launch_job(
    sweep: str, function: Callable[..., None], arguments: tuple[Any, ...], processes: int, nodes: int
) -> int:
    """Do what `launch` does, with ranks that the server forks. `sweep` tells this sweep from an earlier one."""
    # Libraries read variables such as OMP_NUM_THREADS when they are imported, so other values need another server.
    # So does an edit to voltrl's own source, which the job's identity would otherwise claim to have run.
    edited = max(path.stat().st_mtime_ns for path in Path(__file__).parents[2].rglob("*.py") if path.is_file())
    conditions = repr((sweep, os.getcwd(), sys.path, sorted(os.environ.items()), edited))
    running: list[BaseProcess] = []
    with launch.forwarding_signals(running) as forwarded:
        if conditions not in _servers or not _servers[conditions].process.is_alive():
            stop_server()
            _servers[conditions] = _Server()
        running.append(_servers[conditions].process)
        late_signal = _servers[conditions].run(function, arguments, processes, nodes)
    return forwarded[0] if forwarded else late_signal


def stop_server() -> None:
    while _servers:
        _servers.popitem()[1].stop()


class _Server:
    def __init__(self) -> None:
        context = launch.process_context()
        self._connection, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(theirs, dict(os.environ)))
        self.process.start()
        theirs.close()
        # A process waits for its children when it exits, and a worker of joblib never learns that the sweep is over.
        self.stop = multiprocessing.util.Finalize(None, self._kill, exitpriority=0)

    def run(self, *job: Any) -> int:
        try:
            self._connection.send(job)
            outcome = self._connection.recv()
        except (EOFError, ConnectionError):
            self.process.join()
            outcome = launch.death("The process that starts the jobs", self.process.exitcode)
        if isinstance(outcome, BaseException):
            raise outcome
        return outcome

    def _kill(self) -> None:
        self.process.kill()
        self.process.join()
        self._connection.close()


def _serve(connection: Connection, variables: dict[str, str]) -> None:
    launch.begin_child(variables)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # with no job to save, Ctrl-C needs no traceback
    os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")  # a library may look for GPUs without starting CUDA
    with lasting_imports(), suppress(Exception):  # each job will report an import that fails
        for name in SHARED_MODULES:
            importlib.import_module(name)
        source_of(["voltrl.data"])  # each job's identity needs these digests
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments, processes, nodes = connection.recv()
            try:
                outcome: Any = launch.launch(_as_if_alone, (function, arguments), processes, nodes, start_method="fork")
            except (Exception, SystemExit) as error:
                outcome = error
            connection.send(outcome)


def _as_if_alone(function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    """Begin and end a forked rank as a new Python process would."""
    import numpy as np
    import torch

    multiprocessing.set_start_method("spawn", force=True)  # or the processes that the user's code starts would be forks
    np.random.seed()
    torch.default_generator.seed()
    multiprocessing.util.Finalize(None, _clean_up, exitpriority=-1)  # this runs after the rank has reported
    function(*arguments)


def _clean_up() -> None:
    """A fork exits without flushing the files that were left open. Older Pythons also skip its `atexit` handlers."""
    gc.collect()
    if not hasattr(multiprocessing.popen_fork, "atexit"):
        atexit.unregister(gc.unfreeze)  # the frozen files are the server's to flush
        atexit._run_exitfuncs()
    for file in gc.get_objects():
        if issubclass(type(file), io.IOBase):
            with suppress(Exception):
                file.flush()
    ctypes.CDLL(None).fflush(None)
