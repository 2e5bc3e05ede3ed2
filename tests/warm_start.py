"""The fork server imports this, so that ranks, workers and jobs begin with their imports and digests made."""

import gc
import importlib
import pkgutil

from voltrl.cli.run.allocator import lasting_imports

gc.set_threshold(100_000)
with lasting_imports():
    import pytest

    import voltrl.algorithms
    from voltrl.cli.run.job_server import SHARED_MODULES
    from voltrl.system.source import source_of

    import shortcuts

    ALGORITHMS = [module.name for module in pkgutil.iter_modules(voltrl.algorithms.__path__, "voltrl.algorithms.")]
    for name in (*SHARED_MODULES, *ALGORITHMS, "torch._dynamo", "torchrl.data", "voltrl.envs.shard", "support"):
        importlib.import_module(name)
    shortcuts.take(pytest.MonkeyPatch())
    source_of([*ALGORITHMS, "voltrl.callbacks", "voltrl.data", "voltrl.envs.tasks"])
