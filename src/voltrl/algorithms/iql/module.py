"""Implicit Q-learning (Kostrikov, Nair and Levine, 2022) never asks its critic about an action outside the data."""

import math
from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from voltrl.core import Optimization, Policy, Spec, td_errors, td_mean, td_target
from voltrl.encoders import EncoderAlgorithm, ObservationEncoder, StandardizedEncoder
from voltrl.errors import require
from voltrl.functional import Normal, warmup_cosine
from voltrl.limits import Fraction, Layers, NonNegative, NonNegativeInt, Positive, Width
from voltrl.nn import Critics, Target, mlp

LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0
MAX_WEIGHT = 100.0
RETURN_SPAN = 1000.0


class Actor(nn.Module):
    """A Gaussian whose mean ends in tanh, and whose deviation does not depend on the state."""

    def __init__(self, state_size: int, action_size: int, width: int, layers: int) -> None:
        super().__init__()
        self.mean = mlp(state_size, width, layers, action_size)
        self.log_std = nn.Parameter(torch.zeros(action_size))

    def forward(self, state: Tensor) -> Normal:
        return Normal(self.mean(state).tanh(), self.log_std.clamp(LOG_STD_MIN, LOG_STD_MAX))


class IQLPolicy(Policy):
    """Samples the actor when exploring, and otherwise takes its mean."""

    def __init__(self, spec: Spec, actor: Actor, encoder: ObservationEncoder) -> None:
        super().__init__(spec)
        self.actor, self.encoder = actor, encoder

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        actions = self.actor(self.encoder(step["observation"]))
        return TensorDict({"action": actions.sample().clamp(-1, 1) if explore else actions.mode}, step.shape), state


class IQL(EncoderAlgorithm):
    """Only the critics train an image network. It also takes the arguments of `EncoderAlgorithm`.

    Args:
        width, layers: The width and the number of the hidden layers in V, each critic and the actor.
        lr: Adam's learning rate.
        discount: γ, the factor by which each later reward counts less.
        expectile: τ. The further above 0.5, the more V leans towards the best of the data's actions.
        inverse_temperature: β. The higher it is, the more the actor prefers the better actions. At 0, it clones the
            data.
        reward_scale, reward_shift: The reward becomes scale·r + shift. A scale of None puts the dataset's best and
            worst episode 1,000 apart, as the paper does for locomotion. For antmaze, it uses 1 and −1.
        target_rate: τ. In each update, the target networks move this share of the way to the trained ones.
        actor_lr_decay: Lowers the actor's rate to 0 over the run, along a half cosine.
        actor_dropout: The share of the actor's hidden units that each update drops. The paper uses 0.1 for Adroit and
            Kitchen.
        standardize: Scales the observation's vectors by the dataset's mean and deviation.
        random_shift: In an update, each image moves by up to so many pixels. None is 1/21 of its side.
    """

    measured_scale: Tensor

    def __init__(
        self,
        spec: Spec,
        *,
        width: Width = 256,
        layers: Layers = 2,
        lr: Positive = 3e-4,
        discount: Fraction = 0.99,
        expectile: Fraction = 0.7,
        inverse_temperature: NonNegative = 3.0,
        reward_scale: Positive | None = None,
        reward_shift: float = 0.0,
        target_rate: Fraction = 0.005,
        actor_lr_decay: bool = True,
        actor_dropout: Fraction = 0.0,
        standardize: bool = True,
        random_shift: NonNegativeInt | None = None,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, **encoding)
        spec.require_continuous_actions(type(self).__name__)
        self.lr, self.discount, self.actor_lr_decay = lr, discount, actor_lr_decay
        self.expectile, self.inverse_temperature = expectile, inverse_temperature
        self.reward_scale, self.reward_shift = reward_scale, reward_shift
        self.register_buffer("measured_scale", torch.tensor(0.0))
        options: dict[str, Any] = {"standardize": standardize, "normalized": True, "shift": random_shift}
        self.encoder = StandardizedEncoder(self.spec, self.encoding, **options)
        self.width, self.layers, self.actor_dropout = width, layers, actor_dropout
        self.value = self.build_value(self.encoder.size)
        self.critic = self.build_critic(self.encoder.size, spec.action.size)
        self.target_critic = Target(self.critic, target_rate)
        self.actor = self.build_actor(self.encoder.size, spec.action.size)

    def build_value(self, state_size: int) -> nn.Module:
        return mlp(state_size, self.width, self.layers, 1)

    def build_critic(self, state_size: int, action_size: int) -> Critics:
        return Critics(state_size, action_size, self.width, self.layers)

    def build_actor(self, state_size: int, action_size: int) -> Actor:
        actor = Actor(state_size, action_size, self.width, self.layers)
        if self.actor_dropout:
            for index in range(1, 2 * self.layers, 2):  # it joins each ReLU, so that the weights keep their names
                actor.mean[index] = nn.Sequential(actor.mean[index], nn.Dropout(self.actor_dropout))
        return actor

    def training_step(self, batch: TensorDict) -> dict[str, Tensor] | None:
        state, action = self.encoder(batch["observation"]), batch["action"]
        with torch.no_grad():
            action_value = self.target_critic(state, action).amin(0)
        self.optimize("value", self.value_loss(state.detach(), action_value))
        self.optimize("actor", self.actor_loss(state.detach(), action, action_value))
        self.optimize("critic", self.critic_loss(state, batch))
        self.target_critic.track(self.critic)
        return td_errors(batch)

    def value_loss(self, state: Tensor, action_value: Tensor) -> Tensor:
        """Equation 5: mean |τ − 1(u < 0)|·u², with u = min_i Q̄_i(s, a) − V(s)."""
        error = action_value - self.value(state)
        return (torch.where(error < 0, 1 - self.expectile, self.expectile) * error.square()).mean()

    def critic_loss(self, state: Tensor, batch: TensorDict) -> Tensor:
        """Equation 6: Σ_i mean (Q_i(s, a) − y)², with y = r + γ(1 − terminated)·V(s′)."""
        with torch.no_grad():
            next_value = self.value(self.encoder(batch["next", "observation"]))
            target = td_target(batch, next_value, self.discount, self.scaled)
        errors = self.critic(state, batch["action"]) - target
        return td_mean(batch, errors.square().sum(0), errors)

    def actor_loss(self, state: Tensor, action: Tensor, action_value: Tensor) -> Tensor:
        """Equation 7: cloning, in which a step weighs exp(β·(Q̄(s, a) − V(s))), and at most 100."""
        with torch.no_grad():
            advantage = (action_value - self.value(state))[:, 0]
            weight = (self.inverse_temperature * advantage).exp().clamp(max=MAX_WEIGHT)
        self.record(q=action_value, advantage=advantage, weight=weight)
        return -(weight * self.actor(state).log_prob(action)).mean()

    def scaled(self, reward: Tensor) -> Tensor:
        return (self.reward_scale or self.measured_scale) * reward + self.reward_shift

    def critic_value(self, step: TensorDict) -> Tensor:
        return self.critic(self.encoder(step["observation"]), step["action"]).mean(0)[:, 0]

    def critic_rewards(self, episode: TensorDict) -> Tensor:
        return self.scaled(episode["reward"])

    def measure_dataset(self, dataset: Any) -> None:
        self.encoder.fit(dataset)
        if self.reward_scale is None and not self.measured_scale:
            worst, best = dataset.episodes.returns.min(), dataset.episodes.returns.max()
            require(
                not math.isclose(worst, best, rel_tol=1e-5),
                f"All episodes of {dataset.dataset} have the same return. If the data has no rewards, use "
                "experiment=bc. Otherwise set model.reward_scale, such as 1.",
            )
            self.measured_scale.fill_(RETURN_SPAN / float(best - worst))

    def on_train_start(self) -> None:
        require(self.reward_scale or self.measured_scale, "Without a dataset, IQL needs model.reward_scale, such as 1.")

    def optimizations(self) -> dict[str, Optimization]:
        adam = partial(torch.optim.Adam, lr=self.lr, fused=True)
        decay = partial(warmup_cosine, warmup_fraction=0) if self.actor_lr_decay else None
        return {
            "value": Optimization(adam(self.value.parameters())),
            "actor": Optimization(adam(self.actor.parameters()), schedule=decay),
            "critic": Optimization(adam(self.groups([*self.critic.parameters(), *self.encoder.parameters()]))),
        }

    def policy(self) -> IQLPolicy:
        return IQLPolicy(self.spec, self.actor, self.encoder)
