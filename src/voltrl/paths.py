"""Paths as people type them."""

import os
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, this leaves a name such as `~draft` as it is."""
    return Path(os.path.expanduser(path))
