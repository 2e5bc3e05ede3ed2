"""Acting with FQL's one-step actor."""

import torch
from tensordict import TensorDict
from torch import nn

from voltrl.core import Policy, Spec
from voltrl.core.record import unchecked
from voltrl.encoders import ObservationEncoder


class FQLPolicy(Policy):
    """Draws its noise in evaluation too, because the action for zero noise may lie between two modes."""

    def __init__(self, spec: Spec, actor: nn.Module, encoder: ObservationEncoder) -> None:
        super().__init__(spec)
        self.actor, self.encoder = actor, encoder

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        features = self.encoder(step["observation"])
        noise = torch.randn(features.shape[0], self.spec.action.size, device=features.device)
        return unchecked({"action": self.actor(features, noise).clamp(-1, 1)}, step.shape), state
