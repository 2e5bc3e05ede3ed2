"""This file finds the settings whose text comes from an environment variable, and so must not be stored."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from voltrl.cli.config.overrides import is_text_key
from voltrl.system.temporary import environment
from voltrl.system.variables import References

_OUR_OWN = ("env", "trainer", "optimizers", "compile", "matmul_precision")
_NUMBER = re.compile(r"[-+]?(\d{1,9}\.?\d*|\.\d+)([eE][-+]?\d+)?|true|false", re.IGNORECASE)


def references_in(composed: DictConfig, config: dict[str, Any]) -> References:
    """`config` is `composed`, resolved. Each text is resolved again with a mark as the value of each variable."""
    names = set(re.findall(r"oc\.env:\s*(\w+)", str(OmegaConf.to_container(composed)))) & os.environ.keys()
    references = {}
    with environment(**{name: f"VARIABLE_{name}_ENDS" for name in names}):
        for path, text in _texts(config, ()) if names else ():
            keys, marked = [key for key in path if isinstance(key, str)], composed
            with suppress(OmegaConfBaseException, LookupError, TypeError):
                for key in path:
                    marked = marked[key]
                reference, count = re.subn(r"VARIABLE_(\w+?)_ENDS", r"${oc.env:\1}", str(marked))
                if count and _may_be_secret(keys, text, config):
                    references[keys[-1], text] = reference
    return references


def _may_be_secret(keys: list[str], text: str, config: dict[str, Any]) -> bool:
    """Numbers, and the settings that voltrl defines, say what was run. A report and a checkpoint need their values."""
    if "kwargs" in keys:
        return True
    is_our_class = keys[0] in ("model", "data") and str(config[keys[0]].get("_target_")).startswith("voltrl.")
    is_ours = is_our_class or keys[0] in _OUR_OWN or keys[-1] == "_target_" or is_text_key(".".join(keys))
    return not (is_ours or _NUMBER.fullmatch(text))


def _texts(node: Any, path: tuple[Any, ...]) -> Iterator[tuple[tuple[Any, ...], str]]:
    if isinstance(node, str):
        yield path, node
    elif isinstance(node, dict | list):
        for key, part in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _texts(part, (*path, key))
