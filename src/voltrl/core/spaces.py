"""These spaces each describe one array of an observation or an action.

Every space has a `shape`, and converts a batch from the environment's units to ours with `encode`, and back with
`decode`. As part of an observation, it has a `kind`, and `features` gives its `feature_size` floats. As an action, it
has `continuous` values in [−1, 1] and `choices`, which holds the number of options of each discrete value.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from voltrl.errors import require

Array = TypeVar("Array", np.ndarray, Tensor)
Limits: TypeAlias = tuple[tuple[float, ...], tuple[float, ...]]

SMALLEST_SIDE = 16
"""An array with a shorter side is not guessed to be an image."""
_BYTES: Limits = ((0.0,), (255.0,))


@dataclass(frozen=True)
class Box:
    """An array. Observations are float32 or uint8. Actions also have bounds, flattened, in the environment's units.

    An action value with an infinite bound is not scaled, so our units are the environment's.

    The last three fields say how an observation is read. They do not count when two boxes are compared.

    Attributes:
        limits: The declared lowest and highest values, either one of each, or one for each element. Bytes and images
            are scaled from them to [0, 1]. Without limits, bytes span 0 to 255, and floats are left as they are.
        read_as: None leaves the `kind` to a guess.
        channels_last: Whether an image's last axis holds its channels. None leaves that to a guess.
    """

    shape: tuple[int, ...]
    dtype: str = "float32"
    low: tuple[float, ...] = ()
    high: tuple[float, ...] = ()
    limits: Limits | None = field(default=None, compare=False)
    read_as: Literal["vector", "category", "image"] | None = field(default=None, compare=False)
    channels_last: bool | None = field(default=None, compare=False)

    choices = ()

    def __post_init__(self) -> None:
        if self.limits is not None and len(self.limits[0]) > 1:
            self._lows_and_spans  # noqa: B018  a traced step must find real tensors here

    @classmethod
    def unit(cls, size: int) -> Box:
        """Return a box of `size` action values in [−1, 1]."""
        return cls((size,), low=(-1.0,) * size, high=(1.0,) * size)

    @classmethod
    def observed(cls, shape: tuple[int, ...], dtype: Any, low: Any, high: Any) -> Box:
        """Return the box for an observation of any number type, whose declared bounds may be infinite."""
        box = cls(tuple(map(int, shape)), "uint8" if np.dtype(dtype) == np.uint8 else "float32")
        ends = [np.broadcast_to(np.asarray(end, np.float64), shape).ravel() for end in (low, high)]
        if not box.size or not all((np.abs(end) < 1e30).all() for end in ends):
            return box
        if box.dtype != "uint8" or all(end.min() == end.max() for end in ends):
            return replace(box, limits=((float(ends[0].min()),), (float(ends[1].max()),)))
        return replace(box, limits=(tuple(ends[0].tolist()), tuple(ends[1].tolist())))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def continuous(self) -> int:
        return self.size

    @property
    def is_unbounded(self) -> bool:
        """Whether this is an action with an infinite bound."""
        return math.inf in self.high or -math.inf in self.low

    @cached_property
    def scaling(self) -> np.ndarray:
        """Return `[4, size]`: an action's scale and centre, and the lowest and highest float32 within its bounds."""
        low, high = np.array(self.low, np.float64), np.array(self.high, np.float64)
        start, end = np.where(np.isfinite(high - low), [low, high], [[-1.0], [1.0]])
        lowest, highest = low.astype(np.float32), high.astype(np.float32)
        lowest = np.where(lowest < low, np.nextafter(lowest, np.float32(np.inf)), lowest)
        highest = np.where(highest > high, np.nextafter(highest, np.float32(-np.inf)), highest)
        return np.stack([(end - start) / 2, (end + start) / 2, lowest, highest])

    @cached_property
    def kind(self) -> str:
        """The guess is an image if there are two sides of at least 16.

        Floats with only two axes are often a history of vectors, so they must also be square, or span 0 to 1 or 255.
        """
        if self.read_as is not None:
            return self.read_as
        if len(self.shape) < 2 or min(self._layout[1:]) < SMALLEST_SIDE:
            return "vector"
        is_plain = self.dtype != "uint8" and len(self.shape) == 2 and self.shape[0] != self.shape[1]
        return "vector" if is_plain and self.limits not in (_BYTES, ((0.0,), (1.0,))) else "image"

    @cached_property
    def has_channels_last(self) -> bool:
        if self.channels_last is not None or len(self.shape) < 3:
            return bool(self.channels_last)
        first, second, last = self.shape[-3:]
        return second != last and (first == second or last < min(first, second))

    @property
    def image_shape(self) -> tuple[int, int, int] | None:
        """Return (channels, height, width) if this is an image. Stacked frames count as further channels."""
        return self._layout if self.kind == "image" else None

    @property
    def scaled_from(self) -> Limits | None:
        """Return the values that are read as 0 and 1, or None if this array is not scaled."""
        if self.dtype == "uint8":
            return self.limits or _BYTES
        return self.limits if self.kind == "image" else None

    @property
    def feature_size(self) -> int:
        return self.size * (self._classes if self.kind == "category" else 1)

    def channels_first(self, images: Tensor) -> Tensor:
        """Return the images with the shape `[..., *image_shape]`."""
        if len(self.shape) == 2:
            return images.unsqueeze(-3)
        return (images.movedim(-1, -3) if self.has_channels_last else images).flatten(-len(self.shape), -3)

    def pixels(self, images: Tensor) -> Tensor:
        """Return `[..., *image_shape]`, as floats in [0, 1]. Bytes that span 0 to 255 stay bytes, which are smaller."""
        is_usual = self.dtype == "uint8" and self.scaled_from == _BYTES
        return self.channels_first(images if is_usual else self._scaled(images))

    def features(self, values: Tensor) -> Tensor:
        if self.kind == "category":
            assert self.limits is not None
            classes = (values.long() - int(min(self.limits[0]))).clamp(0, self._classes - 1)
            return one_hot(classes, self._classes).float().flatten(-len(self.shape) - 1)
        values = self._scaled(values)
        if len(self.shape) == 1:
            return values
        return values.reshape(*values.shape[: values.ndim - len(self.shape)], self.size)

    def as_vector(self, action: Tensor) -> Tensor:
        return action.clone() if self.is_unbounded else action.clamp(-1, 1)

    def encode(self, values: Any) -> np.ndarray:
        """Convert from the environment's units to ours. Bounded values become flat vectors in [−1, 1]."""
        if not self.low:
            return np.asarray(values, dtype=self.dtype)
        scale, center = self.scaling[:2]
        return ((np.reshape(values, (-1, self.size)) - center) / np.where(scale > 0, scale, 1)).astype(np.float32)

    def decode(self, values: Array) -> Array:
        """Convert to the environment's units. Bounded values are clipped, and go from `[N, size]` to `[N, *shape]`."""
        if not self.low:
            return values
        if isinstance(values, Tensor):  # an exported policy does this in its own graph
            scale, center, low, high = map(values.new_tensor, self.scaling.tolist())
            return (values * scale + center).clamp(low, high).reshape(-1, *self.shape)
        scale, center, low, high = self.scaling
        return np.minimum(np.maximum(values * scale + center, low), high).astype(np.float32).reshape(-1, *self.shape)

    def _scaled(self, values: Tensor) -> Tensor:
        if (limits := self.scaled_from) is None:
            return values
        if limits == _BYTES:
            return values / 255
        if len(limits[0]) == 1:
            return (values.float() - limits[0][0]) / (limits[1][0] - limits[0][0] or 1.0)
        low, span = (each.to(values.device) for each in self._lows_and_spans)
        return (values - low) / span

    @cached_property
    def _lows_and_spans(self) -> tuple[Tensor, Tensor]:
        low, high = torch.tensor(self.limits, dtype=torch.float32, device="cpu").view(2, *self.shape)
        return low, (high - low).masked_fill(high == low, 1)

    @cached_property
    def _layout(self) -> tuple[int, int, int]:
        height, width = self.shape[-3:-1] if self.has_channels_last else self.shape[-2:]
        return self.size // max(1, height * width), height, width

    @property
    def _classes(self) -> int:
        assert self.limits is not None
        return int(max(self.limits[1]) - min(self.limits[0])) + 1

    def __str__(self) -> str:
        return str(list(self.shape))


@dataclass(frozen=True)
class Discrete:
    """One of `size` choices. The environment numbers them from `start`; we number them from 0."""

    size: int
    start: int = 0

    shape, dtype, kind, image_shape, continuous = (), "int64", "category", None, 0

    @property
    def choices(self) -> tuple[int, ...]:
        return (self.size,)

    @property
    def feature_size(self) -> int:
        return self.size

    def features(self, values: Tensor) -> Tensor:
        return one_hot(values, self.size).float()

    as_vector = features

    def encode(self, values: Any) -> np.ndarray:
        return np.asarray(np.asarray(values, dtype=np.int64) - self.start)

    def decode(self, values: Array) -> Array:
        return values + self.start

    def __str__(self) -> str:
        return f"one of {self.size}"


@dataclass(frozen=True)
class MultiDiscrete:
    """An array of choices. `choices` and `starts` are flat, and say for each element what they say in `Discrete`."""

    shape: tuple[int, ...]
    choices: tuple[int, ...]
    starts: tuple[int, ...]

    dtype, kind, image_shape, continuous = "int64", "category", None, 0

    @property
    def size(self) -> int:
        return sum(self.choices)

    @property
    def feature_size(self) -> int:
        return self.size

    def features(self, values: Tensor) -> Tensor:
        """Return a one-hot vector for each element."""
        return one_hots(values.reshape(*values.shape[: values.ndim - len(self.shape)], -1), self.choices)

    def encode(self, values: Any) -> np.ndarray:
        return np.asarray(np.asarray(values, dtype=np.int64) - np.reshape(self.starts, self.shape))

    def decode(self, values: Array) -> Array:
        starts = np.reshape(self.starts, self.shape)
        return values + (values.new_tensor(starts.tolist()) if isinstance(values, Tensor) else starts)

    def __str__(self) -> str:
        if len(set(self.choices)) == 1:
            return f"{len(self.choices)} × one of {self.choices[0]}"
        return f"one of each of {list(self.choices)}"


@dataclass(frozen=True)
class Text:
    """A string, such as an instruction. We hold it as UTF-8, padded with zeros to `length` bytes."""

    length: int = field(default=256, compare=False)

    dtype, kind, image_shape, feature_size = "uint8", "text", None, 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.length,)

    def encode(self, values: Any) -> np.ndarray:
        """Convert a string, or an array or list of strings."""
        strings = np.asarray(values)
        if strings.dtype.kind not in "UST" and not all(isinstance(each, str) for each in strings.flat):
            raise TypeError(f"text is a string, not {strings.dtype}")
        encoded = strings if strings.dtype.kind == "S" else np.asarray(np.strings.encode(strings.astype(str)))
        longest = int(np.strings.str_len(encoded).max(initial=0))
        require(longest <= self.length, f"A text has {longest:,} bytes, and at most {self.length:,} fit. Shorten it.")
        return encoded.astype(f"S{self.length}").reshape(-1).view(np.uint8).reshape(*strings.shape, self.length)

    def decode(self, values: np.ndarray) -> np.ndarray:
        """Return an array of strings."""
        return np.strings.decode(np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0])

    def __str__(self) -> str:
        return "text"


@dataclass(frozen=True)
class Mask:
    """Says which actions are allowed: a flag for each option of each discrete value, in the order of the `choices`.

    It is the `action_mask` entry of an observation. It limits the policy, and is not an input of the networks.
    """

    size: int

    dtype, kind, image_shape, feature_size = "bool", "mask", None, 0

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.size,)

    def encode(self, values: Any) -> np.ndarray:
        """A mask may be nested as the actions are, as in Gymnasium's `sample`. A continuous part's is None."""
        if isinstance(values, Mapping):
            values = tuple(values[key] for key in sorted(values))
        if isinstance(values, tuple) and not all(map(np.isscalar, values)):
            values = np.concatenate([np.atleast_1d(self.encode(part)) for part in values if part is not None], -1)
        return np.asarray(values) != 0

    def decode(self, values: Array) -> Array:
        return values

    def __str__(self) -> str:
        return f"[{self.size}]"


Space: TypeAlias = Box | Discrete | MultiDiscrete | Text | Mask


def one_hots(values: Tensor, choices: tuple[int, ...]) -> Tensor:
    """Map whole numbers `[..., len(choices)]` to their one-hot vectors, joined: `[..., sum(choices)]`."""
    if len(set(choices)) == 1:
        return one_hot(values.long(), choices[0]).float().flatten(-2)
    columns = zip(values.long().unbind(-1), choices, strict=True)
    return torch.cat([one_hot(column, count) for column, count in columns], -1).float()
