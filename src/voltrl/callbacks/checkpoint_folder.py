"""The files in a run's `checkpoints/` folder."""

from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import TorchCheckpointIO

from voltrl.core.checkpoint import Checkpoint, read_checkpoint, write_tensors
from voltrl.core.files import write_file


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes atomically on any file system, and reads only intact voltrl checkpoints, without running code."""

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        write_tensors(Path(path), checkpoint)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> Checkpoint:
        return read_checkpoint(path)


def remove_unused_files(directory: Path, in_use: list[str]) -> None:
    """Delete the replay files that no checkpoint in `directory` names, counting copies that the user made there."""
    unused = set(directory.glob("replay/*")) - {directory / name for name in in_use}
    for path in directory.glob("*.ckpt") if unused else ():
        try:
            names = torch.load(path, map_location="cpu", weights_only=True, mmap=True)["run"]["files"]
        except Exception:  # not one of ours, so it names none of our files
            continue
        unused -= {directory / name for name in names}
    for path in unused:
        path.unlink(missing_ok=True)


def copy_checkpoint(path: Path, checkpoint: Checkpoint, directory: Path) -> None:
    """Copy a checkpoint into `directory`, after those of its replay files that are still there."""
    for name in (*checkpoint["run"]["files"], path.name):
        if not Path(name).is_absolute() and ".." not in name and (path.parent / name).is_file():
            write_file(directory / name, (path.parent / name).read_bytes())
