"""Hydra reads our YAML files and the user's through these two plugins.

Its own reader misses a `# @package` line after a byte-order mark, turns `run_dir: 1.10` into 1.1, and prefers a bundled
file to the user's of the same name.
"""

import builtins
import functools
import io
import json
import re
import sys
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from hydra.core.config_search_path import ConfigSearchPath
from hydra.core.object_type import ObjectType
from hydra.plugins.config_source import ConfigLoadError, ConfigResult, ConfigSource
from hydra.plugins.search_path_plugin import SearchPathPlugin
from omegaconf import OmegaConf

from voltrl.cli.config.overrides import is_text_key, swept_in_file
from voltrl.errors import UserError, require
from voltrl.limits import yaml_nodes
from voltrl.system.console import say_once

_PACKAGE = Path(__file__).resolve().parents[2]
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parents[1] / "configs"

_SECTION = re.compile(r"model|data|env|env\.kwargs|trainer|logger|(callbacks|optimizers)(\.\w+)?")
"""One of these with nothing under it, as when its lines are commented out, changes nothing."""


def read_text(path: Path) -> str:
    """Decode the file with PyYAML's reader, which recognises UTF-8 and UTF-16 by their byte-order marks."""
    try:
        text = yaml.reader.Reader(content := path.read_bytes()).prefix(len(content)).strip("\ufeff\0")
    except yaml.reader.ReaderError:
        raise UserError(f"{path} is not text in UTF-8. Save it with that encoding.") from None
    return "\n".join(text.splitlines()) + "\n"


def config_dirs(flags: Sequence[str]) -> list[Path]:
    words = [part for flag in flags for part in (flag.split("=", 1) if flag.startswith("-") else [flag])]
    return [Path(folder).resolve() for flag, folder in pairwise(words) if flag in ("--config-dir", "-cd")]


class UserFoldersFirst(SearchPathPlugin):
    def manipulate_search_path(self, search_path: ConfigSearchPath) -> None:
        for entry in search_path.get_path():
            if entry.path == str(CONFIGS):
                entry.path = f"voltrl://{json.dumps([str(folder) for folder in (*config_dirs(sys.argv), CONFIGS)])}"


class YamlFolders(ConfigSource):
    """Its path is a JSON list of folders. A file comes from the first one that has it."""

    @staticmethod
    def scheme() -> str:
        return "voltrl"

    def available(self) -> bool:
        return True

    def is_group(self, config_path: str) -> bool:
        return any(path.is_dir() for path in self._in_each_folder(config_path))

    def is_config(self, config_path: str) -> bool:
        return bool(self._files(config_path))

    def list(self, config_path: str, results_filter: ObjectType | None) -> builtins.list[str]:
        paths = [path for folder in self._in_each_folder(config_path) for path in folder.glob("*")]
        groups = {path.name for path in paths if path.is_dir() and results_filter != ObjectType.CONFIG}
        configs = {path.stem for path in paths if path.suffix == ".yaml" and results_filter != ObjectType.GROUP}
        return sorted(groups | configs)

    def load_config(self, config_path: str) -> ConfigResult:
        if not (files := self._files(config_path)):
            raise ConfigLoadError(f"Config not found: {config_path}")
        path, text = files[0], read_text(files[0])
        folder = path.parents[config_path.count("/")]
        is_a_project_s = folder.name == "configs" and folder.with_name("pyproject.toml").is_file()  # it means to
        if text != read_text(files[-1]) and not is_a_project_s:
            say_once(f"Using {path}, in place of voltrl's own file of that name.")
        header = re.match(r"\s*#\s*@package +(\S+)", text)
        require(
            header or not config_path.startswith("experiment/"),
            f"{path} is an experiment, so its first line must be: # @package _global_",
        )
        package = header[1] if header else config_path.rpartition("/")[0]
        try:
            content = _parse(text, path, package.removeprefix("_global_").lstrip("."))
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise UserError(f"{path}{line}: {error.problem}.") from None
        return ConfigResult(self.provider, self.full_path(), OmegaConf.create(content), {"package": header and package})

    def _in_each_folder(self, name: str) -> builtins.list[Path]:
        return [Path(folder, name) for folder in json.loads(self.path)]

    def _files(self, config_path: str) -> builtins.list[Path]:
        name = config_path.removesuffix(".yaml") + ".yaml"
        *own, ours = self._in_each_folder(name)
        if "/" not in name and ours.is_file():  # a train.yaml in the user's folder may be another program's
            return [ours]
        if sized := re.fullmatch(r"debug/tiny/(model|data|env)/(.+)", name):  # these sizes are for our class
            *replacements, _ = self._in_each_folder(f"{sized[1].replace('env', 'data')}/{sized[2]}")
            if any(path.is_file() for path in replacements):
                return [path for path in own if path.is_file()]
        return [path for path in (*own, ours) if path.is_file()]


@functools.lru_cache(maxsize=256)
def _parse(text: str, path: Path, package: str) -> Any:
    document = yaml_nodes(text, path)
    return _with_text(OmegaConf.to_container(OmegaConf.load(io.StringIO(text))), document, package)


def _with_text(value: Any, node: yaml.Node | None, key: str) -> Any:
    """Return the value at `key`, with each path and name in it as the text that the file has."""
    if isinstance(node, yaml.MappingNode) and key == "hydra.sweeper.params":
        texts = {name.value: child.value for name, child in node.value if isinstance(child, yaml.ScalarNode)}
        return value | swept_in_file({name: text for name, text in texts.items() if name in value})
    if isinstance(node, yaml.MappingNode):
        nodes = {name.value: child for name, child in node.value if isinstance(name, yaml.ScalarNode)}
        keys = {name: f"{key}.{name}".lstrip(".") for name in value}
        return {
            name: _with_text(part, nodes.get(name), keys[name])
            for name, part in value.items()
            if not (_SECTION.fullmatch(keys[name]) and name in nodes and nodes[name].value == "")
        }
    if isinstance(node, yaml.SequenceNode) and is_text_key(key):
        return [_with_text(part, child, key) for part, child in zip(value, node.value, strict=True)]
    return node.value if isinstance(node, yaml.ScalarNode) and is_text_key(key) and value is not None else value
