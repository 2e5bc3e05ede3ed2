"""In a simulator that is pure torch, the policy's action and the simulator's step are one graph."""

from functools import partial
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.core import Policy
from voltrl.core.record import take_rows, to_device
from voltrl.data.collector import Collector, Transition
from voltrl.data.extras import Extras
from voltrl.graphs.function import NO_GRAPH
from voltrl.system.tree import Tree, map_tree

if TYPE_CHECKING:
    from voltrl.envs.batched.pure import PureTorchEnvs


class ActAndStep:
    """Does what `Collector.step` does between two episodes' ends, with masks in place of branches."""

    def __init__(self, policy: Policy, pure_step: Any) -> None:
        self.policy, self.pure_step, self.device = policy, pure_step, policy.device

    def forward(self, observation: Tree, is_init: Tensor, returns: Tensor, state: TensorDict) -> tuple[Any, ...]:
        if not state.is_empty():
            state = state.apply(partial(_where, ~is_init), self.policy.initial_state(len(is_init)))
        output, state = self.policy.act_batch(map_tree(torch.clone, observation), is_init, state, explore=True)
        output = map_tree(torch.clone, output.to_dict() if isinstance(output, TensorDict) else output)
        step = self.pure_step(output["action"])
        step["returns"] = returns.masked_fill(is_init, 0) + step["reward"].flatten()
        return output, step, (step["terminated"].bool() | step["truncated"].bool()).flatten(), state


class Unroller:
    """Takes many steps for a collector whose environments are `PureTorchEnvs`, and only then looks at them."""

    def __init__(self, collector: Collector, extras: Extras) -> None:
        self._collector, self._extras, self._envs = collector, extras, cast("PureTorchEnvs", collector.envs)
        self._step = ActAndStep(collector.policy, self._envs.pure_step)
        name = f"{type(collector.policy).__name__}.forward with the step of {self._envs.config.id}"
        self._graphs = collector.policy.graphs_for(self._step.forward, name, self._step)

    def unroll(self, length: int) -> tuple[Transition, Tensor, dict[str, Tensor], dict[str, Tensor]]:
        """Return a transition `[length, N]`, the returns and the infos of the episodes that ended, and the `log`."""
        collector, envs = self._collector, self._envs
        collector.restart()
        envs.require_own_memory()
        first, run = collector.observation, partial(self._run, length)
        outputs, steps = run() if self._graphs is None else self._graphs.history.undisturbed(run)
        counts, (terminated, truncated), summaries = envs.follow(outputs["action"], steps)
        ended, valid = terminated | truncated, np.ones_like(terminated)
        before = map_tree(lambda start, later: torch.cat([start[None], later[:-1]]), first, steps["latest"])
        is_last = to_device(torch.from_numpy(ended), envs.device)
        after = map_tree(partial(_where, is_last), steps.get("final", before), steps["latest"])
        usable = valid if "final" in steps or envs.config.final_obs else terminated | ~truncated
        flat = self._extras.of(map_tree(lambda column: column.flatten(0, 1), outputs), ended.size)
        extras, reward = map_tree(lambda column: column.unflatten(0, ended.shape), flat), steps["reward"].double()
        results = after, reward.view(ended.shape), terminated, truncated, valid
        returns = take_rows(np.flatnonzero(ended), steps["returns"].flatten())
        infos = map_tree(lambda *parts: torch.cat(parts), *summaries) if summaries else {}
        return Transition(before, outputs["action"], counts, extras, usable, *results), returns, infos, steps["log"]

    def _run(self, length: int) -> tuple[Tree, Tree]:
        collector, outputs, steps = self._collector, [], []
        is_init = to_device(torch.from_numpy(self._envs.step_count == 0), self._envs.device)
        for _ in range(length):
            inputs = collector.observation, is_init, collector.returns, collector.state
            result = NO_GRAPH if self._graphs is None else self._graphs(*inputs)
            output, step, is_init, collector.state = self._step.forward(*inputs) if result is NO_GRAPH else result
            collector.observation, collector.returns = step["latest"], step["returns"]
            outputs.append(output)
            steps.append(step)
        return map_tree(_stack, *outputs), map_tree(_stack, *steps)


def _where(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    return chosen.where(mask.view(*mask.shape, *[1] * (chosen.ndim - mask.ndim)), other)


def _stack(*steps: Tensor) -> Tensor:
    return torch.stack(steps)
