"""This file defines the checkpoint format, and reads it safely. `docs/resuming.md` describes the keys."""

import io
import os
import pickle
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from voltrl.checkpoint.migrations import FORMAT_VERSION, upgrade
from voltrl.errors import UserError, is_out_of_memory, require
from voltrl.limits import MAX_STORED_NESTING, require_shallow
from voltrl.paths import user_path
from voltrl.system.files import replacing
from voltrl.system.variables import concealed, from_file

PathLike = str | os.PathLike[str]
Checkpoint = dict[str, Any]

_NUMBER, _OPTIONAL = int | float, dict | None
_TYPES: dict[str, dict[str, Any]] = {
    "voltrl": {"algorithm": str, "arguments": dict, "spec": dict, "policy": dict},
    "run": {
        **{"config": _OPTIONAL, "env": _OPTIONAL, "best": _OPTIONAL, "layout": dict, "files": list, "finished": bool},
        **{"seed": int | None, "env_steps": int, "wall_seconds": _NUMBER, "data_return": _NUMBER | None},
    },
}


class DamagedCheckpointError(UserError):
    pass


def write_tensors(path: Path, content: dict[str, Any]) -> None:
    with replacing(path) as partial, partial.open("wb") as file:
        try:
            torch.save(concealed(content), file)
        except RuntimeError as error:  # torch hides a full disk behind a later error about file positions
            if isinstance(error.__context__, OSError):
                raise error.__context__ from None
            raise


def read_tensors(path: Path) -> Any:
    """Load a file of tensors and primitives onto the CPU. Nothing else is ever unpickled."""
    try:
        with zipfile.ZipFile(path) as archive:
            intact = archive.testzip() is None  # torch writes checksums, but does not check them
        if intact:
            content = torch.load(path, map_location="cpu", weights_only=True)
            require_shallow(content, path, MAX_STORED_NESTING)
            return content
    except UserError:
        raise
    except PermissionError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} holds pickled Python objects, which voltrl does not load because that can run code.\n"
            "Give a checkpoint that voltrl wrote."
        ) from None
    except Exception as error:  # a damaged archive fails in many ways, and each means the same
        if is_out_of_memory(error):
            raise
    raise DamagedCheckpointError(
        f"{path} is damaged, cut off or not a PyTorch file.\nCopy it again, or use another checkpoint."
    )


def require_storable(values: Mapping[str, Any], section: str) -> None:
    """Refuse a setting that a checkpoint could not give back."""
    for name, value in values.items():
        try:
            torch.save(value, file := io.BytesIO())
            torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        except (pickle.PickleError, AttributeError, TypeError):
            raise UserError(
                f"{section}.{name} is {value!r}, and a checkpoint cannot hold that {type(value).__name__}.\n"
                "Take it as text, numbers, lists or dicts of those, and convert it in the constructor."
            ) from None


def read_checkpoint(path: PathLike) -> Checkpoint:
    return as_checkpoint(read_content(path), path)


def read_content(path: PathLike) -> Any:
    path = user_path(path)
    require(not path.is_dir(), f"{path} is a folder. Give a checkpoint file, such as RUN/checkpoints/last.ckpt.")
    require(path.is_file(), f"There is no checkpoint at {path}. A run keeps them in its checkpoints/ folder.")
    return from_file(read_tensors(path), path)


def as_checkpoint(checkpoint: Any, path: PathLike) -> Checkpoint:
    header = checkpoint.get("voltrl") if isinstance(checkpoint, dict) else None
    if not isinstance(header, dict) or not isinstance(header.get("format"), int):
        raise UserError(
            f"{path} is a PyTorch file, but not a voltrl checkpoint.\n"
            "Give one that voltrl wrote. TD-MPC2's released weights can start a run with init_from=."
        )
    require(
        header["format"] <= FORMAT_VERSION,
        f"{path} has checkpoint format {header['format']}, and this voltrl reads up to {FORMAT_VERSION}. "
        "It comes from a newer release: upgrade voltrl.",
    )
    for part in _TYPES.keys() & checkpoint.keys():
        values = checkpoint[part] if isinstance(checkpoint[part], dict) else {}
        wrong = [name for name, kind in _TYPES[part].items() if not isinstance(values.get(name), kind)]
        require(not wrong, f"{path} is damaged: its {part} entry has no usable {', '.join(wrong)}.")
    upgrade(checkpoint, user_path(path).resolve().parent.parent)
    return checkpoint
