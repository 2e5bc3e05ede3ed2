"""This file finds the source behind some classes, and digests it so that comments and layout make no difference."""

import ast
import hashlib
import json
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from voltrl.system.imports import files_on_the_way, is_library

_NAMES_A_CLASS = re.compile(r"(?P<module>[A-Za-z_][\w.]*)(:.+|\.[A-Z]\w*)")
_ENTRY_POINT = re.compile(r"\A([A-Za-z_][\w.]*):[A-Za-z_]\w*\Z")
_STACK = ("torch", "torchrl", "tensordict", "pytorch_lightning", "gymnasium", "numpy", "hydra", "__main__")
_LEARNS_NOTHING = tuple(
    f"voltrl.{package}." for package in ("cli", "report", "export", "evaluation", "checkpoint", "graphs", "system")
)


def modules_named(texts: Iterable[tuple[str, str]]) -> list[str]:
    """Return the modules in values such as `my_sac.MySAC` and `my_envs:Arm-v0`. Each value comes with its key."""
    names = set()
    for key, text in texts:
        if key == "_target_":
            names.add(text)  # it may be a function, or a method of a class
        elif text.startswith("voltrl/"):
            names.add("voltrl.envs.tasks")
        elif found := _NAMES_A_CLASS.fullmatch(text):
            names.add(found["module"])
    return sorted(names)


def source_of(modules: Iterable[str]) -> dict[str, Path]:
    """Return the files of these modules and of all that they import, by module.

    An import is followed within its own package and into the user's files, but not into another installed package.
    """
    files: dict[str, Path] = {}
    pending = [(name, name.partition(".")[0]) for name in modules]
    seen = set(pending)
    while pending:
        name, package = pending.pop()
        top = name.partition(".")[0]
        if top in _STACK or top in sys.stdlib_module_names or f"{name}.".startswith(_LEARNS_NOTHING):
            continue
        if (outer := files.get(name.rpartition(".")[0])) and outer.stem != "__init__":
            continue  # a name within a module that has been read
        for module, path in files_on_the_way(name):
            if is_library(path) and top not in (package, "voltrl"):
                break
            if module not in files and module != "voltrl":
                files[module] = path
                parent = module if path.stem == "__init__" else module.rpartition(".")[0]
                imported = {(each, top) for each in _absolute(_summary(path)[1], parent)}
                pending += sorted(imported - seen)
                seen |= imported
    return dict(sorted(files.items()))


def digests_of(files: dict[str, Path]) -> dict[str, str]:
    """Return the digest of each module's code, by the path that it is imported under."""
    return {relative_path(module, path): _summary(path)[0] for module, path in files.items()}


def relative_path(module: str, path: Path) -> str:
    return "/".join(path.parts[-(module.count(".") + 1 + (path.stem == "__init__")) :])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=repr).encode()).hexdigest()[:12]


def digest_of_code(code: str | bytes) -> str:
    return _read(ast.parse(code))[0]


def _summary(path: Path) -> tuple[str, list[str]]:
    return _summary_of(path.read_bytes())


@cache
def _summary_of(content: bytes) -> tuple[str, list[str]]:
    """Return a file's digest and its imports."""
    try:
        tree = ast.parse(content)
    except (SyntaxError, ValueError):  # compiled code, or a mistake that its import will report
        return hashlib.sha256(content).hexdigest()[:12], []
    return _read(tree)


def _read(tree: ast.AST) -> tuple[str, list[str]]:
    """Go through the tree once. Docstrings do not count, nor do empty fields, which differ between Pythons."""
    words: list[Any] = []
    imports: set[str] = set()
    pending: list[Any] = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, list):
            statements = [item for item in node if not _is_docstring(item)]
            words.append(len(statements))
            pending += statements
        elif isinstance(node, ast.AST):
            fields = {name: value for name, value in ast.iter_fields(node) if value is not None and value != []}
            words.append((type(node).__name__, *fields))
            pending += fields.values()
            if isinstance(node, (ast.Import, ast.ImportFrom, ast.Constant)):
                imports.update(_imported_by(node))
        else:
            words.append(node)
    return hashlib.sha256(ascii(words).encode()).hexdigest()[:12], sorted(imports)


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant) and isinstance(node.value.value, str)


def _imported_by(node: ast.Import | ast.ImportFrom | ast.Constant) -> list[str]:
    """A text such as a Gymnasium registration's `my_envs.arm:Arm` is an import too."""
    if isinstance(node, ast.Constant):
        return _ENTRY_POINT.findall(node.value) if isinstance(node.value, str) else []
    start = "." * node.level + (f"{node.module}." if node.module else "") if isinstance(node, ast.ImportFrom) else ""
    return [start + alias.name for alias in node.names]  # a name that is no module is passed over


def _absolute(names: Iterable[str], package: str) -> Iterator[str]:
    for name in names:
        with suppress(ImportError):
            yield resolve_name(name, package)
