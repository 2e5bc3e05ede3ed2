"""This module matches a dataset's action masks to those that a spec has."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from voltrl.core.spec import BESIDE_MASK, MASK, Spec
from voltrl.datasets.episodes import Episodes, chunks
from voltrl.datasets.observations import adapt_observations, map_observations
from voltrl.system.tree import Tree, leaves


def adapt_with_masks(episodes: Episodes, spec: Spec, env: str) -> Episodes:
    """Do what `adapt_observations` does, and add or drop the masks where only one side has them."""
    stored = episodes.observations
    has_mask = isinstance(stored, dict) and MASK in stored
    if has_mask and MASK not in spec.parts:
        episodes = _without_masks(episodes, spec).noting(f"The action masks are dropped, because {env} has none.")
    if has_mask or not spec.has_mask:
        return adapt_observations(episodes, spec)
    assert isinstance(spec.observation, dict)
    others = {key: space for key, space in spec.observation.items() if key != MASK}
    is_bare = others.keys() == {BESIDE_MASK} and not (isinstance(stored, dict) and BESIDE_MASK in stored)
    episodes = adapt_observations(episodes, replace(spec, observation=others[BESIDE_MASK] if is_bare else others))

    def with_mask(tree: Tree) -> Tree:
        allowed = np.broadcast_to(True, (len(next(leaves(tree))[1]), *spec.parts[MASK].shape))
        return {**(tree if isinstance(tree, dict) else {BESIDE_MASK: tree}), MASK: allowed}

    note = f"The data has no action masks, and {env} has. Every action is taken to be allowed in the data."
    return map_observations(episodes, "every action allowed", with_mask).noting(note)


def check_forbidden_actions(episodes: Episodes, spec: Spec) -> Episodes:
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


def _without_masks(episodes: Episodes, spec: Spec) -> Episodes:
    keys = [key for key in episodes.observations if key != MASK]
    if keys == [BESIDE_MASK] and not isinstance(spec.observation, dict):
        return map_observations(episodes, "no masks", lambda tree: tree[BESIDE_MASK])
    return map_observations(episodes, "no masks", lambda tree: {key: tree[key] for key in keys})
