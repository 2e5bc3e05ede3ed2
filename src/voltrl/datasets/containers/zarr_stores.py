"""This module opens a zarr store, in a folder or a zip file. It imports zarr only when one is read."""

import json
import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from voltrl.datasets.containers.damage import reporting_damage
from voltrl.errors import UserError, require
from voltrl.limits import MAX_NESTING, too_deep
from voltrl.system.extras import install_extra

ROOT_FILES = (".zgroup", "zarr.json")
"""A store has one of these, as it is in version 2 or 3 of the format."""


def is_zarr_folder(path: Path) -> bool:
    return any((path / name).is_file() for name in ROOT_FILES)


@contextmanager
def open_zarr(path: Path) -> Iterator[dict[str, Any]]:
    try:
        import zarr
    except ImportError:
        raise UserError(f"Reading {path} needs zarr. To install it, run: {install_extra('zarr')}") from None

    def opened(node: Any, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise too_deep(f"{path}: a group")
        if isinstance(node, zarr.Group):
            return {name: opened(member, depth + 1) for name, member in sorted(node.members(), key=lambda m: m[0])}
        codecs = json.dumps({**node.metadata.to_dict(), "attributes": None}, default=str)
        require("pickle" not in codecs, f"{path}: {node.path} is pickled. It is not read, as that could run code.")
        return node

    store = zarr.storage.LocalStore(path, read_only=True) if path.is_dir() else zarr.storage.ZipStore(path, mode="r")
    with reporting_damage(path, OSError, ValueError, RuntimeError, KeyError, TypeError), closing(store):
        try:
            yield opened(zarr.open_group(store, mode="r", use_consolidated=False), 0)
        except ValueError as error:  # zarr and numcodecs each have their own kind
            is_unknown_codec = re.search("codec not available|unknown codec", str(error), re.IGNORECASE)
            require(not is_unknown_codec, f"{path} has a compression that zarr lacks ({error}). Save it with Blosc.")
            raise
