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

from voltrl.errors import UserError
from voltrl.graphs import private, processor, rewriting
from voltrl.graphs.tape import Tape, UnrecordableError
from voltrl.system.console import say
from voltrl.system.files import replacing_folder
from voltrl.system.processes import STOP_SIGNALS, end_with_children

_OPERATIONS_IN_A_MINUTE = 2000
_ELSEWHERE = "Set TORCHINDUCTOR_CACHE_DIR to a folder of your own"


class BackendError(UnrecordableError):
    """The compiler has failed, or has no folder to work in."""


def cache_folder() -> Path:
    """Return our folder in Inductor's cache. Code is loaded from both, so nobody else may be able to write there."""
    chosen = os.environ.get("TORCHINDUCTOR_CACHE_DIR")
    if not chosen or chosen == private.default_cache():
        chosen = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "voltrl", "compiled")
    root = Path(chosen).expanduser().resolve()
    for folder in (root, root / "voltrl"):
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise BackendError(f"cannot make {folder} ({error.strerror}). {_ELSEWHERE}") from None
        if hasattr(os, "getuid") and (folder.stat().st_uid != os.getuid() or folder.stat().st_mode & 0o022):
            raise BackendError(f"would load code from {folder}, which others can write to. {_ELSEWHERE}")
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(root)
    return root / "voltrl"


def library_for(tape: Tape, name: str) -> Path:
    """Return the folder that has the library. If another job is building it, wait for that."""
    threads, recipe = torch.get_num_threads(), [Path(str(each.__file__)).read_bytes() for each in (private, rewriting)]
    facts = (tape.digest(), threads, torch.__version__, processor.identity(), recipe)
    folder = cache_folder() / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]
    if _is_whole(folder):
        return folder
    announce(tape, name)
    try:
        with FileLock(folder.with_suffix(".lock")):
            if not _is_whole(folder):
                with replacing_folder(folder) as unfinished:
                    _build_apart((tape, threads, processor.prefers_onednn(), unfinished), folder.with_suffix(".log"))
                    _seal_of(unfinished).touch()
    except (OSError, UserError):
        raise BackendError(f"cannot write to {folder.parent}. {_ELSEWHERE}") from None
    return folder


def announce(tape: Tape, name: str) -> None:
    minutes = len(tape.operations) // _OPERATIONS_IN_A_MINUTE
    duration = f"some {minutes} minutes" if minutes > 1 else "a minute or less"
    say(f"Compiling {name}, which takes {duration}. Later runs will find it in the cache.")


def _seal_of(folder: Path) -> Path:
    """Return the file that is named after the library's content. To load a damaged library would crash the process."""
    return folder / hashlib.sha256(b"".join(path.read_bytes() for path in sorted(folder.glob("graph.*")))).hexdigest()


def _is_whole(folder: Path) -> bool:
    with suppress(OSError):
        return _seal_of(folder).exists()
    return False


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
