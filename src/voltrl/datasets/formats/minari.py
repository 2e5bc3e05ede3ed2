"""This module reads and writes Minari datasets (Younis et al., 2024). It imports `minari` only when one is used."""

import json
import math
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import replace
from importlib import metadata as packages
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.core.composite import Action, Composite
from voltrl.core.env_config import EnvConfig
from voltrl.core.spaces import Box, Mask, Text
from voltrl.core.spec import BESIDE_MASK, MASK, Spec
from voltrl.datasets.containers import open_arrays
from voltrl.datasets.containers.damage import reporting_damage
from voltrl.datasets.formats import episodic, header
from voltrl.datasets.formats.columns import narrowed, open_column, unused_role_notes
from voltrl.datasets.formats.source import Block, Column, Source
from voltrl.datasets.settings import Reading
from voltrl.datasets.texts import STRINGS
from voltrl.envs.scores import reference_returns
from voltrl.envs.spaces import action_space, observation_space
from voltrl.errors import UserError, require
from voltrl.limits import MAX_STORED_NESTING, parse_json
from voltrl.system.files import replacing_folder
from voltrl.system.tree import Tree, leaves, map_tree
from voltrl.system.variables import concealed, from_file

_METADATA = "metadata.json"


def data_folder(path: Path) -> Path | None:
    """Return the `data` folder of the Minari dataset at `path`, or None. `path` may be that folder or a file in it."""
    if path.name in ("main_data.hdf5", _METADATA):
        return path.parent if (path.parent / _METADATA).is_file() else None
    if (path / "data" / _METADATA).is_file():
        return path / "data"
    return path if (path / _METADATA).is_file() and any((path / n).exists() for n in ("main_data.hdf5", "0")) else None


def read_env(folder: Path) -> EnvConfig | None:
    """Return the environment to evaluate the dataset in, with its reference returns."""
    facts = _metadata(folder)
    if "voltrl" in facts:
        return header.load(facts["voltrl"], folder)[1]
    text = facts.get("eval_env_spec") or facts.get("env_spec")
    return _env_of(text, facts, folder) if text else None


def read(folder: Path, reading: Reading) -> Source:
    dataset = _open(folder)
    require(dataset.total_episodes > 0, f"{folder} holds no steps. Give a dataset with at least one episode.")
    env = read_env(folder)
    keys = reading.columns.get("observations") or "observations"
    if keys != "observations":  # the user named keys inside a dict observation
        keys = f"observations/{keys}" if isinstance(keys, str) else [f"observations/{key}" for key in keys]
    space = dataset.observation_space
    spec = _declared_spec(space, dataset.action_space, str(folder))
    with reporting_damage(folder, Exception):  # the library and its storage back ends raise many error types
        has_info_masks = bool(spec.action.choices) and MASK not in spec.parts and _has_masks(dataset[0], spec)
    spec = spec.with_mask() if has_info_masks else spec

    def observations(values: Any, masks: Any, name: object) -> Column:
        tree = _our_observations(values, space, spec)
        if has_info_masks:
            require(masks is not None, f"{name} lacks the {MASK} that the first episode has in its infos.")
            tree = {**(tree if isinstance(tree, dict) else {BESIDE_MASK: tree}), MASK: np.asarray(masks) != 0}
        return open_column({"observations": tree}, keys, name)

    def blocks() -> Iterator[Block]:
        with reporting_damage(folder, Exception):
            for episode in dataset.iterate_episodes():
                name, arrays = f"{folder}, episode {episode.id}", vars(episode)
                seen = observations(episode.observations, (episode.infos or {}).get(MASK), name)
                actions = Column(_our_actions(episode.actions, spec.action), "actions", name)
                rewards, ends = (Column(arrays[key], key, name) for key in ("rewards", "terminations"))
                seen.require_rows(actions.rows + 1, "actions, with one more for the final observation,")
                ends.require_rows(actions.rows, "actions")
                yield from episodic.blocks(episodic.Episode(seen, actions, rewards, ends.flags()))

    no_masks = np.empty((0, sum(spec.action.choices)), bool)
    return Source(
        "minari",
        dataset.total_steps,
        observations(_empty_arrays(space), no_masks, folder).empty,
        Column(_empty_actions(dataset.action_space, spec.action), "actions", folder).empty,
        blocks,
        spec=narrowed(spec, keys),
        env=env,
        choices=f"{keys} {spec.has_text} {spec.has_mask}",
        has_terminals=True,
        notes=unused_role_notes(reading.columns, "observations"),
    )


def _has_masks(episode: Any, spec: Spec) -> bool:
    """Return whether the episode's infos have an action mask for each of its observations."""
    masks = (episode.infos or {}).get(MASK)
    return masks is not None and np.shape(masks) == (len(episode.rewards) + 1, sum(spec.action.choices))


def write(
    path: Path, chunks: Iterator[Tree], steps: int, spec: Spec, origin: dict[str, Any], *, dataset_id: str
) -> None:
    """Write chunks of D4RL's arrays, an episode at a time. The folder appears whole or not at all."""
    from minari.data_collector import EpisodeBuffer
    from minari.dataset.minari_storage import MinariStorage

    from voltrl.envs.gym import make_env

    config = EnvConfig(**origin["env"])
    facts = {
        "dataset_id": dataset_id,
        "minari_version": packages.version("minari"),
        "algorithm_name": origin["policy"],
        "description": f"Recorded by voltrl in {config.id}, from {origin['policy']}.",
        "voltrl": header.dump(spec, origin),
        **dict(zip(("ref_min_score", "ref_max_score"), reference_returns(config) or (), strict=False)),
    }
    with make_env(config) as env, replacing_folder(path) as partial:
        space = _storable_space(env.observation_space)
        masks_are_info = spec.has_mask and MASK not in getattr(space, "spaces", ())

        def buffer(episode: Tree) -> Any:
            seen = map_tree(_with_final, episode["observations"], episode["next_observations"])
            infos = {MASK: seen.pop(MASK).astype(np.int8)} if masks_are_info else None
            seen = seen[BESIDE_MASK] if masks_are_info and not hasattr(space, "spaces") else seen
            acted = episode["actions"]
            acted = spec.action.unflatten(acted) if isinstance(spec.action, Composite) else acted
            return EpisodeBuffer(
                observations=_as_declared(seen, space),
                actions=_as_declared(acted, env.action_space),
                infos=infos,
                rewards=episode["rewards"],
                terminations=episode["terminals"],
                truncations=episode["timeouts"],
            )

        spaces = space, env.action_space
        storage = MinariStorage.new(partial / "data", *spaces, env_spec=_storable(env.spec), jpeg_encoding=False)
        storage.update_metadata(facts)
        storage.update_episodes(map(buffer, _episodes(chunks)))


def _storable(spec: Any) -> Any:
    """Minari stores the spec as JSON. So an entry point that is a class becomes its name, and secrets are left out."""
    creator = spec.entry_point
    return replace(
        spec,
        entry_point=f"{creator.__module__}:{creator.__name__}" if callable(creator) else creator,
        kwargs=concealed(spec.kwargs),
        additional_wrappers=tuple(replace(each, kwargs=concealed(each.kwargs)) for each in spec.additional_wrappers),
    )


def _episodes(chunks: Iterator[Tree]) -> Iterator[Tree]:
    """Concatenate the chunks into episodes. A chunk must not run past the end of an episode."""
    parts = []
    for chunk in chunks:
        parts.append(chunk)
        if chunk["terminals"][-1] or chunk["timeouts"][-1]:
            yield map_tree(lambda *arrays: np.concatenate(arrays), *parts)
            parts = []


def _with_final(observations: np.ndarray, following: np.ndarray) -> np.ndarray:
    return np.concatenate([observations, following[-1:]])


def _metadata(folder: Path) -> dict[str, Any]:
    path = folder / _METADATA
    try:
        facts = parse_json(path.read_bytes(), path)
    except (OSError, ValueError):
        facts = None
    require(isinstance(facts, dict), f"{path} is not Minari's JSON. Delete the dataset and get it again.")
    with reporting_damage(path, ValueError, TypeError):
        for key in ("observation_space", "action_space", "env_spec", "eval_env_spec"):  # each is a JSON string
            parse_json(facts.get(key) or "null", f"{path}: {key}", MAX_STORED_NESTING)
    return facts


def _env_of(env_spec: str, facts: dict[str, Any], folder: Path) -> EnvConfig:
    with reporting_damage(folder / _METADATA, ValueError, TypeError, KeyError, AttributeError):
        saved = from_file(json.loads(env_spec), folder)
        scores = facts.get("ref_min_score"), facts.get("ref_max_score")
        wrappers = [{key: w[key] for key in ("entry_point", "kwargs")} for w in saved.get("additional_wrappers") or []]
        return EnvConfig(
            saved["id"],
            saved.get("kwargs") or {},
            saved.get("max_episode_steps"),
            None if None in scores else (float(scores[0]), float(scores[1])),  # type: ignore[arg-type]
            entry_point=saved.get("entry_point"),
            wrappers=wrappers or None,
        )


def _open(folder: Path) -> Any:
    import minari

    facts = _metadata(folder)
    if facts.get("data_format", "hdf5") == "hdf5":
        with open_arrays(folder / "main_data.hdf5"):  # this raises a clear error if the file is not HDF5
            pass
    with reporting_damage(folder / _METADATA, Exception):
        try:
            has_spaces = {"observation_space", "action_space"} <= facts.keys()
            return minari.MinariDataset(folder if has_spaces else _storage_with_spaces(folder, facts))
        except (ImportError, ValueError) as error:  # a back end is missing, or the dataset's version is unsupported
            raise UserError(f"Minari cannot open {folder}: {error}") from None


def _storage_with_spaces(folder: Path, facts: dict[str, Any]) -> Any:
    """Open a dataset whose metadata lacks a space.

    Minari would find the space by calling whatever the file names. `make_env` is safer: it builds only environments.
    """
    from minari.dataset.minari_storage import MinariStorage
    from minari.serialization import deserialize_space

    from voltrl.envs.gym import make_env

    with make_env(_env_of(facts["env_spec"], facts, folder)) as env:
        keys = ("observation_space", "action_space")
        spaces = [deserialize_space(facts[key]) if key in facts else getattr(env, key) for key in keys]
    with tempfile.TemporaryDirectory() as empty:  # Minari has no public name for the class of each format
        storage_class = type(MinariStorage.new(empty, *spaces, data_format=facts["data_format"]))
    return storage_class(folder, *spaces, bool(facts.get("jpeg_encoding", True)))


def is_minari_id(name: str) -> bool:
    return re.fullmatch(r"([\w-]+/)*[\w-]+-v\d+", name) is not None


def _declared_spec(observed: Any, acted: Any, name: str) -> Spec:
    """Return the spec of two Gymnasium spaces. An action that lacks usable bounds is a `Box` without bounds."""
    action: Action
    try:
        action = action_space(acted, name)
    except UserError:
        if acted.shape is None:
            raise
        action = Box(acted.shape)
    observation, width = observation_space(observed, name), sum(action.choices)
    if isinstance(observation, dict) and MASK in observation and width:
        parts = [part for _, part in leaves(observation[MASK])]
        if all(isinstance(part, Box) for part in parts) and sum(part.size for part in parts) == width:
            observation[MASK] = Mask(width)
    return Spec(observation, action)


def _empty_arrays(space: Any) -> Tree:
    """Return arrays with no rows for a Gymnasium space. The parts of a tuple are named by their positions."""
    if hasattr(space, "spaces"):
        return {key: _empty_arrays(part) for key, part in _named(space.spaces).items()}
    return np.empty(0, STRINGS) if space.shape is None else np.empty((0, *space.shape), space.dtype)


def _our_observations(values: Any, space: Any, spec: Spec) -> Tree:
    """Turn tuples into dicts, and join the masks of an action that has several parts."""

    def convert(values: Any, space: Any) -> Tree:
        if not hasattr(space, "spaces"):
            return np.asarray(values, STRINGS) if space.shape is None else values
        return {key: convert(_named(values)[key], part) for key, part in _named(space.spaces).items()}

    tree = convert(values, space)
    if spec.has_mask and isinstance(tree, dict) and isinstance(tree.get(MASK), dict):
        tree[MASK] = _joined_masks(tree[MASK], space[MASK])
    return tree


def _our_actions(values: Any, action: Action) -> np.ndarray:
    if not isinstance(action, Composite):
        return values
    return action.flatten(values).astype(np.float32 if action.continuous else np.int64)


def _empty_actions(space: Any, action: Action) -> np.ndarray:
    if not isinstance(action, Composite):
        return _empty_arrays(space)
    return np.empty((0, *action.shape), np.float32 if action.continuous else np.int64)


def _as_declared(values: Any, space: Any) -> Any:
    """Give our arrays the nesting and the types of a Gymnasium space, as Minari stores them."""
    from gymnasium.spaces import flatdim

    if not hasattr(space, "spaces"):
        return values.tolist() if space.shape is None else values.astype(space.dtype).reshape(-1, *space.shape)
    spaces = _named(space.spaces)
    if isinstance(values, np.ndarray):  # the masks of an action's parts, which we have joined
        keys = _action_order(space)
        ends = np.cumsum([flatdim(spaces[key]) for key in keys])
        values = dict(zip(keys, np.split(values, ends[:-1], 1), strict=True))
    parts = {key: _as_declared(_named(values)[key], part) for key, part in spaces.items()}
    return parts if isinstance(space.spaces, Mapping) else tuple(parts.values())


def _storable_space(space: Any) -> Any:
    """Replace a text space of the environment's own, which Minari cannot describe, with Gymnasium's."""
    from gymnasium import spaces

    if isinstance(space, spaces.Dict):
        return spaces.Dict(list(map_tree(_storable_space, dict(space.spaces)).items()))
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(map(_storable_space, space.spaces))
    ours = None if isinstance(space, spaces.Text) else observation_space(space, "")
    return spaces.Text(ours.length, min_length=0) if isinstance(ours, Text) else space


def _joined_masks(masks: Tree, space: Any) -> np.ndarray:
    if not isinstance(masks, dict):
        return masks.reshape(len(masks), math.prod(space.shape))
    return np.concatenate([_joined_masks(masks[key], _named(space.spaces)[key]) for key in _action_order(space)], 1)


def _action_order(space: Any) -> list[str]:
    """An action's parts come in the order of a tuple, or of a dict's sorted keys."""
    return sorted(space.spaces) if isinstance(space.spaces, Mapping) else list(_named(space.spaces))


def _named(parts: Any) -> Mapping[str, Any]:
    return parts if isinstance(parts, Mapping) else {str(number): part for number, part in enumerate(parts)}
