"""Bringing a dataset's observations to an environment's form, where the two differ in a known way."""

from collections.abc import Callable, Iterator

import numpy as np

from voltrl.core.spec import Box, Spec
from voltrl.core.tree import Tree
from voltrl.data.episodes import Episodes, step_bytes

_ANT_V2_COLUMNS, _ANT_V4_COLUMNS = 111, 27


def adapt_observations(episodes: Episodes, spec: Spec) -> Episodes:
    """Each change gets a note. Observations that none of them suits stay as they are."""
    for adapt in (_keep_observed_keys, _put_channels_first, _drop_contact_forces):
        episodes = adapt(episodes, spec)
    return episodes


def map_observations(episodes: Episodes, change: str, function: Callable[[Tree], Tree]) -> Episodes:
    """`function` must give views."""
    final = episodes.final_observations
    final = None if final is None else function(final)
    return episodes.changed(change, observations=function(episodes.observations), final_observations=final)


def _keep_observed_keys(episodes: Episodes, spec: Spec) -> Episodes:
    """Of a dict, the keys that the environment has, or the one array that has its shape."""
    stored, wanted = episodes.observations, spec.observation
    if not isinstance(stored, dict):
        return episodes
    if isinstance(wanted, dict):
        kept = [key for key in stored if key in wanted]
        if not wanted.keys() < stored.keys():
            return episodes
        episodes = map_observations(episodes, f"only {kept}", lambda tree: {key: tree[key] for key in kept})
    else:
        kept = [key for key, a in stored.items() if wanted.shape in (_shape(a), _channels_first(_shape(a)))]
        if len(kept) != 1:
            return episodes
        episodes = map_observations(episodes, f"only {kept[0]}", lambda tree: tree[kept[0]])
    return episodes.noting(f"Of the observations {', '.join(stored)}, the environment has only {', '.join(kept)}.")


def join_state_keys(episodes: Episodes, spec: Spec) -> Episodes:
    """Dreamer's files have dm_control's observations under their own keys and in its order, beside an image."""
    stored = episodes.observations
    if not isinstance(stored, dict) or any(isinstance(array, dict) for array in stored.values()):
        return episodes
    keys = [key for key, array in stored.items() if array.ndim < 4]
    if len(keys) < 2 or spec.observation != Box((sum(stored[key][:1].size for key in keys),)):
        return episodes

    def produce() -> Iterator[dict[str, np.ndarray]]:
        for part in episodes.parts():
            trees = part.take(("observations", "final_observations"), slice(None))
            yield {
                name: np.concatenate([tree[key].reshape(len(tree[key]), -1) for key in keys], 1, dtype=np.float32)
                for name, tree in trees.items()
            }

    change, size = f"joined {keys}", episodes.steps * step_bytes({key: stored[key] for key in keys})
    episodes = episodes.changed(change, **episodes.store.after(change).keep("state", produce, size, "the states"))
    return episodes.noting(f"The environment's state is taken to be {', '.join(keys)}, joined in that order.")


def _put_channels_first(episodes: Episodes, spec: Spec) -> Episodes:
    shape, wanted = _shape(episodes.observations), getattr(spec.observation, "shape", None)
    if wanted is None or shape == wanted or _channels_first(shape) != wanted:
        return episodes
    episodes = map_observations(episodes, "channels first", lambda images: np.moveaxis(images, -1, 1))
    return episodes.noting("The images' channels are moved to the front, as the environment has them.")


def _drop_contact_forces(episodes: Episodes, spec: Spec) -> Episodes:
    """D4RL's Ant has 84 columns of contact forces, reported to be all zero, that Gymnasium's Ant-v4 leaves out."""
    is_ant = spec.observation == Box((_ANT_V4_COLUMNS,)) and spec.action.shape == (8,)
    if not is_ant or _shape(episodes.observations) != (_ANT_V2_COLUMNS,):
        return episodes
    are_zero = not any(extreme[_ANT_V4_COLUMNS:].any() for extreme in episodes.extremes("observations"))
    episodes = map_observations(episodes, "no contact forces", lambda array: array[:, :_ANT_V4_COLUMNS])
    kind = "all-zero contact-force columns" if are_zero else "contact-force columns, which are not all zero,"
    return episodes.noting(f"The 84 {kind} are dropped, to match the environment.")


def _shape(observations: Tree) -> tuple[int, ...] | None:
    return None if isinstance(observations, dict) else observations.shape[1:]


def _channels_first(shape: tuple[int, ...] | None) -> tuple[int, ...] | None:
    return (shape[2], *shape[:2]) if shape is not None and len(shape) == 3 and shape[2] <= 4 else None
