"""Every simulator sits behind this one interface. No code above it knows which implementation it has."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from voltrl.core import EnvConfig, Spec
from voltrl.errors import UserError
from voltrl.system.tree import Tree


class Outcome(NamedTuple):
    """The result of a step. It has one row for each environment that took the step.

    Attributes:
        observation: At the end of an episode, this is the true final observation.
        reward: In float64.
        success: The task's own flag, or NaN where an environment gave none.
        skipped_repeats: How many action repeats each environment skipped because its episode ended, or because
            its mask forbade the action.
    """

    observation: Tree
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    success: Tensor | None = None
    skipped_repeats: Tensor | None = None


class BatchedEnv(ABC):
    """A batch of copies of one environment. Tensors go in and come out, in the units of the `spec`.

    A boolean `mask` chooses the copies that take part in a call, and the other arguments and the results have one row
    for each chosen copy. Exact budgets need this. A copy never resets by itself, so a reset is never mistaken for a
    step. An implementation checks what its simulator returns, and does not write to a tensor that it has handed out.
    """

    config: EnvConfig
    spec: Spec
    can_resume = False
    """Whether `state_dict` saves the open episodes. If it does not, a resumed run starts new ones."""
    is_restored = True
    """`load_state_dict` clears this if the state holds too little to bring the episodes back."""
    hidden_state: Mapping[str, str] = MappingProxyType({})
    """`load_state_dict` describes here each attribute of the simulator that has not come back, by its name."""
    normalizers: list[str] = []  # noqa: RUF012 (it is only ever replaced)
    """The names of the stateful wrappers that change observations."""
    in_lockstep = False
    """Whether a step ends the episode of each copy that is not chosen, because the simulator can only step them all."""
    made_with: Mapping[str, Any] = MappingProxyType({})
    """The keyword arguments that `make_envs` had."""
    may_wait = False
    """Whether a copy in lockstep can be `waiting`."""

    @property
    def waiting(self) -> np.ndarray | None:
        """The mask of the copies that cannot be reset until the others have taken a step."""
        return None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def reset(self, mask: Tensor, seeds: Sequence[int], tasks: Sequence[int] | None = None) -> Tree:
        """Start an episode in each chosen copy, and return the first observations. Only a task set takes `tasks`."""

    @abstractmethod
    def step(self, actions: Tensor, mask: Tensor | None = None) -> Outcome:
        """Take one step in each chosen copy. Without a mask, all copies take it."""

    @abstractmethod
    def close(self) -> None: ...

    def step_arrays(self, actions: np.ndarray, indices: np.ndarray | None = None) -> list[Any]:
        """The collector steps through this. Return the fields of the `Outcome`, as arrays unless they are on a GPU.

        An implementation that works in NumPy overrides it, which saves the conversions to tensors and back.
        """
        mask = None if indices is None else mask_of(indices, len(self))
        return [as_arrays(field) for field in self.step(torch.from_numpy(actions.copy()), mask)]

    def episode_infos(self, indices: Sequence[int]) -> list[dict[str, float]]:
        """Sum up the numbers in the infos of each of these copies' latest episode. The indices are ascending."""
        return [{} for _ in indices]

    def first_info(self) -> Mapping[str, Any]:
        """Reset the simulator to see its info. That may leave traces, so the batch must not be used afterwards."""
        return {}

    def use_info_masks(self) -> None:
        """Take an action mask from each info, and add it to the `spec`. This must come before the first reset."""
        raise NotImplementedError

    def statistics(self) -> list[dict[str, Any]]:
        """Return what the wrappers of each copy have learned, as `state/statistics.py` describes."""
        return []

    def use_statistics(self, statistics: dict[str, Any], *, frozen: bool) -> None:  # noqa: B027 (most have no wrappers)
        """Give all copies' wrappers the statistics of a policy's spec."""

    def rewind(self) -> None:  # noqa: B027 (most have no state)
        """Forget what earlier episodes have left behind, so that an evaluation can be repeated."""

    def state_dict(self) -> dict[str, Any]:
        """Return `episodes`: for each copy, a dict of tensors and primitives that is empty if nothing is saved.

        An entry `copies`, if there is one, has each copy's state that lasts beyond an episode.
        """
        return {"episodes": [{} for _ in range(len(self))]}

    def load_state_dict(self, state: dict[str, Any]) -> Tensor:
        """Bring the saved episodes back, and return the mask of the copies that can go on with theirs."""
        return torch.zeros(len(self), dtype=torch.bool)

    def draw(self, index: int, size: int) -> np.ndarray:
        """Return a picture `[size, size, 3]` of one copy."""
        raise UserError(f"{self.config.id} gives no images, so it cannot be filmed.")

    def frames_per_second(self, index: int) -> float:
        """Return how many steps the simulator takes in one second of its own time."""
        return 30

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def as_arrays(tensors: Tree) -> Tree:
    """Return the tensors that are on the host as arrays. Any others stay as they are."""
    if isinstance(tensors, dict):
        return {name: as_arrays(part) for name, part in tensors.items()}
    return tensors.numpy() if tensors is not None and tensors.is_cpu else tensors


def chosen(mask: Tensor | None, count: int) -> np.ndarray:
    """Return the indices that a mask chooses among `count` copies."""
    return np.arange(count) if mask is None else mask.numpy().nonzero()[0]


def mask_of(indices: np.ndarray | Sequence[int], count: int) -> Tensor:
    """Return the mask that chooses these indices among `count` copies."""
    return torch.from_numpy(np.bincount(indices, minlength=count) > 0)
