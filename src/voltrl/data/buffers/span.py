"""A sample spans several steps if its target is an n-step return, or if its action is a chunk."""

from typing import NamedTuple

from tensordict import TensorDict
from torch import Tensor

from voltrl.system.tree import Tree


class Span(NamedTuple):
    """A sample covers `n_step` decisions, each of `chunk` actions. It ends early where its episode's data does.

    The batch stays a step record `[B]`, whose `next` is the outcome of all the steps. That has no `reward`, so a loss
    that expects one step fails instead of learning wrong values:

    ```
    next
        rewards     [B, n] the steps' rewards up to a termination, and zeros after them
        steps       [B, 1] how many of the rewards count
    chunk
        action      [B, H, ...] the first decision. After the episode's last action, that one repeats.
        mask        [B, H] False for a repeat, unless the episode has terminated and so any action would do
    ```
    """

    n_step: int = 1
    chunk: int = 1

    @property
    def steps(self) -> int:
        return self.n_step * self.chunk

    def extend(
        self,
        batch: TensorDict,
        observation: Tree,
        *,
        action: Tensor,
        reward: Tensor,
        terminated: Tensor,
        truncated: Tensor,
        is_held: Tensor,
    ) -> None:
        """Give a batch of single steps the outcome of the steps `[B, n]`, the last of which led to `observation`.

        Where the data lacks a step, `is_held` is False and the step before it is repeated.
        """
        has_ended = terminated.any(1, keepdim=True)
        truncated = truncated[:, -1:] & ~has_ended
        outcome = {"terminated": has_ended, "truncated": truncated, "done": has_ended | truncated}
        if self.steps == 1:
            outcome["reward"] = reward
        else:
            counts = is_held & (terminated.cumsum(1) == terminated)  # a recording may go on after a termination
            outcome |= {"rewards": reward * counts, "steps": counts.sum(1, keepdim=True)}
        batch["next"] = TensorDict({**outcome, "observation": observation}, batch.shape)
        if self.chunk > 1:
            chunk = {"action": action[:, : self.chunk], "mask": (is_held | has_ended)[:, : self.chunk]}
            batch["chunk"] = TensorDict(chunk, batch.shape)
