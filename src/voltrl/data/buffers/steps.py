"""A `StepSampler` draws steps from a replay, with n-step returns, chunks, priorities or hindsight goals."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.core.record import to_device
from voltrl.data.buffers.hindsight import Hindsight
from voltrl.data.buffers.priorities import Priorities
from voltrl.data.buffers.replay import Replay
from voltrl.data.buffers.span import Span


class StepSampler:
    """Its batches are step records `[B]`. With priorities, they also have each step's `importance`, `[B, 1]`."""

    def __init__(
        self, replay: Replay, n_step: int, priorities: Priorities | None, hindsight: Hindsight | None, chunk: int = 1
    ) -> None:
        self.replay, self.span, self.priorities, self.hindsight = replay, Span(n_step, chunk), priorities, hindsight

    def sample(self, count: int, correction: float = 1.0) -> TensorDict:
        """`correction` is the exponent of the importance weights."""
        if self.priorities is None:
            first, importance = self.replay.draw(count), None
        else:
            first, importance = self.priorities.draw(count, correction)
        batch = self.replay.read(first)
        if importance is not None:
            batch["importance"] = self._send(importance[:, None])
        if self.span.steps > 1 or self.hindsight is not None:
            self._replace_outcome(batch, self.replay.onward(first[:, 1], self.span.steps))
        return batch

    def _replace_outcome(self, batch: TensorDict, rows: Any) -> None:
        """`rows` `[B, n]` are those that the steps led to. An episode's newest row repeats."""
        steps = {name: self.replay.column((name,), rows) for name in ("action", "reward", "terminated", "truncated")}
        if self.hindsight is not None:
            write_goals = self.hindsight.relabel(rows, steps["reward"], steps["terminated"])
        numbers = self._send(rows)
        is_held = numbers.diff(prepend=numbers[:, :1] - 1) > 0
        self.span.extend(batch, self.replay.column(("observation",), rows[:, -1]), is_held=is_held, **steps)
        if self.hindsight is not None:
            write_goals(batch["observation"])
            write_goals(batch["next", "observation"])

    def _send(self, values: Any) -> Tensor:
        return to_device(torch.as_tensor(values), self.replay.device)
