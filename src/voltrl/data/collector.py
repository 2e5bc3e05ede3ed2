"""Filling a replay from running environments."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.core.metrics import Means
from voltrl.core.seeding import episode_seed
from voltrl.core.tree import leaves, map_tree
from voltrl.data.replay import Replay, Rows, blank_rows
from voltrl.envs.rollout import Rollout
from voltrl.errors import UserError


class Collector:
    """Steps one rank's environments and writes every observation to its replay, once.

    An episode is decided by its seed and its actions. Those are all that is saved of a simulator, and replaying them
    brings it back.

    Args:
        numbers: The number of each environment among those of all ranks.
        first_episode: Where each environment's count of episodes starts.
        stored_state: From the policy's state to the replay's `state` columns, if it has any.
    """

    def __init__(
        self,
        rollout: Rollout,
        replay: Replay,
        metrics: Means,
        seed: int,
        numbers: Sequence[int],
        first_episode: int = 0,
        stored_state: Callable[[TensorDict], Rows] = lambda state: {},
    ) -> None:
        self.rollout, self.replay, self.metrics, self.seed = rollout, replay, metrics, seed
        self.numbers, self._stored_state = np.array(numbers), stored_state
        self._episode = np.full(len(numbers), first_episode - 1)
        self._open = np.zeros(len(numbers), bool)
        self._last_row = np.full(len(numbers), -1)
        self._return = np.zeros(len(numbers))
        self._actions: list[list[np.ndarray]] = [[] for _ in numbers]

    def step(self, indices: np.ndarray, *, random: bool) -> None:
        """Take one step in each of these environments, with random actions or the exploring policy's."""
        if not self._open[indices].all():
            self._start_episodes(indices[~self._open[indices]])
        spec = self.rollout.envs.spec
        actions = spec.random_actions(len(indices)).numpy() if random else self.rollout.decide(indices, explore=True)
        if self.replay.blank_state and not random:
            states = self._stored_state(self.rollout.state[torch.from_numpy(indices)])
            self.replay.set_states(self._last_row[indices], states)
        outcome = self.rollout.step(indices, actions)
        self._check_finite(indices, {"reward": outcome.reward, "observation": outcome.observation})
        self._last_row[indices] = self.replay.append(
            {
                **outcome._asdict(),
                "action": actions,
                "reward": outcome.reward.astype(np.float32),
                "back": self._backs(indices),
                "step_count": self.rollout.step_count[indices],
            }
        )
        self._return[indices] += outcome.reward
        for index, action, done in zip(indices, actions, outcome.terminated | outcome.truncated, strict=True):
            self._actions[index].append(action)
            if done:
                self.metrics.add({"return_mean": self._return[index], "length_mean": len(self._actions[index])})
                self._open[index] = False

    def state_dict(self) -> dict[str, Any]:
        pairs = zip(self._episode.tolist(), self._last_row.tolist(), strict=True)
        episodes: list[dict[str, Any]] = [{"number": number, "last_row": row} for number, row in pairs]
        for index in np.flatnonzero(self._open):
            episodes[index] |= {
                "actions": torch.from_numpy(np.stack(self._actions[index])),
                "observation": map_tree(torch.from_numpy, self.rollout.observation(np.array([index]))),
                "return": float(self._return[index]),
            }
        return {"episodes": episodes, "policy_state": self.rollout.state.cpu().to_dict()}

    def restore(self, state: dict[str, Any]) -> bool:
        """Replay the open episodes. One that ends up elsewhere is cut short, and the result is then False."""
        self._episode[:] = [episode["number"] for episode in state["episodes"]]
        self._last_row[:] = [episode.get("last_row", -1) for episode in state["episodes"]]
        exact = [self._replay(index, saved) for index, saved in enumerate(state["episodes"]) if "actions" in saved]
        self.rollout.state = TensorDict(state["policy_state"], [len(self.numbers)]).to(self.rollout.policy.device)
        return all(exact)

    def _replay(self, index: int, saved: dict[str, Any]) -> bool:
        indices, actions = np.array([index]), saved["actions"].numpy()
        self._reset(indices)
        episode_return = 0.0
        for action in actions:
            outcome = self.rollout.step(indices, action[None])
            episode_return += outcome.reward[0]
            if outcome.terminated[0] or outcome.truncated[0]:
                return False
        same = map_tree(np.array_equal, self.rollout.observation(indices), saved["observation"])
        if episode_return != saved["return"] or not all(equal for _, equal in leaves(same)):
            return False
        self._open[index], self._actions[index], self._return[index] = True, list(actions), saved["return"]
        return True

    def _start_episodes(self, indices: np.ndarray) -> None:
        self._episode[indices] += 1
        rows = {"observation": self._reset(indices), **blank_rows(self.rollout.envs.spec, len(indices))}
        self._check_finite(indices, {"observation": rows["observation"]})
        if self.replay.joins_episodes:
            rows["back"] = self._backs(indices) * (self._last_row[indices] >= 0)
        self._last_row[indices] = self.replay.append(rows)
        self._open[indices], self._return[indices] = True, 0
        for index in indices:
            self._actions[index] = []

    def _backs(self, indices: np.ndarray) -> np.ndarray:
        """How far these environments' next rows will be from their last ones."""
        return self.replay.written + np.arange(len(indices)) - self._last_row[indices]

    def _check_finite(self, indices: np.ndarray, values: dict[str, Any]) -> None:
        """Once in the replay, such a value would be saved with it, and end every resume of the run."""
        for name, array in leaves(values):
            if array.dtype.kind == "f" and not np.isfinite(array).all():
                step = self.rollout.step_count[indices[np.argwhere(~np.isfinite(array))[0, 0]]]
                raise UserError(
                    f"{self.rollout.envs.config.id} returned a non-finite {name} at step {step} of an episode.\n"
                    "No checkpoint holds it. Fix the environment, then run the same command again."
                )

    def _reset(self, indices: np.ndarray) -> Any:
        seeds = [episode_seed(self.seed, "collection", self.numbers[i], self._episode[i]) for i in indices]
        return self.rollout.reset(indices, seeds)
