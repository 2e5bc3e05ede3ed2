"""Every simulator sits behind this one interface. No code above it knows which implementation it has."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from voltrl.core import EnvConfig, Spec
from voltrl.errors import UserError
from voltrl.system.tree import Tree

Chosen = Tensor | np.ndarray
"""A flag for each copy, on the host."""


class Outcome(NamedTuple):
    """The result of a step, with a row for each copy. `observation` and `reward` are on the simulator's device.

    The flags are on the host, because they decide what is called next.

    Attributes:
        observation: At the end of an episode, this is the true final observation.
        reward: In float64.
        valid: Whether the copy took a step. If it did not, its reward is 0 and its other flags are false.
        success: The task's own flag, or NaN where a copy gave none.
        skipped_repeats: How many action repeats each copy skipped because its episode ended, or because its mask
            forbade the action.
        lacks_final: Where an episode has ended and the simulator kept its final observation to itself. Such a row has
            the observation before the step.
        log: The numbers that a batched simulator reports for all of its copies together.
    """

    observation: Tree
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    valid: Tensor
    success: Tensor | None = None
    skipped_repeats: Tensor | None = None
    lacks_final: Tensor | None = None
    log: Mapping[str, Tensor | float] = MappingProxyType({})


class BatchedEnv(ABC):
    """A batch of copies of one environment. Tensors go in and come out, in the units of the `spec`.

    Every call has a row for each copy, and a `mask` chooses the copies that take part. Exact budgets need this. A copy
    never resets by itself, so a reset is never mistaken for a step. An implementation checks what its simulator
    returns, and does not write to a tensor or an array that it has handed out.

    Attributes:
        is_running: Whether each copy is within an episode.
        step_count: The steps that each copy's latest episode has taken.
    """

    spec: Spec
    device = torch.device("cpu")
    is_restored = True
    """`load_state_dict` clears this if the state holds too little to bring the episodes back."""
    hidden_state: Mapping[str, str] = MappingProxyType({})
    """`load_state_dict` describes here each attribute of the simulator that has not come back, by its name."""
    normalizers: Sequence[str] = ()
    """The names of the stateful wrappers that change observations."""
    made_with: Mapping[str, Any] = MappingProxyType({})
    """The keyword arguments that `make_envs` had."""
    resets_take_a_step = False
    """Whether a copy may spend a step on its reset. That step is not `valid`, and gives the first observation."""
    steps_lost = 0
    """The length of the longest episode that was cut when another batch took over the simulator."""

    def __init__(self, config: EnvConfig, count: int, *, can_resume: bool) -> None:
        self.config, self.can_resume = config, can_resume
        self.is_running, self.step_count = np.zeros(count, bool), np.zeros(count, np.int64)

    def __len__(self) -> int:
        return len(self.is_running)

    @abstractmethod
    def reset(self, mask: Chosen, seeds: Iterable[int], tasks: Sequence[int] | None = None) -> Tree:
        """Start an episode in each chosen copy, and return the latest observations of all.

        Each chosen copy has one of the `seeds`, and in a task set one of the `tasks`.
        """

    @abstractmethod
    def step(self, actions: Tensor, mask: Chosen | None = None) -> Outcome:
        """Take one step in each chosen copy. Without a mask, all copies take it."""

    @abstractmethod
    def episode_infos(self, indices: np.ndarray) -> dict[str, Tensor]:
        """Sum up the numbers in the infos of each of these copies' latest episode. NaN stands for none."""

    @abstractmethod
    def state_dict(self) -> dict[str, Any]:
        """Return what brings the open episodes back, as tensors and primitives.

        An entry `copies`, if there is one, has each copy's state that lasts beyond an episode.
        """

    @abstractmethod
    def load_state_dict(self, state: dict[str, Any]) -> Tree:
        """Bring the saved episodes back, and return the latest observations. `is_running` says which go on."""

    @abstractmethod
    def close(self) -> None: ...

    def keep_simulator(self) -> None:  # noqa: B027 (most can be built again)
        """Have `close` leave a simulator open if only one may exist, so that the next batch need not build it."""

    def statistics(self) -> list[dict[str, Any]]:
        """Return what the wrappers of each copy have learned, as `state/statistics.py` describes."""
        return []

    def use_statistics(self, statistics: dict[str, Any], *, frozen: bool) -> None:  # noqa: B027 (most have no wrappers)
        """Give all copies' wrappers the statistics of a policy's spec."""

    def rewind(self) -> None:  # noqa: B027 (most have no state)
        """Forget what earlier episodes have left behind, so that an evaluation can be repeated."""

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

    def _chosen(self, mask: Chosen | None) -> np.ndarray:
        return np.ones(len(self.is_running), bool) if mask is None else np.array(np.asarray(mask), bool)

    def _count_reset(self, chosen: np.ndarray) -> None:
        self.is_running, self.step_count = self.is_running | chosen, self.step_count * ~chosen

    def _count_step(
        self, valid: np.ndarray, terminated: np.ndarray, truncated: np.ndarray
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the three flags of an `Outcome`."""
        self.is_running, self.step_count = self.is_running & ~(terminated | truncated), self.step_count + valid
        return torch.from_numpy(terminated), torch.from_numpy(truncated), torch.from_numpy(valid)


def with_rows(indices: Any, kept: Any, new: Any) -> Any:
    """Return a copy of an array or a tensor in which the rows at these ascending indices are `new`."""
    if len(indices) == len(kept):
        return new
    kept = kept.clone() if isinstance(kept, Tensor) else kept.copy()
    kept[indices] = new
    return kept
