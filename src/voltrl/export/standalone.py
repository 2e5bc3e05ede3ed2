"""A policy as a function of plain tensors, in the environment's own units."""

from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from voltrl.core import Box, Mask, Policy, Text
from voltrl.core.composite import named_parts
from voltrl.system.tree import leaves, map_tree


class Standalone(nn.Module):
    """(*observation, is_init, *state) → (action, *next state). A policy with no state has no `is_init` either.

    Where `is_init` is set, the state that is passed in does not count, so zeros will do for a first call.
    A text is given as its embedding, and an action of several parts has an output for each.

    Args:
        task: The one task of a task set that it acts in, with that task's own spaces.
    """

    def __init__(self, policy: Policy, task: int | None) -> None:
        super().__init__()
        self.policy, self.task = policy, task
        self.spec = policy.reads if task is None else policy.spec.tasks[task].spec
        self.initial = policy.initial_state(1).to_dict()

    def example(self, count: int) -> dict[str, Tensor]:
        """The inputs, by name and in order."""
        spaces = leaves(self.spec.observation, "observation", "_")
        inputs = {name: self._example(space, count) for name, space in spaces}
        state = {name: part.new_zeros(count, *part.shape[1:]) for name, part in leaves(self.initial, "state", "_")}
        return inputs | ({"is_init": torch.ones(count, dtype=torch.bool), **state} if state else {})

    def output_names(self) -> list[str]:
        actions = named_parts(getattr(self.spec.action, "parts", None), "action", "_")
        return [name for name, _ in (*actions, *leaves(self.initial, "next_state", "_"))]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        given, count = iter(inputs), inputs[0].shape[0]
        observation = map_tree(lambda space: _encode(space, next(given)), self.spec.observation)
        observation = self.spec.normalize_observation(observation)
        is_init = next(given, torch.zeros(count, dtype=torch.bool))
        state = map_tree(
            lambda first: first.where(is_init.view(-1, *[1] * (first.ndim - 1)), next(given)), self.initial
        )
        step = {"observation": observation, "is_init": is_init[:, None]}
        if self.task is not None:
            padding = self.policy.spec.feature_size - self.spec.feature_size
            step |= {
                "observation": nn.functional.pad(observation, (0, padding)),
                "task": torch.full((count,), self.task),
            }
        output, state = self.policy(TensorDict(step, [count]), TensorDict(state, [count]), explore=False)
        parts = leaves(map_tree(lambda _, part: part, self.initial, state))
        action = output["action"] if self.task is None else output["action"][:, : self.spec.action.size]
        return tuple(part for _, part in (*named_parts(self.spec.action.decode(action)), *parts))

    def _example(self, space: Any, count: int) -> Tensor:
        if isinstance(space, Text):
            return torch.zeros(count, self.policy.text_encoder.size)
        zeros = torch.zeros(count, *space.shape, dtype=getattr(torch, space.dtype))
        return ~zeros if isinstance(space, Mask) else space.decode(zeros)


def _encode(space: Any, values: Tensor) -> Tensor:
    """Choices count from 0 inside voltrl."""
    return values if isinstance(space, Box | Mask | Text) else values - space.decode(torch.zeros_like(values))
