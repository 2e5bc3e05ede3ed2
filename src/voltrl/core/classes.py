"""Finding a class that a config or a file names."""

import importlib
from typing import Any

from voltrl.errors import UserError, require


def load_class(entry_point: str, base: type, fix: str) -> Any:
    """The class that `module:Name` names. A file can name it, so anything but a subclass of `base` is refused."""
    module, _, name = entry_point.partition(":")
    try:
        require(module.rpartition(".")[2] != "__main__" or module == "__main__", f"{module} is a program.\n{fix}")
        found = getattr(importlib.import_module(module), name, None)
    except (ImportError, ValueError) as error:
        raise UserError(
            f"Cannot import {entry_point}: {error}.\nInstall its package, or put it on PYTHONPATH."
        ) from None
    require(
        isinstance(found, type) and issubclass(found, base),
        f"{entry_point} is not a {base.__module__.partition('.')[0]}.{base.__name__} class, and is not called.\n{fix}",
    )
    return found
