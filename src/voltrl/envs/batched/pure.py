"""A simulator that declares `metadata["is_pure_torch"]` can be stepped within a graph.

Its whole state is in its own tensor attributes. It resets within a step, and draws from torch's global generator.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from voltrl.core import Box, EnvConfig, Spec
from voltrl.core.record import to_device
from voltrl.core.seeding import episode_seed
from voltrl.envs.actions import Actions
from voltrl.envs.batched.lockstep import LockstepEnvs
from voltrl.envs.batched.simulator import Simulator
from voltrl.envs.infos import columns_of, log_of
from voltrl.errors import require
from voltrl.system.tree import Tree, map_tree


class PureStep:
    """Takes a step with nothing but torch's operations, and leaves every attribute as the tensor that it was."""

    def __init__(self, simulator: Any, spec: Spec, actions: Actions, device: torch.device) -> None:
        self._simulator, self._spaces, self._actions, self._device = simulator, spec.observation, actions, device

    def __call__(self, actions: Tensor) -> dict[str, Tree]:
        """`latest` is the observation after any reset. `final` is the one before it, if the simulator gives that."""
        before = self.state_dict()
        observation, *results, info = self._simulator.step(self._actions.on_device(actions)[1])
        step = dict(zip(("reward", "terminated", "truncated"), results, strict=True))
        step["latest"] = map_tree(_as_declared, self._spaces, observation)
        step |= {"final": map_tree(_as_declared, self._spaces, info["final_obs"])} if "final_obs" in info else {}
        step["numbers"] = dict(columns_of(info, len(actions), self._device))
        step["log"] = {name: torch.as_tensor(value).float().mean() for name, value in log_of(info).items()}
        step, after = map_tree(torch.clone, step), self.state_dict()
        new = {name: after[name].clone() for name in before if after[name] is not before[name]}
        for name, values in new.items():
            setattr(self._simulator.unwrapped, name, before[name].copy_(values))
        return step

    def state_dict(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self._simulator.unwrapped).items() if isinstance(value, Tensor)}

    def load_state_dict(self, state: dict[str, Tensor]) -> None:
        for name in self.state_dict().keys() & state.keys():
            setattr(self._simulator.unwrapped, name, state[name].to(self._device))


class PureTorchEnvs(LockstepEnvs):
    """Its `pure_step` does no checks and keeps no books. `follow` does both afterwards, for many steps at once."""

    def __init__(self, config: EnvConfig, simulator: Simulator, **options: Any) -> None:
        super().__init__(config, simulator, **options)
        self.pure_step = self._layers["tensors"] = PureStep(self._env, self.spec, self._checks.actions, self.device)
        self._layers.mark_start()

    @property
    def can_step_purely(self) -> bool:
        """Anything that needs the host in each step rules that out."""
        are_boxes = all(isinstance(space, Box) for space in (*self.spec.parts.values(), self.spec.action))
        keeps_time = self.spec.episode_length == self._simulator.time_limit
        return are_boxes and keeps_time and self._mode.name == "SAME_STEP" and not self.config.wrappers

    def require_own_memory(self) -> None:
        """`pure_step` writes each new value into the attribute's old tensor, which no other may then share."""
        memory = [
            tensor.untyped_storage().data_ptr() for tensor in self.pure_step.state_dict().values() if tensor.numel()
        ]
        require(
            len(set(memory)) == len(memory),
            f"{self.config.id} declares is_pure_torch, but two of its attributes share one tensor's memory.\n"
            "Clone one of them, or remove the declaration.",
        )

    def follow(self, actions: Tensor, steps: dict[str, Tree]) -> tuple[np.ndarray, list[np.ndarray], list[Tree]]:
        """Check the pure steps `[T, N]`. Return their step counts, their two flags, and the infos of ended episodes."""
        shape, checks, infos = actions.shape[:2], self._checks, []
        flags = [
            each.reshape(shape)
            for each in checks.flags(steps["terminated"].ravel(), steps["truncated"].ravel(), shape.numel())
        ]
        counts = np.empty(shape, np.int64)
        for time, ended in enumerate(flags[0] | flags[1]):
            counts[time], self.step_count = self.step_count, (self.step_count + 1) * ~ended
            if steps["numbers"]:
                self._infos.add({name: column[time] for name, column in steps["numbers"].items()})
                infos += [self._infos.summary(ended.nonzero()[0])] if ended.any() else []
                self._infos.clear(ended)
        checks.batch_actions(actions.flatten(0, 1), self.device)
        checks.rewards(steps["reward"].ravel(), counts.ravel() + 1)
        for name in steps.keys() & {"latest", "final"}:
            checks.batch(map_tree(lambda column: column.flatten(0, 1), steps[name]), counts.ravel() + 1)
        checks.settle()
        self._latest = map_tree(lambda column: to_device(column[-1].clone(), self.device), steps["latest"])
        self._start_calls(episode_seed(self._start["seed"], "later") % 2**31, with_reset=False)
        return counts, flags, infos


def _as_declared(space: Box, values: Tensor) -> Tensor:
    return values.reshape(-1, *space.shape).to(getattr(torch, space.dtype))
