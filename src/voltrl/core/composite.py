"""A `Composite` describes an action that has several parts, such as an arm's motion and a gripper's state."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from voltrl.core.spaces import Box, Discrete, MultiDiscrete, one_hots
from voltrl.errors import UserError, require

Part: TypeAlias = Box | Discrete | MultiDiscrete


@dataclass(frozen=True)
class Composite:
    """We hold such an action as one row of floats: all continuous values in [−1, 1], and then all choices, from 0.

    A dataset holds it as one row too, but in the environment's units and in the order of the parts: see `flatten`.

    Attributes:
        parts: A `MultiDiscrete`, or tuples and dicts of any parts, nested as in the environment. Gymnasium's
            `MultiBinary` is a `MultiDiscrete` of twos.
    """

    parts: Any

    @cached_property
    def leaves(self) -> dict[str, Part]:
        """The parts by their paths, such as `arm` or `0`."""
        return dict(named_parts(self.parts))

    @cached_property
    def continuous(self) -> int:
        return sum(part.continuous for part in self.leaves.values())

    @cached_property
    def choices(self) -> tuple[int, ...]:
        return tuple(count for part in self.leaves.values() for count in part.choices)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.continuous + len(self.choices),)

    @property
    def size(self) -> int:
        """The length of `as_vector`."""
        return self.continuous + sum(self.choices)

    def as_vector(self, action: Tensor) -> Tensor:
        """Return the continuous values, clipped, and then a one-hot vector for each choice."""
        amounts = action[..., : self.continuous].clamp(-1, 1)
        if not self.choices:
            return amounts
        return torch.cat([amounts, one_hots(action[..., self.continuous :], self.choices)], -1)

    def flatten(self, actions: Any) -> np.ndarray:
        """Join a batch of actions, which is nested as the parts are, into rows `[N, *shape]` in the same units."""
        arrays = dict(named_parts(_map_parts(lambda part, values: np.asarray(values), self.parts, actions)))
        return np.concatenate([arrays[name].reshape(-1, _width(part)) for name, part in self.leaves.items()], 1)

    def unflatten(self, rows: np.ndarray) -> Any:
        """Undo `flatten`."""
        ends = np.cumsum([_width(part) for part in self.leaves.values()])
        pieces = iter(np.split(rows, ends[:-1], 1))
        return _map_parts(lambda part: next(pieces).reshape(len(rows), *part.shape), self.parts)

    def encode(self, values: Any) -> np.ndarray:
        """Convert a batch to our rows. It is either nested as the parts are, or flattened."""
        is_nested = isinstance(values, Mapping | tuple) and isinstance(self.parts, dict | tuple)
        nested = self.unflatten(self.flatten(values) if is_nested else np.reshape(values, (-1, *self.shape)))
        pairs = zip(self.leaves.values(), (array for _, array in named_parts(nested)), strict=True)
        columns = [
            part.encode(array).reshape(len(array), _width(part))
            for part, array in sorted(pairs, key=lambda pair: bool(pair[0].choices))
        ]
        return np.concatenate(columns, 1, dtype=np.float32)

    def decode(self, values: Any) -> Any:
        """Convert our rows, as an array or a tensor, to a batch that is nested as the parts are."""
        used = {False: 0, True: self.continuous}

        def decoded(part: Part) -> Any:
            is_choice = bool(part.choices)
            columns = values[:, used[is_choice] : used[is_choice] + _width(part)]
            used[is_choice] += _width(part)
            if is_choice:
                columns = columns.long() if isinstance(columns, Tensor) else columns.astype(np.int64)
                columns = columns.reshape(-1, *part.shape)
            return part.decode(columns)

        return _map_parts(decoded, self.parts)

    def __str__(self) -> str:
        return ", ".join(f"{name} {part}".strip() for name, part in self.leaves.items())


Action: TypeAlias = Box | Discrete | Composite


def named_parts(nested: Any, path: str = "", separator: str = "/") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested tuples and dicts, with its path."""
    if not isinstance(nested, dict | tuple):
        yield path, nested
        return
    for key, inner in nested.items() if isinstance(nested, dict) else enumerate(nested):
        yield from named_parts(inner, f"{path}{separator}{key}" if path else str(key), separator)


def mask_rows(parts: Any, mask: Any, rows: int) -> np.ndarray:
    """Return the flags `[rows, options]` of a mask that is flat, or nested as the `parts` are. None allows all."""
    options = sum(sum(part.choices) for _, part in named_parts(parts))
    if mask is None or not options:
        return np.ones((rows, options), bool)
    if isinstance(parts, dict) and isinstance(mask, Mapping):
        needed = {key for key, part in parts.items() if mask_rows(part, None, 0).shape[1]}
        require(needed <= set(mask) <= set(parts), f"An action_mask has the keys {sorted(needed)}, not {list(mask)}.")
        return np.concatenate([mask_rows(part, mask.get(key), rows) for key, part in parts.items()], 1)
    if isinstance(mask, tuple | list) and any(each is None or hasattr(each, "__len__") for each in mask):
        elements = parts if isinstance(parts, tuple) else [Discrete(count) for count in getattr(parts, "choices", ())]
        if len(mask) == len(elements) > 1 and (rows == 1 or isinstance(mask, tuple)):
            return np.concatenate([mask_rows(*each, rows) for each in zip(elements, mask, strict=True)], 1)
    try:
        values = np.asarray(mask, np.float64)
    except (TypeError, ValueError):
        raise UserError(f"An action_mask has {options} flags, in one row or nested as the actions are.") from None
    require(values.size == rows * options, f"An action_mask has {options} flags, and this has shape {values.shape}.")
    require((values == (values != 0)).all(), "An action_mask has 1 or True for an allowed option, and else 0 or False.")
    return values.reshape(rows, options) != 0


def one_action(actions: Any, row: int) -> Any:
    """Return one action of a batch that `decode` gave."""
    return _map_parts(lambda array: array[row], actions)


def _map_parts(function: Callable[..., Any], nested: Any, *others: Any) -> Any:
    if isinstance(nested, dict):
        return {key: _map_parts(function, part, *(other[key] for other in others)) for key, part in nested.items()}
    if isinstance(nested, tuple):
        return tuple(_map_parts(function, *each) for each in zip(nested, *others, strict=True))
    return function(nested, *others)


def _width(part: Part) -> int:
    return math.prod(part.shape)
