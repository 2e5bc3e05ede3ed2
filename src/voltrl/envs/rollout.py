"""The one place where a policy meets environments."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from tensordict import TensorDict

from voltrl.core.policy import Policy, for_tasks
from voltrl.core.tree import Tree, leaves, map_tree
from voltrl.envs.vector import Outcome, VectorEnv
from voltrl.errors import DivergedError, UserError

T = TypeVar("T")

_LARGEST = float(np.finfo(np.float32).max)


class Rollout:
    """Holds the latest observation and the policy's state for each environment. Indices are in ascending order."""

    def __init__(self, policy: Policy, envs: VectorEnv) -> None:
        self.policy = policy
        self.envs = envs
        self.state = policy.initial_state(len(envs))
        self.step_count = np.zeros(len(envs), np.int64)
        self._observation: Tree = None
        self._tasks = np.zeros(len(envs), np.int64) if envs.spec.tasks else None

    def observation(self, indices: np.ndarray) -> Tree:
        return map_tree(lambda array: array.take(indices, 0), self._observation)

    def reset(self, indices: np.ndarray, seeds: Sequence[int], tasks: Sequence[int] | None = None) -> Tree:
        """`tasks` count only in a task set."""
        if self._tasks is None or tasks is None:
            observation = self.envs.reset(indices, seeds)
        else:
            observation, self._tasks[indices] = self.envs.reset(indices, seeds, tasks), tasks
        self._remember(indices, observation)
        if not self.state.is_empty():
            self.state[torch.from_numpy(indices)] = self.policy.initial_state(len(indices))
        self.step_count[indices] = 0
        self._require_finite(indices, observation, "observation")
        return observation

    def decide(self, indices: np.ndarray, *, explore: bool) -> np.ndarray:
        """The policy's actions for these environments. Advances its state."""
        return self._ask(self.policy.decide, indices, explore)

    def respond(self, indices: np.ndarray, *, explore: bool) -> TensorDict:
        """Like `decide`, but gives the policy's whole output."""
        return self._ask(self.policy.respond, indices, explore)

    def _ask(self, method: Callable[..., tuple[T, TensorDict]], indices: np.ndarray, explore: bool) -> T:
        """A compiled policy is asked about every environment, so that its shapes never change."""
        asked = np.arange(len(self.envs)) if self.policy.is_compiled else indices
        observation, is_init = self.observation(asked), self.step_count[asked] == 0
        options = {"explore": explore, **for_tasks(None if self._tasks is None else self._tasks[asked])}
        if len(indices) == len(self.envs):
            answer, self.state = method(observation, is_init, self.state, **options)
        elif len(asked) == len(self.envs):
            answer, state = method(observation, is_init, self.state, **options)
            answer, self.state[indices] = answer[indices], state[indices]  # type: ignore[index]
        else:
            rows = torch.from_numpy(indices)
            answer, self.state[rows] = method(observation, is_init, self.state[rows], **options)
        return answer

    def step(self, indices: np.ndarray, actions: np.ndarray) -> Outcome:
        if not _is_finite(actions):  # the environment would pass it on, and get the blame
            raise DivergedError("The policy gave an action that is not finite, so its weights have diverged.")
        outcome = self.envs.step(indices, actions)
        self.step_count[indices] += 1
        self._require_finite(indices, outcome.reward, "reward")
        self._require_finite(indices, outcome.observation, "observation")
        self._remember(indices, outcome.observation)
        return outcome

    def _require_finite(self, indices: np.ndarray, values: Tree, name: str) -> None:
        """Such a value would spoil a result, or be saved with a replay and end every resume of its run."""
        for path, array in leaves(values, name):
            if not _is_finite(array):
                row = next(row for row in range(len(array)) if not _is_finite(array[row : row + 1]))
                raise UserError(
                    f"{self.envs.config.id} returned a non-finite {path} at step {self.step_count[indices[row]]} of an "
                    "episode. Values beyond float32's ±3.4e38 count as infinite.\n"
                    "No checkpoint or result holds it. Fix the environment, then run the same command again."
                )

    def _remember(self, indices: np.ndarray, observation: Tree) -> None:
        if self._observation is None:
            self._observation = map_tree(lambda a: np.zeros((len(self.envs), *a.shape[1:]), a.dtype), observation)
        map_tree(lambda kept, new: kept.__setitem__(indices, new), self._observation, observation)


class Tick(NamedTuple):
    """One step of the episodes that are still running. `episodes` are positions in the list of seeds."""

    episodes: np.ndarray
    observation: Tree
    action: np.ndarray
    outcome: Outcome


def play(
    policy: Policy,
    envs: VectorEnv,
    seeds: Sequence[int],
    *,
    explore: bool,
    tasks: Sequence[int] | None = None,
    max_length: int | None = None,
    before_step: Callable[[], None] | None = None,
) -> Iterator[Tick]:
    """Play exactly one episode for each seed, `len(envs)` at a time, so short episodes are not favoured.

    An episode is left after `max_length` actions. `before_step` may raise, to stop playing.
    """
    rollout = Rollout(policy, envs)
    for first in range(0, len(seeds), len(envs)):
        wave = seeds[first : first + len(envs)]
        running = np.arange(len(wave))
        rollout.reset(running, wave, tasks and tasks[first : first + len(envs)])
        while len(running) and rollout.step_count[running[0]] != max_length:
            if before_step is not None:
                before_step()
            observation, action = rollout.observation(running), rollout.decide(running, explore=explore)
            outcome = rollout.step(running, action)
            yield Tick(first + running, observation, action, outcome)
            running = running[~(outcome.terminated | outcome.truncated)]


def _is_finite(array: np.ndarray) -> bool:
    """As float32, which is how it is stored."""
    return array.dtype.kind != "f" or np.count_nonzero(np.abs(array) <= _LARGEST) == array.size
