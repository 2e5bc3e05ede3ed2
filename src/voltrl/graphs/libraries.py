"""A tape is compiled for the CPU once, into a shared library on disk, which all later runs and parallel jobs load.

The compiler has a process of its own, so its memory is not the run's, and its crash is not the run's either.
"""

import hashlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from filelock import FileLock

from voltrl.graphs import private, processor, rewriting
from voltrl.graphs.tape import Tape
from voltrl.system.console import say
from voltrl.system.files import replacing_folder
from voltrl.system.processes import STOP_SIGNALS, end_with_children

_OPERATIONS_IN_A_MINUTE = 2000


class BackendError(Exception):
    """The compiler failed. The message ends a sentence that begins with "it"."""


def library_for(tape: Tape, name: str) -> Path:
    """Return the folder that has the library. If another job is building it, wait for that."""
    threads, recipe = torch.get_num_threads(), [Path(str(each.__file__)).read_bytes() for each in (private, rewriting)]
    facts = (tape.digest(), threads, torch.__version__, processor.identity(), recipe)
    folder = private.cache_folder() / "voltrl" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    if (folder / "graph.so").exists():
        return folder
    minutes = len(tape.operations) // _OPERATIONS_IN_A_MINUTE
    duration = f"some {minutes} minutes" if minutes > 1 else "a minute or less"
    say(f"Compiling {name}, which takes {duration}. Later runs will find it in the cache.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not (folder / "graph.so").exists():
            with replacing_folder(folder) as unfinished:
                _build_apart((tape, threads, processor.prefers_onednn(), unfinished), folder.with_suffix(".log"))
    return folder


def _build_apart(order: tuple[Tape, int, bool, Path], log: Path) -> None:
    command = [sys.executable, "-P", "-m", __name__]
    with log.open("wb") as output:
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True)
    assert process.stdin is not None
    try:
        with suppress(BrokenPipeError):  # its exit status tells the rest
            process.stdin.write(pickle.dumps(order))
            process.stdin.flush()
        if process.wait():
            raise BackendError(f"is more than the compiler can do, as {log} shows")
    finally:
        if process.poll() is None:
            end_with_children(process.pid)
        process.communicate()
    log.unlink()


def _main() -> None:
    for number in STOP_SIGNALS:  # a scheduler signals every process, and the run has to finish its update to save
        signal.signal(number, signal.SIG_IGN)
    tape, threads, with_onednn, folder = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    if any(operation.name.startswith(private.COLLECTIVES) for operation in tape.operations):
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)  # Inductor looks the group up
    with torch.no_grad():
        inputs = [layout.blank() for layout in tape.inputs.values()]
        private.build_library(tape.module(), inputs, partial(rewriting.rewrite, with_onednn=with_onednn), folder)
    os._exit(0)


def _end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    end_with_children(os.getpid())


if __name__ == "__main__":
    _main()
