"""`load` turns the value of `data.dataset` into episodes.

It finds the files, recognises their format, converts them, decides how each episode ends, and selects episodes.
"""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from tensordict import TensorDictBase

from voltrl.core.spec import Spec
from voltrl.datasets.cache import Store
from voltrl.datasets.conversion import convert, size_of, source_of
from voltrl.datasets.episodes import Episodes
from voltrl.datasets.formats.joining import join
from voltrl.datasets.formats.recognition import files_of, read_content, read_path
from voltrl.datasets.formats.source import Source
from voltrl.datasets.inference import infer_spec, require_action_kind
from voltrl.datasets.observations import join_state_keys
from voltrl.datasets.selection import select_episodes
from voltrl.datasets.settings import ActionKind, Reading
from voltrl.datasets.terminations import resolve_episode_ends
from voltrl.datasets.validation import fit_to_spec
from voltrl.errors import require

LARGE_BYTES = 256_000_000  # A larger dataset is kept on disk, unless `storage` says otherwise.

Dataset: TypeAlias = str | os.PathLike[str] | Mapping[str, Any] | TensorDictBase | Episodes


class Loaded(NamedTuple):
    """The result of `load`. While it has open `questions`, the episodes are a guess, which training must not use."""

    episodes: Episodes
    format: str
    questions: tuple[str, ...]
    normalized_actions: bool | None
    keys_are_ordered: bool
    action_kind: ActionKind | None = None

    def fitted(self, name: str, spec: Spec | None, env: str) -> Episodes:
        if spec is None:
            spec, notes = infer_spec(self.episodes, self.action_kind)
            episodes = self.episodes.noting(*notes)
            if episodes.tasks is not None and episodes.spec is None:
                episodes = episodes.noting("With no task set, a task's time limit is taken to be its longest episode.")
            return fit_to_spec(episodes, spec, name, "its own spaces")
        require_action_kind(spec.action, self.action_kind, f"{env} has")
        episodes = join_state_keys(self.episodes, spec) if self.keys_are_ordered else self.episodes
        return fit_to_spec(episodes, spec, name, env, normalized=self.normalized_actions)


def members(dataset: Dataset | Sequence[Dataset]) -> list[Any]:
    """Return the list of datasets to join, with paths as strings."""
    listed = list(dataset) if isinstance(dataset, Sequence) and not isinstance(dataset, str) else [dataset]
    require(listed, "data.dataset is an empty list. Name at least one dataset.")
    for member in listed:
        require(
            isinstance(member, str | os.PathLike | Mapping | TensorDictBase | Episodes),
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
) -> Loaded:
    """Read the listed datasets, and join them.

    Args:
        find: Maps a dataset's name and `reading.generated_steps` to a path.
        spec, time_limit: These come from the environment, and decide what the files leave open.
    """
    found = [find(member, reading.generated_steps) if isinstance(member, str) else member for member in listed]
    paths = [member for member in found if isinstance(member, Path)]
    sources = [_source(member, name, reading, spec) for member, name in zip(found, _names(listed), strict=True)]
    named = list(zip(_names(listed), sources, strict=True))
    joined = join(named)
    is_large = joined.prefers_disk or size_of(joined) > LARGE_BYTES
    store = Store(on_disk=is_large if reading.storage is None else reading.storage == "disk")
    if store.on_disk and len(paths) == len(found):
        store = Store.for_files(
            paths, [*(file for path in paths for file in files_of(path)), *joined.linked], joined.choices
        )
    episodes, findings = resolve_episode_ends(convert(named, joined, store), sources, reading, time_limit)
    notes: list[str] = []
    questions: list[str] = []
    for (name, source), ends in zip(named, findings, strict=True):
        prefix = f"In {name}: " if len(named) > 1 else ""
        notes += [prefix + note for note in (*source.notes, *ends.notes)]
        # D4RL defines a terminal as a termination, and unflagged rows as one episode, so its questions are only notes.
        (notes if source.format == "d4rl" else questions).extend(prefix + question for question in ends.questions)
        questions += [prefix + question for question in source.questions]
    episodes = episodes.noting(*notes)
    if reading.num_episodes is not None:
        seed = seed if reading.select_seed is None else reading.select_seed
        episodes = select_episodes(episodes, reading.num_episodes, reading.select or "first", seed, name_of(listed))
    # HDF5 sorts its keys, so their order counts only in Dreamer's files, or if the user listed them.
    is_ordered = joined.format == "dreamer" or isinstance(reading.columns.get("observations"), list)
    normalized = _are_normalized(sources, reading, spec)
    return Loaded(episodes, joined.format, tuple(questions), normalized, is_ordered, reading.actions)


def _names(listed: Sequence[Any]) -> list[str]:
    numbers = [f" {number}" if len(listed) > 1 else "" for number in range(len(listed))]
    return [item if isinstance(item, str) else f"arrays{number}" for item, number in zip(listed, numbers, strict=True)]


def _source(member: Any, name: str, reading: Reading, spec: Spec | None) -> Source:
    if isinstance(member, Path):
        return read_path(member, reading, spec)
    return source_of(member) if isinstance(member, Episodes) else read_content(member, name, reading, spec)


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
