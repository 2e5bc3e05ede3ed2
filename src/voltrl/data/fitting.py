"""Checking that a dataset and an environment belong together."""

from dataclasses import replace

import numpy as np

from voltrl.core.spec import Box, Discrete, Spec
from voltrl.core.tree import leaves, map_tree
from voltrl.data.episodes import Episodes
from voltrl.errors import UserError, require

_ANT_V2_COLUMNS, _ANT_V4_COLUMNS = 111, 27
_FIX = "Set env.id to the environment that the data comes from, or to null to train without evaluation."


def infer_spec(episodes: Episodes) -> Spec:
    """The spaces of data that has no environment. Actions are taken to span [−1, 1], or the data's range if wider."""
    if episodes.spec is not None:
        return episodes.spec
    observation = map_tree(
        lambda a: Box(a.shape[1:], "uint8" if a.dtype == np.uint8 else "float32"), episodes.observations
    )
    actions = episodes.actions.reshape(episodes.steps, -1)
    if actions.dtype.kind != "f" and actions.shape[1] == 1:
        start = min(0, int(actions.min()))
        return Spec(observation, Discrete(int(actions.max()) + 1 - start, start))
    low, high = np.minimum(actions.min(0), -1.0).tolist(), np.maximum(actions.max(0), 1.0).tolist()
    return Spec(observation, Box(episodes.actions.shape[1:] or (1,), low=tuple(low), high=tuple(high)))


def fit_to_spec(episodes: Episodes, spec: Spec, dataset: str, env: str) -> Episodes:
    """The episodes with the shapes and bounds of `spec`, and a note on each change. Refuses what does not fit."""
    episodes = _drop_contact_forces(episodes, spec)
    shapes = {name: array.shape[1:] for name, array in leaves(episodes.observations)}
    action_shape = episodes.actions.shape[1:]
    same_actions = action_shape == spec.action.shape or {action_shape, spec.action.shape} == {(), (1,)}
    if shapes != {name: space.shape for name, space in leaves(spec.observation)} or not same_actions:
        found = ", ".join(f"{name} {list(shape)}".strip() for name, shape in shapes.items())
        raise UserError(
            f"{dataset} does not fit {env}. The data has observations {found} and actions {list(action_shape)}; "
            f"the environment has {spec}.\n{_FIX}"
        )
    arrays = dict(leaves(episodes.observations))
    for name, space in leaves(spec.observation):
        subject = f"{dataset} does not fit {env}: observation {name}".strip()
        if isinstance(space, Discrete):
            _check_choices(arrays[name], space, subject)
        elif space.dtype == "uint8" and arrays[name].dtype != np.uint8:
            _check_choices(arrays[name], Discrete(256), subject)
    episodes = replace(episodes, actions=episodes.actions.reshape(-1, *spec.action.shape))
    if isinstance(spec.action, Discrete):
        _check_choices(episodes.actions, spec.action, f"{dataset} does not fit {env}: the action")
        return episodes
    low, high = (np.reshape(bound, spec.action.shape) for bound in (spec.action.low, spec.action.high))
    outside = np.maximum(low - episodes.actions, episodes.actions - high) > 1e-6 * (high - low)
    if not outside.any():
        return episodes
    note = f"{outside.mean():.2%} of the action values lie outside the bounds of {env}, and are clipped to them."
    return replace(episodes, actions=episodes.actions.clip(low, high), notes=(*episodes.notes, note))


def _check_choices(values: np.ndarray, space: Discrete, subject: str) -> None:
    wrong = (values != np.round(values)) | (values < space.start) | (values >= space.start + space.size)
    at, last = np.unravel_index(wrong.argmax(), wrong.shape), space.start + space.size - 1
    require(not wrong[at], f"{subject} in row {at[0]} is {values[at]}, not one of {space.start} to {last}.\n{_FIX}")


def _drop_contact_forces(episodes: Episodes, spec: Spec) -> Episodes:
    """D4RL's Ant has 84 columns of contact forces, all zero, that Gymnasium's Ant-v4 leaves out."""
    observations = episodes.observations
    if (
        spec.observation != Box((_ANT_V4_COLUMNS,))
        or getattr(observations, "shape", ())[1:] != (_ANT_V2_COLUMNS,)
        or observations[:, _ANT_V4_COLUMNS:].any()
    ):
        return episodes
    final = episodes.final_observations
    return replace(
        episodes,
        observations=observations[:, :_ANT_V4_COLUMNS],
        final_observations=None if final is None else final[:, :_ANT_V4_COLUMNS],
        notes=(*episodes.notes, "The 84 all-zero contact-force columns are dropped, to match the environment."),
    )
