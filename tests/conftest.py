import gc
import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

from voltrl.cli.config.build import quieten_libraries
from voltrl.cli.run import launch
from voltrl.cli.run.allocator import lasting_imports
from voltrl.system import trust

import shortcuts

FOLDERS = (
    *("VOLTRL_DATA_DIR", "VOLTRL_CACHE_DIR", "D4RL_DATASET_DIR", "MINARI_DATASETS_PATH", "XDG_STATE_HOME"),
    *("TORCHINDUCTOR_CACHE_DIR", "WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "VOLTRL_OGBENCH_DIR"),
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    with lasting_imports():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol():
    """What outlives a test is mostly imports and caches, which no later collection needs to go through."""
    gc.set_threshold(100_000)  # each tiny run would set off hundreds of collections
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()  # or Triton lists its objects as leaks


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name != "test_learning.py")  # the longest first, so workers end together


@pytest.fixture(scope="session", autouse=True)
def sealed_environment(tmp_path_factory):
    """One thread, no network, and nothing written outside temporary folders, in subprocesses too."""
    home = tmp_path_factory.mktemp("home")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("SLURM_", "WANDB_", "PYTEST_ADDOPTS"))]:
            patch.delenv(name)
        for name in FOLDERS:
            patch.setenv(name, str(home / name))
        for name in ("VOLTRL_D4RL_URL", "VOLTRL_TDMPC2_URL", "VOLTRL_OGBENCH_URL"):
            patch.setenv(name, (home / "no-mirror").as_uri())
        patch.setenv("MINARI_REMOTE", "none://none")
        patch.setenv("HF_HUB_OFFLINE", "1")
        if not torch.cuda.is_available():  # ranks then share one import of torch; commands in subprocesses still spawn
            patch.setattr(launch, "START_METHOD", "forkserver")
            multiprocessing.set_forkserver_preload(["warm_start"])
        patch.setenv("WANDB_MODE", "offline")
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("OMP_NUM_THREADS", "1")
        patch.setenv("PYTHONPATH", str(Path(__file__).parent))
        torch.set_num_threads(1)
        yield


@pytest.fixture(scope="session", autouse=True)
def quick_runs():
    with pytest.MonkeyPatch.context() as patch:
        shortcuts.take(patch)
        yield


@pytest.fixture
def figures():
    with shortcuts.figures():
        yield


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    quieten_libraries()
    trust.begin_command([], trust=False)  # forget what the files of an earlier test named


@pytest.fixture(autouse=True)
def one_thread():
    """Another count changes the bits of later tests, so blame the test that leaves it behind."""
    yield
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    assert threads == 1
