"""Every algorithm keeps these contracts. Those that need Lightning or tensordict are imported on their first use."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from voltrl.core.composite import Composite
from voltrl.core.env_config import EnvConfig
from voltrl.core.spaces import Box, Discrete, Mask, MultiDiscrete, Text
from voltrl.core.spec import Spec, Task
from voltrl.system import distributed

if TYPE_CHECKING:
    from voltrl.core.algorithm import Algorithm
    from voltrl.core.chunks import ChunkPolicy, logged_chunk
    from voltrl.core.datamodule import DataModule
    from voltrl.core.policy import Policy
    from voltrl.core.temporal_difference import td_errors, td_mean, td_target
    from voltrl.training.optimizers import Optimization

__all__ = [
    "Algorithm",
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
    "Spec",
    "Task",
    "Text",
    "distributed",
    "logged_chunk",
    "td_errors",
    "td_mean",
    "td_target",
]

_MODULES = {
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
