"""Collecting one rollout."""

from collections.abc import Callable
from operator import itemgetter

import numpy as np
import torch
from torch import Tensor

from voltrl.core.tree import Tree, map_tree
from voltrl.data.runner import Runner
from voltrl.envs.vector import Outcome


class RolloutCollector:
    """Steps one rank's environments. Episodes run on from one rollout into the next.

    Args:
        value_of: The value `[B]` of NumPy observations.
        reward_discount: Of each episode's running sum of rewards, whose spread sets the scale of rewards.
    """

    def __init__(self, runner: Runner, value_of: Callable[[Tree], Tensor], reward_discount: float) -> None:
        self.runner, self.value_of, self.reward_discount = runner, value_of, reward_discount
        self.reward_sum = np.zeros(len(runner.numbers))
        self.steps_cut = 0
        """The repeats of actions that an episode's end left untaken, until the caller resets this."""

    def collect(self, observations: Tree, length: int) -> dict[str, Tensor]:
        """Fill `observations`, which are `[environments, length]`, and give all else as `[length, environments]`.

        `next_value` is the value of the observation that a step led to, also at a time limit.
        """
        everyone, steps = np.arange(len(self.reward_sum)), []
        final_values = torch.zeros(length, len(everyone))
        for time in range(length):
            observation, output, outcome = self.step(everyone)
            map_tree(lambda kept, new, time=time: kept.__setitem__((slice(None), time), new), observations, observation)
            if time == length - 1 or outcome.truncated.any():
                ends = np.flatnonzero(~outcome.terminated & (outcome.truncated | (time == length - 1)))
                if len(ends):
                    final_values[time, ends] = self.value_of(self.runner.rollout.observation(ends)).cpu()
            output |= {"reward": outcome.reward, "reward_sum": self.reward_sum.copy()}
            steps.append(output | {"terminated": outcome.terminated, "truncated": outcome.truncated})
        rollout = {name: torch.from_numpy(np.array([step[name] for step in steps])) for name in steps[0]}
        if "value" not in rollout:  # a critic of its own takes a whole environment's steps at once
            values = [self.value_of(map_tree(itemgetter(index), observations)) for index in everyone]
            rollout["value"] = torch.stack(values, 1).cpu()
        follows = ~(rollout["terminated"] | rollout["truncated"])
        follows[-1] = False
        return {
            **rollout,
            "continues": follows,
            "next_value": rollout["value"].roll(-1, 0).where(follows, final_values),
        }

    def step(self, indices: np.ndarray) -> tuple[Tree, dict[str, np.ndarray], Outcome]:
        """The observations acted on, the policy's draws with what else it says of them, and the outcome."""
        runner, rollout = self.runner, self.runner.rollout
        if len(ended := indices[~runner.open[indices]]):
            runner.start(ended)
            self.reward_sum[ended] = 0
        observation, answer = rollout.observation(indices), rollout.respond(indices, explore=True)
        output = {name: column.cpu().numpy() for name, column in answer.items()}
        outcome = runner.step(indices, output["action"])
        self.reward_sum[indices] = self.reward_discount * self.reward_sum[indices] + outcome.reward
        self.steps_cut += sum(rollout.envs.steps_cut[indices].tolist())
        output["action"] = output.pop("draw")
        return observation, output, outcome
