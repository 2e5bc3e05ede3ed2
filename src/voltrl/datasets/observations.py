"""This module converts a dataset's observations to an environment's form, where the two differ in a known way."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from voltrl.core.spaces import Box, Text
from voltrl.core.spec import BESIDE_MASK, MASK, Spec
from voltrl.datasets.episodes import Episodes, step_bytes
from voltrl.system.tree import Tree, leaves, map_tree

_ANT_V2_COLUMNS, _ANT_V4_COLUMNS = 111, 27


def adapt_observations(episodes: Episodes, spec: Spec, env: str) -> Episodes:
    """Convert the observations where a known conversion suits, and add or drop masks that only one side has."""
    stored = episodes.observations
    has_mask = isinstance(stored, dict) and MASK in stored
    if has_mask and MASK not in spec.parts:
        episodes = _without_masks(episodes, spec).noting(f"The action masks are dropped, because {env} has none.")
    if has_mask or not spec.has_mask:
        return _adapt(episodes, spec)
    assert isinstance(spec.observation, dict)
    others = {key: space for key, space in spec.observation.items() if key != MASK}
    is_bare = others.keys() == {BESIDE_MASK} and not (isinstance(stored, dict) and BESIDE_MASK in stored)
    episodes = _adapt(episodes, replace(spec, observation=others[BESIDE_MASK] if is_bare else others))

    def with_mask(tree: Tree) -> Tree:
        allowed = np.broadcast_to(True, (len(next(leaves(tree))[1]), *spec.parts[MASK].shape))
        return {**(tree if isinstance(tree, dict) else {BESIDE_MASK: tree}), MASK: allowed}

    note = f"The data has no action masks, and {env} has. Every action is taken to be allowed in the data."
    return map_observations(episodes, "every action allowed", with_mask).noting(note)


def _adapt(episodes: Episodes, spec: Spec) -> Episodes:
    """Apply each conversion that suits the observations, and note it. If none suits, they stay as they are."""
    if _lacks_both(episodes, spec):
        return _as_pixels_and_state(episodes, spec, _adapt)
    for adapt in (_keep_observed_keys, _put_channels_first, _drop_contact_forces):
        episodes = adapt(episodes, spec)
    return episodes


def map_observations(episodes: Episodes, change: str, function: Callable[[Tree], Tree]) -> Episodes:
    """Apply `function` to the observations and the final observations. It must return views, not copies."""
    final = episodes.final_observations
    final = None if final is None else function(final)
    observations, texts = function(episodes.observations), episodes.texts
    if texts:  # a text may have been dropped, or have another path now
        before = dict(leaves(episodes.observations))
        pairs = ((path, old) for path, array in leaves(observations) for old in texts if array is before[old])
        texts = {path: texts[old] for path, old in pairs}
    return episodes.changed(change, observations=observations, final_observations=final, texts=texts)


def _without_masks(episodes: Episodes, spec: Spec) -> Episodes:
    keys = [key for key in episodes.observations if key != MASK]
    if keys == [BESIDE_MASK] and not isinstance(spec.observation, dict):
        return map_observations(episodes, "no masks", lambda tree: tree[BESIDE_MASK])
    return map_observations(episodes, "no masks", lambda tree: {key: tree[key] for key in keys})


def _keep_observed_keys(episodes: Episodes, spec: Spec) -> Episodes:
    """If the observations are a dict, keep the keys that the environment has, or the one array that has its shape."""
    stored, wanted = episodes.observations, spec.observation
    if not isinstance(stored, dict):
        return episodes
    if isinstance(wanted, dict):
        found, kept = [path for path, _ in leaves(stored)], [path for path, _ in leaves(stored) if path in spec.parts]
        if len(kept) == len(found) or len(kept) < len(spec.parts):
            return episodes
        episodes = map_observations(episodes, f"only parts {kept}", lambda tree: _only(tree, wanted))
    else:
        found, shape = list(stored), () if isinstance(wanted, Text) else wanted.shape
        kept = [key for key, a in stored.items() if shape in (_shape(a), _channels_first(_shape(a)))]
        kept = [key for key in kept if (key in episodes.texts) == isinstance(wanted, Text)]
        if len(kept) != 1:
            return episodes
        episodes = map_observations(episodes, f"only {kept[0]}", lambda tree: tree[kept[0]])
    return episodes.noting(f"Of the observations {', '.join(found)}, the environment has only {', '.join(kept)}.")


def _only(tree: Tree, wanted: Tree) -> Tree:
    if not isinstance(tree, dict):
        return tree
    return {key: _only(branch, wanted[key]) for key, branch in tree.items() if key in wanted}


def join_state_keys(episodes: Episodes, spec: Spec) -> Episodes:
    """Concatenate the arrays of a dict observation, except images, if together they have the environment's shape.

    Dreamer's files need this. They store dm_control's observations under separate keys, in order, beside an image.
    """
    if _lacks_both(episodes, spec):
        return _as_pixels_and_state(episodes, spec, lambda part, own: _adapt(join_state_keys(part, own), own))
    stored = episodes.observations
    if not isinstance(stored, dict) or any(isinstance(array, dict) for array in stored.values()):
        return episodes
    keys = [key for key, array in stored.items() if array.ndim < 4 and key not in episodes.texts]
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
    episodes = episodes.changed(
        change, texts={}, **episodes.store.after(change).keep("state", produce, size, "the states")
    )
    return episodes.noting(f"The environment's state is taken to be {', '.join(keys)}, joined in that order.")


def _lacks_both(episodes: Episodes, spec: Spec) -> bool:
    """Return whether the environment has `env.obs=both` while the data is a dict that lacks `pixels` or `state`."""
    stored, wanted = episodes.observations, spec.observation
    is_both = isinstance(wanted, dict) and wanted.keys() == {"pixels", "state"}
    return is_both and isinstance(stored, dict) and not stored.keys() >= {"pixels", "state"}


def _as_pixels_and_state(episodes: Episodes, spec: Spec, adapt: Callable[[Episodes, Spec], Episodes]) -> Episodes:
    """Find the pixels and the state separately, each as if the environment observed nothing else."""
    assert isinstance(spec.observation, dict)
    found = {key: adapt(episodes, replace(spec, observation=space)) for key, space in spec.observation.items()}
    if any(_shape(part.observations) != getattr(spec.observation[key], "shape", ()) for key, part in found.items()):
        return episodes
    final = episodes.final_observations and {key: part.final_observations for key, part in found.items()}
    observations = {key: part.observations for key, part in found.items()}
    note = f"The observations {', '.join(episodes.observations)} are read as the environment's pixels and state."
    return episodes.changed(f"as {spec}", observations=observations, final_observations=final, texts={}).noting(note)


def _put_channels_first(episodes: Episodes, spec: Spec) -> Episodes:
    shapes = {path: array.shape[1:] for path, array in leaves(episodes.observations)}
    wanted = {path: space.shape for path, space in spec.parts.items() if path in shapes}
    moved = [path for path, shape in wanted.items() if shapes[path] != shape == _channels_first(shapes[path])]
    if not moved:
        return episodes

    def move(tree: Tree) -> Tree:
        arrays = (np.moveaxis(array, -1, 1) if path in moved else array for path, array in leaves(tree))
        return map_tree(lambda _: next(arrays), tree)

    episodes = map_observations(episodes, f"channels first {' '.join(moved)}".strip(), move)
    return episodes.noting("The images' channels are moved to the front, as the environment has them.")


def _drop_contact_forces(episodes: Episodes, spec: Spec) -> Episodes:
    """Drop the 84 contact forces that D4RL's Ant has and Gymnasium's Ant-v4 lacks. They are reported to be all zero."""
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
