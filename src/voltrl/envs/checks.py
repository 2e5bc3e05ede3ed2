"""Whatever a simulator returns is converted here to the spaces that it declared, or refused.

A conversion never loses information, apart from rounding to float32. Axes of length 1 may be added or dropped.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from voltrl.core.composite import Composite
from voltrl.core.record import on_host, to_device
from voltrl.core.spaces import Discrete, MultiDiscrete, Space, Text
from voltrl.core.spec import Spec
from voltrl.envs.actions import Actions
from voltrl.envs.arrays import as_array, as_flags, describe, fits, is_finite
from voltrl.envs.spaces import observation_space, parts_of
from voltrl.errors import UserError, require
from voltrl.system.tree import Tree, map_tree

_Steps = Sequence[int] | np.ndarray


class _Part(NamedTuple):
    """One array of an observation. `low` and `high` are None for floats, whose declared bounds are often only hints."""

    path: str
    space: Space
    low: Any
    high: Any


class _TupleParts(dict[str, Any]):
    """The parts of a `Tuple`, by the keys "0", "1" and so on."""


class Checks:
    """Converts between the Gymnasium spaces of the environment `name` and our `spec`.

    `steps` says how many steps each row's episode has taken. It is only for the error message.

    Values on a GPU are checked there. The verdicts come to the host together with the flags of a step.
    """

    def __init__(self, name: str, observations: Any, actions: Any) -> None:
        ours = observation_space(observations, name)
        self.name, self.actions = name, Actions(name, actions)
        self.spec, self._parts = Spec(ours, self.actions.space), _parts(observations, ours, "observation")
        self._pending: list[tuple[Tensor, Callable[[], Any]]] = []  # a verdict, and the same check on the host

    def observations(self, observations: Sequence[Any], steps: _Steps) -> Tree:
        """Stack the observations of several copies into new arrays, in our units."""
        return self._stack(self._parts, observations, steps, "observation")

    def batch(self, observations: Any, steps: _Steps) -> Tree:
        """Convert a batched simulator's observations to new tensors on its device."""
        return self._batch(self._parts, observations, steps, "observation")

    def rewards(self, rewards: Any, steps: _Steps) -> Tensor:
        if _is_on_device(rewards, (len(steps),)):
            rewards = rewards.detach().reshape(-1).to(torch.float64, copy=True)
            self._pending.append((rewards.float().isfinite().all(), lambda: self.rewards(rewards.cpu(), steps)))
            return rewards
        array = as_array(self.name, "reward", rewards, (len(steps),)).astype(np.float64)
        self._require_finite("reward", array, steps)
        return torch.from_numpy(array)

    def batch_actions(self, actions: Tensor, device: torch.device | None) -> Any:
        """Return the actions as a batched simulator takes them: as arrays, or else as tensors on its `device`."""
        if device is None or actions.is_cpu or isinstance(self.spec.action, Composite):
            return self.actions.batch(on_host(actions).numpy(), device)
        is_right, sent = self.actions.on_device(actions)
        self._pending.append((is_right, lambda: self.actions.batch(on_host(actions).numpy())))
        return to_device(sent, device)

    def flags(self, terminated: Any, truncated: Any, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the flags of a step as new arrays. This is the one wait for a GPU that a step has."""
        if _is_on_device(terminated, (count,)) and _is_on_device(truncated, (count,)):
            terminated, truncated = self.settle(terminated, truncated).chunk(2)
        elif self._pending:
            self.settle()
        shape = (count,)
        return as_flags(self.name, "terminated", terminated, shape), as_flags(self.name, "truncated", truncated, shape)

    def require(self, condition: Tensor, message: str) -> None:
        if condition.is_cpu:
            require(condition, message)
        else:
            self._pending.append((condition, partial(require, False, message)))

    def settle(self, *others: Tensor) -> Tensor:
        """Refuse what a check on the GPU has found. Return the `others` on the host, joined."""
        pending, self._pending = self._pending, []
        parts = [part.reshape(-1).float() for part in (*(verdict for verdict, _ in pending), *others)]
        read = torch.cat(parts).cpu() if parts else torch.empty(0)
        for is_right, (_, explain) in zip(read[: len(pending)].tolist(), pending, strict=True):
            if not is_right:
                explain()
        return read[len(pending) :]

    def _stack(self, part: Tree, values: Sequence[Any], steps: _Steps, path: str) -> Tree:
        if isinstance(part, dict):
            values = [self._by_key(part, value, path) for value in values]
            return {
                key: self._stack(inner, [value[key] for value in values], steps, f"{path}/{key}")
                for key, inner in part.items()
            }
        if type(part.space) is Text:
            return self._text(part.space, path, values)
        try:
            array = np.array(values)
            is_usual = array.dtype.kind in "fiub" and array.shape[1:] == part.space.shape
        except (ValueError, TypeError, RuntimeError):
            is_usual = False
        if not is_usual:
            array = np.array([as_array(self.name, path, value, part.space.shape) for value in values])
        return self._encode(part, array, steps)

    def _batch(self, part: Tree, values: Any, steps: _Steps, path: str) -> Tree:
        if isinstance(part, dict):
            values = self._by_key(part, values, path)
            return {key: self._batch(inner, values[key], steps, f"{path}/{key}") for key, inner in part.items()}
        if isinstance(part.space, Text):
            if not (isinstance(values, tuple | list | np.ndarray) and len(values) == len(steps)):
                raise self._mismatch(describe(values), f"batch of {path}", f"{len(steps)} strings")
            return torch.from_numpy(self._text(part.space, path, values))
        if _is_on_device(values, shape := (len(steps), *part.space.shape)):
            tensor = values.detach().reshape(shape).clone()
            self._pending.append((_is_in_space(part, tensor), lambda: self._batch(part, tensor.cpu(), steps, path)))
            if isinstance(part.space, Discrete | MultiDiscrete):
                return tensor.long() - to_device(torch.as_tensor(part.low), tensor.device)
            return tensor.to(getattr(torch, part.space.dtype))
        array = self._encode(part, as_array(self.name, f"batch of {path}", values, shape), steps)
        return torch.from_numpy(np.array(array, order="C"))

    def _encode(self, part: _Part, array: np.ndarray, steps: _Steps) -> np.ndarray:
        self._require_finite(part.path, array, steps)
        if part.low is not None and not _is_any_byte(part, array.dtype == np.uint8):
            is_wrong = (array < part.low) | (array > part.high) | (array % 1 != 0)
            if is_wrong.any():
                row, *place = np.argwhere(is_wrong)[0]
                low, high = (np.broadcast_to(bound, part.space.shape)[tuple(place)] for bound in (part.low, part.high))
                raise UserError(
                    f"{self.name} returned {array[row][tuple(place)]} in its {part.path} at step {steps[row]} of an "
                    f"episode, where its observation_space allows only whole numbers from {low} to {high}.\n"
                    "Correct the observation or the space."
                )
        return part.space.encode(array)

    def _text(self, space: Text, path: str, values: Any) -> np.ndarray:
        rows = np.zeros((len(values), space.length), np.uint8)
        for row, value in zip(rows, values, strict=True):
            if not isinstance(value, str):
                raise self._mismatch(describe(value), path, "a string")
            if len(encoded := value.encode(errors="replace")) > space.length:
                raise UserError(
                    f"{self.name} returned a text of {len(encoded):,} bytes as its {path}, and at most "
                    f"{space.length:,} fit.\nShorten it, or declare a gymnasium.spaces.Text with a larger max_length."
                )
            row[: len(encoded)] = np.frombuffer(encoded, np.uint8)
        return rows

    def _by_key(self, part: dict[str, Any], value: Any, path: str) -> Any:
        if isinstance(part, _TupleParts):
            is_sequence = isinstance(value, tuple | list) or (isinstance(value, np.ndarray) and value.ndim == 1)
            if not (is_sequence and len(value) == len(part)):
                raise self._mismatch(describe(value), path, f"a tuple of {len(part)} parts")
            return {str(number): inner for number, inner in enumerate(value)}
        if not (isinstance(value, Mapping) and all(key in value for key in part)):
            came = f"the keys {list(value)}" if isinstance(value, Mapping) else describe(value)
            raise self._mismatch(came, path, f"a dict with the keys {list(part)}")
        return value

    def _mismatch(self, came: str, path: str, declared: str) -> UserError:
        return UserError(
            f"{self.name} returned {came} as its {path}, where its observation_space declares {declared}.\n"
            "Correct the observation or the space."
        )

    def _require_finite(self, path: str, array: np.ndarray, steps: _Steps) -> None:
        """A non-finite value would spoil a result, or be saved in a replay and break every resume of the run."""
        if not is_finite(array):
            row = next(row for row in range(len(array)) if not is_finite(array[row : row + 1]))
            raise UserError(
                f"{self.name} returned a non-finite {path} at step {steps[row]} of an episode. Values beyond "
                "float32's ±3.4e38 count as infinite.\n"
                "No checkpoint or result holds it. Fix the environment, then run the same command again."
            )


def _is_any_byte(part: _Part, is_uint8: bool) -> bool:
    """Whether the type alone keeps the values within the space, as it does for the usual image."""
    return is_uint8 and isinstance(part.high, int) and (part.low, part.high) == (0, 255)


def _is_on_device(values: Any, shape: tuple[int, ...]) -> bool:
    return isinstance(values, Tensor) and not values.is_cpu and fits(values.shape, shape) and not values.is_complex()


def _is_in_space(part: _Part, tensor: Tensor) -> Tensor:
    if part.low is None:
        return tensor.float().isfinite().all()
    if _is_any_byte(part, tensor.dtype == torch.uint8):
        return torch.ones((), dtype=torch.bool, device=tensor.device)
    low, high = (to_device(torch.as_tensor(bound), tensor.device) for bound in (part.low, part.high))
    return ((tensor >= low) & (tensor <= high) & (tensor.long() == tensor)).all()


def _parts(declared: Any, ours: Tree, path: str) -> Tree:
    if isinstance(ours, dict):
        inner = parts_of(declared)
        parts = {key: _parts(inner[key], part, f"{path}/{key}") for key, part in ours.items()}
        return _TupleParts(parts) if isinstance(declared.spaces, tuple) else parts
    if isinstance(ours, Discrete):
        return _Part(path, ours, ours.start, ours.start + ours.size - 1)
    if isinstance(ours, MultiDiscrete):
        low, counts = (np.reshape(each, ours.shape) for each in (ours.starts, ours.choices))
        return _Part(path, ours, low, low + counts - 1)
    if isinstance(ours, Text) or ours.dtype != "uint8":
        return _Part(path, ours, None, None)
    low, high = ours.scaled_from
    return _Part(
        path, ours, *(int(end[0]) if len(end) == 1 else np.reshape(end, ours.shape).astype(int) for end in (low, high))
    )


def one_observation(checks: Checks, observation: Any, step: int) -> Tree:
    """Convert a single observation, for a wrapper of ours that goes on to change it."""
    return map_tree(lambda array: array[0, ...], checks.observations([observation], [step]))
