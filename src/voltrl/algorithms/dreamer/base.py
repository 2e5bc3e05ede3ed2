"""Dreamer learns a world model from replay. Its actor and critic learn on the rollouts that the model imagines.

This file has what `v1.py` and `v3.py` share. Sequences have time first: `[T, B, ...]`.
"""

from typing import Any, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from voltrl.algorithms.dreamer.parts import Parts
from voltrl.algorithms.dreamer.world_model import State, WorldModel
from voltrl.core import Policy, Spec
from voltrl.encoders import EncoderAlgorithm
from voltrl.errors import require


class DreamerPolicy(Policy):
    """Filters each observation, and acts from the result. Its state is h, z and the action that it last took.

    z is sampled, so the actions are random even without exploration.

    Args:
        exploration_std: The standard deviation of the Gaussian noise that exploration adds to continuous actions.
    """

    def __init__(self, spec: Spec, model: WorldModel, actor: nn.Module, exploration_std: float = 0.0) -> None:
        super().__init__(spec)
        self.encoder, self.rssm, self.actor = model.encoder, model.rssm, actor
        self.exploration_std = exploration_std

    def initial_state(self, count: int) -> TensorDict:
        state = {**self.rssm.initial(count)._asdict(), "action": torch.from_numpy(self.spec.blank_actions(count))}
        return TensorDict(state, [count], self.device)

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        embedding = self.encoder(self.encoder.inputs(step["observation"]))
        states, _ = self.rssm.observe(
            State(state["h"], state["z"]), state["action"][None], embedding[None], step["is_init"].T
        )
        now = states.map(lambda part: part[0])
        allowed = [self.spec.action_mask(step["observation"])] if self.spec.has_mask else []
        actions = self.actor(now.features, *allowed)
        action = actions.sample() if explore else actions.for_evaluation()
        if explore and self.exploration_std:
            action = action + self.exploration_std * torch.randn_like(action)
        if amounts := self.spec.action.continuous:
            action = torch.cat([action[:, :amounts].clamp(-1, 1), action[:, amounts:]], 1)
        state = TensorDict({**now._asdict(), "action": action.clone()}, step.batch_size, self.device)
        return TensorDict(action=action, batch_size=step.batch_size), state


class Filtered(NamedTuple):
    """A batch of windows after filtering. Row t has an observation, and the action, reward and flags that led to it."""

    states: State
    features: Tensor
    posterior: Tensor
    prior: Tensor
    arrays: dict[str, Tensor]
    reward: Tensor
    is_terminal: Tensor
    is_last: Tensor
    allowed: Tensor | None = None
    action: Any = None

    @property
    def starts(self) -> State:
        """Return all states, flattened to `[T·B]` and detached. Imagination starts from them."""
        return self.states.map(lambda part: part.detach().flatten(0, 1))


class Dreamer(EncoderAlgorithm):
    """Both versions build their networks, filter a batch and compute their prediction losses in this way."""

    own_encoder = "the paper's convolutions"
    exploration_std = 0.0
    validation_monitor = "reconstruction_loss"

    def build(self, parts: Parts, horizon: int, discount: float, td_lambda: float) -> None:
        self.horizon, self.discount, self.td_lambda = horizon, discount, td_lambda
        self.model = WorldModel(self.spec, parts, self.encoding)
        self.actor, self.critic = parts.actor(self.spec.action), parts.critic()

    def filter(self, batch: TensorDict) -> Filtered:
        """Infer the state after each step of the batch. That state has seen the action that earned the row's reward.

        A window starts from its `context` if it has one, and otherwise as an episode does.
        """
        require("mask" in batch, "Dreamer trains on windows. Give it data=dreamer or data=dreamer_v1.")
        rssm, outcome = self.model.rssm, batch["next"].transpose(0, 1)
        is_first = ~batch["mask"].T
        is_last = outcome["done"][..., 0] | torch.cat([is_first[1:], torch.zeros_like(is_first[:1])])
        if "context" in batch:
            start = rssm.unpack(batch["context"])
        else:
            start, is_first[0] = rssm.initial(len(batch)), True
        arrays = self.model.inputs(outcome["observation"])
        action = batch["action"].transpose(0, 1)
        states, posterior = rssm.observe(start, action, self.model.encoder(arrays), is_first)
        prior, reward, is_terminal = rssm.prior(states.h), outcome["reward"][..., 0], outcome["terminated"][..., 0]
        self.record(posterior_entropy=rssm.latent.entropy(posterior.detach()))
        self.record(prior_entropy=rssm.latent.entropy(prior.detach()))
        allowed = self.spec.action_mask(outcome["observation"])
        return Filtered(
            states, states.features, posterior, prior, arrays, reward, is_terminal, is_last, allowed, action
        )

    def prediction_losses(self, rows: Filtered, continuation: Tensor) -> dict[str, Tensor]:
        losses = {
            "reconstruction": self.model.decoder.loss(rows.features, rows.arrays),
            "reward": self.model.reward(rows.features).loss(rows.reward).mean(),
            "continuation": self.model.continuation(rows.features).loss(continuation).mean(),
        }
        if self.model.mask is not None:
            losses["mask"] = self.model.mask(rows.features).loss(rows.allowed).mean()
        return losses

    def imagined_reward(self, features: Tensor, actions: Tensor) -> Tensor:
        """From f_0 … f_H and a_0 … a_{H−1}, return the rewards r_1 … r_H that the actor and the critic learn from."""
        return self.model.reward(features[1:]).mean

    def critic_value(self, step: TensorDict) -> Tensor:
        return self.value_after(State(step["next", "state", "h"], step["next", "state", "z"]).features)

    def critic_rewards(self, episode: TensorDict) -> Tensor | None:
        return episode["reward"] if type(self).imagined_reward is Dreamer.imagined_reward else None

    def value_after(self, features: Tensor) -> Tensor:
        """Return the discounted sum of the rewards that come after these states."""
        return self.critic(features).mean

    def total(self, losses: dict[str, Tensor], weights: dict[str, float]) -> Tensor:
        """Log each loss, and return their weighted sum. A weight that is not given is 1."""
        self.record(**{f"{name}_loss": loss for name, loss in losses.items()})
        return torch.stack([weights.get(name, 1.0) * loss for name, loss in losses.items()]).sum()

    def new_contexts(self, rows: Filtered) -> dict[str, Any]:
        """Return the states `[B, T]` for `training_step` to hand back. The DataModule stores them over the old ones."""
        return {"states": self.model.rssm.pack(rows.states.map(lambda part: part.transpose(0, 1)))}

    def policy(self) -> DreamerPolicy:
        return DreamerPolicy(self.spec, self.model, self.actor, self.exploration_std)
