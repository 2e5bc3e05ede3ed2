"""A policy that learned without an environment has its data's action bounds, which a simulator's may differ from."""

from dataclasses import replace

import numpy as np
import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.core.policy import Policy
from voltrl.core.spaces import Box
from voltrl.core.spec import Spec


def in_bounds_of(spec: Spec, policy: Policy) -> Policy:
    """Return a policy that gives the same actions in the environment's units, for the action bounds of `spec`."""
    ours, theirs = policy.spec.action, spec.action
    if isinstance(ours, Box) and isinstance(theirs, Box) and ours.shape == theirs.shape and ours != theirs:
        return _Rescaled(policy, ours, theirs)
    return policy


class _Rescaled(Policy):
    lowest: Tensor
    highest: Tensor

    def __init__(self, policy: Policy, ours: Box, theirs: Box) -> None:
        super().__init__(replace(policy.spec, action=theirs))
        self.policy = policy
        self.register_buffer("lowest", torch.from_numpy(theirs.encode(np.array(ours.low))))
        self.register_buffer("highest", torch.from_numpy(theirs.encode(np.array(ours.high))))

    def initial_state(self, count: int) -> TensorDict:
        return self.policy.initial_state(count)

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        output, state = self.policy(step, state, explore=explore)
        share = (output["action"].float().clamp(-1, 1) + 1) / 2
        return output.copy().set("action", self.lowest.lerp(self.highest, share).clamp(-1, 1)), state
