"""A `StepSampler` draws single steps from a replay, with n-step returns, priorities or hindsight goals."""

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.core.record import to_device
from voltrl.data.buffers.hindsight import Hindsight
from voltrl.data.buffers.priorities import Priorities
from voltrl.data.buffers.replay import Replay


class StepSampler:
    """Its batches are step records `[B]`. With priorities, they also have each step's `importance`, `[B, 1]`.

    With `n_step` above 1, `next` is the outcome of up to n steps. Those stop early at the episode's end, or at its
    newest step. `next` then has no `reward`, so a loss that expects one step fails instead of learning wrong values:

    ```
    next
        rewards     [B, n] the steps' rewards, and zeros after them
        steps       [B, 1] how many steps were taken
    ```
    """

    def __init__(self, replay: Replay, n_step: int, priorities: Priorities | None, hindsight: Hindsight | None) -> None:
        self.replay, self.n_step, self.priorities, self.hindsight = replay, n_step, priorities, hindsight

    def sample(self, count: int, correction: float = 1.0) -> TensorDict:
        """`correction` is the exponent of the importance weights."""
        if self.priorities is None:
            first, importance = self.replay.draw(count), None
        else:
            first, importance = self.priorities.draw(count, correction)
        batch = self.replay.read(first)
        if importance is not None:
            batch["importance"] = self._send(importance[:, None])
        if self.n_step > 1 or self.hindsight is not None:
            self._replace_outcome(batch, self.replay.onward(first[:, 1], self.n_step))
        return batch

    def _replace_outcome(self, batch: TensorDict, rows: np.ndarray) -> None:
        rewards, terminated = (self.replay.column((name,), rows) for name in ("reward", "terminated"))
        write_goals = None if self.hindsight is None else self.hindsight.relabel(rows, rewards, terminated)
        is_taken = np.diff(rows, prepend=-1) > 0
        if write_goals is not None:  # another goal can end an episode earlier
            is_taken[:, 1:] &= ~np.logical_or.accumulate(terminated.cpu().numpy(), 1)[:, :-1]
        steps = is_taken.sum(1)
        last, has_ended = rows[np.arange(len(rows)), steps - 1], terminated.any(1, keepdim=True)
        truncated = self.replay.column(("truncated",), last[:, None])
        outcome = {"terminated": has_ended, "truncated": truncated, "done": has_ended | truncated}
        if self.n_step == 1:
            outcome |= {"observation": batch["next", "observation"], "reward": rewards}
        else:
            outcome |= {"rewards": rewards * self._send(is_taken), "steps": self._send(steps[:, None])}
            outcome["observation"] = self.replay.column(("observation",), last)
        batch["next"] = TensorDict(outcome, batch.shape)
        if write_goals is not None:
            write_goals(batch["observation"])
            write_goals(batch["next", "observation"])

    def _send(self, array: np.ndarray) -> torch.Tensor:
        return to_device(torch.from_numpy(array), self.replay.device)
