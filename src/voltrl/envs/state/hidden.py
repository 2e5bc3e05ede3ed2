"""This file notices state that a checkpoint does not hold, such as a curriculum's count of episodes.

A checkpoint keeps a short description of the attributes of the user's own layers. An attribute that is different once
the episode has been replayed must have come from an earlier episode, or from outside.
"""

import hashlib
import random
import sys
import sysconfig
from collections import deque
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

import numpy as np
import torch

from voltrl.envs.state.layers import all_layers, saves_itself

_KNOWN = ("voltrl", "gymnasium", "gymnasium_robotics", "ale_py")
_MOST_ITEMS, _MOST_VALUES, _DEEPEST = 200, 100_000, 3


def attributes_of(env: Any) -> dict[str, str]:
    """Describe the plain attributes of each layer that is not known to us and does not save itself."""
    found: dict[str, str] = {}
    for layer in all_layers(env):
        if type(layer).__module__.partition(".")[0] not in _KNOWN and not saves_itself(layer):
            found.update(_attributes(layer, type(layer).__name__, _DEEPEST))
    return found


def lost_attributes(saved: Mapping[str, str], env: Any) -> dict[str, str]:
    """Describe each attribute that the replay in `env` has not brought back."""
    now = attributes_of(env)
    return {
        name: f"{name} was {was} and is now {now[name]}" for name, was in saved.items() if now.get(name, was) != was
    }


def hidden_state_warning(name: str, changes: list[str]) -> str:
    more = f", and {len(changes) - 3} more" if len(changes) > 3 else ""
    return (
        f"{name} has state that the checkpoint does not hold: {', '.join(changes[:3])}{more}. If the task depends on "
        "it, the run is no longer bit-identical to an uninterrupted one. To save that state, give its class "
        "state_dict and load_state_dict methods."
    )


def _attributes(owner: Any, path: str, depth: int) -> Iterator[tuple[str, str]]:
    for name, value in islice(vars(owner).items(), _MOST_ITEMS):
        if name in ("env", "metadata", "_np_random_seed"):
            continue
        if (text := _described(value, _DEEPEST)) is not None:
            yield f"{path}.{name}", text if len(text) <= 24 else f"#{_digest(text.encode())}"
        elif depth and _is_the_user_s(value):
            yield from _attributes(value, f"{path}.{name}", depth - 1)


def _described(value: Any, depth: int) -> str | None:
    """Return a text that changes with the value, or None if it is not plain data."""
    if value is None or isinstance(value, int | float | str | np.generic):
        return str(value)
    if isinstance(value, torch.Tensor) and value.numel() <= _MOST_VALUES:
        value = value.detach().cpu().double().numpy()
    if isinstance(value, np.ndarray):
        is_plain = value.size <= _MOST_VALUES and not value.dtype.hasobject
        return (str(value) if value.size == 1 else f"#{_digest(value.tobytes())}") if is_plain else None
    if isinstance(value, np.random.Generator):
        return _described(value.bit_generator.state, _DEEPEST)
    if isinstance(value, np.random.RandomState):
        return _described(value.get_state(), _DEEPEST)
    if isinstance(value, random.Random):
        return str(value.getstate())
    if isinstance(value, set):
        return f"{len(value)} items"
    if depth and isinstance(value, list | tuple | deque | dict):
        items = islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS)
        return f"{len(value)} items: " + ", ".join(str(_described(item, depth - 1)) for item in items)
    return None


def _is_the_user_s(value: Any) -> bool:
    """Whether this is an object of a class that is not from Python or an installed package."""
    module = type(value).__module__
    file = getattr(sys.modules.get(module), "__file__", None) or ""
    is_installed = file.startswith(tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")))
    is_own = module == "__main__" or (file and not is_installed and not module.startswith("voltrl."))
    return bool(is_own) and hasattr(value, "__dict__")


def _digest(content: bytes) -> str:
    return hashlib.blake2b(content, digest_size=4).hexdigest()
