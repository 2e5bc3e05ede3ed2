"""The jobs of a sweep share their imports: `multiprocessing`'s fork server makes them once, and forks each rank.

The server computes nothing, so it has no CUDA context and no OpenMP threads, which would not survive a fork. It imports
no simulator and none of the user's modules, so each job begins as it would alone.
"""

import atexit
import ctypes
import gc
import io
import multiprocessing.util
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from voltrl.cli.run.launch import launch, process_context
from voltrl.system.temporary import environment

SHARED_MODULES = ("voltrl.cli.run.fit", "gymnasium", "matplotlib.backends.backend_agg", "matplotlib.figure")
CAN_FORK = sys.platform == "linux"  # macOS's own libraries do not survive a fork

_imported_under: list[Any] = []


def launch_job(function: Callable[..., None], arguments: tuple[Any, ...], processes: int, nodes: int) -> int:
    """Do what `launch` does, with ranks that the server forks if its imports are still right for this job."""
    # Libraries read variables such as OMP_NUM_THREADS on import. And after an edit to voltrl's own source, the job's
    # identity would name code that the server does not have.
    edited = max(path.stat().st_mtime_ns for path in Path(__file__).parents[2].rglob("*.py") if path.is_file())
    conditions = [dict(os.environ), edited]
    _imported_under[:] = _imported_under or conditions
    if not CAN_FORK or conditions != _imported_under:
        return launch(function, arguments, processes, nodes)
    from multiprocessing import forkserver

    process_context("forkserver").set_forkserver_preload(["voltrl.cli.run.preload"])
    with environment(PYTHONPATH=os.pathsep.join(sys.path), PYTHONSAFEPATH="1"):  # it would not take over our path
        forkserver.ensure_running()
    return launch(_as_if_alone, (function, arguments), processes, nodes, start_method="forkserver")


def _as_if_alone(function: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    """Begin and end a forked rank as a new Python process would."""
    import numpy as np
    import torch

    np.random.seed()
    torch.default_generator.seed()
    multiprocessing.util.Finalize(None, _clean_up, exitpriority=-1)  # this runs after the rank has reported
    function(*arguments)


def _clean_up() -> None:
    """A fork exits without flushing the files that were left open. Older Pythons also skip its `atexit` handlers."""
    gc.collect()
    if not hasattr(sys.modules["multiprocessing.forkserver"], "atexit"):
        atexit.unregister(gc.unfreeze)  # the frozen files are the server's to flush
        atexit._run_exitfuncs()
    for file in gc.get_objects():
        if issubclass(type(file), io.IOBase):
            with suppress(Exception):
                file.flush()
    ctypes.CDLL(None).fflush(None)
