"""The fork server imports this, so that ranks, workers and jobs begin with their imports and digests made."""

import gc
import importlib
import pkgutil
from importlib.util import find_spec

from voltrl.cli.run.allocator import lasting_imports

gc.set_threshold(100_000)
with lasting_imports():
    import pytest

    import voltrl.algorithms
    from voltrl.cli.run.job_server import SHARED_MODULES
    from voltrl.system.source import source_of

    import shortcuts

    ALGORITHMS = [module.name for module in pkgutil.iter_modules(voltrl.algorithms.__path__, "voltrl.algorithms.")]
    LIBRARIES = ("torch._dynamo", "torchrl.data", "pydantic.type_adapter", "gymnasium.envs.classic_control")
    for name in (*SHARED_MODULES, *ALGORITHMS, *LIBRARIES, "voltrl.envs.shard", "support"):
        assert find_spec(name), name  # the server would pass over an ImportError, and start each process cold
        importlib.import_module(name)
    shortcuts.take(pytest.MonkeyPatch())
    source_of([*ALGORITHMS, "voltrl.callbacks", "voltrl.data", "voltrl.envs.tasks"])
