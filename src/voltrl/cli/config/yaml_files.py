"""This file reads configs in the encodings that editors save, and catches mistakes that Hydra would ignore."""

import functools
import io
import re
import sys
from pathlib import Path
from typing import Any

import yaml
from hydra._internal.core_plugins import file_config_source
from hydra._internal.sources_registry import SourcesRegistry
from hydra.plugins.config_source import ConfigLoadError, ConfigResult
from omegaconf import OmegaConf

from voltrl.cli.config import search_path
from voltrl.cli.config.overrides import is_text_key, swept_in_file
from voltrl.errors import UserError, did_you_mean, require
from voltrl.limits import yaml_nodes

_SECTION = re.compile(r"model|data|env|env\.kwargs|trainer|logger|(callbacks|optimizers)(\.\w+)?")
"""One of these with nothing under it, as when its lines are commented out, changes nothing."""


def read_text(path: Path) -> str:
    """Decode the file with PyYAML's reader, which recognises UTF-8 and UTF-16 by their byte-order marks."""
    try:
        text = yaml.reader.Reader(content := path.read_bytes()).prefix(len(content)).strip("\ufeff\0")
    except yaml.reader.ReaderError:
        raise UserError(f"{path} is not text in UTF-8. Save it with that encoding.") from None
    return "\n".join(text.splitlines()) + "\n"


def check_top_level(config: dict[str, Any], known: list[str], typed: set[str]) -> None:
    """Accept an unknown key if a `${…}` refers to it. Otherwise refuse it if it was meant to be one of ours."""
    for key in sorted(set(map(str, config)) - set(known)):
        if not re.search(rf"\$\{{([^}}]*\W)?{re.escape(key)}\b", str(config)):
            inner = [f"{name}.{key}" for name in known if isinstance(config.get(name), dict) and key in config[name]]
            require(not inner, f"There is no setting {key}. Did you mean {' or '.join(inner)}?")
            if key not in typed:
                hint = did_you_mean(key, known, cutoff=0.75)
                require(not hint, f"There is no setting {key}.{hint}")
                print(f"Warning: nothing uses the setting {key}.", file=sys.stderr)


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


class FileConfigSource(file_config_source.FileConfigSource):
    """Replaces Hydra's source, which misses a `# @package` line after a byte-order mark and silently misplaces keys.

    The class has the same name as Hydra's, because the registry then keeps it when Hydra registers its own.
    """

    def __init__(self, provider: str, path: str) -> None:
        super().__init__(provider, path)
        self._user_folders = list(search_path.user_folders)  # a launcher's workers get this object, and not the module

    def is_config(self, config_path: str) -> bool:
        name = self._normalize_file_name(config_path)
        return super().is_config(name) and not search_path.is_hidden(self.provider, name, self._user_folders)

    def load_config(self, config_path: str) -> ConfigResult:
        path = Path(self.path, self._normalize_file_name(config_path))
        if not path.exists():
            raise ConfigLoadError(f"Config not found : {path}")
        text = read_text(path)
        try:
            header = self._get_header_dict(text)
            package = header["package"] or config_path.rpartition("/")[0]
            content = _parse(text, path, package.removeprefix("_global_").lstrip("."))
        except yaml.MarkedYAMLError as error:
            line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
            raise UserError(f"{path}{line}: {error.problem}.") from None
        require(
            not config_path.startswith("experiment/") or header["package"] is not None,
            f"{path} is an experiment, so its first line must be: # @package _global_",
        )
        return ConfigResult(self.provider, f"{self.scheme()}://{self.path}", OmegaConf.create(content), header)


SourcesRegistry.instance().types["file"] = FileConfigSource
