"""Q-Transformer acts by choosing a row of A tokens. A continuous value is a bin, and a choice is one more token.

A chunk of H actions is one row of H times as many tokens.
"""

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from voltrl.algorithms.qtransformer.networks import QNetwork
from voltrl.core import ChunkPolicy, Discrete, Spec, Tree
from voltrl.functional import by_choice, from_bins, to_bins
from voltrl.nn import Standardizer


class ActionTokens(nn.Module):
    """Converts actions to tokens and back. The network has `bins` outputs for each dimension, which may be too many.

    Attributes:
        exists: `[H·A, bins]`, whether a dimension has that bin.
    """

    exists: Tensor

    def __init__(self, spec: Spec, continuous_bins: int, chunk: int = 1) -> None:
        super().__init__()
        self.spec, self.continuous, self.continuous_bins = spec, spec.action.continuous, continuous_bins
        self.chunk, counts = chunk, chunk * ([continuous_bins] * self.continuous + list(spec.action.choices))
        self.length, self.bins, self.is_ragged = len(counts), max(counts), len(set(counts)) > 1
        self.register_buffer("exists", torch.arange(self.bins) < torch.tensor(counts)[:, None], persistent=False)

    def of(self, action: Tensor) -> Tensor:
        """Return `[..., A]`."""
        if isinstance(self.spec.action, Discrete):
            return action[..., None]
        if not self.spec.action.choices:
            return to_bins(action, self.continuous_bins)
        amounts, chosen = action[..., : self.continuous], action[..., self.continuous :]
        return torch.cat([to_bins(amounts, self.continuous_bins), chosen.long()], -1)

    def action(self, tokens: Tensor) -> Tensor:
        if isinstance(self.spec.action, Discrete):
            return tokens[..., 0]
        amounts = from_bins(tokens[..., : self.continuous], self.continuous_bins)
        return torch.cat([amounts, tokens[..., self.continuous :]], -1) if self.spec.action.choices else amounts

    def mean_of_others(self, totals: Tensor) -> Tensor:
        """Average `[B, A]` sums over the bins that were not logged, so that each dimension counts alike."""
        if not self.is_ragged:
            return totals.mean() / (self.bins - 1)
        return (totals / (self.exists.sum(-1) - 1).clamp(min=1)).mean()

    def allowed(self, observation: Tree) -> Tensor | None:
        """Return which bins may be chosen, `[..., A, bins]` or `[A, bins]`. None means all of them."""
        if (mask := self.spec.action_mask(observation)) is None:
            return self.exists if self.is_ragged else None
        options = by_choice(mask.float(), self.spec.action.choices, self.bins, fill=0) > 0
        return torch.cat([self.exists[: self.continuous].expand(*options.shape[:-2], -1, -1), options], -2)


class QTransformerPolicy(ChunkPolicy):
    """Takes the best allowed bin of each dimension, or with a temperature draws one by its Q.

    Its state is the recent history, already encoded, so that each image passes through the convolutions once.
    """

    def __init__(
        self,
        spec: Spec,
        network: QNetwork,
        state_scale: Standardizer,
        exploration: float = 0.0,
        tokens: ActionTokens | None = None,
        temperature: float = 0.0,
    ) -> None:
        super().__init__(spec, tokens.chunk if tokens else 1)
        self.network, self.state_scale, self.exploration = network, state_scale, exploration
        self.tokens, self.temperature = tokens or ActionTokens(spec, network.bins), temperature

    def initial_state(self, count: int) -> TensorDict:
        states = torch.zeros(count, self.network.history, self.network.encoder.size, device=self.device)
        return (
            super().initial_state(count).update({"states": states, "step": states.new_zeros(count, dtype=torch.long)})
        )

    def observe(self, step: TensorDict, state: TensorDict) -> TensorDict:
        newest = self.network.encode(self.network.read(step["observation"], self.state_scale))
        states = torch.cat([state["states"][:, 1:], newest[:, None]], 1)
        return state.clone(False).update({"states": states, "step": state["step"] + 1})

    def choose(self, step: TensorDict, state: TensorDict, *, explore: bool) -> Tensor:
        masks = [] if (allowed := self.tokens.allowed(step["observation"])) is None else [allowed]
        temperature = max(self.exploration, self.temperature) if explore else self.temperature
        bins, _ = self.network.greedy(state["states"], state["step"] - 1, temperature, *masks)
        return self.tokens.action(bins.unflatten(1, (self.chunk, -1)))
