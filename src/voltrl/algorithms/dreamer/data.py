"""Dreamer trains on long windows `[B, T]`. Each window comes with the state that it starts from."""

from fractions import Fraction
from typing import Annotated, Any

import numpy as np
from tensordict import TensorDict

from voltrl.algorithms.dreamer.base import Dreamer
from voltrl.algorithms.dreamer.world_model import State
from voltrl.core import AnyEnv, check_arguments, convert, distributed
from voltrl.data import FOR_SINGLE_STEPS, Replay, ReplayDataModule, Rows, Window
from voltrl.errors import require
from voltrl.limits import AtLeast, BatchSize, Limit, NumEnvs, Positive, UpdatesPerStep


class OnlineQueue:
    """Cuts the rows that a replay gets from now on into windows that do not overlap, and hands each out once."""

    def __init__(self, replay: Replay) -> None:
        self._replay, self._window = replay, replay.window or Window()
        self._seen = replay.written
        self._growing: dict[int, list[int]] = {}  # maps a stream's latest row to its window's first row and size
        self._queue: list[int] = []

    def take(self, most: int) -> np.ndarray:
        """Return up to `most` of the oldest waiting windows, in the form that `Replay.draw` returns."""
        numbers = np.arange(max(self._seen, self._replay.oldest), self._replay.written)
        for row, back in zip(numbers.tolist(), self._replay.backs(numbers).tolist(), strict=True):
            if not back and not self._window.across_episodes:
                continue  # no step led to it
            first, size = self._growing.pop(row - back, (row, 0))
            if size + 1 == self._window.length:
                self._queue.append(first)
            else:
                self._growing[row] = [first, size + 1]
        self._seen = self._replay.written
        waiting = [row for row in self._queue if row >= self._replay.oldest]
        self._queue = waiting[most:]
        return self._replay.windows_from(np.array(waiting[:most], np.int64))

    def state_dict(self) -> dict[str, Any]:
        return {"seen": self._seen, "growing": dict(self._growing), "queue": list(self._queue)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen, self._growing, self._queue = state["seen"], dict(state["growing"]), list(state["queue"])


class DreamerDataModule(ReplayDataModule):
    """The defaults are V3's. A batch's `batch_size` is only `[B]`, because its `context` has no time axis.

    Args:
        length: T, the number of rows in a window that are trained on.
        train_ratio: How many rows are trained on for each action taken. It decides `updates_per_step`.
        warmup_steps: How many actions are taken before the first update. The default is enough to give each row of a
            batch its own window, or 0 if there is a dataset.
        random_warmup: Whether the warm-up takes uniformly random actions instead of the untrained policy's.
        across_episodes: Whether a window may continue into the next episode. With None, it may unless every episode is
            known to be long enough for a window, as in dm_control.
        fresh_first: Whether a batch first takes the steps that have not been trained on, and then draws at random.
        replay_context: Whether the replay stores each row's h and z, so that a window starts from them instead of from
            zeros. They come first from acting, and later from the latest update on that row.
    """

    refused_settings = (*FOR_SINGLE_STEPS, "data.n_step", "data.weights", "data.updates_per_step")

    def __init__(
        self,
        env: AnyEnv,
        *,
        batch_size: BatchSize = 16,
        length: Annotated[int, AtLeast(2), Limit(65_536)] = 64,
        train_ratio: Positive = 32.0,
        num_envs: NumEnvs = 16,
        warmup_steps: int | None = None,
        random_warmup: bool = False,
        across_episodes: bool | None = True,
        fresh_first: bool = True,
        replay_context: bool = True,
        **settings: Any,
    ) -> None:
        check_arguments(self, "data.")  # the schedule needs them before the base class has checked them
        require(
            "updates_per_step" not in settings,
            "Set data.train_ratio, not data.updates_per_step. Dreamer derives the second from the first.",
        )
        if warmup_steps is None:
            warmup_steps = (batch_size + num_envs) * length if settings.get("dataset") is None else 0
        settings |= {"batch_size": batch_size, "num_envs": num_envs, "warmup_steps": warmup_steps}
        ratio = convert("data.train_ratio / (batch_size × length)", train_ratio / (batch_size * length), UpdatesPerStep)
        super().__init__(env, updates_per_step=ratio, **settings)
        self.length, self.random_warmup, self.across_episodes = length, random_warmup, across_episodes
        self.fresh_first, self.replay_context = fresh_first, replay_context
        self._saved_fresh: list[dict[str, Any]] = []
        self._fresh: OnlineQueue | None = None

    def set_batches_per_update(self, batches: int) -> None:
        """The train ratio stays as it is, so larger updates come less often."""
        self.updates_per_step *= Fraction(self.batches_per_update, batches)
        super().set_batches_per_update(batches)

    def window(self) -> Window:
        may_be_short = self.spec.terminates or (self.spec.episode_length or 0) < self.length
        if self.across_episodes or (self.across_episodes is None and may_be_short):
            return Window(self.length, across_episodes=True)
        return Window(self.length - 1, before=1)  # so that an episode's first observation is trained on too

    def stored_state(self, state: TensorDict) -> Rows:
        if not self.replay_context:
            return {}
        model: Any = self.trainer.lightning_module
        require(
            isinstance(model, Dreamer),
            f"Dreamer's replay context does not suit {type(model).__name__}. Set data.replay_context=false.",
        )
        return model.model.rssm.pack(State(state["h"], state["z"]))

    def train_dataloader(self) -> Any:
        earlier = getattr(self, "replay", None)
        loader = super().train_dataloader()
        if self.fresh_first and self.replay is not earlier:
            self._fresh = OnlineQueue(self.replay)
            if len(self._saved_fresh) == distributed.world_size():
                self._fresh.load_state_dict(self._saved_fresh[distributed.rank()])
        self._saved_fresh = []
        return loader

    def next_batch(self) -> TensorDict:
        self.collect()
        windows = [] if self._fresh is None else [self._fresh.take(self.rank_batch_size)]
        if missing := self.rank_batch_size - sum(map(len, windows)):
            windows.append(self.replay.draw(missing))
        self._windows = np.concatenate(windows)
        batch = self.replay.read(self._windows)
        batch.batch_size = batch.batch_size[:1]
        if self.replay_context:
            batch["context"] = self.replay.states(self._windows[:, 0])
        return batch

    def after_update(self, outputs: Any) -> None:
        if self.replay_context:
            self.replay.set_states(self._windows[:, 1:], outputs["states"])

    def state_dict(self) -> dict[str, Any]:
        fresh = [] if self._fresh is None else distributed.gather(self._fresh.state_dict())
        return {**super().state_dict(), "fresh": fresh}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._saved_fresh = state_dict["fresh"]
