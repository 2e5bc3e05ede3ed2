"""This module reads LeRobot's datasets (Cadene et al., 2024): rows in Parquet, and cameras in MP4 files or the rows."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.core.spec import Spec
from voltrl.datasets.containers import parquet
from voltrl.datasets.containers.video import Video
from voltrl.datasets.formats import flags, source
from voltrl.datasets.formats.columns import unused_role_notes
from voltrl.datasets.formats.lerobot_meta import INFO, Episode, Feature, Meta
from voltrl.datasets.formats.source import Block, Column, EndFlags, Source
from voltrl.datasets.settings import Reading
from voltrl.datasets.texts import INSTRUCTION, STRINGS
from voltrl.errors import UserError, did_you_mean, require
from voltrl.system.memory import require_memory
from voltrl.system.tree import Tree

_AGAIN = "The dataset is incomplete or damaged: get it again."
_BOOKKEEPING = ("timestamp", "frame_index", "episode_index", "index", "task_index")
_SPELLINGS = {
    "actions": ("action", "actions"),
    "rewards": ("next.reward", "reward", "rewards"),
    "terminals": ("next.terminated", "terminated", "is_terminal"),
    "timeouts": ("next.truncated", "truncated"),
    "dones": ("next.done", "done"),
    "success": ("next.success", "success", "is_success"),
}


@dataclass(frozen=True)
class Chosen:
    """The keys of the features to read.

    Attributes:
        observations: The key of each part, by its name. A bare array has the name "", and the task has the key None.
        rewards: If it is None, each episode's last step gets `final_reward`.
        flags: The key of each of `flags.ROLES` that is read.
    """

    observations: dict[str, str | None]
    actions: list[str]
    rewards: str | None
    final_reward: float
    flags: dict[str, str]
    end_flags: EndFlags

    @property
    def always_terminates(self) -> bool:
        return not self.flags and self.end_flags == "exact"

    @property
    def keys(self) -> list[str]:
        keys = (*self.observations.values(), *self.actions, self.rewards, *self.flags.values())
        return list(dict.fromkeys(key for key in keys if key is not None))


def read(root: Path, reading: Reading, spec: Spec | None) -> Source:
    meta = Meta(root)
    chosen, notes = _choose_features(meta.features, root, reading)
    deep = {name: key for name, key in chosen.observations.items() if key and meta.features[key].bits > 8}
    for name, key in deep.items():
        feature = meta.features[key]
        if spec is not None and name in spec.parts and spec.parts[name].dtype == "uint8":
            meta.features[key] = feature._replace(bits=8, depths=None)
            notes.append(f"{key} is cut to 8 bits, because the model or the environment has bytes for it.")
        else:
            notes.append(f"{key} is read as {'millimetres' if feature.depths else f'its {feature.bits}-bit codes'}.")
    reader = _Reader(meta, chosen, terminals_continue=reading.terminals == "continue")
    require(reader.episodes, f"{root} holds no steps. Give a dataset with at least one episode.")
    return Source(
        "lerobot",
        sum(episode.length for episode in reader.episodes),
        reader.observations(reader.empty, np.empty(0, STRINGS)),
        reader.actions(reader.empty),
        reader.blocks,
        end_flags=chosen.end_flags,
        has_terminals=reader.terminals_continue,
        prefers_disk=any(meta.features[key].is_image for key in chosen.keys),
        linked=tuple(meta.files.values()),
        choices=f"{chosen} {reader.terminals_continue} {[meta.features[key].bits for key in deep.values()]}",
        notes=tuple(notes),
    )


def _choose_features(features: dict[str, Feature], root: object, reading: Reading) -> tuple[Chosen, list[str]]:
    given = reading.columns
    notes = list(unused_role_notes(given, "observations", *_SPELLINGS))
    found = {role: _feature_keys(role, features, root, reading) for role in _SPELLINGS}
    require(
        found["actions"],
        f"{root} lacks actions: it has {', '.join(features)}.\nName their features with +data.columns.actions=[KEY,…].",
    )
    rewards, terminals, timeouts, dones, success = (next(iter(found[role]), None) for role in list(_SPELLINGS)[1:])
    is_demonstration = not (rewards or success or "rewards" in given)
    otherwise = "+data.columns.rewards=KEY reads another feature, and =null reads every reward as 0."
    if is_demonstration:
        notes.append(f"It has no rewards, so each episode is taken to succeed: its last step gets 1. {otherwise}")
    elif not rewards and "rewards" in given:
        notes.append("Every reward is read as 0.")
    elif not rewards:
        rewards = success
        notes.append(f"It has no rewards, so a step gets 1 if {success} is set. {otherwise}")
    prefers_dones = dones and (timeouts or "dones" in given or reading.terminals == "terminate")
    if not terminals and success and not prefers_dones and "terminals" not in given:
        terminals = success
        if reading.terminals != "truncate":
            notes.append(
                f"An episode is read as terminated if {success} is set in its last step, and otherwise as cut short. "
                "+data.columns.terminals=KEY names another flag."
            )
    roles = {"terminals": terminals} if terminals else {"dones": dones, "timeouts": timeouts}
    flag_keys = {role: key for role, key in roles.items() if key}
    end_flags: EndFlags = "exact"
    if not terminals and (rewards or flag_keys):
        end_flags = flags.end_flags(flag_keys) if dones else "none"
    observations = _observations(features, root, given.get("observations"))
    chosen = Chosen(observations, found["actions"], rewards, is_demonstration, flag_keys, end_flags)
    if chosen.always_terminates and reading.terminals is None:
        notes.append("It has no flags, so every episode is read as terminated. data.terminals=truncate changes that.")
    if unread := [key for key in features if key not in (*chosen.keys, timeouts, *_BOOKKEEPING)]:
        notes.append(f"These features are not read: {', '.join(unread)}.")
    if None not in observations.values():
        notes.append(f"The tasks are left out. To read them, list {INSTRUCTION} in data.columns.observations.")
    return chosen, notes


def _feature_keys(role: str, features: dict[str, Feature], root: object, reading: Reading) -> list[str]:
    given = reading.columns.get(role, [key for key in _SPELLINGS[role] if key in features][:1])
    keys = [given] if isinstance(given, str) else given or []
    require(role == "actions" or len(keys) < 2, f"data.columns.{role} takes one key, not {len(keys)}.")
    for key in keys:
        require(key in features, f"{root} has no feature {key}: it has {', '.join(features)}.")
        is_numbers = not features[key].is_image and features[key].dtype != "string"
        require(
            is_numbers and (role == "actions" or math.prod(features[key].shape) == 1),
            f"{root}: {key} is {features[key].dtype} {list(features[key].shape)}, which cannot be the {role}.\n"
            f"Name another feature with +data.columns.{role}=KEY.",
        )
    return keys


def _observations(features: dict[str, Feature], root: object, given: str | list[str] | None) -> dict[str, str | None]:
    """Name each part by the last word of its key, such as `wrist` for `observation.images.wrist`, if that is unique."""
    usual = [
        key
        for key, feature in features.items()
        if key.startswith("observation") or key == "state" or (feature.is_image and not key.startswith("next"))
    ]
    require(usual or given, f"{root} lacks observations. Name them with +data.columns.observations=[KEY,…].")
    words = [key.rpartition(".")[2] for key in usual]
    names: dict[str | None, str] = {key: key.replace(".", "_").replace("/", "_") for key in features}
    for key, word in zip(usual, words, strict=True):
        names[key] = word if words.count(word) == 1 and word != INSTRUCTION and "/" not in word else names[key]
    names[None] = INSTRUCTION
    known = {name: key for key, name in names.items()} | {key: key for key in features if key != INSTRUCTION}
    for name in [given] if isinstance(given, str) else given or []:
        require(
            name in known,
            f"{root} has no feature {name}.{did_you_mean(name, known)} It has {', '.join(features)} and {INSTRUCTION}.",
        )
    if isinstance(given, str):
        return {"": known[given]}
    keys = [known[name] for name in given] if given else [*usual, None]
    return {names[key]: key for key in sorted(keys, key=names.__getitem__)}


class _Reader:
    """Streams the rows of the chosen features, and the video frames that belong to them."""

    def __init__(self, meta: Meta, chosen: Chosen, *, terminals_continue: bool) -> None:
        self.meta, self.chosen, self.terminals_continue = meta, chosen, terminals_continue
        self.features = {key: meta.features[key] for key in chosen.keys}
        self.cameras = [key for key, feature in self.features.items() if feature.dtype == "video"]
        self.tasks = meta.tasks() if None in chosen.observations.values() else None
        self.episodes = meta.episodes(self.cameras)
        self.row_bytes = sum(
            math.prod(f.shape) * (1 if f.is_image and f.bits == 8 else 8) for f in self.features.values()
        )
        require_memory(4 * self.row_bytes, f"One step of {meta.root}", f"Its {INFO} may be damaged.")
        self.empty = {key: _empty(feature, f"{meta.root / INFO}: {key}") for key, feature in self.features.items()}

    def observations(self, values: dict[str, np.ndarray], instructions: np.ndarray | None) -> Tree:
        parts = {name: instructions if key is None else values[key] for name, key in self.chosen.observations.items()}
        return parts.get("", parts)

    def actions(self, values: dict[str, np.ndarray]) -> np.ndarray:
        parts = [values[key] for key in self.chosen.actions]
        if len(parts) == 1:
            return parts[0]
        joined = np.concatenate([part.reshape(len(part), math.prod(part.shape[1:])) for part in parts], 1)
        return joined.astype(np.float32) if joined.dtype.kind == "f" else joined

    def blocks(self) -> Iterator[Block]:
        with ExitStack() as stack:
            videos = {}
            for key in self.cameras:
                _, (height, width, _), bits, _ = self.features[key]
                videos[key] = stack.enter_context(closing(Video(self.meta.rate, height, width, bits)))
            for path, episodes in itertools.groupby(self.episodes, lambda episode: episode.rows):
                for episode, rows, is_last in self._pieces(path, list(episodes)):
                    yield self._block(episode, rows, is_last, videos)

    def _pieces(self, path: Path, episodes: list[Episode]) -> Iterator[tuple[Episode, Any, bool]]:
        """Yield runs of rows that belong to one episode, and whether they end it. Unlisted episodes are skipped."""
        columns = [key for key in self.features if key not in self.cameras] + ["episode_index", "frame_index"]
        if self.cameras:
            columns.append("timestamp")
        if self.tasks is not None:
            columns.append("task_index")
        size = min(1 << 14, max(1, source.BLOCK_BYTES // max(1, self.row_bytes)))
        wanted, done = {episode.number: episode for episode in episodes}, {episode.number: 0 for episode in episodes}
        unfinished = None
        for batch in parquet.batches(path, list(dict.fromkeys(columns)), size):
            numbers, frames = (_scalars(batch, key, path) for key in ("episode_index", "frame_index"))
            edges = [0, *(np.flatnonzero(np.diff(numbers)) + 1).tolist(), len(numbers)]
            for start, stop in itertools.pairwise(edges):
                if start == stop or (episode := wanted.get(numbers[start])) is None:
                    continue
                first, done[episode.number] = done[episode.number], done[episode.number] + stop - start
                require(
                    unfinished in (None, episode)
                    and done[episode.number] <= episode.length
                    and np.array_equal(frames[start:stop], np.arange(first, done[episode.number])),
                    f"{path} does not have the {(unfinished or episode).length:,} rows of episode "
                    f"{(unfinished or episode).number} in order.\n{_AGAIN}",
                )
                unfinished = episode if done[episode.number] < episode.length else None
                yield episode, batch.slice(start, stop - start), unfinished is None
        for number, count in done.items():
            length = wanted[number].length
            require(count == length, f"{path} has {count:,} of the {length:,} rows of episode {number}.\n{_AGAIN}")

    def _block(self, episode: Episode, rows: Any, is_last: bool, videos: dict[str, Video]) -> Block:
        chosen, count = self.chosen, len(rows)
        start = rows["frame_index"][0].as_py()
        where = f"{episode.rows}, episode {episode.number}" + (f" from frame {start}" if start else "")
        values = {key: self._values(key, episode, rows, videos, where) for key in self.features}
        last = np.array([count - 1] if is_last else [], np.int64)
        columns = {role: Column(values[key], key, where) for role, key in chosen.flags.items()}
        rewards, terminals = np.zeros(count), flags.terminations(columns, 0, count)
        rewards[last] = chosen.final_reward
        terminals[last] |= chosen.always_terminates
        return Block(
            self.observations(values, self._instructions(rows, where)),
            self.actions(values),
            values[chosen.rewards].reshape(-1) if chosen.rewards else rewards,
            last_steps=last,
            terminated=terminals[last],
            terminals=terminals if self.terminals_continue else None,
        )

    def _values(self, key: str, episode: Episode, rows: Any, videos: dict[str, Video], where: str) -> np.ndarray:
        dtype, shape, bits, depths = self.features[key]
        if dtype == "image":
            return parquet.as_images(rows[key], shape[0], shape[1], f"{where}: {key}")[..., : shape[2]]
        if dtype == "video":
            path, start = episode.videos[key]
            frames = videos[key].frames(path, self._frame_numbers(start, rows, where))[..., : shape[2]]
            return frames if bits == 8 else depths.millimetres(bits)[frames] if depths else frames.astype(np.float32)
        if dtype == "string":
            return np.array([str(text or "") for text in rows[key].to_pylist()], STRINGS)
        return Column(parquet.as_numbers(rows[key], shape, f"{where}: {key}"), key, where).read()

    def _frame_numbers(self, start: float, rows: Any, where: str) -> np.ndarray:
        """LeRobot finds a row's frame by its time."""
        places = (start + _scalars(rows, "timestamp", where).astype(np.float64)) * self.meta.rate
        require(
            ((places > -0.25) & (places < 1 << 40)).all() and (np.abs(places - places.round()) < 0.25).all(),
            f"{where} has timestamps that match no frame of a video at {self.meta.rate:g} frames a second.\n"
            f"Correct the fps in {INFO}, or get the dataset again.",
        )
        return places.round().astype(np.int64)

    def _instructions(self, rows: Any, where: str) -> np.ndarray | None:
        if self.tasks is None:
            return None
        try:
            return np.array([self.tasks[index] for index in _scalars(rows, "task_index", where).tolist()], STRINGS)
        except KeyError as error:
            raise UserError(f"{where} has the task_index {error}, which meta does not list.\n{_AGAIN}") from None


def _scalars(rows: Any, key: str, where: object) -> np.ndarray:
    return parquet.as_numbers(rows[key], (), f"{where}: {key}")


def _empty(feature: Feature, where: str) -> np.ndarray:
    if feature.dtype == "string":
        return np.empty(0, STRINGS)
    is_float = feature.bits > 8 or feature.dtype.startswith("float")
    dtype = "float32" if is_float else "uint8" if feature.is_image else feature.dtype
    known = {"bool", "float32", *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64))}
    require(dtype in known, f"{where} has the type {dtype}. Leave it out of data.columns.observations.")
    return np.empty((0, *feature.shape), dtype)
