"""Hindsight replay (Andrychowicz et al., 2017) pretends that a goal which was reached later had been the aim."""

from array import array
from collections.abc import Callable
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.core import Spec
from voltrl.core.record import to_device
from voltrl.data.buffers.replay import Replay
from voltrl.envs.goals import ACHIEVED, DESIRED, Goals, Pairs
from voltrl.errors import require
from voltrl.system.tree import Tree, leaves, map_tree

_CHECKED_STEPS = 256


class Hindsight:
    """Gives a `fraction` of the steps a goal that their episode reached in that step or a later one.

    All that it keeps follows from the replay's rows, so it has nothing to save.

    Args:
        keeps_ends: Without `compute_terminated`, an episode's end counts under every goal. Otherwise it is refused.
    """

    def __init__(self, replay: Replay, spec: Spec, goals: Goals, fraction: float, keeps_ends: bool = False) -> None:
        self._replay, self._goals, self._fraction, self._keeps_ends = replay, goals, fraction, keeps_ends
        self._spaces: Any = spec.observation
        self._seen, self._checked = replay.oldest, 0
        self._episodes: Any = np.empty(replay.capacity, object)
        """Each row's episode, as the numbers of all its rows."""
        self._places = np.zeros(replay.capacity, np.int32)

    def relabel(self, rows: np.ndarray, rewards: Tensor, terminated: Tensor) -> Callable[[TensorDict], None]:
        """Choose new goals, and change the `rewards` and ends `[B, n]` of the steps that led to `rows` to match.

        Return a function that writes those goals into a batch of the samples' observations.
        """
        self._admit_new_rows()
        if not len(chosen := np.flatnonzero((torch.rand(len(rows)) < self._fraction).numpy())):
            return lambda observation: None
        where, steps = to_device(torch.from_numpy(chosen), self._replay.device), rows[chosen].ravel()
        goals = self._replay.column(("observation", ACHIEVED), self._later(rows[chosen, 0]))
        desired = [goal for goal in self._each(ACHIEVED, goals) for _ in range(rows.shape[1])]
        pairs = list(zip(self._stored(ACHIEVED, steps), desired, strict=True))
        ends = self._goals.ends(pairs) | self._ends_for_any_goal(steps, terminated[where].cpu().numpy().ravel())
        rewards[where] = rewards.new_tensor(self._goals.rewards(pairs)).view(len(chosen), -1)
        terminated[where] = terminated.new_tensor(ends).view(len(chosen), -1)

        def write(observation: TensorDict) -> None:
            map_tree(lambda goal, kept: kept.index_copy_(0, where, goal.to(kept.dtype)), goals, observation[DESIRED])

        return write

    def _ends_for_any_goal(self, rows: np.ndarray, terminated: np.ndarray) -> np.ndarray:
        """An episode that ended without reaching its own goal, as in a fall, ends there under any other goal too."""
        if terminated.any():
            terminated[terminated] = np.logical_not(self._goals.ends(self._real_pairs(rows[terminated])))
            require(
                self._goals.knows_ends or self._keeps_ends,
                "An episode terminated, and data.her cannot tell whether it would have under another goal.\n"
                "If reaching the goal ends an episode, give the environment compute_terminated(achieved_goal, "
                "desired_goal, info). If the ends have other causes, set data.her_keeps_ends=true.",
            )
        return terminated

    def _later(self, rows: np.ndarray) -> np.ndarray:
        """Draw uniformly from each row and the later ones of its episode. This is the paper's `future` strategy."""
        slots, shares = rows % self._replay.capacity, torch.rand(len(rows), dtype=torch.float64).tolist()
        draws = zip(self._episodes[slots], self._places[slots].tolist(), shares, strict=True)
        return np.array([episode[place + int(share * (len(episode) - place))] for episode, place, share in draws])

    def _admit_new_rows(self) -> None:
        replay = self._replay
        rows, self._seen = np.arange(max(self._seen, replay.oldest), replay.written), replay.written
        backs, oldest = replay.backs(rows), replay.oldest
        for row, back in zip(rows.tolist(), backs.tolist(), strict=True):
            episode = self._episodes[(row - back) % replay.capacity] if back and row - back >= oldest else array("q")
            self._episodes[row % replay.capacity], self._places[row % replay.capacity] = episode, len(episode)
            episode.append(row)
        if len(steps := rows[backs > 0][: _CHECKED_STEPS - self._checked]):
            self._checked += len(steps)
            self._require_same_rewards(steps)

    def _require_same_rewards(self, rows: np.ndarray) -> None:
        """Otherwise the critic would learn one reward for real goals, and another for the substitutes."""
        computed = self._goals.rewards(self._real_pairs(rows))
        for ours, true in zip(computed, self._replay.column(("reward",), rows).tolist(), strict=True):
            require(
                np.isclose(ours, true, rtol=1e-3, atol=1e-4),
                f"data.her needs rewards that follow from the two goals, but a step earned {true:g} where "
                f"compute_reward gives {ours:g}.\nRemove env.action_repeat, and any wrapper that changes the rewards "
                "or the goals.",
            )

    def _real_pairs(self, rows: np.ndarray) -> Pairs:
        return list(zip(self._stored(ACHIEVED, rows), self._stored(DESIRED, rows), strict=True))

    def _stored(self, key: str, rows: np.ndarray) -> list[Tree]:
        return self._each(key, self._replay.column(("observation", key), rows))

    def _each(self, key: str, goals: Tree) -> list[Tree]:
        """Split a batch of goals into single ones, in the environment's units."""
        arrays = map_tree(lambda space, values: space.decode(values.cpu().numpy()), self._spaces[key], goals)
        if not isinstance(arrays, dict):
            return list(arrays)
        count = len(next(leaves(arrays))[1])
        return [map_tree(itemgetter(index), arrays) for index in range(count)]
