"""Running a rank's environments from one episode to the next, in a way that can be saved."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.core import distributed
from voltrl.core.console import say
from voltrl.core.metrics import Means
from voltrl.core.policy import Policy
from voltrl.core.seeding import episode_seed
from voltrl.core.spec import EnvConfig
from voltrl.core.tree import Tree, leaves, map_tree
from voltrl.envs.rollout import Rollout
from voltrl.envs.vector import Outcome, VectorEnv


class Runner:
    """An episode is decided by its seed and its actions. Those are all that is saved of a simulator, and replaying
    them brings it back.

    Args:
        numbers: The number of each environment among those of all ranks.
        first_episode: Where each environment's count of episodes starts.
    """

    def __init__(
        self, rollout: Rollout, metrics: Means, seed: int, numbers: Sequence[int], first_episode: int = 0
    ) -> None:
        self.rollout, self.metrics, self.seed, self.numbers = rollout, metrics, seed, np.array(numbers)
        self.open = np.zeros(len(numbers), bool)
        self._episode = np.full(len(numbers), first_episode - 1)
        self._return = np.zeros(len(numbers))
        self._actions: list[list[np.ndarray]] = [[] for _ in numbers]

    @classmethod
    def for_rank(
        cls, policy: Policy, env: EnvConfig, total: int, metrics: Means, seed: int, saved: list[dict[str, Any]]
    ) -> Self:
        """This rank's share of `total` environments, in their open episodes if as many ranks `saved` their states."""
        rank, ranks = distributed.rank(), distributed.world_size()
        first_episode = 1 + max((episode["number"] for state in saved for episode in state["episodes"]), default=-1)
        numbers = range(rank, total, ranks)
        envs = VectorEnv(env, len(numbers))
        runner = cls(Rollout(policy, envs), metrics, seed, numbers, first_episode)
        unequal = "The run is no longer bit-identical to an uninterrupted one."
        if saved and not envs.repeatable:
            say(f"{env.id} cannot save its state, so the open episodes restart. {unequal}")
        elif len(saved) == ranks and not all(distributed.gather(runner.restore(saved[rank]))):
            say(f"{env.id} did not repeat an open episode from its seed and actions, so it is cut short. {unequal}")
        return runner

    def start(self, indices: np.ndarray) -> Tree:
        """Open the next episode of these environments, and give their first observations."""
        self._episode[indices] += 1
        observation = self._reset(indices)
        self.open[indices], self._return[indices] = True, 0
        for index in indices:
            self._actions[index] = []
        return observation

    def step(self, indices: np.ndarray, actions: np.ndarray) -> Outcome:
        outcome = self.rollout.step(indices, actions)
        self._return[indices] += outcome.reward
        for index, action in zip(indices.tolist(), actions, strict=True):
            self._actions[index].append(action)
        for index in indices[outcome.terminated | outcome.truncated].tolist():
            self.metrics.add({"return_mean": self._return[index], "length_mean": len(self._actions[index])})
            self.open[index] = False
        return outcome

    def state_dict(self) -> dict[str, Any]:
        episodes: list[dict[str, Any]] = [{"number": number} for number in self._episode.tolist()]
        for index in np.flatnonzero(self.open & self.rollout.envs.repeatable):
            episodes[index] |= {
                "actions": torch.from_numpy(np.stack(self._actions[index])),
                "observation": map_tree(torch.from_numpy, self.rollout.observation(np.array([index]))),
                "return": float(self._return[index]),
            }
        return {"episodes": episodes, "policy_state": self.rollout.state.cpu().to_dict()}

    def restore(self, state: dict[str, Any]) -> bool:
        """Replay the open episodes. One that ends up elsewhere is cut short, and the result is then False."""
        self._episode[:] = [episode["number"] for episode in state["episodes"]]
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
        self.open[index], self._actions[index], self._return[index] = True, list(actions), saved["return"]
        return True

    def _reset(self, indices: np.ndarray) -> Tree:
        seeds = [episode_seed(self.seed, "collection", self.numbers[i], self._episode[i]) for i in indices]
        return self.rollout.reset(indices, seeds)
