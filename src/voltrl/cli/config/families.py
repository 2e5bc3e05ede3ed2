"""A recipe's value may depend on its dataset. Importing this file registers `${for_data:…}`.

`${for_data:pen-*-v?,10000,antmaze-large-*-v?,3,10}` is the value after the first pattern that `data.dataset` matches,
or else the last value. A list gives alternatives, as in `[door-*-v1,pen-*-v1]`.
"""

from fnmatch import fnmatchcase
from typing import Any

from omegaconf import DictConfig, ListConfig, OmegaConf

from voltrl.datasets.d4rl_names import d4rl_name


def for_data(*choices: Any, _root_: DictConfig) -> Any:
    """A list of datasets matches if all of them do. D4RL's files and Minari's copies match by their D4RL names."""
    dataset = OmegaConf.select(_root_, "data.dataset")
    names = [d4rl_name(str(each)) or str(each) for each in (dataset if isinstance(dataset, ListConfig) else [dataset])]
    for patterns, value in zip(choices[:-1:2], choices[1::2], strict=True):
        alternatives = [patterns] if isinstance(patterns, str) else patterns
        if all(any(fnmatchcase(name, pattern) for pattern in alternatives) for name in names):
            return value
    return choices[-1]


OmegaConf.register_new_resolver("for_data", for_data, replace=True)
