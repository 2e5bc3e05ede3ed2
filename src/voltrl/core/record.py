"""Every training batch has the layout of the step record, with TorchRL's keys and trailing unit axes."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.system.tree import Tree

_HALF_TYPES = (torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Window:
    """`length` consecutive steps of one episode, with `before` earlier and `after` later steps around them.

    The surrounding steps are padding where the episode has none; the batch's `mask` is False there.

    In a replay, `across_episodes` makes each environment one stream. A window then goes on from an episode's final
    observation to the next one's first, by a step whose action and reward are zero, and whose `mask` is False.
    """

    length: int = 1
    before: int = 0
    after: int = 0
    across_episodes: bool = False

    @property
    def steps(self) -> int:
        return self.before + self.length + self.after


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """To a GPU by way of pinned memory, so that the host does not wait for the GPU's earlier work."""
    if tensor.device == device:
        return tensor
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    return tensor.contiguous().pin_memory().to(device, non_blocking=True)  # an expanded tensor cannot be pinned


def take_rows(indices: np.ndarray, column: Any) -> Any:
    """Return a copy of these rows of an array, or of a tensor on any device, without waiting for that device."""
    if isinstance(column, Tensor):
        return column.index_select(0, to_device(torch.from_numpy(indices), column.device))
    return column[indices]


def on_host(tensor: Tensor) -> Tensor:
    """Return the tensor on the CPU, without a gradient, and in a type that NumPy has."""
    tensor = tensor.float() if tensor.dtype in _HALF_TYPES else tensor
    return tensor if tensor.is_cpu and not tensor.requires_grad else tensor.detach().cpu()


def as_stored(tensor: Tensor) -> Tensor:
    """Return a copy of a policy's output, which may be a part of its state. Half precision becomes float32."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return tensor.float() if tensor.dtype in _HALF_TYPES else tensor.clone()


def step_record(
    *,
    observation: Tree,
    action: Tensor,
    step_count: Tensor,
    next_observation: Tree,
    reward: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    **extras: Tensor,
) -> TensorDict:
    """Assemble a batch of steps. `step_count`, `reward` and the flags come in the batch's shape, `[B]` or `[B, T]`.

    ```
    observation         as the spec says; pixels stay uint8
    action              [..., A] in [−1, 1], or [...] int64
    step_count          [..., 1] steps taken in the episode before this one
    is_init             [..., 1]
    next
        observation     at an episode's end, its true final observation
        reward          [..., 1]
        terminated      [..., 1] the only flag that stops bootstrapping
        truncated       [..., 1]
        done            [..., 1] either of the two
    ```
    """
    outcome = {
        "observation": next_observation,
        "reward": reward.unsqueeze(-1),
        "terminated": terminated.unsqueeze(-1),
        "truncated": truncated.unsqueeze(-1),
        "done": (terminated | truncated).unsqueeze(-1),
    }
    step_count = step_count.unsqueeze(-1)
    start = {"observation": observation, "action": action, "step_count": step_count, "is_init": step_count == 0}
    return TensorDict({**start, "next": outcome, **extras}, reward.shape)
