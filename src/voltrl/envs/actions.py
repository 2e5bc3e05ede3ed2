"""This file converts a policy's actions to those that an environment's `action_space` contains."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voltrl.core.composite import Composite
from voltrl.core.record import to_device
from voltrl.core.spaces import Box, Discrete
from voltrl.envs.arrays import is_finite
from voltrl.envs.spaces import action_space
from voltrl.errors import DivergedError


class Actions:
    """`declared` is the Gymnasium space of the environment `name`, and `space` is ours."""

    def __init__(self, name: str, declared: Any) -> None:
        self.declared, self.space = declared, action_space(declared, name)
        self._needs_cast = isinstance(self.space, Box) and not all(
            declared.contains(self.space.decode(np.full((1, self.space.size), end))[0, ...]) for end in (-1, 1)
        )
        self._options = frozenset(range(self.space.size if isinstance(self.space, Discrete) else 0))
        self._constants: Tensor | None = None

    def batch(self, actions: np.ndarray, device: torch.device | None = None) -> Any:
        """Return the actions as a vector environment takes them: as arrays, or else as tensors on `device`."""
        sent = self._decoded(actions)
        if device is None:
            return sent
        return _map(lambda _, array: to_device(torch.from_numpy(array), device), self.declared, sent)

    def on_device(self, actions: Tensor) -> tuple[Tensor, Tensor]:
        """Convert a box or a choice where it is, with no wait for that device. First return whether all are valid."""
        dtype = getattr(torch, self.declared.dtype.name)
        if not isinstance(space := self.space, Box):
            is_right = ((actions >= 0) & (actions < space.size) & (actions % 1 == 0)).all()
            return is_right, space.decode(actions.clamp(0, space.size - 1)).to(dtype)
        if self._constants is None:
            self._constants = to_device(torch.from_numpy(space.scaling), actions.device)
        scale, center, low, high = self._constants
        sent = (actions.nan_to_num(0, 0, 0) * scale + center).clamp(low, high)
        return actions.isfinite().all(), sent.to(dtype).reshape(-1, *space.shape)

    def each(self, actions: np.ndarray) -> Any:
        """Return a sequence with the action of each copy."""
        sent = self._decoded(actions)
        if isinstance(self.space, Composite):
            return [_map(partial(_row, row), self.declared, sent) for row in range(len(actions))]
        return sent if sent.ndim > 1 or actions.ndim == 1 else list(map(np.asarray, sent))  # see `_row`

    def _decoded(self, actions: np.ndarray) -> Any:
        declared, ours = self.declared, self.space
        if isinstance(ours, Discrete):
            if not self._options.issuperset(actions.tolist()):
                raise ValueError(f"The policy gave the actions {actions} for a choice of {ours}.")
            return (ours.decode(actions) if ours.start else actions).astype(declared.dtype)
        if not is_finite(actions):  # the environment would pass it on, and get the blame
            raise DivergedError("The policy gave an action that is not finite, so its weights have diverged.")
        if isinstance(ours, Box):
            return _cast(declared, ours.decode(actions)) if self._needs_cast else ours.decode(actions)
        chosen = actions[..., ours.continuous :]
        if actions.shape[1:] != ours.shape or ((chosen < 0) | (chosen >= ours.choices) | (chosen % 1 != 0)).any():
            raise ValueError(
                f"The policy gave the actions {actions} for {ours}. A row has {ours.continuous} continuous values, "
                f"and then {len(ours.choices)} whole numbers that count from 0."
            )
        return _map(_cast, declared, ours.decode(actions))


def _map(function: Callable[[Any, Any], Any], declared: Any, values: Any) -> Any:
    """Call `function` with each leaf of a Gymnasium space, and with that leaf's values."""
    if isinstance(values, dict):
        return {key: _map(function, part, values[key]) for key, part in declared.items()}
    if isinstance(values, tuple):
        return tuple(_map(function, *pair) for pair in zip(declared, values, strict=True))
    return function(declared, values)


def _cast(declared: Any, values: np.ndarray) -> np.ndarray:
    values = values.astype(declared.dtype)
    return values.clip(declared.low, declared.high) if values.dtype.kind == "f" else values


def _row(row: int, declared: Any, values: np.ndarray) -> Any:
    """A `Discrete` holds NumPy's scalars. Any other space holds arrays, even if it has no axes."""
    return values[row] if hasattr(declared, "n") else values[row, ...]
