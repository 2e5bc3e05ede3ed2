"""What every dataset is read into."""

import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from voltrl.core.spec import Spec
from voltrl.core.tree import Tree, leaves, map_tree
from voltrl.data.replay import Rows


@dataclass(frozen=True)
class Episodes:
    """E episodes with N steps in all, back to back, in the environment's own units.

    Attributes:
        observations: `[N, ...]`, each the one that its step's action was taken from.
        actions: `[N, ...]`.
        rewards: `[N]`.
        lengths: `[E]` steps.
        terminated: `[E]`. The other episodes were cut short.
        final_observations: `[E, ...]`, or None if the source lacks them.
        spec: The spaces, if the source states them.
        notes: What was assumed in reading, to be shown to the user.
    """

    observations: Tree
    actions: np.ndarray
    rewards: np.ndarray
    lengths: np.ndarray
    terminated: np.ndarray
    final_observations: Tree | None = None
    spec: Spec | None = None
    notes: tuple[str, ...] = ()

    @property
    def steps(self) -> int:
        return len(self.rewards)

    @property
    def last_steps(self) -> np.ndarray:
        """`[E]`, where each episode ends."""
        return np.cumsum(self.lengths) - 1

    @property
    def step_counts(self) -> np.ndarray:
        """`[N]`, each step's position in its episode."""
        return np.arange(self.steps) - np.repeat(self.last_steps + 1 - self.lengths, self.lengths)

    @property
    def returns(self) -> np.ndarray:
        return np.add.reduceat(self.rewards.astype(np.float64), self.last_steps + 1 - self.lengths)

    def flags(self) -> tuple[np.ndarray, np.ndarray]:
        """`terminated` and `truncated` for each step."""
        terminated, truncated = np.zeros((2, self.steps), bool)
        terminated[self.last_steps], truncated[self.last_steps] = self.terminated, ~self.terminated
        return terminated, truncated

    def checksum(self) -> int:
        checksum = 0
        for _, array in leaves(
            {name: getattr(self, name) for name in ("observations", "actions", "rewards", "lengths")}
        ):
            checksum = zlib.crc32(np.ascontiguousarray(array).data, checksum)
        return checksum

    def to_rows(self, spec: Spec, extras: dict[str, np.ndarray] | None = None, *, bootstraps: bool = True) -> Rows:
        """Replay rows in our units. `extras` are further columns, with one value per step.

        Without final observations, an episode's last observation stands in for its final one. If the learner
        `bootstraps`, that would be wrong for a step that was cut short, which is then left out.
        """
        starts, ends = self.last_steps + 1 - self.lengths, self.last_steps + 1
        terminated, truncated = self.flags()
        final, usable = self.final_observations, np.ones(self.steps, bool)
        if final is None:
            final = map_tree(lambda array: array[self.last_steps], self.observations)
            if bootstraps:
                usable = ~truncated
                truncated = np.roll(truncated & (self.step_counts > 0), -1)
        steps: dict[str, Any] = {
            "action": spec.action.encode(self.actions),
            "reward": self.rewards.astype(np.float32),
            "terminated": terminated,
            "truncated": truncated,
            "back": np.ones(self.steps, np.int32),
            "step_count": self.step_counts.astype(np.int32) + 1,
            **(extras or {}),
        }
        observations = map_tree(lambda array, last: np.insert(array, ends, last, 0), self.observations, final)
        rows = {name: np.insert(column, starts, 0, 0) for name, column in steps.items()}
        rows["observation"] = spec.encode_observation(observations)
        keep = np.insert(usable, starts, True)
        return rows if keep.all() else map_tree(lambda column: column[keep], rows)
