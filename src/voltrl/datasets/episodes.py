"""Every dataset is read into an `Episodes`."""

from __future__ import annotations

import json
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from voltrl.core.spaces import Text
from voltrl.core.spec import Spec
from voltrl.datasets.cache import Store
from voltrl.system.tree import Tree, leaves, map_tree

CHUNK_BYTES = 1 << 24

PER_STEP = ("observations", "actions", "rewards", "terminals")
PER_EPISODE = ("lengths", "terminated", "final_observations", "has_final", "tasks", "origins", "recorded_returns")


@dataclass(frozen=True)
class Episodes:
    """E episodes with N steps in all. They are stored back to back, in the environment's own units.

    The arrays of a large dataset are memory-mapped. Use `parts` or `per_step` to process them a piece at a time.

    Attributes:
        observations: `[N, ...]`. Each is the observation that its step's action was chosen from.
        actions: `[N, ...]`. An action of several parts is one row, as `Composite.flatten` gives it.
        rewards: `[N]`.
        lengths: `[E]`, in steps.
        terminated: `[E]`. The other episodes were truncated.
        final_observations: `[E, ...]`, or None if the source lacks them.
        spec: The spaces, if the source states them.
        notes: The assumptions that were made in reading the data. They are shown to the user.
        has_final: `[E]`. It is set if only some of the `final_observations` are known.
        tasks: `[E]` task ids, in multi-task data.
        terminals: `[N]`. It is set if the recording continues after a termination, as in antmaze.
        questions: What speaks against this reading, each with its remedy. Training refuses data that has any.
        texts: The distinct strings of each observation that is text, by its path. Its array holds indices into them.
        origins: `[E]`, the place of each episode's dataset in the list that was joined.
        weights: Each of those datasets' share of the samples. Without them, every step is as likely.
        recorded_returns: `[E]`. It is set if `data.rewards` has changed the rewards.
    """

    observations: Tree
    actions: np.ndarray
    rewards: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    final_observations: Tree | None = None
    spec: Spec | None = None
    notes: tuple[str, ...] = ()
    has_final: np.ndarray | None = None
    tasks: np.ndarray | None = None
    terminals: np.ndarray | None = None
    texts: dict[str, tuple[str, ...]] = field(default_factory=dict)
    questions: tuple[str, ...] = ()
    origins: np.ndarray | None = None
    weights: tuple[float, ...] = ()
    recorded_returns: np.ndarray | None = None
    # This is not a field, so `dataclasses.replace` drops it, together with the results cached for the old values.
    store = Store()

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @property
    def last_steps(self) -> np.ndarray:
        """`[E]`, the index of each episode's last step."""
        return np.cumsum(self.lengths) - 1

    @property
    def first_steps(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    @property
    def step_counts(self) -> np.ndarray:
        """`[N]`, each step's position in its episode."""
        return np.arange(self.steps) - np.repeat(self.first_steps, self.lengths)

    @property
    def returns(self) -> np.ndarray:
        def produce() -> Iterator[dict[str, np.ndarray]]:
            for part in self.parts():
                yield {"returns": np.add.reduceat(part.rewards.astype(np.float64), part.first_steps)}

        return self.store.keep("returns", produce)["returns"]

    @property
    def known_finals(self) -> np.ndarray:
        """`[E]`, whether an episode has its final observation."""
        known = np.full(len(self.lengths), self.final_observations is not None)
        return known if self.has_final is None else self.has_final

    def flags(self) -> tuple[np.ndarray, np.ndarray]:
        """Return `terminated` and `truncated` for each step."""
        terminated, truncated = np.zeros((2, self.steps), bool)
        if self.terminals is not None:
            terminated |= self.terminals
        terminated[self.last_steps], truncated[self.last_steps] = self.terminated, ~self.terminated
        return terminated, truncated

    def part(self, first: int, stop: int, first_step: int | None = None) -> Episodes:
        """Return a view of the episodes `first` to `stop - 1`. Pass `first_step` to avoid summing earlier lengths."""
        start = int(self.lengths[:first].sum()) if first_step is None else first_step
        steps = slice(start, start + int(self.lengths[first:stop].sum()))
        return replace(self, **self.take(PER_STEP, steps), **self.take(PER_EPISODE, slice(first, stop)))

    def parts(self, steps: int = 1 << 18) -> Iterator[Episodes]:
        """Yield views of whole episodes, in order. Each view has about this many steps."""
        starts = self.first_steps
        firsts = np.flatnonzero(np.diff(starts // steps, prepend=-1)).tolist()
        for first, stop in zip(firsts, [*firsts[1:], len(starts)], strict=True):
            yield self.part(first, stop, int(starts[first]))

    def per_step(self, function: Callable[[Episodes], dict[str, np.ndarray]]) -> dict[str, np.ndarray]:
        """Apply `function` to each of `parts()`, and concatenate the results. They go to disk if the data is there."""
        return self.store.hold(lambda: map(function, self.parts()))

    def take(self, names: tuple[str, ...], index: Any) -> dict[str, Any]:
        """Return the rows `index` of the named attributes. Attributes that are None are left out."""
        present = {name: values for name in names if (values := getattr(self, name)) is not None}
        return map_tree(lambda array: array[index], present)

    def encoder(self, spec: Spec) -> Callable[[Tree], Tree]:
        """Return a function that converts rows of `observations` to our units. It encodes each text only once."""
        if not self.texts:
            return spec.encode_observation
        encoders = {path: self.part_encoder(spec, path) for path in spec.parts}
        paths = iter(encoders)
        nested = map_tree(lambda _: encoders[next(paths)], spec.observation)
        return lambda rows: map_tree(lambda encode, values: encode(values), nested, rows)

    def part_encoder(self, spec: Spec, path: str) -> Callable[[np.ndarray], np.ndarray]:
        """Return the same for one of `spec.parts`."""
        space = spec.parts[path]
        if not isinstance(space, Text) or path not in self.texts:
            return space.encode
        table = space.encode(self.texts[path])
        return lambda indices: table.take(indices, 0)

    def encode_observations(self, spec: Spec, rows: Tree) -> Tree:
        """Convert rows of `observations` or `final_observations` to our units."""
        return self.encoder(spec)(rows)

    def changed(self, change: str, **values: Any) -> Episodes:
        """Return a copy with new `values` in the same store. `change` goes into the cache key, so it must be unique."""
        return replace(self, **values).kept_in(self.store.after(change) if change else self.store)

    def noting(self, *notes: str) -> Episodes:
        return self.changed("", notes=(*self.notes, *notes))

    def asking(self, *questions: str) -> Episodes:
        return self.changed("", questions=(*self.questions, *questions))

    def kept_in(self, store: Store) -> Episodes:
        if store.on_disk:
            object.__setattr__(self, "store", store)
        return self

    def extremes(self, name: str) -> tuple[Tree, Tree]:
        """Return the minimum and the maximum of each element of `observations`, `actions` or `rewards`."""

        def of(array: np.ndarray) -> np.ndarray:
            least = greatest = array[0]
            for rows in chunks(array):
                least, greatest = np.minimum(least, rows.min(0)), np.maximum(greatest, rows.max(0))
            return np.stack([least, greatest])

        title = f"Measuring the {name}" if self.store.on_disk else ""
        both = self.store.keep(f"extremes-of-{name}", lambda: [{name: map_tree(of, getattr(self, name))}], title=title)
        return map_tree(lambda pair: pair[0], both[name]), map_tree(lambda pair: pair[1], both[name])

    def checksum(self) -> int:
        def produce() -> Iterator[dict[str, np.ndarray]]:
            checksum = zlib.crc32(json.dumps(self.texts).encode()) if self.texts else 0
            for _, array in leaves(self.take(("observations", "actions", "rewards", "lengths"), slice(None))):
                for rows in chunks(array):
                    checksum = zlib.crc32(np.ascontiguousarray(rows).data, checksum)
            yield {"checksum": np.array([checksum])}

        title = "Taking the data's checksum" if self.store.on_disk else ""
        return int(self.store.keep("checksum", produce, title=title)["checksum"][0])

    def to_rows(
        self, spec: Spec, extras: dict[str, np.ndarray] | None = None, *, bootstraps: bool = True
    ) -> dict[str, Any]:
        """Return the episodes as replay rows, encoded by `spec`. `extras` are further columns with one value per step.

        If an episode lacks its final observation, its last observation is used instead. That would give a wrong target
        for a truncated step, so such a step is left out if the learner `bootstraps`.
        """
        starts, ends = self.first_steps, self.last_steps + 1
        terminated, truncated = self.flags()
        final, usable = self.final_observations, np.ones(self.steps, bool)
        if final is None:
            final = map_tree(lambda array: array[self.last_steps], self.observations)
        if bootstraps:
            usable[self.last_steps] = self.known_finals | self.terminated
            truncated = truncated & usable | np.roll(~usable & (self.step_counts > 0), -1) & ~terminated
        steps: dict[str, Any] = {
            "action": spec.action.encode(self.actions),
            "reward": self.rewards.astype(np.float32),
            "terminated": terminated,
            "truncated": truncated,
            "back": np.ones(self.steps, np.int32),
            "step_count": self.step_counts.astype(np.int32) + 1,
            **(extras or {}),
        }
        observations = map_tree(lambda array, last: np.insert(array, ends, last, 0), self.observations, final)
        rows = {name: np.insert(column, starts, 0, 0) for name, column in steps.items()}
        rows["observation"] = self.encode_observations(spec, observations)
        if self.tasks is not None:
            rows["task"] = np.repeat(self.tasks, self.lengths + 1)
        keep = np.insert(usable, starts, True)
        return rows if keep.all() else map_tree(lambda column: column[keep], rows)


def step_bytes(tree: Tree) -> int:
    return sum(math.prod(array.shape[1:]) * array.itemsize for _, array in leaves(tree))


def chunks(array: np.ndarray) -> Iterator[np.ndarray]:
    """Yield consecutive rows, in chunks that are small enough to copy."""
    size = max(1, CHUNK_BYTES // max(1, step_bytes(array)))
    return (array[start : start + size] for start in range(0, len(array), size))
