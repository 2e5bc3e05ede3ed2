"""A policy may choose a chunk of H actions at once, and play them without looking again (Li et al., 2025).

A model says so with its attribute `chunk`. Its batches then hold the logged chunks, and `td_target` spans them.
"""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.core.policy import Policy
from voltrl.core.spec import Spec
from voltrl.errors import require
from voltrl.system.tree import Tree


def logged_chunk(batch: TensorDict) -> tuple[Tensor, Tensor]:
    """Return each sample's actions `[B, H, ...]`, and the mask `[B, H]` of those that are known. H may be 1."""
    if "chunk" in batch:
        return batch["chunk", "action"], batch["chunk", "mask"]
    return batch["action"][:, None], batch["action"].new_ones(len(batch), 1, dtype=torch.bool)


class ChunkPolicy(Policy):
    """A subclass writes `choose`. The state has the chosen actions, as `queue`, and how many of them were `played`."""

    def __init__(self, spec: Spec, chunk: int = 1) -> None:
        super().__init__(spec)
        require(
            chunk == 1 or not spec.has_mask,
            f"model.chunk={chunk} would choose actions before their masks are known. Set model.chunk=1.",
        )
        self.chunk = chunk

    def choose(self, step: TensorDict, state: TensorDict, *, explore: bool) -> Tensor:
        """Return the next H actions, `[B, H, ...]`."""
        raise NotImplementedError

    def observe(self, step: TensorDict, state: TensorDict) -> TensorDict:
        """Return the state after this observation. It is called at every step, and before `choose`."""
        return state

    def initial_state(self, count: int) -> TensorDict:
        if self.chunk == 1:
            return TensorDict(batch_size=[count])
        blank = torch.as_tensor(self.spec.blank_actions(count * self.chunk), device=self.device)
        played = blank.new_zeros(count, dtype=torch.long)
        return TensorDict(queue=blank.unflatten(0, (count, self.chunk)), played=played, batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        state = self.observe(step, state)
        if self.chunk == 1:
            return TensorDict({"action": self.choose(step, state, explore=explore)[:, 0]}, step.shape), state
        queue = state["queue"]
        if "played" not in state:  # `act_batch` has seen that all are due
            queue, played = (
                self.choose(step, state, explore=explore).to(queue.dtype),
                queue.new_zeros(len(queue)).long(),
            )
        else:
            queue, played = self._refilled(step, state, explore), state["played"]
        state = state.clone(False).update({"queue": queue.roll(-1, 1), "played": (played + 1) % self.chunk})
        return TensorDict({"action": queue[:, 0]}, step.shape), state

    def act_batch(
        self, observation: Tree, is_init: Any, state: TensorDict, *, explore: bool, task: Any = None
    ) -> tuple[TensorDict, TensorDict]:
        """A compiled graph cannot branch, so it serves only the steps at which every copy chooses."""
        if self.chunk > 1 and state["played"].any():
            return self._act_eagerly(observation, is_init, task, state, explore)
        state = state.exclude("played") if self.chunk > 1 else state
        return super().act_batch(observation, is_init, state, explore=explore, task=task)

    def _refilled(self, step: TensorDict, state: TensorDict, explore: bool) -> Tensor:
        queue, is_due = state["queue"], state["played"] == 0
        if torch.compiler.is_exporting():  # a file cannot branch either, so it always chooses
            return self.choose(step, state, explore=explore).where(is_due.view(-1, *[1] * (queue.ndim - 1)), queue)
        if not is_due.any():
            return queue
        return queue.index_put((is_due,), self.choose(step[is_due], state[is_due], explore=explore).to(queue.dtype))
