"""The files in a run's `checkpoints/` folder."""

import itertools
import re
from pathlib import Path
from typing import Any

import torch
from pytorch_lightning.plugins import CheckpointIO, TorchCheckpointIO

from voltrl.checkpoint.format import Checkpoint, read_checkpoint, write_tensors
from voltrl.errors import require
from voltrl.system.console import say
from voltrl.system.files import write_file

_REPLAY_FILE = re.compile(r"\.?(\d{12}|\d{12}-state|rollout-\d{8})-[0-9a-f]{12}\.pt(\.partial)?")
"""The names that `write_new_file` gives, also to a file that a killed run left half written."""
_OF_WEIGHTS = ("voltrl", "state_dict", "global_step", "hyper_parameters", "hparams_name", "pytorch-lightning_version")


class SafeCheckpointIO(TorchCheckpointIO):
    """Writes atomically on any file system, and reads only intact voltrl checkpoints, without running code.

    Args:
        directory: Where the run's own checkpoints go.
        earlier: The trainer's plugin until now. One that the user gave still writes all other checkpoints.
    """

    def __init__(self, directory: Path, earlier: CheckpointIO) -> None:
        self._own = [directory / "last.ckpt", directory / "best.ckpt"]
        self._weights = weights_file(directory, 0).parent
        self._users: CheckpointIO | None = None if type(earlier) is TorchCheckpointIO else earlier
        if self._users is not None and not isinstance(earlier, SafeCheckpointIO):
            say(f"{type(earlier).__name__} is not used for last.ckpt and best.ckpt, only for other checkpoints.")

    def save_checkpoint(self, checkpoint: Checkpoint, path: Any, storage_options: Any = None) -> None:
        if Path(path).parent == self._weights and Path(path).match("update-*.ckpt"):
            write_tensors(Path(path), without_training_state(checkpoint))
        elif self._users is None or Path(path) in self._own:
            write_tensors(Path(path), checkpoint)
        else:
            self._users.save_checkpoint(checkpoint, path, storage_options)

    def load_checkpoint(self, path: Any, *_: Any, **__: Any) -> Checkpoint:
        return read_checkpoint(path)

    def remove_checkpoint(self, path: Any) -> None:
        (self._users or TorchCheckpointIO()).remove_checkpoint(path)

    def teardown(self) -> None:
        if self._users is not None:
            self._users.teardown()


def weights_file(directory: Path, updates: int) -> Path:
    return directory / "weights" / f"update-{updates:08}.ckpt"


def without_training_state(checkpoint: Checkpoint) -> Checkpoint:
    """Keep what `eval`, `export`, `init_from` and `load_model` read, and drop the optimisers and the data."""
    evaluation = {name: state for name, state in checkpoint["callbacks"].items() if name == "Evaluation"}
    kept = {key: checkpoint[key] for key in _OF_WEIGHTS if key in checkpoint}
    return kept | {"run": checkpoint["run"] | {"files": []}, "callbacks": evaluation}


def remove_old_weights(directory: Path, updates: int, keep: int) -> None:
    """Of the numbered weights up to this update, keep the latest."""
    latest = weights_file(directory, updates)
    numbers = [re.fullmatch(r"update-(\d{8,})\.ckpt", path.name) for path in latest.parent.iterdir()]
    for number in sorted(int(match[1]) for match in numbers if match and int(match[1]) <= updates)[:-keep]:
        if glance_at(path := weights_file(directory, number)):
            path.unlink()


def require_readable(path: Path) -> None:
    """A callback or a DataModule may have put an object in its state. The run could then never be resumed."""
    names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
    require(
        not names,
        f"{path} cannot be read back, because it holds a {' and a '.join(sorted(names))}.\n"
        "The state_dict of each callback and DataModule must hold only tensors, text, numbers, lists and dicts.",
    )


def remove_unused_files(directory: Path, in_use: list[str]) -> None:
    """Delete our replay files that no checkpoint in `directory` names, counting copies that the user made there."""
    unused = {path for path in directory.glob("replay/*") if _REPLAY_FILE.fullmatch(path.name)}
    unused -= {directory / name for name in in_use}
    for path in directory.glob("*.ckpt") if unused else ():
        unused -= {directory / name for name in glance_at(path).get("run", {}).get("files", ())}
    for path in unused:
        path.unlink(missing_ok=True)


def glance_at(path: Path) -> Checkpoint:
    """Open a run's checkpoint without reading its tensors. Any other file gives an empty one."""
    try:
        checkpoint = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        return checkpoint if isinstance(checkpoint["run"]["files"], list) else {}
    except Exception:  # a foreign file can fail in any way
        return {}


def keep_earlier_best(directory: Path) -> None:
    """Rename a `best.ckpt` that was chosen by another measure. It stays in the folder, and so keeps its replay."""
    if (best := directory / "best.ckpt").exists():
        names = (directory / f"earlier-best-{number}.ckpt" for number in itertools.count(1))
        kept = best.rename(next(name for name in names if not name.exists()))
        say(f"{best} was chosen by another measure, so it is kept as {kept.name}.")


def copy_checkpoint(path: Path, checkpoint: Checkpoint, directory: Path) -> None:
    """Copy a checkpoint into `directory`, after those of its replay files that are still there."""
    for name in (*checkpoint["run"]["files"], path.name):
        if not Path(name).is_absolute() and ".." not in name and (path.parent / name).is_file():
            write_file(directory / name, (path.parent / name).read_bytes())
