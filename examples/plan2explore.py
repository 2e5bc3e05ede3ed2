"""Plan2Explore's bonus (Sekar et al., 2020) on top of Dreamer V3.

An ensemble learns to predict the next latent state. Its members disagree where the agent has seen little, and the actor
is paid in imagination for going there. The paper's ensemble predicts the next observation's embedding, and it trains a
second actor for the task. Here there is one actor, and `task_weight` adds the task's reward to its bonus.

voltrl train --config-dir examples experiment=plan2explore
"""

from typing import Any

import torch
from torch import Tensor, nn

from voltrl.algorithms.dreamer import DreamerV3, Filtered
from voltrl.core import Spec
from voltrl.nn import mlp


class Plan2Explore(DreamerV3):
    """
    Args:
        members: The number of networks in the ensemble.
        bonus_weight, task_weight: The weights of the disagreement and of the task's own reward.
    """

    def __init__(
        self, spec: Spec, *, members: int = 5, bonus_weight: float = 100.0, task_weight: float = 0.0, **dreamer: Any
    ) -> None:
        dreamer["replay_critic_weight"] = 0.0  # the replay has the task's rewards, and the critic predicts the bonus
        super().__init__(spec, **dreamer)
        self.bonus_weight, self.task_weight, self.sees_reward = bonus_weight, task_weight, task_weight != 0
        state = self.model.rssm.initial(1)
        inputs = state.features.shape[-1] + spec.action.size
        self.ensemble = nn.ModuleList(mlp(inputs, 64, 2, state.z.shape[-1]) for _ in range(members))

    def guesses(self, features: Tensor, actions: Tensor) -> Tensor:
        """Return each member's prediction of the next z, `[members, ..., z]`."""
        inputs = torch.cat([features, self.model.rssm.as_input(actions)], -1)
        return torch.stack([member(inputs) for member in self.ensemble])

    def model_losses(self, rows: Filtered) -> dict[str, Tensor]:
        """The step after an episode's last row starts another episode, so it is left out."""
        errors = self.guesses(rows.features[:-1].detach(), rows.action[1:]) - rows.states.z[1:].detach()
        return super().model_losses(rows) | {"ensemble": (errors.square().sum(-1) * ~rows.is_last[:-1]).mean()}

    def imagined_reward(self, features: Tensor, actions: Tensor) -> Tensor:
        disagreement = self.guesses(features[:-1], actions).var(0).mean(-1)
        self.record(disagreement=disagreement)
        return self.bonus_weight * disagreement + self.task_weight * super().imagined_reward(features, actions)
