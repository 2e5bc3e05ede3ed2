"""constraints.txt and pyproject.toml, against what the installed packages say about themselves."""

import tomllib
from importlib import metadata

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def by_name(lines):
    return {canonicalize_name(requirement.name): requirement for requirement in map(Requirement, lines)}


def test_the_oldest_python_that_we_name_can_install_every_pin():
    """Debian 12 has Python 3.11.2, and some releases ask for 3.11.5."""
    pins = by_name((ROOT / "constraints.txt").read_text().splitlines()[1:])
    asked = {
        package.name: package.metadata.get("Requires-Python") or ""
        for package in metadata.distributions()
        if (pin := pins.get(canonicalize_name(package.name))) and package.version in pin.specifier
    }
    oldest = PROJECT["requires-python"].removeprefix(">=")
    assert asked
    assert {name: pythons for name, pythons in asked.items() if oldest not in SpecifierSet(pythons)} == {}


def test_dm_control_gets_all_that_it_asks_for_but_labmaze():
    asked = {name for name, requirement in by_name(metadata.requires("dm_control")).items() if not requirement.marker}
    given = by_name(PROJECT["optional-dependencies"]["dmc-needs"])
    assert asked - given.keys() - by_name(metadata.requires("mujoco")).keys() == {"labmaze"}
