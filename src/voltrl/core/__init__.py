"""Every algorithm keeps these contracts. Those that need Lightning or tensordict are imported on their first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from voltrl.core.composite import Action, Composite
from voltrl.core.env_config import AnyEnv, EnvConfig
from voltrl.core.reading import flattened
from voltrl.core.seeding import derive_seed, episode_seed, seed_generators
from voltrl.core.spaces import SMALLEST_SIDE, Box, Discrete, Mask, MultiDiscrete, Text
from voltrl.core.spec import Spec, Task
from voltrl.system import distributed
from voltrl.system.arguments import check_arguments, convert
from voltrl.system.console import say
from voltrl.system.imports import load_class
from voltrl.system.tree import Tree, leaves, map_tree

if TYPE_CHECKING:
    from voltrl.core.algorithm import Algorithm
    from voltrl.core.chunks import ChunkPolicy, logged_chunk
    from voltrl.core.datamodule import DataModule
    from voltrl.core.policy import Policy, RandomPolicy, as_batch
    from voltrl.core.record import on_host
    from voltrl.core.temporal_difference import td_errors, td_mean, td_target
    from voltrl.training.optimizers import Optimization

__all__ = [
    "SMALLEST_SIDE",
    "Action",
    "Algorithm",
    "AnyEnv",
    "Box",
    "ChunkPolicy",
    "Composite",
    "DataModule",
    "Discrete",
    "EnvConfig",
    "Mask",
    "MultiDiscrete",
    "Optimization",
    "Policy",
    "RandomPolicy",
    "Spec",
    "Task",
    "Text",
    "Tree",
    "as_batch",
    "check_arguments",
    "convert",
    "derive_seed",
    "distributed",
    "episode_seed",
    "flattened",
    "leaves",
    "load_class",
    "logged_chunk",
    "map_tree",
    "on_host",
    "say",
    "seed_generators",
    "td_errors",
    "td_mean",
    "td_target",
]

_MODULES = {
    "on_host": "voltrl.core.record",
    "RandomPolicy": "voltrl.core.policy",
    "as_batch": "voltrl.core.policy",
    "Algorithm": "voltrl.core.algorithm",
    "DataModule": "voltrl.core.datamodule",
    "Optimization": "voltrl.training.optimizers",
    "Policy": "voltrl.core.policy",
    **dict.fromkeys(["ChunkPolicy", "logged_chunk"], "voltrl.core.chunks"),
    **dict.fromkeys(["td_errors", "td_mean", "td_target"], "voltrl.core.temporal_difference"),
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES[name]), name)
