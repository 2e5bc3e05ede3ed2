"""The contracts that every algorithm keeps."""

from voltrl.core.algorithm import Algorithm, Optimization
from voltrl.core.datamodule import DataModule
from voltrl.core.policy import Policy
from voltrl.core.spec import Box, Discrete, EnvConfig, Spec, Task

__all__ = ["Algorithm", "Box", "DataModule", "Discrete", "EnvConfig", "Optimization", "Policy", "Spec", "Task"]
