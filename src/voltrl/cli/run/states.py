"""A run notes its state in `status.json`, and a sweep notes the jobs that wait. `voltrl status` reads both."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from voltrl.errors import UserError
from voltrl.limits import parse_json
from voltrl.system.files import write_file
from voltrl.system.variables import concealed_in

FILE = "status.json"
FORMAT_VERSION = 1
LOCK = ".lock"
"""A run holds this file in its folder, and a sweep in its scratch folder, for as long as it lives."""


def note_state(folder: Path, state: Literal["running", "stopped", "failed", "finished"], cause: str = "") -> None:
    """A folder that cannot be written must not hide the error that is being noted."""
    content = {"format": FORMAT_VERSION, "state": state, "cause": concealed_in(cause)}
    with suppress(UserError):
        write_file(folder / FILE, f"{json.dumps(content, indent=2)}\n".encode())


def noted_state(folder: Path) -> tuple[str, str]:
    """Return the state and its cause. Both are empty if the folder has no usable note."""
    with suppress(OSError, ValueError, LookupError, TypeError, UserError):
        content = parse_json((folder / FILE).read_bytes(), FILE)
        return str(content["state"]), str(content["cause"])
    return "", ""


def cause_of(error: BaseException) -> str:
    """Return one line about the error."""
    line = next(iter(str(error).strip().splitlines()), "")
    return line if isinstance(error, UserError) else f"{type(error).__name__}: {line}".removesuffix(": ")


def is_alive(folder: Path) -> bool:
    """Whether a process holds the folder's lock. If we may not try the lock, the folder's note is believed."""
    if not (folder / LOCK).exists():
        return False
    try:
        with FileLock(folder.absolute() / LOCK, timeout=0):
            return False
    except Timeout:
        return True
    except OSError:
        return noted_state(folder)[0] == "running"
