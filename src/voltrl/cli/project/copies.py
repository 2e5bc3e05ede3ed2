"""A project gets a copy of an algorithm's source and of its configs, under the project's own name."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import yaml

from voltrl.cli.config.source import CONFIGS
from voltrl.errors import did_you_mean, require

ALGORITHMS = Path(__file__).resolve().parents[2] / "algorithms"

_READERS = ("released", "reward_file")
"""These modules read stored files, whose formats are voltrl's. They are not copied."""
_NAMED = re.compile(r"\bvoltrl\.algorithms\.(\w+)")


class Copies:
    """
    Attributes:
        package: The algorithm of the chosen experiment.
        packages: That one, and those that it builds on.
        recipes: The names of the experiments that train it.
    """

    def __init__(self, experiment: str, name: str) -> None:
        package_of = {path.stem: _package_of(path) for path in sorted(CONFIGS.glob("experiment/*.yaml"))}
        require(
            experiment in package_of,
            f"There is no algorithm or experiment named {experiment}.{did_you_mean(experiment, package_of)}\n"
            f"The algorithms are {', '.join(sorted({*package_of.values()}))}.",
        )
        self.name, self.package = name, package_of[experiment]
        self.packages = {
            self.package,
            *(each for path in _source(self.package) for each in _NAMED.findall(_text(path))),
        }
        self.recipes = [recipe for recipe, package in package_of.items() if package == self.package]

    def files(self) -> dict[str, str]:
        """Return each file's text, by its path in the project."""
        source = [path for package in sorted(self.packages) for path in _source(package)]
        files = {f"src/{self.name}/{path.relative_to(ALGORITHMS).as_posix()}": path for path in source}
        files |= {f"configs/{path.relative_to(CONFIGS).as_posix()}": path for path in self._configs()}
        ours = rf"\bvoltrl\.algorithms(?=\.({'|'.join(self.packages)})\b(?!\.({'|'.join(_READERS)})\b))"
        return {place: re.sub(ours, self.name, _text(path)) for place, path in files.items()}

    def _configs(self) -> list[Path]:
        """Of the files that the recipes read, copy those that lead to a copied class, with their sizes for `debug`."""
        read = {path for recipe in self.recipes for path in _read_by(CONFIGS / "experiment" / f"{recipe}.yaml")}
        own = {path for path in read if self.packages & _named_in(_read_by(path))}
        own |= {path for path in read if path.parent.name == "model" and path.stem != "encoding"}
        sizes = {"model": ["model"], "data": ["data", "env"]}
        tiny = [CONFIGS / "debug/tiny" / group / path.name for path in own for group in sizes.get(path.parent.name, ())]
        return sorted(own | {path for path in tiny if path.exists()})


def settings_in(recipe: str) -> dict[str, Any]:
    return _content(CONFIGS / "experiment" / f"{recipe}.yaml")


def _package_of(recipe: Path) -> str:
    """A file's own `_target_` replaces those of its defaults."""
    targets = (_content(path).get("_target_") for path in _read_by(recipe) if path.parent.name == "model")
    return str(next(filter(None, targets))).split(".")[2]


def _read_by(path: Path) -> list[Path]:
    """Return the file and those in its defaults list, in order of precedence."""
    files = [path]
    for entry in reversed(_content(path).get("defaults", ())):
        name = entry if isinstance(entry, str) else "/".join(*entry.items()).removeprefix("override ")
        folder = CONFIGS if name.startswith("/") else path.parent
        files += [] if name == "_self_" else _read_by(folder / f"{name.lstrip('/').partition('@')[0]}.yaml")
    return files


def _named_in(paths: Iterable[Path]) -> set[str]:
    return {package for path in paths for package in _NAMED.findall(_text(path))}


def _source(package: str) -> list[Path]:
    return [path for path in sorted((ALGORITHMS / package).glob("*.py")) if path.stem not in _READERS]


@cache
def _content(path: Path) -> dict[str, Any]:
    return yaml.safe_load(_text(path))


def _text(path: Path) -> str:
    return path.read_text(encoding="utf-8")
