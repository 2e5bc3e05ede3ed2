"""Whatever a simulator returns is converted here to the spaces that it declared, or refused.

A conversion never loses information, apart from rounding to float32. Axes of length 1 may be added or dropped.
"""

import reprlib
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from voltrl.core.record import on_host
from voltrl.core.spec import Box, Discrete, Spec
from voltrl.errors import DivergedError, UserError, require
from voltrl.system.tree import Tree, map_tree

LARGEST = float(np.finfo(np.float32).max)

_Steps = Sequence[int] | np.ndarray


class _Part(NamedTuple):
    """One array of an observation. `low` and `high` are None for floats, whose declared bounds are often only hints."""

    path: str
    space: Box | Discrete
    low: Any
    high: Any


class Checks:
    """Converts between the Gymnasium spaces of the environment `name` and our `spec`.

    `steps` says how many steps each row's episode has taken. It is only for the error message.
    """

    def __init__(self, name: str, observation_space: Any, action_space: Any) -> None:
        self.name, self._action_space = name, action_space
        self.spec = Spec(_observation_space(observation_space, name), _action_space(action_space, name))
        self._parts = _parts(observation_space, self.spec.observation, "observation")
        self._needs_cast = isinstance(self.spec.action, Box) and not all(
            action_space.contains(self.spec.action.decode(np.full((1, self.spec.action.size), end))[0, ...])
            for end in (-1, 1)
        )

    def observations(self, observations: Sequence[Any], steps: _Steps) -> Tree:
        """Stack the observations of several copies into new arrays, in our units."""
        return self._stack(self._parts, observations, steps, "observation")

    def batch(self, observations: Any, steps: _Steps) -> Tree:
        """Convert a batched simulator's observations to tensors on its device. They may share memory with its own."""
        return self._batch(self._parts, observations, steps, "observation")

    def rewards(self, rewards: Any, steps: _Steps) -> np.ndarray:
        array = as_array(self.name, "reward", rewards, (len(steps),)).astype(np.float64)
        self._require_finite("reward", array, steps)
        return array

    def actions(self, actions: np.ndarray) -> np.ndarray:
        """Return a batch of our actions in the environment's units. Its `action_space` contains each row."""
        space, ours = self._action_space, self.spec.action
        if isinstance(ours, Discrete):
            for action in actions.tolist():
                if not (0 <= action < ours.size and action % 1 == 0):
                    raise ValueError(f"The policy gave the actions {actions} for a choice of {ours}.")
            return (ours.decode(actions) if ours.start else actions).astype(space.dtype)
        if not _is_finite(actions):  # the environment would pass it on, and get the blame
            raise DivergedError("The policy gave an action that is not finite, so its weights have diverged.")
        decoded = ours.decode(actions)
        return decoded.astype(space.dtype).clip(space.low, space.high) if self._needs_cast else decoded

    def _stack(self, part: Tree, values: Sequence[Any], steps: _Steps, path: str) -> Tree:
        if isinstance(part, dict):
            for value in values:
                self._require_keys(part, value, path)
            return {
                key: self._stack(inner, [value[key] for value in values], steps, f"{path}/{key}")
                for key, inner in part.items()
            }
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
            self._require_keys(part, values, path)
            return {key: self._batch(inner, values[key], steps, f"{path}/{key}") for key, inner in part.items()}
        shape, device = (len(steps), *part.space.shape), values.device if isinstance(values, Tensor) else None
        if device is not None and not values.is_cpu and _fits(values.shape, shape):
            tensor = values.detach().reshape(shape)
            if _is_in_space(part, tensor):
                if isinstance(part.space, Discrete):
                    return tensor.long() - part.space.start
                return tensor.to(getattr(torch, part.space.dtype))
        array = self._encode(part, as_array(self.name, f"batch of {path}", values, shape), steps)
        return torch.from_numpy(np.require(array, requirements=["C", "W"]))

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

    def _require_keys(self, part: dict[str, Any], value: Any, path: str) -> None:
        if not (isinstance(value, Mapping) and all(key in value for key in part)):
            came = f"the keys {list(value)}" if isinstance(value, Mapping) else describe(value)
            raise UserError(
                f"{self.name} returned {came} as its {path}, where its observation_space declares a dict with the "
                f"keys {list(part)}.\nCorrect the observation or the space."
            )

    def _require_finite(self, path: str, array: np.ndarray, steps: _Steps) -> None:
        """A non-finite value would spoil a result, or be saved in a replay and break every resume of the run."""
        if not _is_finite(array):
            row = next(row for row in range(len(array)) if not _is_finite(array[row : row + 1]))
            raise UserError(
                f"{self.name} returned a non-finite {path} at step {steps[row]} of an episode. Values beyond "
                "float32's ±3.4e38 count as infinite.\n"
                "No checkpoint or result holds it. Fix the environment, then run the same command again."
            )


def as_array(name: str, role: str, value: Any, shape: tuple[int, ...]) -> np.ndarray:
    """Return `value` as an array of real numbers of this shape. The environment `name` returned it as its `role`."""
    array = _numbers(value)
    if array is None or not _fits(array.shape, shape):
        came = describe(value) if array is None else f"an array of shape {list(array.shape)}"
        wanted = f"numbers of shape {list(shape)}" if shape else "one number"
        source = "its observation_space declares" if "observation" in role else "it must be"
        fix = "Correct the observation or the space." if "observation" in role else "Correct its step()."
        raise UserError(f"{name} returned {came} as its {role}, where {source} {wanted}.\n{fix}")
    return array.reshape(shape)


def as_flags(name: str, role: str, value: Any, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Return `terminated` or `truncated` as a new array of booleans. The numbers 0 and 1 count as such."""
    array = _numbers(value)
    if array is None or not _fits(array.shape, shape) or (array.dtype != bool and (array != (array != 0)).any()):
        each = f" for each of its {shape[0]} copies" if shape else ""
        raise UserError(
            f"{name} returned {describe(value)} as {role}, which must be True or False{each}.\nCorrect its step()."
        )
    return array.astype(bool).reshape(shape)


def describe(value: Any) -> str:
    if isinstance(value, np.ndarray | Tensor) and value.ndim and len(value.reshape(-1)) > 4:
        return f"an array of shape {list(value.shape)} and type {value.dtype}"
    return reprlib.repr(value)


def _numbers(value: Any) -> np.ndarray | None:
    """Return None unless `value` is a number, or an array, tensor or regular list of numbers."""
    if isinstance(value, Tensor):
        value = on_host(value).numpy()
    elif isinstance(value, list | tuple) and value:
        items = [_numbers(item) for item in value]
        arrays = [item.squeeze() for item in items if item is not None]  # as in [position, np.array([speed])]
        return np.array(arrays) if len(arrays) == len(items) and len({each.shape for each in arrays}) == 1 else None
    try:
        array = np.asarray(value)
    except (ValueError, TypeError):
        return None
    if array.dtype == object and all(isinstance(item, Real | np.bool_) for item in array.flat):
        return array.astype(np.float64)
    return array if array.dtype.kind in "fiub" else None


def _fits(shape: Sequence[int], wanted: Sequence[int]) -> bool:
    return shape == wanted or [size for size in shape if size != 1] == [size for size in wanted if size != 1]


def _is_finite(array: np.ndarray) -> bool:
    """A value must also be finite in float32, because that is how it is stored."""
    if array.dtype.kind != "f":
        return True
    return np.count_nonzero(np.abs(array) <= LARGEST if array.itemsize > 4 else np.isfinite(array)) == array.size


def _is_any_byte(part: _Part, is_uint8: bool) -> bool:
    """Whether the type alone keeps the values within the space, as it does for the usual image."""
    return is_uint8 and isinstance(part.high, int) and (part.low, part.high) == (0, 255)


def _is_in_space(part: _Part, tensor: Tensor) -> bool:
    """Check a tensor on its own device."""
    if tensor.is_complex():
        return False
    if part.low is None:
        return bool(tensor.float().isfinite().all())
    if _is_any_byte(part, tensor.dtype == torch.uint8):
        return True
    low, high = (torch.tensor(bound, dtype=torch.int64, device=tensor.device) for bound in (part.low, part.high))
    return bool(((tensor >= low) & (tensor <= high) & (tensor.long() == tensor)).all())


def _parts(declared: Any, ours: Tree, path: str) -> Tree:
    if isinstance(ours, dict):
        return {key: _parts(declared[key], inner, f"{path}/{key}") for key, inner in ours.items()}
    if isinstance(ours, Discrete):
        return _Part(path, ours, ours.start, ours.start + ours.size - 1)
    if ours.dtype != "uint8":
        return _Part(path, ours, None, None)
    is_uniform = declared.low.min() == declared.low.max() and declared.high.min() == declared.high.max()
    return _Part(path, ours, *(int(bound.max()) if is_uniform else bound for bound in (declared.low, declared.high)))


def _observation_space(space: Any, name: str) -> Tree:
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return {key: _observation_space(part, name) for key, part in sorted(space.items())}
    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    require(
        isinstance(space, spaces.Box),
        f"{name} observes a {type(space).__name__} space, and voltrl takes Box, Discrete and Dict.\n"
        "Register the environment wrapped in gymnasium.wrappers.FlattenObservation.",
    )
    return Box(tuple(map(int, space.shape)), "uint8" if space.dtype == np.uint8 else "float32")


def _action_space(space: Any, name: str) -> Box | Discrete:
    from gymnasium import spaces

    if isinstance(space, spaces.Discrete):
        return Discrete(int(space.n), int(space.start))
    require(
        isinstance(space, spaces.Box) and space.is_bounded() and np.issubdtype(space.dtype, np.floating),
        f"{name} acts in {space}, and voltrl takes Discrete or a float Box with finite bounds.\n"
        "Register the environment wrapped in gymnasium.wrappers.TransformAction.",
    )
    low, high = (tuple(bound.ravel().tolist()) for bound in (space.low, space.high))
    return Box(tuple(map(int, space.shape)), low=low, high=high)


def one_observation(checks: Checks, observation: Any, step: int) -> Tree:
    """Convert a single observation, for a wrapper of ours that goes on to change it."""
    return map_tree(lambda array: array[0, ...], checks.observations([observation], [step]))
