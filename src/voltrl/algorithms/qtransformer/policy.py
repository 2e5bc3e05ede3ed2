"""Acting with a Q-Transformer."""

import torch
from tensordict import TensorDict

from voltrl.algorithms.qtransformer.actions import ActionTokens
from voltrl.algorithms.qtransformer.networks import QNetwork
from voltrl.core import Policy, Spec
from voltrl.nn import Standardizer


class QTransformerPolicy(Policy):
    """Takes the best allowed bin of each dimension, or to explore draws one by its Q.

    Its state is the recent history, already encoded, so that each image passes through the convolutions once.
    """

    def __init__(
        self,
        spec: Spec,
        network: QNetwork,
        state_scale: Standardizer,
        exploration: float = 0.0,
        tokens: ActionTokens | None = None,
    ) -> None:
        super().__init__(spec)
        self.network, self.state_scale, self.exploration = network, state_scale, exploration
        self.tokens = tokens or ActionTokens(spec, network.bins)

    def initial_state(self, count: int) -> TensorDict:
        states = torch.zeros(count, self.network.history, self.network.encoder.size, device=self.device)
        return TensorDict(states=states, step=states.new_zeros(count, dtype=torch.long), batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        network, observation = self.network, step["observation"]
        newest = network.encode(network.read(observation, self.state_scale))
        states = torch.cat([state["states"][:, 1:], newest[:, None]], 1)
        masks = [] if (allowed := self.tokens.allowed(observation)) is None else [allowed]
        bins, _ = network.greedy(states, state["step"], self.exploration * explore, *masks)
        return (
            TensorDict(action=self.tokens.action(bins), batch_size=step.batch_size),
            TensorDict(states=states, step=state["step"] + 1, batch_size=step.batch_size),
        )
