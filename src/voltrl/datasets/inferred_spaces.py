"""This module works out the spaces of data that has no environment. It returns a note for each guess."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from voltrl.core.composite import Action, Composite
from voltrl.core.spaces import Box, Discrete, Mask, MultiDiscrete, Space, Text
from voltrl.core.spec import MASK, Spec
from voltrl.datasets.episodes import Episodes, chunks
from voltrl.datasets.multitask import infer_tasks
from voltrl.datasets.settings import Reading
from voltrl.errors import require
from voltrl.system.tree import leaves, map_tree

MOST_CHOICES = 1 << 16
FEW_CHOICES = 32
"""Integers within so small a range are guessed to be choices, even if most of them never occur."""


def infer_spec(episodes: Episodes, reading: Reading, held_out: Episodes | None = None) -> tuple[Spec, list[str]]:
    """Keep what the dataset declares, and take the rest from its values.

    No scale depends on the `held_out` episodes. Their actions only count among the choices.
    """
    notes: list[str] = []
    declared = episodes.spec
    length, terminates = int(episodes.lengths.max()), bool(episodes.terminated.any())
    if declared is not None and declared.tasks:
        require_action_settings(declared.action, reading, "the dataset declares")
        return declared, notes
    if declared is None:
        action = _action(episodes, reading, notes, held_out)
        spec = Spec(_observation(episodes, action, notes), action, (), length, terminates)
    elif isinstance(declared.action, Box) and (not declared.action.low or declared.action.is_unbounded):
        spec = replace(declared, action=_action(episodes, reading, notes, held_out))
    else:
        require_action_settings(declared.action, reading, "the dataset declares")
        spec = declared
    if spec.episode_length is None:
        spec = replace(spec, episode_length=length, terminates=terminates)
    paths = iter(spec.parts)
    scaled = map_tree(lambda space: _with_limits(episodes, next(paths), space, notes), spec.observation)
    spec = replace(spec, observation=scaled)
    return spec if declared is not None or episodes.tasks is None else infer_tasks(episodes, spec), notes


def require_action_settings(action: Action, reading: Reading, whose: str) -> None:
    """Refuse a `data.actions` or `data.action_bounds` that contradicts a known space."""
    kind, known = reading.actions, f"{action}, continuous" if isinstance(action, Box) else action
    require(
        reading.action_bounds is None
        or (isinstance(action, Box) and np.allclose(reading.bounds(action.size) or (), (action.low, action.high))),
        f"data.action_bounds contradicts the actions that {whose}. Leave it out. It is for data with unknown bounds.",
    )
    require(
        kind is None or not (action.continuous if kind == "discrete" else action.choices),
        f"data.actions={kind} contradicts the actions that {whose}: {known}.\n"
        "Leave it out. It is for data whose action space is unknown.",
    )


def _observation(episodes: Episodes, action: Action, notes: list[str]) -> Any:
    def space_of(path: str, array: np.ndarray) -> Space:
        if path in episodes.texts:
            return Text(max(Text().length, *(len(text.encode()) for text in episodes.texts[path])))
        if path == MASK and array.shape[1:] == (sum(action.choices),):
            notes.append(f"The observation {MASK} is read as the actions that are allowed.")
            return Mask(array.shape[1])
        return Box(array.shape[1:], "uint8" if array.dtype == np.uint8 else "float32")

    spaces = (space_of(path, array) for path, array in leaves(episodes.observations))
    return map_tree(lambda _: next(spaces), episodes.observations)


def _with_limits(episodes: Episodes, path: str, space: Space, notes: list[str]) -> Space:
    """Bytes that are no image, and images of floats beyond ±1, have no usual range. So the data's range is used."""
    if not isinstance(space, Box) or space.limits or not space.size:
        return space
    is_bytes, array = space.dtype == "uint8", dict(leaves(episodes.observations)).get(path)
    if array is None or is_bytes == (space.kind == "image"):
        return space

    def produce() -> Iterator[dict[str, np.ndarray]]:
        return ({"ends": np.array([rows.min(), rows.max()], np.float64)} for rows in chunks(array))

    ends = episodes.store.after(f"part {path}").keep("range", produce)["ends"]
    low, high = float(ends.min()), float(ends.max())
    if (low, high) == (0, 255) if is_bytes else -1 <= low <= high <= 1:
        return space
    name = f"The observation {path}".strip()
    notes.append(f"{name} has no declared bounds, so it is scaled by the data's range, {low:g} to {high:g}.")
    return replace(space, limits=((low,), (high,)))


def _action(episodes: Episodes, reading: Reading, notes: list[str], held_out: Episodes | None) -> Action:
    """Choices count from 0, or from the lowest value."""
    low, high = (extreme.reshape(-1).astype(np.float64) for extreme in episodes.extremes("actions"))
    kind = reading.actions
    if kind == "continuous" or reading.action_bounds is not None:
        return _amounts(episodes, reading, low, high, notes)
    if (low % 1).any() or (high % 1).any() or not _are_whole(episodes):
        require(kind is None, "data.actions=discrete needs whole numbers, and these actions have fractions. Remove it.")
        return _amounts(episodes, reading, low, high, notes)
    ends = np.stack([low, high, *(end.reshape(-1) for end in (held_out.extremes("actions") if held_out else ()))])
    starts = tuple(int(value) for value in np.minimum(ends.min(0), 0))
    counts = tuple(int(value) + 1 - start for value, start in zip(ends.max(0), starts, strict=True))
    if len(counts) == 1 and (width := _mask_width(episodes)) > counts[0]:
        counts = (width,)
    if kind is None:
        span = f"The actions are whole numbers from {low.min():g} to {high.max():g}"
        if len(counts) > 1 or not _look_like_choices(episodes, starts[0], counts[0]):
            notes.append(f"{span}, and are read as amounts. data.actions=discrete reads them as choices.")
            return _amounts(episodes, reading, low, high, notes)
        notes.append(f"{span}, and are read as one of {counts[0]:,} choices. data.actions=continuous reads amounts.")
    require(
        max(counts) <= MOST_CHOICES,
        f"data.actions=discrete would give {max(counts):,} choices, and the limit is {MOST_CHOICES:,}.\n"
        "Number the choices from 0, or set data.actions=continuous.",
    )
    if len(counts) == 1:
        return Discrete(counts[0], starts[0])
    return Composite(MultiDiscrete((len(counts),), counts, starts))


def _amounts(episodes: Episodes, reading: Reading, low: np.ndarray, high: np.ndarray, notes: list[str]) -> Box:
    """Unless the bounds are known, each action value is scaled by its own range in the data, from `low` to `high`."""
    if (bounds := reading.bounds(len(low))) is not None:
        low, high = bounds
    elif reading.action_units == "normalized":
        low, high = -np.ones_like(low), np.ones_like(high)
    else:
        if episodes.tasks is not None:  # a task's padding must stay 0
            high = np.maximum(-low, high)
            low = -high
        fills_unit = (low >= -1) & (high <= 1) & (high - low > 1.8)  # so the policy fits a simulator's usual bounds
        low, high = np.where(fills_unit, -1, low), np.where(fills_unit, 1, high)
        lows, highs = (",".join(f"{value:.6g}" for value in end) for end in (low, high))
        notes.append(
            f"The actions have no declared bounds, so each is scaled by its range in the data, [[{lows}],[{highs}]]. "
            "The policy stays within it. data.action_bounds=[LOW,HIGH] gives other bounds."
        )
    return Box(episodes.actions.shape[1:] or (1,), "float32", tuple(low.tolist()), tuple(high.tolist()))


def _are_whole(episodes: Episodes) -> bool:
    def produce() -> Iterator[dict[str, np.ndarray]]:
        yield {"whole": np.array([not any((rows % 1).any() for rows in chunks(episodes.actions))])}

    return episodes.actions.dtype.kind != "f" or bool(episodes.store.keep("whole-actions", produce)["whole"][0])


def _look_like_choices(episodes: Episodes, start: int, count: int) -> bool:
    """Choices use at least half of the numbers in their range. Floats must also vary, and not be negative."""
    is_float = episodes.actions.dtype.kind == "f"
    if count == _mask_width(episodes) or (count <= FEW_CHOICES and not is_float):
        return True
    if count > MOST_CHOICES or (is_float and (start < 0 or episodes.tasks is not None)):
        return False
    seen = episodes.store.keep("used-actions", lambda: ({"used": np.unique(r)} for r in chunks(episodes.actions)))
    return len(np.unique(seen["used"])) >= max(2, count / 2)


def _mask_width(episodes: Episodes) -> int:
    masks = dict(leaves(episodes.observations)).get(MASK)
    return masks.shape[1] if masks is not None and masks.ndim == 2 else 0
