"""An MkDocs hook that generates the reference of settings and of the public API, at the end of their two pages."""

import re
from typing import Any

from voltrl.cli.config.compose import CONFIGS, run_with_config
from voltrl.cli.config.help import Setting, settings_of
from voltrl.cli.main import COMMANDS


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri == "settings.md":
        return "\n\n".join([markdown, *settings_reference()])
    if page.file.src_uri == "api.md":
        return "\n\n".join([markdown, *api_reference(markdown)])
    return markdown


def settings_reference() -> list[str]:
    shared = settings("train", "logger=wandb")
    parts = ["## Every run", table(shared.pop(""))]
    for section, rows in shared.items():
        parts += [f"### {section}", table(rows)]
    parts.append("## Algorithms")
    for name in sorted(path.stem for path in CONFIGS.glob("model/*.yaml")):
        if (CONFIGS / "experiment" / f"{name}.yaml").exists():
            own = settings("train", f"experiment={name}")
            further = [row for section in own.keys() - shared.keys() - {"", "model", "data"} for row in own[section]]
            parts += [f"### experiment={name}", table([*own["model"], *own["data"], *sorted(further)])]
    parts.append("## The other commands")
    for command in list(COMMANDS)[1:]:
        rows = [row for section, rows in settings(command).items() if section != "env" for row in rows]
        parts += [f"### voltrl {command}", table(rows)]
    return parts


def api_reference(page: str) -> list[str]:
    """The page's table says which names are public. mkdocstrings reads their signatures and docstrings."""
    parts = ["## Signatures"]
    for module, names in re.findall(r"^\| `([\w.]+)` \| (.+) \|$", page, re.M):
        parts += [f"### {module}", *(f"::: {module}.{name}" for name in re.findall(r"`([\w.]+)`", names))]
    return parts


def settings(command: str, *overrides: str) -> dict[str, list[Setting]]:
    sections: dict[str, list[Setting]] = {}
    run_with_config(command, overrides, lambda config, _: sections.update(settings_of(command, config)))
    return sections


def table(rows: list[Setting]) -> str:
    lines = [f"| `{key}={value}` | {meaning.replace('|', '&#124;')} |" for key, value, meaning in rows]
    return "\n".join(["| Setting and its default | Meaning |", "|---|---|", *lines])
