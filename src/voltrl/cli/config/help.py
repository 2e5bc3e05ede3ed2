"""This file lists a config's settings with their meanings, for `--help` and for the manual's reference.

A class describes its arguments under `Args:` in its docstring. Any other key has a comment in its YAML file.
"""

import inspect
import re
import shutil
import textwrap
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from voltrl.cli.config.compose import CONFIGS, Config
from voltrl.cli.config.source import read_text
from voltrl.system.arguments import defaults_of

_COMMENTED = {"env": "env/default", "trainer": "trainer/default", "data": "reading/default", "logger": "logger/wandb"}
_FILLED_IN = {
    "model": ("spec",),
    "data": ("env", "seed", "env_steps"),
    "logger": ("save_dir", "id", "resume_after"),
    "callbacks": ("config",),
}
"""The command passes these arguments itself."""
_SPELLED = {"None": "null", "True": "true", "False": "false"}


class Setting(NamedTuple):
    """`key` and `value` are as a user would type them. A key that the config lacks begins with a plus sign."""

    key: str
    value: str
    meaning: str


def settings_of(command: str, config: Config) -> dict[str, list[Setting]]:
    """Return the settings by section, such as `model` or `callbacks.video`. The command's own keys are under ''."""
    sections: dict[str, list[Setting]] = {}
    refused = set(_refused_by_the_task(config))
    own = {"mpc": "With false, TD-MPC2 acts from its prior and does not plan."} | _comments(command)

    def add(section: str, node: Config) -> None:
        prefix = f"{section}." if section else ""
        meanings = {key.removeprefix(prefix): text for key, text in own.items() if key.startswith(prefix)}
        meanings |= _comments(_COMMENTED[section]) if section in _COMMENTED else {}
        further: dict[str, Any] = {}
        if "_target_" in node and section != "trainer":  # Lightning's manual has the Trainer's many other arguments
            from voltrl.cli.config.build import target_of  # imports torch

            target = target_of(section, node)
            meanings |= described_arguments(target)
            refused.update(getattr(target, "refused_settings", ()))
            further = {name: value for name, value in defaults_of(target).items() if name not in node}
        meanings["_target_"] = "The class that these settings build."
        rows = sections.setdefault(section, [])
        for name, value in ({"_target_": node.get("_target_")} | node | further).items():
            is_off = value is None and (name == "_target_" or (section in ("", "callbacks") and name not in meanings))
            if isinstance(value, dict) and name not in meanings:
                add(prefix + name, value)
            elif not is_off and name not in _FILLED_IN.get(section.partition(".")[0], ()):
                key = f"+{prefix}{name}" if name in further else f"{prefix}{name}"
                rows.append(Setting(key, _as_typed(value), meanings.get(name, "")))
        rows.sort(key=lambda row: section == "model" and row.key.removeprefix("model.") in encoding)

    encoding = yaml.safe_load(read_text(CONFIGS / "model/encoding.yaml"))  # every model has these, so they come last
    add("", config | {key: False for key in ("accept_changes", "trust") if key in own})
    accepted = {name: [row for row in rows if row.key.lstrip("+") not in refused] for name, rows in sections.items()}
    return {section: rows for section, rows in accepted.items() if rows}


def _refused_by_the_task(config: Config) -> Iterator[str]:
    """A class names the others, as its `refused_settings`."""
    if config.get("model") and config.get("data"):
        yield from () if "env_steps" in config["data"] else ("env_steps",)
        is_procgen = str(config["env"]["id"]).startswith("procgen/")
        yield from () if is_procgen else ("env.num_levels", "env.start_level", "env.difficulty")


def described_arguments(target: Any) -> dict[str, str]:
    """Read `Args:` from the docstrings of a class and its bases. A line such as `width, layers: …` describes both."""
    return {
        name: re.sub(r"\b(None|True|False)\b", lambda word: _SPELLED[word[0]], " ".join(text.split()))
        for owner in reversed(getattr(target, "__mro__", [target]))
        for block in re.findall(r"^Args:\n((?: .*\n?)+)", inspect.cleandoc(owner.__doc__ or ""), re.M)
        for names, text in re.findall(r"^ {4}(\w[\w, ]*?)(?: \(.*?\))?:(.*(?:\n {5,}.*)*)", block, re.M)
        for name in re.findall(r"\w+", names)
    }


def _comments(file: str) -> dict[str, str]:
    return dict(_commented_keys(read_text(CONFIGS / f"{file}.yaml")))


def _commented_keys(text: str) -> Iterator[tuple[str, str]]:
    path: list[str] = []
    for indent, name, comment in re.findall(r"^( *)(\w+):.*?(?:  # (.*))?$", text, re.M):
        path[len(indent) // 2 :] = [name]
        if comment:
            yield ".".join(path), comment


def _as_typed(value: Any) -> str:
    if not isinstance(value, bool | int | float | list | tuple | dict | None):
        return str(value)
    return (
        yaml.safe_dump([value], default_flow_style=True, width=1000).strip()[1:-1].replace(", ", ",").replace(": ", ":")
    )


_COLUMN = 40


def show_settings(command: str, usage: str, config: Config) -> None:
    width = max(80, shutil.get_terminal_size((120, 24)).columns)
    print(f"voltrl {command} {usage}\n\nTo change a setting, add it to the command in the form that is shown here.")
    for rows in settings_of(command, config).values():
        print()
        for key, value, meaning in rows:
            typed, lines = f"  {key}={value}", textwrap.wrap(meaning.replace("`", ""), width - _COLUMN)
            first = lines.pop(0) if lines and len(typed) < _COLUMN - 1 else ""
            print(f"{typed:<{_COLUMN}}{first}".rstrip(), *(" " * _COLUMN + line for line in lines), sep="\n")
    if command == "train" and not config.get("model"):
        print(
            "\nAdd experiment=NAME to see the settings of its model and its data too. `voltrl` lists the experiments."
        )
