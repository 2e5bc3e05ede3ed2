"""The collector is the one place where a policy meets environments.

A replay, a rollout, an evaluation and `voltrl collect` differ only in what they do with its transitions.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.core import Policy, Spec
from voltrl.core.policy import RandomPolicy
from voltrl.core.record import as_stored, on_host, take_rows, to_device
from voltrl.data.extras import Extras
from voltrl.envs import BatchedEnv
from voltrl.envs.protocol import with_rows
from voltrl.errors import require
from voltrl.system.tree import Tree, map_tree

_USUAL_LENGTH = 1000


class Transition(NamedTuple):
    """One step, with a row for each environment. The data are tensors, and the counts and flags are NumPy arrays.

    Attributes:
        observation: The one that the action was chosen from.
        step_count: How many steps each episode had taken before this one.
        extras: All else that the policy returned with the action.
        usable: Whether the step is `valid`, and it is known where it led or it led to a termination.
        next_observation: This field and those after it are from the environments' `Outcome`.
    """

    observation: Tree
    action: Any
    step_count: np.ndarray
    extras: dict[str, Tree]
    usable: np.ndarray
    next_observation: Tree
    reward: Any
    terminated: np.ndarray
    truncated: np.ndarray
    valid: np.ndarray
    success: Any = None
    skipped_repeats: Any = None

    def rows(self, indices: np.ndarray) -> "Transition":
        return self._map(partial(take_rows, indices))

    def as_arrays(self) -> "Transition":
        return self._map(lambda column: on_host(column).numpy() if isinstance(column, Tensor) else column)

    def _map(self, function: Callable[[Any], Any]) -> "Transition":
        return Transition._make([None if field is None else map_tree(function, field) for field in self])


class Collector:
    """Drives a policy in a batch of environments. It holds the latest observation and the policy's state for each.

    TorchRL's collectors are not used, because they step all of their environments each time, and so cannot meet a
    budget to the step or resume in the middle of an episode.

    Args:
        seed_of: Maps an environment's index and an episode's number to a seed. With it, `step` starts new episodes.
            Without it the collector only plays, and the statistics of the environments' wrappers are frozen.
        extras: Picks the policy's further outputs. Without it, a transition has none.

    Attributes:
        returns: Each environment's return in its latest episode.
        log: That of the latest `Outcome`.
    """

    def __init__(
        self,
        policy: Policy,
        envs: BatchedEnv,
        *,
        explore: bool,
        seed_of: Callable[[int, int], int] | None = None,
        extras: Extras | None = None,
    ) -> None:
        self.policy, self.envs, self.explore, self._seed_of, self._extras = policy, envs, explore, seed_of, extras
        self.seconds_stepping, self.rounds = 0.0, 0
        if seed_of is None and not isinstance(policy, RandomPolicy):
            require_statistics(policy.spec, envs)
        if policy.spec.statistics:
            envs.use_statistics(policy.spec.statistics, frozen=seed_of is None)
        self.state, self.episode_numbers = policy.initial_state(len(envs)), np.full(len(envs), -1)
        self.returns = torch.zeros(len(envs), dtype=torch.float64, device=envs.device)
        self.log: Mapping[str, Any] = {}
        self._has_state, self._device = not self.state.is_empty(), policy.device
        self._tasks = np.zeros(len(envs), np.int64) if envs.spec.tasks else None
        self.observation: Tree = None
        envs.is_running = np.zeros(len(envs), bool)  # any episodes are another collector's

    def step(self, mask: np.ndarray | None = None, *, random: bool = False) -> Transition:
        """Take one step in the chosen environments, with the policy's actions or with uniformly random ones."""
        envs = self.envs
        self.restart(random=random)
        observation, step_count = self.observation, envs.step_count
        if np.count_nonzero(step_count) < len(step_count):
            self._forget(step_count == 0)
        action, extras = (self._draw(), {}) if random else self._act(mask)
        started = time.perf_counter()
        outcome = envs.step(action, mask)
        self.seconds_stepping, self.rounds = self.seconds_stepping + time.perf_counter() - started, self.rounds + 1
        self.observation, self.returns, self.log = outcome.observation, self.returns + outcome.reward, outcome.log
        terminated, truncated, valid = outcome.terminated.numpy(), outcome.truncated.numpy(), outcome.valid.numpy()
        usable = valid if outcome.lacks_final is None else valid & (terminated | ~outcome.lacks_final.numpy())
        results = outcome.observation, outcome.reward, terminated, truncated, valid
        return Transition(
            observation, action, step_count, extras, usable, *results, outcome.success, outcome.skipped_repeats
        )

    def restart(self, *, random: bool = False) -> None:
        """Start the next episode wherever one has ended, unless the collector only plays.

        An evaluation in a shared simulator cuts all episodes. The new ones are then played until they are as far, and
        those steps are not returned. Otherwise frequent evaluations would keep an episode's late steps from training.
        """
        envs, seed_of = self.envs, self._seed_of
        while seed_of is not None and np.count_nonzero(envs.is_running) < len(envs):
            self.episode_numbers = numbers = self.episode_numbers + (ended := ~envs.is_running)
            self.reset(ended, (seed_of(index, numbers[index]) for index in ended.nonzero()[0].tolist()))
            lost, envs.steps_lost = min(envs.steps_lost, envs.spec.episode_length or _USUAL_LENGTH), 0
            for _ in range(lost):
                self.step(random=random)

    def reset(self, mask: np.ndarray, seeds: Iterable[int], tasks: Sequence[int] | None = None) -> None:
        """Start an episode in each chosen environment. The `tasks` count only in a task set."""
        if self._tasks is not None and tasks is not None:
            self._tasks[mask] = tasks
        started = time.perf_counter()
        self.observation = self.envs.reset(mask, seeds, None if self._tasks is None else tasks)
        self.seconds_stepping += time.perf_counter() - started

    def play(
        self,
        seeds: Sequence[int],
        tasks: Sequence[int] | None = None,
        max_length: int | None = None,
        before_step: Callable[[], None] | None = None,
    ) -> Iterator[tuple[np.ndarray, Transition]]:
        """Play exactly one episode for each seed, so that short episodes are not favoured.

        Yield the positions in `seeds` of the episodes that took a step, and their rows as NumPy arrays. An episode is
        left after `max_length` actions. `before_step` may raise an exception to stop playing.
        """
        count = len(self.envs)
        for first in range(0, len(seeds), count):
            wave, length = slice(first, first + count), 0
            self.reset(running := np.arange(count) < len(seeds[wave]), seeds[wave], tasks and tasks[wave])
            while len(rows := running.nonzero()[0]) and length != max_length:
                if before_step is not None:
                    before_step()
                step = self.step() if len(rows) == count else self.step(running).rows(rows)
                yield first + rows, step.as_arrays()
                running, length = running & self.envs.is_running, length + 1

    def state_dict(self) -> dict[str, Any]:
        return {
            "envs": self.envs.state_dict(),
            "is_running": torch.tensor(self.envs.is_running),
            "episode_numbers": torch.tensor(self.episode_numbers),
            "returns": self.returns.cpu(),
            "policy_state": self.state.cpu().to_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> bool:
        """Go on with the saved episodes. Return False if an environment could not bring one of them back."""
        self.observation = self.envs.load_state_dict(state["envs"])
        self.episode_numbers, self.returns = state["episode_numbers"].numpy(), state["returns"].to(self.envs.device)
        self.state = TensorDict(state["policy_state"], [len(self.envs)]).to(self._device)
        return np.array_equal(self.envs.is_running, state["is_running"])

    def _forget(self, is_init: np.ndarray) -> None:
        self.returns = self.returns.masked_fill(to_device(torch.from_numpy(is_init), self.envs.device), 0)
        if self._has_state:
            rows = self._send(is_init.nonzero()[0])
            self.state[rows] = self.policy.initial_state(len(rows))

    def _draw(self) -> Tensor:
        spec = self.envs.spec
        return spec.random_actions(len(self.envs), spec.action_mask(self.observation))

    def _act(self, mask: np.ndarray | None) -> tuple[Tensor, dict[str, Tree]]:
        """Ask the policy about the chosen environments, and advance their states. The others get zeros.

        A compiled policy is asked about everyone, so that its shapes never change.
        """
        inputs = {"observation": self.observation, "is_init": self.envs.step_count == 0}
        inputs |= {} if self._tasks is None else {"task": self._tasks}
        if mask is None:
            columns, self.state = self._ask(inputs, self.state)
        else:
            rows = self._send(indices := mask.nonzero()[0])
            if self.policy.has_fixed_shapes(explore=self.explore):
                columns, state = self._ask(inputs, self.state.clone())
                self.state[rows] = state[rows]
            else:
                some, self.state[rows] = self._ask(map_tree(partial(take_rows, indices), inputs), self.state[rows])
                columns = map_tree(lambda new: with_rows(rows, new.new_zeros(len(mask), *new.shape[1:]), new), some)
        return columns.pop("action"), columns

    def _ask(self, inputs: dict[str, Tree], state: TensorDict) -> tuple[dict[str, Tree], TensorDict]:
        """The policy gets a copy of the observation, which it may change in place."""
        observation = map_tree(lambda column: to_device(column.clone(), self._device), inputs["observation"])
        is_init, task = self._send(inputs["is_init"]), self._send(inputs["task"]) if "task" in inputs else None
        output, state = self.policy.act_batch(observation, is_init, state, explore=self.explore, task=task)
        columns = {} if self._extras is None else self._extras.of(output, len(inputs["is_init"]))
        columns["action"] = as_stored(output["action"])
        return columns, state

    def _send(self, array: np.ndarray) -> Tensor:
        return to_device(torch.from_numpy(array), self._device)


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
