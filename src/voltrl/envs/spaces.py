"""This file translates Gymnasium's spaces to ours. `name` is the environment or dataset that declares them."""

from contextlib import suppress
from copy import deepcopy
from typing import Any

import numpy as np

from voltrl.core.composite import Action, Composite
from voltrl.core.env_config import EnvConfig
from voltrl.core.spaces import Box, Discrete, MultiDiscrete, Text
from voltrl.errors import UserError, require
from voltrl.system.tree import Tree


def observation_space(space: Any, name: str) -> Tree:
    """Return a space, or a nested dict of spaces. An `action_mask` entry is a part like any other here."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict | spaces.Tuple):
        return {key: observation_space(part, name) for key, part in parts_of(space).items()}
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _choices(space)
    if isinstance(space, spaces.MultiBinary):
        return Box.observed(space.shape, np.uint8, *bounds_of(space))
    if isinstance(space, spaces.Box):
        return Box.observed(space.shape, space.dtype, *bounds_of(space))
    if isinstance(space, spaces.Text):
        widest = max((len(letter.encode(errors="replace")) for letter in space.character_set), default=1)
        return Text(max(Text().length, space.max_length * widest))
    if _holds_strings(space):
        return Text()
    raise UserError(
        f"{name} observes a {type(space).__name__} space. voltrl takes Box, Discrete, MultiDiscrete, MultiBinary and "
        "Text, also inside a Dict or Tuple.\n"
        "Convert it to one of those with gymnasium.wrappers.TransformObservation."
    )


def action_space(space: Any, name: str) -> Action:
    parts = _action_parts(space, name)
    return parts if isinstance(parts, Box | Discrete) else Composite(parts)


def within_bounds(space: Any, config: EnvConfig) -> Any:
    """Return Gymnasium's action space, narrowed to `env.action_bounds`."""
    from gymnasium.spaces import Box

    if config.action_bounds is None:
        return space
    low, high = config.action_bounds
    require(
        isinstance(space, Box) and space.low.max() <= low < high <= space.high.min(),
        f"env.action_bounds is [LOW,HIGH] within the actions of {config.id}, which are {space}. It is [{low},{high}].",
    )
    return Box(low, high, space.shape, space.dtype.type)


def parts_of(space: Any) -> dict[str, Any]:
    """Return the parts of a Gymnasium `Dict` or `Tuple`, sorted by the keys that they have in our observations."""
    inner = space.spaces
    return dict(sorted(inner.items() if isinstance(inner, dict) else ((str(n), part) for n, part in enumerate(inner))))


def bounds_of(space: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return those of a `Box` or `MultiBinary`. Gymnasium stores an infinite bound of whole numbers as a large one."""
    if not hasattr(space, "low"):
        return np.zeros(space.shape, np.uint8), np.ones(space.shape, np.uint8)
    if space.dtype.kind != "i":
        return space.low, space.high
    return np.where(space.bounded_below, space.low, -np.inf), np.where(space.bounded_above, space.high, np.inf)


def _action_parts(space: Any, name: str) -> Any:
    """The keys of a `Dict` are sorted, because Gymnasium takes two that differ only in their order to be equal."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict) and len(space):
        return {key: _action_parts(part, name) for key, part in parts_of(space).items()}
    if isinstance(space, spaces.Tuple) and len(space):
        return tuple(_action_parts(part, name) for part in space)
    if isinstance(space, spaces.Discrete | spaces.MultiDiscrete):
        return _choices(space)
    if isinstance(space, spaces.MultiBinary):
        count = int(np.prod(space.shape))
        return MultiDiscrete(tuple(map(int, space.shape)), (2,) * count, (0,) * count)
    require(
        isinstance(space, spaces.Box) and np.issubdtype(space.dtype, np.floating),
        f"{name} acts in {space}. voltrl takes Discrete, MultiDiscrete, MultiBinary or a float Box, "
        "also inside a Dict or Tuple.\nRegister the environment wrapped in gymnasium.wrappers.TransformAction.",
    )
    low, high = (tuple(bound.ravel().tolist()) for bound in (space.low, space.high))
    return Box(tuple(map(int, space.shape)), low=low, high=high)


def _choices(space: Any) -> Discrete | MultiDiscrete:
    if not hasattr(space, "nvec"):
        return Discrete(int(space.n), int(space.start))
    counts, starts = (tuple(array.ravel().tolist()) for array in (space.nvec, space.start))
    return MultiDiscrete(tuple(map(int, space.shape)), counts, starts)


def _holds_strings(space: Any) -> bool:
    """MiniGrid's `MissionSpace` is such a space. A copy is sampled, so that the original's generator does not move."""
    if (dtype := getattr(space, "dtype", None)) is not None and np.dtype(dtype).kind != "O":
        return np.dtype(dtype).kind == "U"
    with suppress(Exception):  # a space of the user's own can refuse in any way
        return isinstance(deepcopy(space).sample(), str)
    return False
