"""This package reads and writes the checkpoint format. `voltrl/loading.py` turns a checkpoint into a policy."""

import os
from pathlib import Path

__all__ = ["save_policy"]


def save_policy(checkpoint_path: str | os.PathLike[str], out: str | os.PathLike[str]) -> None:
    """Copy only the policy out of a checkpoint. `load_policy` opens the small file that results."""
    from voltrl.checkpoint import format  # imported here so that a report does not wait for torch

    format.write_tensors(Path(out), {"voltrl": format.read_checkpoint(checkpoint_path)["voltrl"]})
