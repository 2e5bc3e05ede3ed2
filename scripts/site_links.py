"""MkDocs hooks that bring the README, the changelog and the files that pages link to outside `docs/`, into the site.

A link to `module.py#SAC.critic_loss` opens that file in a checkout. In the site, it leads to that method.
"""

import ast
import os
import re
from itertools import pairwise
from pathlib import Path
from typing import Any

from mkdocs.exceptions import PluginError
from mkdocs.structure.files import File, Files

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()(?!https?:)([^)#\s]+)(?:#([^)]+))?(?=\))")
AT_THE_TOP = {"README.md": "index.md", "CHANGELOG.md": "changelog.md"}
LANGUAGES = {".py": "python", ".yaml": "yaml"}


def on_files(files: Files, config: Any) -> Files:
    for name, place in AT_THE_TOP.items():
        files.append(File.generated(config, place, content=(ROOT / name).read_text(encoding="utf-8")))
    anchors: dict[Path, set[str]] = {}
    for page in files.documentation_pages():
        for name, anchor in LINK.findall(page.content_string):
            anchors.setdefault(_target(page, name), set()).add(anchor)
    for path in [path for path in anchors if _place(path).startswith("files/")]:
        if path.suffix in LANGUAGES:
            files.append(File.generated(config, _place(path), content=source_page(path, anchors[path] - {""})))
        else:
            files.append(File.generated(config, _place(path), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    def moved(link: re.Match[str]) -> str:
        place = os.path.relpath(_place(_target(page.file, link[1])), Path(page.file.src_uri).parent)
        return f"{place}#{link[2]}" if link[2] else place

    return markdown if page.file.src_uri.startswith("files/") else LINK.sub(moved, markdown)


def source_page(path: Path, names: set[str]) -> str:
    """Show the whole file, with a heading before each of these definitions."""
    lines = path.read_text(encoding="utf-8").splitlines()
    headings = {line_of(path, name): f"## {name} {{#{name}}}" for name in names}
    headings[1] = f"---\nsearch:\n  exclude: true\n---\n# {path.name}\n\n`{path.relative_to(ROOT)}`"
    parts = []
    for start, stop in pairwise([*sorted(headings), len(lines) + 1]):
        code = "\n".join(lines[start - 1 : stop - 1])
        parts += [headings[start], f'````{LANGUAGES[path.suffix]} linenums="{start}"\n{code}\n````']
    return "\n\n".join(parts)


def line_of(path: Path, name: str) -> int:
    """Return the line on which a function, a class or a `Class.method` is defined."""
    node: Any = ast.parse(path.read_text(encoding="utf-8"))
    for part in name.split("."):
        node = next((child for child in node.body if getattr(child, "name", None) == part), None)
        if node is None:
            raise PluginError(f"A page links to {name}, which {path} does not define.")
    return min(part.lineno for part in (node, *node.decorator_list))


def _target(page: File, name: str) -> Path:
    return ((ROOT if page.src_uri in AT_THE_TOP.values() else (DOCS / page.src_uri).parent) / name).resolve()


def _place(path: Path) -> str:
    """Return where a file of the repository is in the site."""
    if path.is_relative_to(DOCS):
        return path.relative_to(DOCS).as_posix()
    if path.parent == ROOT and path.name in AT_THE_TOP:
        return AT_THE_TOP[path.name]
    return f"files/{path.relative_to(ROOT).as_posix()}" + ".md" * (path.suffix in LANGUAGES)
