"""These wrappers add action repeat, pixels, an image size and a frame stack to any Gymnasium environment."""

import warnings
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

import gymnasium
import numpy as np

from voltrl.core.spaces import SMALLEST_SIDE, Box, Discrete, MultiDiscrete, Space, Text
from voltrl.core.spec import MASK
from voltrl.envs.checks import Checks, one_observation
from voltrl.envs.masks import joined, without_mask_key
from voltrl.envs.rendering import draw
from voltrl.envs.spaces import bounds_of, observation_space, parts_of
from voltrl.envs.state.layers import layers_of
from voltrl.system.console import say_once
from voltrl.system.tree import Tree, leaves, map_tree


class ActionRepeat(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Holds each action for `count` steps or until the episode ends, and sums their rewards.

    The info's `skipped_repeats` says how many of those steps were skipped.
    """

    may_repeat: Callable[[Any, Any, dict[str, Any]], bool] | None = None
    """In a task with masks, this takes a step's action, observation and info, and says if the action is allowed."""

    def __init__(self, env: gymnasium.Env, count: int) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, count=count)
        super().__init__(env)
        self.count = count

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        total = 0.0
        for left in reversed(range(self.count)):
            observation, reward, terminated, truncated, info = self.env.step(action)
            total += float(reward)
            if terminated or truncated or (left and self.may_repeat and not self.may_repeat(action, observation, info)):
                info = {**info, "skipped_repeats": left}
                break
        return observation, total, terminated, truncated, info


class Pixels(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Observes the last `stack` images, oldest first, as `[3 × stack, size, size]` uint8. A reset repeats its image.

    With `with_state`, the observation is a dict of those `pixels` and the environment's own `state`.
    """

    def __init__(self, env: gymnasium.Env, size: int, stack: int, with_state: bool = False) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, size=size, stack=stack, with_state=with_state)
        super().__init__(env)
        self.size, self.stack, self.with_state = size, stack, with_state
        pixels = gymnasium.spaces.Box(0, 255, (3 * stack, size, size), np.uint8)
        both = gymnasium.spaces.Dict(pixels=pixels, state=env.observation_space)
        self.observation_space = both if with_state else pixels
        self._frames: deque[np.ndarray] = deque(maxlen=stack)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        state, info = self.env.reset(seed=seed, options=options)
        return self._observe(state, self.stack), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        state, reward, terminated, truncated, info = self.env.step(action)
        return self._observe(state, 1), reward, terminated, truncated, info

    def _observe(self, state: Any, copies: int) -> Any:
        self._frames.extend([draw(self.env, self.size).transpose(2, 0, 1)] * copies)
        pixels = np.concatenate(self._frames)
        return {"pixels": pixels, "state": state} if self.with_state else pixels


class MaskAside(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Keeps an observation's action mask from the wrappers that change observations, until `MaskBack` returns it."""

    def __init__(self, env: gymnasium.Env) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self.observation_space, self.mask = without_mask_key(env.observation_space), None

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        return self._others(observation), info

    def step(self, action: Any) -> Any:
        observation, *results = self.env.step(action)
        return self._others(observation), *results

    def _others(self, observation: Any) -> Any:
        self.mask = observation.get(MASK) if isinstance(observation, Mapping) else None
        return observation if self.mask is None else {key: part for key, part in observation.items() if key != MASK}


class MaskBack(gymnasium.ObservationWrapper, gymnasium.utils.RecordConstructorArgs):
    def __init__(self, env: gymnasium.Env) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self)
        super().__init__(env)
        self._aside = next(layer for layer in layers_of(env) if isinstance(layer, MaskAside))
        declared: Any = self._aside.env.observation_space
        self.observation_space = _as_space(joined(_as_tree(env.observation_space), declared[MASK]))

    def observation(self, observation: Any) -> Any:
        return joined(observation, self._aside.mask)


class _ChangesObservations(gymnasium.Wrapper, gymnasium.utils.RecordConstructorArgs):
    """Checks each observation of the environment `name`, and then hands it to `_changed` in our units."""

    def __init__(self, env: gymnasium.Env, name: str) -> None:
        super().__init__(env)
        self._checks, self._steps = Checks(name, env.observation_space, env.action_space), 0
        self._spaces, self._declared = self._checks.spec.observation, _as_tree(env.observation_space, tuples=True)
        for path, space in leaves(self._spaces, "observation"):
            if space.image_shape and space.has_channels_last and space.shape[-1] >= SMALLEST_SIDE:
                say_once(
                    f"Warning: env.frame_stack and env.image_size take the last two axes of {name}'s {path} {space} "
                    "for its height and width. If the last one has its channels, move them first in a wrapper."
                )

    def reset(self, **arguments: Any) -> tuple[Any, dict[str, Any]]:
        observation, info = self.env.reset(**arguments)
        self._steps = 0
        return self._changed(one_observation(self._checks, observation, self._steps)), info

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        self._steps += 1
        changed = self._changed(one_observation(self._checks, observation, self._steps))
        return changed, reward, terminated, truncated, info

    def _changed(self, observation: Tree) -> Tree:
        raise NotImplementedError


class FrameStack(_ChangesObservations):
    """Observes the last `count` observations, oldest first, joined along their first axis. A reset repeats its own.

    An image has its channels moved to that axis first, and a discrete value becomes a one-hot vector. Text is not
    stacked.
    """

    joins_frames = True
    """This tells `state/statistics.py` to repeat a normaliser's statistics `count` times."""

    def __init__(self, env: gymnasium.Env, count: int, name: str) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, count=count, name=name)
        super().__init__(env, name)
        self.count = count
        self._frames: deque[Tree] = deque(maxlen=count)

        def stacked(ours: Space, declared: Any) -> gymnasium.Space:
            if isinstance(ours, Text):
                return declared
            if not isinstance(ours, Box):
                return gymnasium.spaces.Box(0, 1, (count * ours.size,), np.float32)
            low, high = (np.concatenate([_frame(ours, end)] * count) for end in bounds_of(declared))
            return gymnasium.spaces.Box(low, high, dtype=np.uint8 if ours.dtype == "uint8" else np.float32)

        with warnings.catch_warnings(action="ignore"):  # float64 bounds lose precision, or overflow to infinity
            self.observation_space = _as_space(map_tree(stacked, self._spaces, self._declared))

    def _changed(self, observation: Tree) -> Tree:
        copies = 1 if self._steps else self.count
        self._frames.extend([map_tree(_frame, self._spaces, observation)] * copies)
        return map_tree(
            lambda *frames: frames[-1] if isinstance(frames[0], str) else np.concatenate(frames), *self._frames
        )


class ResizeImages(_ChangesObservations):
    """Stretches each image in the observation to `size` × `size`. Its other axes and its type stay as they are."""

    def __init__(self, env: gymnasium.Env, size: int, name: str) -> None:
        gymnasium.utils.RecordConstructorArgs.__init__(self, size=size, name=name)
        super().__init__(env, name)
        self.size = size

        def sized(ours: Space, declared: Any) -> gymnasium.Space:
            if (axis := _height_axis(ours)) is None:
                return declared
            shape = (*ours.shape[:axis], size, size, *ours.shape[axis + 2 :])
            low, high = bounds_of(declared)
            return gymnasium.spaces.Box(float(low.min()), float(high.max()), shape, np.dtype(ours.dtype).type)

        self.observation_space = _as_space(map_tree(sized, self._spaces, self._declared))

    def _changed(self, observation: Tree) -> Tree:
        return map_tree(self._resized, self._spaces, observation)

    def _resized(self, space: Space, array: np.ndarray) -> Any:
        from PIL import Image

        if (axis := _height_axis(space)) is None:
            return str(space.decode(array)) if isinstance(space, Text) else space.decode(array)
        planes = np.moveaxis(array, (axis, axis + 1), (-2, -1))
        small = [
            np.asarray(Image.fromarray(plane).resize((self.size, self.size), Image.Resampling.BILINEAR))
            for plane in planes.reshape(-1, *planes.shape[-2:])
        ]
        return np.moveaxis(np.reshape(small, (*planes.shape[:-2], self.size, self.size)), (-2, -1), (axis, axis + 1))


def with_image_size(env: gymnasium.Env, size: int, name: str) -> gymnasium.Env:
    if any(_height_axis(space) is not None for _, space in leaves(observation_space(env.observation_space, name))):
        return ResizeImages(env, size, name)
    say_once(
        f"Warning: env.image_size={size} has no effect, because {name} observes no image of at least {SMALLEST_SIDE} "
        "pixels a side. To observe rendered images, set env.obs=pixels."
    )
    return env


def _height_axis(space: Space) -> int | None:
    """Return None unless the shape is an image's. Its channels may come first or last, or it may have none.

    This looks only at the shape, unlike `Box.kind`, because the shapes in stored runs depend on it.
    """
    shape = space.shape if isinstance(space, Box) else ()
    axis = len(shape) - (3 if shape and shape[-1] < SMALLEST_SIDE else 2)
    return axis if axis >= 0 and min(shape[axis : axis + 2]) >= SMALLEST_SIDE else None


def _frame(space: Space, value: np.ndarray) -> Any:
    if isinstance(space, Text):
        return str(space.decode(value))
    if isinstance(space, Discrete | MultiDiscrete):
        flags = [np.arange(count) == chosen for count, chosen in zip(space.choices, value.flat, strict=True)]
        return np.concatenate(flags, dtype=np.float32)
    if (axis := _height_axis(space)) is None:
        return np.atleast_1d(value)
    return np.moveaxis(value, (axis, axis + 1), (-2, -1)).reshape(-1, *space.shape[axis : axis + 2])


def _as_tree(space: gymnasium.Space, *, tuples: bool = False) -> Tree:
    """Turn each `Dict` into a dict, and with `tuples` also each `Tuple`."""
    if isinstance(space, gymnasium.spaces.Dict) or (tuples and isinstance(space, gymnasium.spaces.Tuple)):
        return {key: _as_tree(part, tuples=tuples) for key, part in parts_of(space).items()}
    return space


def _as_space(tree: Tree) -> gymnasium.Space:
    return (
        gymnasium.spaces.Dict({key: _as_space(part) for key, part in tree.items()}) if isinstance(tree, dict) else tree
    )
