"""Data of mixed quality comes from several policies, each of which plays whole episodes."""

from collections.abc import Sequence

import torch
from tensordict import TensorDict
from torch import nn

from voltrl.core.policy import Policy


class MixturePolicy(Policy):
    """Gives each episode to one of `policies`, with the chances in `shares`. They must not have a state."""

    def __init__(self, policies: Sequence[Policy], shares: Sequence[float]) -> None:
        super().__init__(policies[0].spec)
        self.policies, self.shares = nn.ModuleList(policies), torch.tensor(shares)

    def initial_state(self, count: int) -> TensorDict:
        return TensorDict(player=self.shares.multinomial(count, replacement=True), batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        actions = torch.stack([each(step, state.empty(), explore=explore)[0]["action"] for each in self.policies])
        return TensorDict(action=actions[state["player"], torch.arange(len(step))], batch_size=step.batch_size), state
