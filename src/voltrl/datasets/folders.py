"""These folders hold the datasets on this machine."""

import os
from pathlib import Path

from voltrl.paths import user_path


def data_folder() -> Path:
    """Return the folder for generated datasets: `$VOLTRL_DATA_DIR`, the checkout's `data/`, or the user's cache."""
    checkout = Path(__file__).resolve().parents[3]
    is_checkout = (checkout / "src" / "voltrl").is_dir()
    return _folder("VOLTRL_DATA_DIR", checkout / "data" if is_checkout else "~/.cache/voltrl")


def cache_folder() -> Path:
    """Return the folder that holds large datasets in their converted form."""
    return _folder("VOLTRL_CACHE_DIR", data_folder() / "cache")


def d4rl_folder() -> Path:
    return _folder("D4RL_DATASET_DIR", "~/.d4rl/datasets")


def ogbench_folder() -> Path:
    """Return the folder that OGBench's own package downloads to."""
    return _folder("VOLTRL_OGBENCH_DIR", "~/.ogbench/data")


def minari_folder() -> Path:
    return _folder("MINARI_DATASETS_PATH", "~/.minari/datasets")


def _folder(variable: str, default: Path | str) -> Path:
    return user_path(os.environ.get(variable) or default)
