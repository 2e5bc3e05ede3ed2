"""GAC's own networks. The actor and the critics are SAC's."""

import torch
from torch import Tensor, nn

from voltrl.limits import PositiveInt
from voltrl.nn import mlp
from voltrl.system.arguments import check_arguments


class RewardMLP(nn.Module):
    """The paper's reward: one hidden layer, and a sigmoid."""

    def __init__(self, state_size: int, action_size: int, width: PositiveInt = 64) -> None:
        super().__init__()
        check_arguments(self, "model.reward_kwargs.")
        self.output = mlp(state_size + action_size, width, 1, 1)

    def forward(self, state: Tensor, action: Tensor) -> Tensor:
        return self.output(torch.cat([state, action], -1)).sigmoid()


class QGradient(nn.Module):
    """G(s, a), `[B, P]`: one network for both policies, tagged (1, 0) for the learner and (0, 1) for the expert."""

    def __init__(self, state_size: int, action_size: int, width: int, layers: int, reward_size: int) -> None:
        super().__init__()
        self.trunk = mlp(state_size + action_size + 2, width, layers, reward_size)

    def forward(self, state: Tensor, action: Tensor, is_expert: Tensor | bool) -> Tensor:
        """`is_expert` is `[B, 1]`, or one flag for all."""
        tag = is_expert + torch.zeros_like(state[..., :1])
        return self.trunk(torch.cat([state, action, 1 - tag, tag], -1))
