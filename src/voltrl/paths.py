"""Paths as people type them, and the folders under them."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path


def user_path(path: str | os.PathLike[str]) -> Path:
    """With `~` expanded. Unlike `Path.expanduser`, this leaves a name such as `~draft` as it is."""
    return Path(os.path.expanduser(path))


def folders_down_to(is_last: Callable[[Path], bool], top: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Yield `top` and the folders under it, but for hidden ones and those inside one that `is_last`.

    Links are followed, so a folder of links picks runs from anywhere.
    """
    if (real := top.resolve()) in above:
        return
    yield top
    for folder in () if is_last(top) else sorted(top.iterdir()):
        if folder.is_dir() and not folder.name.startswith("."):
            yield from folders_down_to(is_last, folder, above | {real})
