"""A recurrent agent's features pass through this memory."""

from typing import NamedTuple

import torch
from torch import Tensor, nn


class Past(NamedTuple):
    """Says what came before each of a batch's rows. The rows form sequences of `length` consecutive steps.

    Attributes:
        memory: `[B, M]`, as the agent had it before each step. It is zero at an episode's start.
        continues: `[B]`, whether the next row is the next step of the same episode.
    """

    memory: Tensor
    continues: Tensor | None = None
    length: int = 1


class Memory(nn.Module):
    """Has a GRU (Cho et al., 2014) for each of `count` streams of features, and appends its state to those features.

    An agent can thus use what it sees from the start, before its memory has learned to pass that on.
    """

    def __init__(self, inputs: int, size: int, count: int) -> None:
        super().__init__()
        self.size = size
        self.from_input = nn.Parameter(torch.stack([_gate_weights(inputs, size) for _ in range(count)]))
        self.from_state = nn.Parameter(torch.stack([_gate_weights(size, size) for _ in range(count)]))
        self.bias = nn.Parameter(torch.zeros(count, 1, 3 * size))
        self.bias.detach()[..., size : 2 * size] = 2  # at first, a step keeps most of the state

    def forward(self, features: list[Tensor], past: Past) -> tuple[list[Tensor], Tensor]:
        """Return the longer features, each `[B, F + size]`, and the memory after each step, `[B, count × size]`.

        A sequence starts from the stored memory, and so does a new episode within it.
        """
        inputs, size, states = torch.stack(features).float(), self.size, list[Tensor]()
        with torch.autocast(inputs.device.type, enabled=False):  # rounding would add up over the steps
            gates = torch.baddbmm(self.bias, inputs, self.from_input).unflatten(1, (-1, past.length))
            stored = past.memory.unflatten(1, (-1, size)).transpose(0, 1).unflatten(1, (-1, past.length))
            for time, (given, state) in enumerate(zip(gates.unbind(2), stored.unbind(2), strict=True)):
                if time and past.continues is not None:
                    state = states[-1].where(past.continues[time - 1 :: past.length, None], state)
                own, own_new = torch.bmm(state, self.from_state).split([2 * size, size], -1)
                given, given_new = given.split([2 * size, size], -1)
                reset, keep = (given + own).sigmoid().chunk(2, -1)
                states.append(torch.addcmul(given_new, reset, own_new).tanh().lerp(state, keep))
        after = torch.stack(states, 2).flatten(1, 2)
        return list(torch.cat([inputs, after], -1)), after.transpose(0, 1).flatten(1)


def _gate_weights(inputs: int, size: int) -> Tensor:
    """Return `[inputs, 3 × size]`, for the reset gate, the update gate and the new state."""
    return torch.cat([nn.init.orthogonal_(torch.empty(inputs, size)) for _ in range(3)], 1)
