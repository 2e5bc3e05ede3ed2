"""`EpisodeSampler` draws batches from a fixed dataset. If that is on disk, a `Prefetcher` reads them ahead."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.core.record import Window, step_record
from voltrl.core.spec import Spec
from voltrl.data.buffers.span import Span
from voltrl.data.buffers.windows import draw_windows
from voltrl.datasets.cache import advise_random_access
from voltrl.datasets.episodes import PER_STEP, Episodes
from voltrl.errors import require
from voltrl.system.tree import Tree, map_tree

_AHEAD = 4  # batches, each in a thread of its own, so that the disk has several reads to work on


class Prefetcher:
    """Returns the same batches as `draw(None)` would, and leaves torch's generator in the same state.

    This works because each update's seed is known in advance. NumPy reads without holding the GIL.
    """

    def __init__(self, draw: Callable[[torch.Generator | None], TensorDict], seed_of: Callable[[int], int]) -> None:
        self._draw, self._seed_of = draw, seed_of
        self._threads = ThreadPoolExecutor(_AHEAD, "voltrl-prefetch")
        self._pending: dict[int, Future[tuple[torch.Tensor, TensorDict, torch.Tensor]]] = {}

    def batch(self, update: int) -> TensorDict:
        self._pending = {
            coming: self._pending.get(coming) or self._threads.submit(self._fetch, coming)
            for coming in range(update, update + _AHEAD + 1)
        }
        before, batch, after = self._pending[update].result()
        if not torch.equal(before, torch.get_rng_state()):  # something else has drawn in this update
            return self._draw(None)
        torch.set_rng_state(after)
        return batch

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _fetch(self, update: int) -> tuple[torch.Tensor, TensorDict, torch.Tensor]:
        generator = torch.Generator().manual_seed(self._seed_of(update))
        return generator.get_state(), self._draw(generator), generator.get_state()


class EpisodeSampler:
    """Returns the same batches as a `Replay` of `episodes.to_rows()` would, but stores nothing per step.

    It numbers the rows as that replay does. Each observation of an episode has a row, including the final one.
    A `span` is for single steps, and not for a `window`.
    """

    def __init__(
        self,
        episodes: Episodes,
        spec: Spec,
        window: Window | None = None,
        extras: dict[str, np.ndarray] | None = None,
        *,
        bootstraps: bool = True,
        span: Span = Span(),  # noqa: B008 (it cannot change)
    ) -> None:
        self.episodes, self.spec, self.window, self.extras = episodes, spec, window, extras or {}
        self.span, self._shape = span, window or Window(after=span.steps - 1)
        self._stream_length = self._shape.length if self._shape.across_episodes else 0
        if self._stream_length:  # such a window is gathered as single steps
            self._shape = Window()
        for name, column in self.extras.items():
            if len(column) != episodes.steps:
                raise ValueError(f"extras()[{name!r}] has {len(column)} rows, for {episodes.steps} steps")
        self._usable = episodes.lengths - (bootstraps & ~episodes.known_finals & ~episodes.terminated)
        self._first_steps = episodes.first_steps
        self._first_rows = np.cumsum(self._usable + 1) - (self._usable + 1)
        self._rows = int(self._usable.sum()) + len(self._usable)
        self._is_advised = False
        self._encode = episodes.encoder(spec)
        require(
            self._usable.max() >= self._shape.length,
            f"The data holds no episode with {self._shape.length} consecutive steps and the observation after them.\n"
            "Use shorter windows, or other data.",
        )

    def __len__(self) -> int:
        return self._rows

    def sample(self, batch_size: int, generator: torch.Generator | None = None) -> TensorDict:
        """Sample uniformly from all windows, with replacement. With `weights`, a dataset is drawn first."""
        if not self._is_advised:  # not earlier, because the first passes over the data gain from reading ahead
            self._is_advised = True
            advise_random_access(self.episodes.take((*PER_STEP, "final_observations"), slice(None)) | self.extras)
        episode, first = self._draw(batch_size, generator).T
        if self._stream_length:
            return self._streams(self._first_rows[episode] + first - 1)
        offsets = np.arange(-1 - self._shape.before, self._shape.length + self._shape.after)
        return self._gather(episode, np.clip(first[:, None] + offsets, 0, self._usable[episode, None]))

    def _streams(self, first_rows: np.ndarray) -> TensorDict:
        """Return windows that go on from one episode to the next, and from the last to the first."""
        rows = (first_rows[:, None] + np.arange(self._stream_length)).ravel() % self._rows
        episode = np.searchsorted(self._first_rows, rows, "right") - 1
        after = rows - self._first_rows[episode]
        steps = self._gather(episode, np.stack([np.maximum(after - 1, 0), after], 1))
        return steps.reshape(len(first_rows), self._stream_length)

    def _draw(self, count: int, generator: torch.Generator | None) -> np.ndarray:
        origins, weights = self.episodes.origins, self.episodes.weights
        if origins is None or not weights:
            return draw_windows(self._rows, count, self._whole_windows, generator)
        edges = np.append(self._first_rows, self._rows)[np.searchsorted(origins, np.arange(len(weights) + 1))]
        shares = torch.tensor(weights * (np.diff(edges) > 0), dtype=torch.float64)  # few may be among held-out episodes
        drawn, windows = torch.multinomial(shares, count, True, generator=generator).numpy(), np.empty((count, 2), int)
        for origin in np.unique(drawn):
            first, stop = edges[origin : origin + 2].tolist()
            within = partial(self._whole_windows, first_row=first)
            windows[drawn == origin] = draw_windows(stop - first, int((drawn == origin).sum()), within, generator)
        return windows

    def _whole_windows(self, rows: np.ndarray, first_row: int = 0) -> np.ndarray:
        """Keep the rows that a whole window's first step leads to.

        Return their episodes and positions, `[count, 2]`.
        """
        rows = rows + first_row
        order = rows.argsort()  # a search in rising order stays in the processor's cache
        episode = np.empty_like(rows)
        episode[order] = np.searchsorted(self._first_rows, rows[order], "right") - 1
        position = rows - self._first_rows[episode]
        is_whole = (position > 0) & (position + self._shape.length - 1 <= self._usable[episode])
        return np.stack([episode, position], 1)[is_whole]

    def _gather(self, episode: np.ndarray, positions: np.ndarray) -> TensorDict:
        """Build a batch. `positions` `[B, T + 1]` count the steps taken in the episode. Padding repeats a position."""
        episodes, start, after = self.episodes, self._first_steps[episode, None], positions[:, 1:]
        length = episodes.lengths[episode, None]
        seen = positions[:, [0, -1]] if self.window is None else positions
        observation = self._observations(episode, start + np.minimum(seen, length - 1), seen == length)
        steps = start + np.maximum(after - 1, 0)
        values = {
            "action": self.spec.action.encode(_take(episodes.actions, steps.reshape(-1))),
            "reward": _take(episodes.rewards, steps).astype(np.float32, copy=False),
            "terminated": np.where(after == length, episodes.terminated[episode, None], self._terminals(steps)),
            **{name: _take(column, steps) for name, column in self.extras.items()},
        }
        values["action"] = values["action"].reshape(*steps.shape, *values["action"].shape[1:])
        values["truncated"] = (after == self._usable[episode, None]) & ~values["terminated"]
        if self._shape.before or self._stream_length:
            for array in values.values():
                array[after == 0] = 0
        values["step_count"] = positions[:, :-1]
        if episodes.tasks is not None:
            values["task"] = np.repeat(episodes.tasks[episode, None], after.shape[1], 1)
        is_held = positions[:, :-1] != after
        if self.window is not None:
            values["mask"] = is_held
        now, then = (0, 1) if self.window is None else (slice(None, -1), slice(1, None))
        batch = step_record(
            observation=map_tree(lambda array: torch.from_numpy(array[:, now]), observation),
            next_observation=map_tree(lambda array: torch.from_numpy(array[:, then]), observation),
            **{name: torch.from_numpy(array[:, 0] if self.window is None else array) for name, array in values.items()},
        )
        if self.span.steps > 1:
            onward = {name: torch.from_numpy(values[name]) for name in ("action", "reward", "terminated", "truncated")}
            self.span.extend(batch, batch["next", "observation"], is_held=torch.from_numpy(is_held), **onward)
        return batch

    def _observations(self, episode: np.ndarray, steps: np.ndarray, is_final: np.ndarray) -> Tree:
        def gather(observations: np.ndarray, final: np.ndarray | None = None) -> np.ndarray:
            values = _take(observations, steps)
            if final is not None:
                values[is_final] = final[episode[is_final.nonzero()[0]]]
            return values

        finals = [] if self.episodes.final_observations is None else [self.episodes.final_observations]
        return self._encode(map_tree(gather, self.episodes.observations, *finals))

    def _terminals(self, steps: np.ndarray) -> np.ndarray | bool:
        return False if self.episodes.terminals is None else self.episodes.terminals[steps]


def _take(array: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """`take` reads memory faster than indexing does, but it would first copy the whole of a strided array."""
    return array.take(rows, 0) if array.flags.c_contiguous else array[rows]
