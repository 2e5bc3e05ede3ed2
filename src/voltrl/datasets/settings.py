"""These settings say how to read a dataset where its files do not."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from voltrl.errors import require
from voltrl.limits import DatasetSteps, PositiveInt
from voltrl.system.arguments import check_arguments

Columns = dict[str, str | list[str] | None]
Terminals = Literal["terminate", "truncate", "continue"]
ActionUnits = Literal["env", "normalized"]
Bounds = Sequence[float | Sequence[float]]
ActionKind = Literal["discrete", "continuous"]
Select = Literal["first", "random", "best"]
Weights = Sequence[float]
HeldOutShare = float | Literal["auto"]
Storage = Literal["memory", "disk"]


@dataclass(frozen=True)
class Reading:
    """`OfflineDataModule` describes each setting. If one is None, the file and the environment decide."""

    columns: Columns = field(default_factory=dict)
    episode_length: PositiveInt | None = None
    terminals: Terminals | None = None
    action_units: ActionUnits | None = None
    num_episodes: PositiveInt | None = None
    select: Select | None = None
    storage: Storage | None = None
    generated_steps: DatasetSteps | None = None
    select_seed: int | None = None
    actions: ActionKind | None = None
    action_bounds: Bounds | None = None
    env_id: str | None = None  # the environment that the data is read for
    weights: Weights | None = None
    validation: HeldOutShare = 0

    def __post_init__(self) -> None:
        check_arguments(self, "data.")
        require(all(0 < each < math.inf for each in self.weights or ()), "Each of data.weights must be above 0.")
        require(
            self.validation == "auto" or (not isinstance(self.validation, str) and 0 <= self.validation < 1),
            f"data.validation is auto, or a share of the episodes from 0 to below 1, and not {self.validation}.",
        )
        require(self.num_episodes or not self.select, f"data.select={self.select} needs data.num_episodes=N.")
        require(
            self.action_bounds is None or self.actions != "discrete",
            "data.action_bounds is for continuous actions. Leave it out with data.actions=discrete.",
        )

    def bounds(self, size: int) -> tuple[np.ndarray, np.ndarray] | None:
        """Return the lowest and the highest of `size` action values, if `action_bounds` gives them."""
        if self.action_bounds is None:
            return None
        problem = (
            f"data.action_bounds is [LOW,HIGH], with LOW below HIGH, and not {self.action_bounds}.\n"
            f"Each is a finite number, or a list with one for each of the {size} action values."
        )
        ends = [np.ravel(end).astype(np.float64) for end in self.action_bounds]
        require(len(ends) == 2 and all(len(end) in (1, size) and np.isfinite(end).all() for end in ends), problem)
        low, high = (np.broadcast_to(end, size) for end in ends)
        require((low <= high).all() and (low < high).any(), problem)
        return low, high
