"""Acting with a Q-Transformer."""

import torch
from tensordict import TensorDict

from voltrl.algorithms.qtransformer.networks import QNetwork
from voltrl.core import Discrete, Policy, Spec
from voltrl.functional.bins import from_bins
from voltrl.nn import Standardizer


class QTransformerPolicy(Policy):
    """Takes the best bin of each dimension, or to explore draws one by its Q. Its state is the recent history."""

    def __init__(self, spec: Spec, network: QNetwork, state_scale: Standardizer, exploration: float = 0.0) -> None:
        super().__init__(spec)
        self.network, self.state_scale, self.exploration = network, state_scale, exploration

    def initial_state(self, count: int) -> TensorDict:
        states = torch.zeros(count, self.network.history, self.spec.feature_size, device=self.device)
        return TensorDict(states=states, step=states.new_zeros(count, dtype=torch.long), batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        newest = self.state_scale(self.spec.features(step["observation"]))
        states = torch.cat([state["states"][:, 1:], newest[:, None]], 1)
        bins, _ = self.network.greedy(states, state["step"], self.exploration * explore)
        action = bins[:, 0] if isinstance(self.spec.action, Discrete) else from_bins(bins, self.network.bins)
        return (
            TensorDict(action=action, batch_size=step.batch_size),
            TensorDict(states=states, step=state["step"] + 1, batch_size=step.batch_size),
        )
