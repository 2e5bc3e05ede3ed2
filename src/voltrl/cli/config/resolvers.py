"""A recipe's value may depend on its task or its dataset. Importing this file registers these resolvers."""

from fnmatch import fnmatchcase
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from voltrl.datasets.d4rl_names import d4rl_name


def for_env(id: str, value: Any, *, _root_: DictConfig) -> Any:
    """`${for_env:ID,VALUE}` is the value in that task, and null in any other. ID may hold a `*`."""
    return value if fnmatchcase(str(_root_.env.id), id) else None


def for_pixels(value: Any, *, _root_: DictConfig) -> Any:
    """`${for_pixels:VALUE}` is the value if the user observes rendered images, and otherwise null."""
    return value if _root_.env.obs in ("pixels", "both") else None


def for_data(*choices: Any, _root_: DictConfig) -> Any:
    """`${for_data:pen-*-v?,10000,[door-*,relocate-*],3,10}` is the value after the first match, or else the last one.

    A list of datasets matches if all of them do. D4RL's files and Minari's copies match by their D4RL names.
    """
    dataset = OmegaConf.select(_root_, "data.dataset")
    names = [d4rl_name(str(each)) or str(each) for each in (dataset if isinstance(dataset, ListConfig) else [dataset])]
    for patterns, value in zip(choices[:-1:2], choices[1::2], strict=True):
        alternatives = [patterns] if isinstance(patterns, str) else patterns
        if all(any(fnmatchcase(name, pattern) for pattern in alternatives) for name in names):
            return value
    return choices[-1]


for resolver in (for_env, for_pixels, for_data):
    OmegaConf.register_new_resolver(resolver.__name__, resolver, replace=True)
