"""`load` turns the value of `data.dataset` into episodes.

It finds the files, recognises their format, converts them, decides how each episode ends, and selects episodes.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from voltrl.core.env_config import EnvConfig
from voltrl.core.spec import Spec
from voltrl.datasets.cache import Store
from voltrl.datasets.compatibility import check_action_repeat, fit_to_spec
from voltrl.datasets.conversion import convert, size_of, source_of
from voltrl.datasets.d4rl_names import d4rl_name
from voltrl.datasets.episode_ends import resolve_episode_ends
from voltrl.datasets.episodes import Episodes
from voltrl.datasets.formats import ogbench
from voltrl.datasets.formats.joining import join
from voltrl.datasets.formats.recognition import files_of, read_content, read_path
from voltrl.datasets.formats.source import Source
from voltrl.datasets.inferred_spaces import infer_spec, require_action_settings
from voltrl.datasets.observations import join_state_keys
from voltrl.datasets.selection import hold_out, select_episodes, subset
from voltrl.datasets.settings import Reading
from voltrl.errors import require

LARGE_BYTES = 256_000_000  # A larger dataset is kept on disk, unless `storage` says otherwise.

Dataset: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | Episodes
"""A TensorDict is a `Mapping` too."""


class Loaded(NamedTuple):
    """The result of `load`. While the episodes have `questions`, they are a guess, which training must not use.

    Attributes:
        envs: The environments that the files say they were recorded in.
        held_out: The episodes for validation, which are not among `episodes`.
        is_split: Whether those were taken from the training data, and are not the dataset's own validation part.
    """

    episodes: Episodes
    format: str
    normalized_actions: bool | None
    keys_are_ordered: bool
    reading: Reading
    envs: tuple[EnvConfig, ...]
    held_out: Episodes | None
    is_split: bool

    def fitted(self, name: str, spec: Spec | None, owner: str, env: EnvConfig | None) -> tuple[Episodes, Spec]:
        """Return the episodes in the spaces that `owner` has, or else in their own, and those spaces."""
        episodes = self.episodes
        if spec is None:
            reading = replace(self.reading, action_units="normalized") if self.normalized_actions else self.reading
            spec, notes = infer_spec(episodes, reading, self.held_out)
            episodes = episodes.noting(*notes)
            if episodes.tasks is not None and episodes.spec is None:
                episodes = episodes.noting("With no task set, a task's time limit is taken to be its longest episode.")
            return fit_to_spec(episodes, spec, name, "its own spaces", normalized=bool(self.normalized_actions)), spec
        require_action_settings(spec.action, self.reading, f"{owner} has")
        if env is not None:
            episodes = check_action_repeat(episodes, self.envs, env, spec, self.reading)
        episodes = join_state_keys(episodes, spec) if self.keys_are_ordered else episodes
        return fit_to_spec(episodes, spec, name, owner, normalized=self.normalized_actions), spec


def members(dataset: Dataset | Sequence[Dataset]) -> list[Any]:
    """Return the list of datasets to join, with paths as strings."""
    listed = list(dataset) if isinstance(dataset, Sequence) and not isinstance(dataset, str) else [dataset]
    require(listed, "data.dataset is an empty list. Name at least one dataset.")
    for member in listed:
        require(
            isinstance(member, str | os.PathLike | Mapping | Episodes),
            f"A dataset is a name, a path, a dict of arrays or a TensorDict, not a {type(member).__name__}.",
        )
    return [os.fspath(member) if isinstance(member, os.PathLike) else member for member in listed]


def name_of(listed: Sequence[Any]) -> str:
    return " + ".join(_names(listed)) if len(listed) < 5 else f"{_names(listed)[0]} and {len(listed) - 1} more"


def load(
    listed: Sequence[Any],
    reading: Reading,
    find: Callable[[str, int | None], Path],
    spec: Spec | None = None,
    time_limit: int | None = None,
    seed: int = 0,
    usual_share: float = 0,
) -> Loaded:
    """Read the listed datasets, and join them.

    Args:
        find: Maps a dataset's name and `reading.generated_steps` to a path.
        spec, time_limit: These come from the environment, and decide what the files leave open.
        usual_share: What `validation="auto"` holds out, if the dataset has no validation part of its own.
    """
    readings = [replace(reading, env_id=ogbench.env_id_for(name, reading.env_id)) for name in _names(listed)]
    require(
        reading.weights is None or len(reading.weights) == len(listed),
        f"data.weights has {len(reading.weights or ())} numbers, and needs one for each of the {len(listed)} datasets.",
    )
    found = [find(member, reading.generated_steps) if isinstance(member, str) else member for member in listed]
    paths = [member for member in found if isinstance(member, Path)]
    sources = [_source(*each, spec) for each in zip(found, _names(listed), readings, strict=True)]
    named = list(zip(_names(listed), sources, strict=True))
    if reading.validation:
        named += [(name, source.validation) for name, source in named if source.validation]
    joined = join(named)
    is_large = joined.prefers_disk or size_of(joined) > LARGE_BYTES
    store = Store(on_disk=is_large if reading.storage is None else reading.storage == "disk")
    if store.on_disk and len(paths) == len(found):
        store = Store.for_files(
            paths,
            [*(file for path in paths for file in files_of(path)), *joined.linked],
            f"{joined.choices} {len(named)}",
        )
    episodes, findings = resolve_episode_ends(
        convert(named, joined, store), [source for _, source in named], reading, time_limit
    )
    notes: list[str] = []
    questions: list[str] = []
    for (name, source), ends in zip(named[: len(listed)], findings, strict=False):
        prefix = f"In {name}: " if len(listed) > 1 else ""
        notes += [prefix + note for note in (*source.notes, *ends.notes)]
        # D4RL's own files are read as D4RL reads them, so their questions are only notes.
        is_published = source.format == "d4rl" and d4rl_name(name)
        (notes if is_published else questions).extend(prefix + question for question in ends.questions)
        questions += [prefix + question for question in source.questions]
    episodes = episodes.noting(*notes).asking(*questions).changed("", weights=tuple(reading.weights or ()))
    episodes, held_out = _chosen(episodes, listed, reading, seed, usual_share)
    # HDF5 sorts its keys, so their order counts only in Dreamer's files, or if the user listed them.
    is_ordered = joined.format == "dreamer" or isinstance(reading.columns.get("observations"), list)
    normalized = _are_normalized(sources, reading, spec)
    if spec is None and normalized is None and all(map(d4rl_name, _names(listed))):
        normalized = True
    envs = tuple(source.env for source in sources if source.env)
    return Loaded(episodes, joined.format, normalized, is_ordered, reading, envs, held_out, len(named) == len(listed))


def _chosen(
    episodes: Episodes, listed: Sequence[Any], reading: Reading, seed: int, usual_share: float
) -> tuple[Episodes, Episodes | None]:
    """Return the episodes to train on, and those to validate on. A dataset's own validation part comes last."""
    assert episodes.origins is not None
    own_part, held_out = episodes.origins >= len(listed), None
    if own_part.any():
        episodes, held_out = subset(episodes, np.flatnonzero(~own_part)), subset(episodes, np.flatnonzero(own_part))
        held_out = held_out.changed("", weights=())
    if reading.num_episodes is not None:
        seed = seed if reading.select_seed is None else reading.select_seed
        episodes = select_episodes(episodes, reading.num_episodes, reading.select or "first", seed, name_of(listed))
    if held_out is None and reading.validation == "auto":
        episodes, held_out = hold_out(episodes, round(usual_share * len(episodes.lengths)))
    elif held_out is None and reading.validation:
        episodes, held_out = hold_out(episodes, max(1, round(float(reading.validation) * len(episodes.lengths))))
        require(held_out, f"{name_of(listed)} has too few episodes to hold one out. Set data.validation=0.")
    require(
        not episodes.weights or len(np.unique(np.asarray(episodes.origins))) == len(listed),
        "data.num_episodes keeps no episode of a dataset that has a weight. Raise it, or select at random.",
    )
    return episodes, held_out


def _names(listed: Sequence[Any]) -> list[str]:
    numbers = [f" {number}" if len(listed) > 1 else "" for number in range(len(listed))]
    return [item if isinstance(item, str) else f"arrays{number}" for item, number in zip(listed, numbers, strict=True)]


def _source(member: Any, name: str, reading: Reading, spec: Spec | None) -> Source:
    if isinstance(member, Path):
        return read_path(member, reading, spec)
    return source_of(member) if isinstance(member, Episodes) else read_content(member, name, reading)


def _are_normalized(sources: Sequence[Source], reading: Reading, spec: Spec | None) -> bool | None:
    if reading.action_units is not None:
        return reading.action_units == "normalized"
    kinds = {source.normalized_actions for source in sources}
    bounds = (*getattr(spec and spec.action, "low", ()), *getattr(spec and spec.action, "high", ()))
    require(
        len(kinds) == 1 or all(abs(bound) == 1 for bound in bounds),
        "Some of these datasets have actions in [−1, 1], and some in the environment's units.\n"
        "If they do agree, say which with data.action_units=env or data.action_units=normalized.",
    )
    return True if kinds == {True} else False if all(source.spec for source in sources) else None
