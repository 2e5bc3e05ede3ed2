"""The collector is the one place where a policy meets environments.

A replay, a rollout, an evaluation and `voltrl collect` differ only in what they do with its transitions.
"""

import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.core import Policy, Spec
from voltrl.core.policy import RandomPolicy
from voltrl.core.record import host_copy
from voltrl.data.extras import Extras
from voltrl.envs import BatchedEnv
from voltrl.envs.protocol import as_arrays, mask_of
from voltrl.errors import require
from voltrl.system.tree import Tree, leaves, map_tree


class Transition(NamedTuple):
    """One step in each of the environments `indices`, as the NumPy arrays that buffers store.

    Attributes:
        observation: The one that the action was chosen from.
        step_count: How many steps each episode had taken before this one.
        extras: All else that the policy returned with the action.
        next_observation: This field and those after it are the environments' `Outcome`.
    """

    indices: np.ndarray
    observation: Tree
    action: np.ndarray
    step_count: np.ndarray
    extras: dict[str, Tree]
    next_observation: Tree
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    success: np.ndarray | None = None
    skipped_repeats: np.ndarray | None = None


class Collector:
    """Drives a policy in a batch of environments. It holds the latest observation and the policy's state for each.

    `indices` choose environments, and are in ascending order. TorchRL's collectors are not used, because they step all
    of their environments each time, and so cannot meet a budget to the step or resume in the middle of an episode.

    Args:
        seed_of: Maps an environment's index and an episode's number to a seed. With it, `step` starts new episodes.
            Without it the collector only plays, and the statistics of the environments' wrappers are frozen.
        extras: Picks the policy's further outputs. Without it, a transition has none.
        keeps_device: A simulator's observations on a GPU go to the policy as they are. With this, a transition also
            has them as tensors, in place of a copy on the host.
    """

    def __init__(
        self,
        policy: Policy,
        envs: BatchedEnv,
        *,
        explore: bool,
        seed_of: Callable[[int, int], int] | None = None,
        extras: Extras | None = None,
        keeps_device: bool = False,
    ) -> None:
        self.policy, self.envs, self.explore, self._seed_of = policy, envs, explore, seed_of
        self._extras, self._keeps_device, self._is_on_device = extras, keeps_device, False
        self.seconds_stepping, self.steps_taken = 0.0, 0
        if seed_of is None and not isinstance(policy, RandomPolicy):
            require_statistics(policy.spec, envs)
        if policy.spec.statistics:
            envs.use_statistics(policy.spec.statistics, frozen=seed_of is None)
        self.state = policy.initial_state(count := len(envs))
        self.is_running, self.returns = np.zeros(count, bool), np.zeros(count)
        self.step_count, self.episode_numbers = np.zeros(count, np.int64), np.full(count, -1)
        self.ended_rows = np.zeros(0, np.int64)
        """The rows of the latest transition in which an episode ended."""
        self._tasks = np.zeros(count, np.int64) if envs.spec.tasks else None
        self._observation = envs.spec.blank_observations(count)

    def reset(self, indices: np.ndarray, seeds: Sequence[int], tasks: Sequence[int] | None = None) -> None:
        """Start an episode in each of these environments. The `tasks` count only in a task set."""
        if self._tasks is not None and tasks is not None:
            self._tasks[indices] = tasks
        started = time.perf_counter()
        first = self.envs.reset(mask_of(indices, len(self.envs)), seeds, None if self._tasks is None else tasks)
        self.seconds_stepping += time.perf_counter() - started
        self._keep(indices, as_arrays(first))
        if not self.state.is_empty():
            self.state[torch.from_numpy(indices)] = self.policy.initial_state(len(indices))
        self.is_running[indices], self.step_count[indices], self.returns[indices] = True, 0, 0

    def restart_ended(self, indices: np.ndarray) -> tuple[np.ndarray, Tree] | None:
        """Start the next episode wherever one has ended. Return those indices and their observations, if any."""
        if self._seed_of is None or np.count_nonzero(self.is_running[indices]) == len(indices):
            return None
        ended = indices[~self.is_running[indices]]
        if (waiting := self.envs.waiting) is not None and not len(ended := ended[~waiting[ended]]):
            return None
        self.episode_numbers[ended] += 1
        self.reset(ended, [self._seed_of(index, self.episode_numbers[index]) for index in ended])
        return ended, self._for_buffer(map_tree(itemgetter(ended), self._observation))

    def step(self, indices: np.ndarray, *, random: bool = False) -> Transition:
        """Take one step in each of these environments, with the policy's actions or with uniformly random ones.

        The transition lacks any environment that is `waiting` for its reset.
        """
        self.restart_ended(indices)
        indices = indices[self.is_running[indices]] if self.envs.may_wait else indices
        is_everyone = len(indices) == len(self.is_running)
        rows = slice(None) if is_everyone else indices  # a slice takes a fraction of the time
        observation = self._observation if is_everyone else map_tree(itemgetter(rows), self._observation)
        action, extras = (self._draw(len(indices), observation), {}) if random else self._act(rows, observation)
        started = time.perf_counter()
        outcome = self.envs.step_arrays(action, None if is_everyone else indices)
        self.seconds_stepping += time.perf_counter() - started
        self.steps_taken += len(indices)
        step = Transition(indices, observation, action, self.step_count[indices], extras, *outcome)
        self._keep(indices, step.next_observation)
        self.step_count[rows] = step.step_count + 1
        self.returns[rows] = self.returns[rows] + step.reward
        self.ended_rows = (step.terminated | step.truncated).nonzero()[0]
        if len(self.ended_rows):
            self.is_running[indices[self.ended_rows]] = False
        if self._is_on_device:
            observations = self._for_buffer(step.observation), self._for_buffer(step.next_observation)
            return step._replace(observation=observations[0], next_observation=observations[1])
        return step

    def play(
        self,
        seeds: Sequence[int],
        tasks: Sequence[int] | None = None,
        max_length: int | None = None,
        before_step: Callable[[], None] | None = None,
    ) -> Iterator[tuple[np.ndarray, Transition]]:
        """Play exactly one episode for each seed, so that short episodes are not favoured.

        Each transition comes with the positions of its episodes in `seeds`. An episode is left after `max_length`
        actions. `before_step` may raise an exception to stop playing.
        """
        for first in range(0, len(seeds), len(self.envs)):
            wave = slice(first, first + len(self.envs))
            running = np.arange(len(seeds[wave]))
            self.reset(running, seeds[wave], tasks and tasks[wave])
            while len(running) and self.step_count[running[0]] != max_length:
                if before_step is not None:
                    before_step()
                yield first + running, self.step(running)
                running = running[self.is_running[running]]

    def state_dict(self) -> dict[str, Any]:
        """Return the state of the environments, with the collector's own entries added to each saved episode."""
        state = self.envs.state_dict()
        for index, episode in enumerate(state["episodes"]):
            if episode:
                latest = map_tree(itemgetter([index]), self._observation)
                episode["observation"] = map_tree(lambda row: torch.as_tensor(row).cpu(), latest)
                episode |= {"return": float(self.returns[index]), "length": int(self.step_count[index])}
            episode["number"] = int(self.episode_numbers[index])
        return {**state, "policy_state": self.state.cpu().to_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Go on with the saved episodes. Return False if an environment could not bring one of them back."""
        episodes = state["episodes"]
        self.episode_numbers[:] = [episode["number"] for episode in episodes]
        self.is_running[:] = self.envs.load_state_dict(state).numpy()
        for index in np.flatnonzero(self.is_running):
            self.step_count[index], self.returns[index] = episodes[index]["length"], episodes[index]["return"]
            self._keep(np.array([index]), as_arrays(episodes[index]["observation"]))
        self.state = TensorDict(state["policy_state"], [len(episodes)]).to(self.policy.device)
        return self.is_running.tolist() == ["length" in episode for episode in episodes]

    def _draw(self, count: int, observation: Tree) -> np.ndarray:
        mask = self.envs.spec.action_mask(observation)
        return self.envs.spec.random_actions(count, None if mask is None else torch.as_tensor(mask)).numpy()

    def _act(self, rows: slice | np.ndarray, observation: Tree) -> tuple[np.ndarray, dict[str, Tree]]:
        """Ask the policy, and advance its state. A compiled one is asked about everyone, so its shapes never change."""
        if isinstance(rows, slice):
            output, self.state = self._ask(rows, observation, self.state)
        elif self.policy.has_fixed_shapes(explore=self.explore):
            output, state = self._ask(slice(None), self._observation, self.state)
            self.state[rows] = state[rows]
            action, extras = self._read(output)
            return action[rows], map_tree(itemgetter(rows), extras)
        else:
            chosen = torch.from_numpy(rows)
            output, self.state[chosen] = self._ask(rows, observation, self.state[chosen])
        return self._read(output)

    def _read(self, output: TensorDict) -> tuple[np.ndarray, dict[str, Tree]]:
        action = host_copy(output["action"])
        return action, {} if self._extras is None else self._extras.of(output, len(action))

    def _ask(self, rows: slice | np.ndarray, observation: Tree, state: TensorDict) -> tuple[Any, TensorDict]:
        """The policy gets a copy of the observation, which it may change in place."""
        observation, task = map_tree(_copy, observation), None if self._tasks is None else self._tasks[rows]
        return self.policy.act_batch(observation, self.step_count[rows] == 0, state, explore=self.explore, task=task)

    def _keep(self, indices: np.ndarray, observation: Tree) -> None:
        """Make these the latest observations. The earlier arrays stay as they are, because a transition has them."""
        if len(indices) == len(self.is_running):
            self._observation = observation
        else:
            self._observation = map_tree(partial(_with_rows, indices), self._observation, observation)
        if self.envs.in_lockstep:  # only such a simulator can be on a GPU
            self._is_on_device = any(isinstance(part, Tensor) for _, part in leaves(self._observation))

    def _for_buffer(self, observation: Tree) -> Tree:
        if self._keeps_device or not self._is_on_device:
            return observation
        return map_tree(lambda part: part.cpu().numpy() if isinstance(part, Tensor) else part, observation)


def _copy(values: Any) -> Any:
    return values.clone() if isinstance(values, Tensor) else values.copy()


def _with_rows(indices: np.ndarray, kept: Any, new: Any) -> Any:
    """Return a copy of `kept` that has the `new` rows. It is on a GPU if either of them is."""
    if isinstance(kept, Tensor) or isinstance(new, Tensor):
        device = (new if isinstance(new, Tensor) else kept).device
        kept, new = torch.as_tensor(kept, device=device), torch.as_tensor(new, device=device)
    kept = _copy(kept)
    kept[indices] = new
    return kept


def require_statistics(spec: Spec, envs: BatchedEnv) -> None:
    """A policy with this spec can be evaluated only behind the normalisers that it was trained behind."""
    trained, name = spec.statistics.get("normalizers", []), envs.config.id
    lacking, new = sorted({*trained} - {*envs.normalizers}), sorted({*envs.normalizers} - {*trained})
    require(
        not lacking,
        f"The policy was trained behind {', '.join(lacking)}, which {name} lacks here. Add that to env.wrappers.",
    )
    require(
        not new,
        f"The policy has no statistics for {', '.join(new)} in {name}, because only online training behind that "
        "wrapper gathers them.\nLeave it out of env.wrappers. A dataset must then be recorded without it too.",
    )
