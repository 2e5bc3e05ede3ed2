"""This module converts between Minari's episodes, which are nested as Gymnasium's spaces are, and our arrays."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from voltrl.core.composite import Action, Composite
from voltrl.core.spaces import Box, Mask, Text
from voltrl.core.spec import MASK, Spec
from voltrl.datasets.texts import STRINGS
from voltrl.envs.spaces import action_space, observation_space
from voltrl.errors import UserError
from voltrl.system.tree import Tree, leaves, map_tree


def declared_spec(observed: Any, acted: Any, name: str) -> Spec:
    """Return the spec of two Gymnasium spaces. An action that lacks usable bounds is a `Box` without bounds."""
    action: Action
    try:
        action = action_space(acted, name)
    except UserError:
        if acted.shape is None:
            raise
        action = Box(acted.shape)
    observation, width = observation_space(observed, name), sum(action.choices)
    if isinstance(observation, dict) and MASK in observation and width:
        parts = [part for _, part in leaves(observation[MASK])]
        if all(isinstance(part, Box) for part in parts) and sum(part.size for part in parts) == width:
            observation[MASK] = Mask(width)
    return Spec(observation, action)


def empty_arrays(space: Any) -> Tree:
    """Return arrays with no rows for a Gymnasium space. The parts of a tuple are named by their positions."""
    if hasattr(space, "spaces"):
        return {key: empty_arrays(part) for key, part in _named(space.spaces).items()}
    return np.empty(0, STRINGS) if space.shape is None else np.empty((0, *space.shape), space.dtype)


def our_observations(values: Any, space: Any, spec: Spec) -> Tree:
    """Turn tuples into dicts, and join the masks of an action that has several parts."""

    def convert(values: Any, space: Any) -> Tree:
        if not hasattr(space, "spaces"):
            return np.asarray(values, STRINGS) if space.shape is None else values
        return {key: convert(_named(values)[key], part) for key, part in _named(space.spaces).items()}

    tree = convert(values, space)
    if spec.has_mask and isinstance(tree, dict) and isinstance(tree.get(MASK), dict):
        tree[MASK] = _joined_masks(tree[MASK], space[MASK])
    return tree


def our_actions(values: Any, action: Action) -> np.ndarray:
    if not isinstance(action, Composite):
        return values
    return action.flatten(values).astype(np.float32 if action.continuous else np.int64)


def empty_actions(space: Any, action: Action) -> np.ndarray:
    if not isinstance(action, Composite):
        return empty_arrays(space)
    return np.empty((0, *action.shape), np.float32 if action.continuous else np.int64)


def as_declared(values: Any, space: Any) -> Any:
    """Give our arrays the nesting and the types of a Gymnasium space, as Minari stores them."""
    from gymnasium.spaces import flatdim

    if not hasattr(space, "spaces"):
        return values.tolist() if space.shape is None else values.astype(space.dtype).reshape(-1, *space.shape)
    spaces = _named(space.spaces)
    if isinstance(values, np.ndarray):  # the masks of an action's parts, which we have joined
        keys = _action_order(space)
        ends = np.cumsum([flatdim(spaces[key]) for key in keys])
        values = dict(zip(keys, np.split(values, ends[:-1], 1), strict=True))
    parts = {key: as_declared(_named(values)[key], part) for key, part in spaces.items()}
    return parts if isinstance(space.spaces, Mapping) else tuple(parts.values())


def storable(space: Any) -> Any:
    """Replace a text space of the environment's own, which Minari cannot describe, with Gymnasium's."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return spaces.Dict(list(map_tree(storable, dict(space.spaces)).items()))
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(storable, space.spaces))
    ours = None if isinstance(space, spaces.Text) else observation_space(space, "")
    return spaces.Text(ours.length, min_length=0) if isinstance(ours, Text) else space


def _joined_masks(masks: Tree, space: Any) -> np.ndarray:
    if not isinstance(masks, dict):
        return masks.reshape(len(masks), math.prod(space.shape))
    return np.concatenate([_joined_masks(masks[key], _named(space.spaces)[key]) for key in _action_order(space)], 1)


def _action_order(space: Any) -> list[str]:
    """An action's parts come in the order of a tuple, or of a dict's sorted keys."""
    return sorted(space.spaces) if isinstance(space.spaces, Mapping) else list(_named(space.spaces))


def _named(parts: Any) -> Mapping[str, Any]:
    return parts if isinstance(parts, Mapping) else {str(number): part for number, part in enumerate(parts)}
