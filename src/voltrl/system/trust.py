"""A checkpoint or a dataset may choose only what is harmless, or what this user has chosen before.

Whoever reads such a file passes its content through `received`. Whoever is about to import a module, or to pass on
a path, then asks `require_trusted` whether the text came from a file.
"""

import hashlib
import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from voltrl.errors import UserError
from voltrl.system.tree import texts_in

_files: dict[str, object] = {}  # the file that each text came from
_typed: set[str] = set()
_trusts_files = False


def begin_command(typed: Iterable[str], *, trust: bool) -> None:
    """`typed` has the texts of the user's own settings. `trust` is the setting of that name."""
    global _typed, _trusts_files
    _typed, _trusts_files = set(typed), trust
    _files.clear()


@contextmanager
def trusting(trust: bool) -> Iterator[None]:
    """This is the setting `trust`, for a script."""
    global _trusts_files
    earlier, _trusts_files = _trusts_files, _trusts_files or trust
    try:
        yield
    finally:
        _trusts_files = earlier


def received(content: Any, file: object) -> None:
    _files.update((text, file) for _, text in texts_in(content) if text not in _typed)


def file_of(text: str) -> object | None:
    """Return the file that this text came from, or None if it is the user's own."""
    return _files.get(text)


def file_naming(module: str) -> object | None:
    starts = (f"{module}.", f"{module}:")
    return next((file for text, file in _files.items() if text == module or text.startswith(starts)), None)


def require_trusted(choice: Any, file: object | None, what: str) -> None:
    """Remember the user's own `choice`. Refuse one that `file` makes, unless the user has made the same before."""
    if file is not None and not is_trusted(choice):
        raise UserError(
            f"{file} asks for {what}, which you have not used before.\n"
            "If you trust that file, add trust=true, or trust=True in Python."
        )
    remember(choice)


def require_trusted_arguments(name: str, arguments: Any, risky: Iterable[str]) -> None:
    """`risky` has those texts among the arguments of the class `name` that could be a path or an address."""
    if texts := list(risky):
        file = next(filter(None, map(file_of, texts)), None)
        require_trusted([name, texts], file, f"{name} with {arguments}")


def is_trusted(choice: Any) -> bool:
    return _trusts_files or os.path.exists(_mark(choice))


def remember(choice: Any) -> None:
    with suppress(OSError):  # with a home that cannot be written, each command needs trust=true
        if not (mark := _mark(choice)).exists():
            mark.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            mark.touch()


def _mark(choice: Any) -> Path:
    """The marks are not in voltrl's cache, which the users of a cluster may share."""
    state = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))
    return state / "voltrl" / "trusted" / hashlib.sha256(json.dumps(choice).encode()).hexdigest()[:32]
