"""This file imports what a file or a setting names. `import_named` alone decides which modules are allowed."""

import importlib
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

from voltrl.errors import UserError, require
from voltrl.system import trust
from voltrl.system.console import say

_OUR_STACK = ("voltrl", "gymnasium", "torch")
_PACKAGES = re.compile(r"[/\\](site|dist)-packages[/\\]")
_STANDARD_LIBRARY = os.path.join(sysconfig.get_path("stdlib"), "")

project_folders: list[str] = []
"""A command looks for the user's modules in these folders too, after the installed packages."""


def open_project() -> None:
    """Make those folders importable. That waits until the user's code is needed, as libraries try optional imports."""
    sys.path.extend(folder for folder in project_folders if folder not in sys.path)


def import_named(name: str) -> ModuleType:
    """Import a module that a checkpoint or a dataset may have named, and print which file that runs.

    Importing runs a module's code. So a file may name only what is installed, and what this user has run before. This
    also refuses programs (`package.__main__`), and the standard library, which has modules that act when they are
    imported and none that defines an environment or a model.
    """
    parts = name.split(".")
    require(all(re.fullmatch(r"[\w-]+", part) for part in parts), f"{name!r} is not the name of a module.")
    require(
        name == "__main__" or "__main__" not in parts,  # the first is the user's own script, which is running already
        f"{name} is a program, and importing it would run it.\nPut the class in a module of its own.",
    )
    for module, path in files_on_the_way(name) if name not in sys.modules and parts[0] not in _OUR_STACK else ():
        if module in sys.modules:
            continue
        require(
            not _is_standard_library(path),
            f"{name} is a part of Python itself. It defines no environment or model, so it is not imported.",
        )
        if not is_library(path):
            file = trust.file_naming(name)
            is_installed = file is not None and _is_on_python_path(module, path, Path(str(file)))
            trust.require_trusted(str(path.resolve()), None if is_installed else file, f"the code in {path}")
            open_project()
        say(f"Importing {module} from {path}")
    return importlib.import_module(name)


def load_class(name: str, base: type, fix: str) -> Any:
    """Return the class that `module:Name` or `module.Name` names. Refuse anything but a subclass of `base`."""
    require(isinstance(name, str), f"{name!r} is not the name of a class.\n{fix}")
    module, _, attribute = name.rpartition(":" if ":" in name else ".")
    try:
        found = getattr(import_named(module), attribute, None)
    except ImportError as error:
        raise UserError(
            f"Cannot import {name}: {error}. Install its package, or put it in the working folder or on PYTHONPATH."
        ) from None
    require(
        isinstance(found, type) and issubclass(found, base),
        f"{name} is not a {base.__module__.partition('.')[0]}.{base.__name__} class, and is not called.\n{fix}",
    )
    return found


def files_on_the_way(name: str) -> Iterator[tuple[str, Path]]:
    """Yield each module that importing `name` would run, with its file. This runs none of them."""
    parts, folders = name.split("."), [*sys.path, *project_folders]
    for count, part in enumerate(parts, 1):
        spec = PathFinder.find_spec(part, folders)
        with suppress(ValueError):  # a running script has no spec
            if count == 1 and (installed := find_spec(part)) and installed.has_location:
                spec = installed  # an editable install may have a finder of its own
        if spec is None:
            return
        if spec.has_location and spec.origin:
            yield ".".join(parts[:count]), Path(spec.origin)
        folders = list(spec.submodule_search_locations or ())


def is_library(path: Path | str) -> bool:
    return bool(_PACKAGES.search(str(path))) or _is_standard_library(path)


def remember_imported() -> None:
    """Note that this user has run the modules that are imported now, so that their checkpoints may name them."""
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and name.partition(".")[0] not in _OUR_STACK and not is_library(file):
            trust.remember(str(Path(file).resolve()))


def _is_on_python_path(module: str, path: Path, file: Path) -> bool:
    """Whether PYTHONPATH or an editable install gives the module, from a folder that `file` is not in."""
    root = path.parents[module.count(".") + (path.stem == "__init__")].resolve()
    working = {Path(folder).resolve() for folder in ("", sys.path[0], *project_folders)}
    return root not in working and not file.resolve().is_relative_to(root)


def _is_standard_library(path: Path | str) -> bool:
    return str(path).startswith(_STANDARD_LIBRARY) and not _PACKAGES.search(str(path))
