"""This module checks that a dataset fits an environment: its spaces and its action repeat."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from voltrl.core.composite import Composite
from voltrl.core.env_config import EnvConfig, EnvFromPython
from voltrl.core.spaces import Box, Discrete, Mask, MultiDiscrete, Space, Text
from voltrl.core.spec import MASK, Spec
from voltrl.datasets.episodes import Episodes, chunks
from voltrl.datasets.formats.joining import without_unit_axes
from voltrl.datasets.multitask import check_tasks
from voltrl.datasets.observations import adapt_observations, map_observations
from voltrl.datasets.settings import Reading
from voltrl.envs.suites.defaults import action_repeat
from voltrl.errors import UserError, require
from voltrl.system.tree import leaves, map_tree

_MOST_CLIPPED = 0.75  # A policy's samples may often overshoot the bounds, but not this often.
_USUAL_REPEATS = range(1, 9)
_FIX = (
    "Set data.dataset to data from this environment, or env.id to the environment that this data comes from. "
    "With env.id=null, an offline run trains without evaluation."
)


def fit_to_spec(episodes: Episodes, spec: Spec, dataset: str, env: str, *, normalized: bool | None = False) -> Episodes:
    """Give the episodes the shapes and bounds of `spec`, and add a note for each change. Refuse data that cannot fit.

    `normalized` says whether the actions span [−1, 1] instead of the environment's bounds. It is None if that is
    unknown.
    """
    episodes = _with_shapes(_from_one_hot(adapt_observations(episodes, spec, env), spec), spec, dataset, env)
    subject, arrays = f"{dataset} does not fit {env}:", dict(leaves(episodes.observations))
    for name, space in spec.parts.items():
        part, is_bytes = f"{subject} observation {name}".strip(), arrays[name].dtype == np.uint8
        if isinstance(space, Text):
            longest = max(len(text.encode()) for text in episodes.texts[name])
            require(longest <= space.length, f"{part} has a text of {longest:,} bytes, and {space.length:,} fit.")
        elif not isinstance(space, Box):
            _check_choices(arrays[name], *_range_of(space), part)
        elif space.dtype == "uint8" and not is_bytes:
            _check_choices(arrays[name], 0, 255, part)
        elif space.dtype != "uint8" and is_bytes and len(space.shape) > 1:
            if space.limits and dict(leaves(episodes.extremes("observations")[1]))[name].max() > max(space.limits[1]):
                episodes = episodes.asking(f"Observation {name} is bytes beyond the range of {env}. Rescale it.")
            else:
                episodes = episodes.noting(f"Observation {name} is bytes, and {env} gives floats. It is not rescaled.")
    episodes = _fit_actions(check_tasks(episodes, spec, dataset, env), spec, f"{subject} the action", env, normalized)
    return _check_forbidden_actions(episodes, spec)


def _with_shapes(episodes: Episodes, spec: Spec, dataset: str, env: str) -> Episodes:
    """Add or drop axes of length 1, and refuse any other difference."""
    shapes = {name: array.shape[1:] for name, array in leaves(episodes.observations)}
    wanted = {name: () if isinstance(space, Text) else space.shape for name, space in spec.parts.items()}
    action_shape, texts = episodes.actions.shape[1:], {name for name, s in spec.parts.items() if isinstance(s, Text)}
    if texts != episodes.texts.keys() or map_tree(without_unit_axes, {0: shapes, 1: action_shape}) != map_tree(
        without_unit_axes, {0: wanted, 1: spec.action.shape}
    ):
        found = (f"{name} {'text' if name in episodes.texts else list(shape)}" for name, shape in shapes.items())
        raise UserError(
            f"{dataset} does not fit {env}. The data has observations {', '.join(map(str.strip, found))} and actions "
            f"{list(action_shape)}; the environment has {spec}.\n{_FIX}"
        )
    if shapes != wanted:
        episodes = map_observations(
            episodes, f"shaped {wanted}", lambda tree: map_tree(_shaped, tree, spec.observation)
        )
    if action_shape != spec.action.shape:
        episodes = episodes.changed(f"actions {spec.action.shape}", actions=_shaped(episodes.actions, spec.action))
    return episodes


def _shaped(array: np.ndarray, space: Space | Composite) -> np.ndarray:
    return array if isinstance(space, Text) else array.reshape(len(array), *space.shape)


def _fit_actions(episodes: Episodes, spec: Spec, subject: str, env: str, normalized: bool | None) -> Episodes:
    space = spec.action
    if isinstance(space, Box):
        return _clip(_to_env_units(episodes, space, env, normalized), space, env)
    if isinstance(space, Discrete):
        _check_choices(episodes.actions, *_range_of(space), subject)
        return episodes
    parts = [(np.ravel(low), np.ravel(high), part) for part in space.leaves.values() for low, high in [_range_of(part)]]
    low, high = (np.concatenate([part[end] for part in parts]).astype(np.float64) for end in (0, 1))
    is_choice = np.concatenate([np.full(len(lows), bool(part.choices)) for lows, _, part in parts])
    for column in np.flatnonzero(is_choice):
        _check_choices(episodes.actions[:, column], low[column], high[column], f"{subject}'s column {column}")
    if not space.continuous:
        return episodes

    def box(low: np.ndarray, high: np.ndarray) -> Box:
        return Box(space.shape, low=tuple(low.tolist()), high=tuple(high.tolist()))

    amounts = box(np.where(is_choice, -1, low), np.where(is_choice, 1, high))  # scaling leaves the choices as they are
    return _clip(_to_env_units(episodes, amounts, env, normalized), box(low, high), env)


def _range_of(space: Box | Discrete | MultiDiscrete | Mask) -> tuple[Any, Any]:
    """Return the lowest and the highest value of each element."""
    if isinstance(space, Box):
        return space.low, space.high
    if isinstance(space, Mask):
        return 0, 1
    starts = np.reshape(space.start if isinstance(space, Discrete) else space.starts, space.shape)
    return starts, starts + np.reshape(space.choices, space.shape) - 1


def _map_actions(episodes: Episodes, change: str, function: Callable[[np.ndarray], np.ndarray]) -> Episodes:
    def produce() -> Iterator[dict[str, np.ndarray]]:
        return ({"actions": function(rows)} for rows in chunks(episodes.actions))

    arrays = episodes.store.after(change).keep("actions", produce, episodes.actions.nbytes, "the actions")
    return episodes.changed(change, **arrays)


def _check_choices(values: np.ndarray, low: Any, high: Any, subject: str) -> None:
    first_row = 0
    for rows in chunks(values):
        wrong = (rows % 1 != 0) | (rows < low) | (rows > high)
        at = np.unravel_index(wrong.argmax(), wrong.shape)
        first, last = (int(np.broadcast_to(end, rows.shape)[at]) for end in (low, high))
        problem = f"{subject} in row {first_row + at[0]} is {rows[at]}, not one of {first} to {last}."
        require(not wrong[at], f"{problem}\n{_FIX}")
        first_row += len(rows)


def _from_one_hot(episodes: Episodes, spec: Spec) -> Episodes:
    space = spec.action
    if not isinstance(space, Discrete) or space.size == 1 or episodes.actions.shape[1:] != (space.size,):
        return episodes
    if not all((np.sort(rows) == np.eye(space.size)[-1]).all() for rows in chunks(episodes.actions)):
        return episodes
    episodes = _map_actions(episodes, f"choices from {space.start}", lambda rows: rows.argmax(1) + space.start)
    return episodes.noting("The actions are one-hot, and are read as the choices that they mark.")


def _to_env_units(episodes: Episodes, space: Box, env: str, normalized: bool | None) -> Episodes:
    if space.is_unbounded:
        least, greatest = episodes.extremes("actions")
        if (reach := max(-least.min(), greatest.max())) <= 1:
            return episodes
        bound = math.ceil(10 * reach) / 10
        return episodes.asking(
            f"The actions reach ±{bound:g}. {env} declares no bounds, so the policy would stay within ±1. "
            f"Set 'env.action_bounds=[-{bound:g},{bound:g}]'."
        )
    if normalized is False or (set(space.low), set(space.high)) == ({-1}, {1}):
        return episodes
    if normalized:
        low, high = (np.reshape(bound, space.shape) for bound in (space.low, space.high))
        episodes = _map_actions(  # `Box.decode` would clip the actions before `_clip` can count those out of bounds
            episodes,
            f"scaled to {space}{space.low}{space.high}",
            lambda rows: (low + (rows + 1.0) * (high - low) / 2).astype(np.float32),
        )
        return episodes.noting(
            f"Actions are scaled from [−1, 1] to the bounds of {env}. data.action_units=env keeps them."
        )
    least, greatest = episodes.extremes("actions")
    if -1 <= least.min() < -0.9 and 0.9 < greatest.max() <= 1:
        do_not_fit = (least.ravel() < space.low).any() or (greatest.ravel() > space.high).any()
        return (episodes.asking if do_not_fit else episodes.noting)(
            f"The actions span [−1, 1], and {env} has other bounds. data.action_units=normalized scales them to those, "
            "and data.action_units=env reads them as they are."
        )
    return episodes


def _clip(episodes: Episodes, space: Box, env: str) -> Episodes:
    low, high = (np.reshape(bound, space.shape) for bound in (space.low, space.high))

    def outside(values: np.ndarray) -> int:
        return int((np.maximum(low - values, values - high) > 1e-6 * (high - low)).sum())

    if not outside(np.stack(episodes.extremes("actions"))):
        return episodes
    change, actions = f"clipped to {space.low} {space.high}", episodes.actions
    counts = episodes.store.after(change).keep(
        "outside", lambda: ({"n": np.array([outside(r)])} for r in chunks(actions))
    )
    fraction = counts["n"].sum() / actions.size
    episodes = _map_actions(episodes, change, lambda rows: rows.clip(low, high))
    outside_bounds = f"{fraction:.2%} of the action values lie outside the bounds of {env}"
    if fraction > _MOST_CLIPPED:
        return episodes.asking(
            f"{outside_bounds}, so they seem to have another unit. Convert them. If the environment clipped them too, "
            "set data.strict=false."
        )
    return episodes.noting(f"{outside_bounds}, and are clipped to them.")


def _check_forbidden_actions(episodes: Episodes, spec: Spec) -> Episodes:
    """Count the steps whose action their own mask forbids. The actions must already fit `spec`."""
    if not spec.has_mask:
        return episodes
    offsets = np.cumsum([0, *spec.action.choices[:-1]])

    def produce() -> Iterator[dict[str, np.ndarray]]:
        start = 0
        for masks in chunks(episodes.observations[MASK]):
            rows = spec.action.encode(episodes.actions[start : start + len(masks)]).reshape(len(masks), -1)
            chosen = rows[:, spec.action.continuous :].astype(np.int64) + offsets
            yield {"count": np.array([(np.take_along_axis(masks, chosen, 1) == 0).any(1).sum()])}
            start += len(masks)

    count = episodes.store.after(repr(spec.action)).keep("forbidden", produce)["count"].sum()
    question = (
        f"{count:,} steps take an action that their mask forbids. A mask is true where an action is allowed, and "
        "belongs to the observation before the action. Correct the masks, or keep the steps with data.strict=false."
    )
    return episodes.asking(question) if count else episodes


def check_action_repeat(
    episodes: Episodes, recorded_in: Sequence[EnvConfig], env: EnvConfig, spec: Spec, reading: Reading
) -> Episodes:
    """Compare the repeat that the files declare with that of `env`. Without one, the episodes' lengths may show it."""
    if spec.tasks or isinstance(env, EnvFromPython):
        return episodes
    ours, limit = action_repeat(env), spec.episode_length
    if others := sorted({action_repeat(each) for each in recorded_in} - {ours}):
        return episodes.asking(
            f"It was recorded with an action repeat of {others[0]}, and {env.id} has {ours}. "
            f"Set env.action_repeat={others[0]}."
        )
    cut = episodes.lengths[~episodes.terminated]
    if recorded_in or reading.episode_length or env.max_episode_steps or not limit or not len(cut):
        return episodes
    length = int(cut.max())
    theirs, rest = divmod(limit * ours, length)
    if rest or theirs == ours or theirs not in _USUAL_REPEATS:
        return episodes
    doubt = (
        f"Its episodes end after {length:,} actions, and the environment's after {limit:,}. If it was recorded with "
        f"another action repeat, set env.action_repeat={theirs}. If it had another time limit, set "
        f"data.episode_length={length}."
    )
    # Where actions are not usually repeated, shorter episodes are just as likely.
    return episodes.asking(doubt) if max(ours, action_repeat(EnvConfig(env.id))) > 1 else episodes.noting(doubt)
