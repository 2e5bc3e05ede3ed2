"""Filling a replay from running environments."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.data.replay import Replay, Rows, blank_rows
from voltrl.data.runner import Runner


class Collector:
    """Steps one rank's environments and writes every observation to its replay, once.

    Args:
        stored_state: From the policy's state to the replay's `state` columns, if it has any.
        after_rows: Is shown all that is written.
    """

    def __init__(
        self,
        runner: Runner,
        replay: Replay,
        stored_state: Callable[[TensorDict], Rows] = lambda state: {},
        after_rows: Callable[[Rows], None] = lambda rows: None,
    ) -> None:
        self.runner, self.rollout, self.replay, self._stored_state = runner, runner.rollout, replay, stored_state
        self._after_rows, self._last_row = after_rows, np.full(len(runner.numbers), -1)

    def step(self, indices: np.ndarray, *, random: bool) -> None:
        """Take one step in each of these environments, with random actions or the exploring policy's."""
        if not self.runner.open[indices].all():
            self._start_episodes(indices[~self.runner.open[indices]])
        spec = self.rollout.envs.spec
        actions = spec.random_actions(len(indices)).numpy() if random else self.rollout.decide(indices, explore=True)
        if self.replay.blank_state and not random:
            states = self._stored_state(self.rollout.state[torch.from_numpy(indices)])
            self.replay.set_states(self._last_row[indices], states)
        outcome = self.runner.step(indices, actions)
        self._write(
            indices,
            {
                **outcome._asdict(),
                "action": actions,
                "reward": outcome.reward.astype(np.float32),
                "back": self._backs(indices),
                "step_count": self.rollout.step_count[indices],
            },
        )

    def state_dict(self) -> dict[str, Any]:
        """The runner's, with each environment's place in the replay."""
        state = self.runner.state_dict()
        for episode, row in zip(state["episodes"], self._last_row.tolist(), strict=True):
            episode["last_row"] = row
        return state

    def restore(self, state: dict[str, Any]) -> None:
        self._last_row[:] = [episode.get("last_row", -1) for episode in state["episodes"]]

    def _start_episodes(self, indices: np.ndarray) -> None:
        rows = {"observation": self.runner.start(indices), **blank_rows(self.rollout.envs.spec, len(indices))}
        if self.replay.joins_episodes:
            rows["back"] = self._backs(indices) * (self._last_row[indices] >= 0)
        self._write(indices, rows)

    def _write(self, indices: np.ndarray, rows: Rows) -> None:
        self._last_row[indices] = self.replay.append(rows)
        self._after_rows(rows)

    def _backs(self, indices: np.ndarray) -> np.ndarray:
        """How far these environments' next rows will be from their last ones."""
        return self.replay.written + np.arange(len(indices)) - self._last_row[indices]
