"""Soft Actor-Critic with a learned temperature (Haarnoja et al., 2018)."""

import math
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from voltrl.core import Optimization, Policy, Spec, td_errors, td_mean, td_target
from voltrl.data import ReplayDataModule
from voltrl.encoders import EncoderAlgorithm, Encoding, ObservationEncoder
from voltrl.functional.distributions import squashed_normal
from voltrl.limits import Fraction, Layers, NonNegativeInt, Positive, PositiveInt, Width
from voltrl.nn import Critics, Target, mlp

LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0


class Actor(nn.Module):
    """A tanh-squashed Gaussian over actions."""

    def __init__(self, state_size: int, action_size: int, width: int, layers: int) -> None:
        super().__init__()
        self.trunk = mlp(state_size, width, layers, 2 * action_size)

    def forward(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """The mean and log standard deviation before squashing, each `[B, A]`."""
        mean, scale = self.trunk(state).chunk(2, -1)
        return mean, LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) / 2 * (scale.tanh() + 1)

    def sample(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """A reparameterised action `[B, A]` and its log-density `[B, 1]`."""
        mean, log_std = self(state)
        return squashed_normal(mean, log_std, torch.randn_like(mean))


class SACPolicy(Policy):
    """Samples the actor when exploring, and otherwise takes tanh of its mean."""

    def __init__(self, spec: Spec, actor: Actor, encoder: ObservationEncoder | None = None) -> None:
        super().__init__(spec)
        self.actor, self.encoder = actor, encoder or ObservationEncoder(spec, Encoding("mlp"))

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        features = self.encoder(step["observation"])
        action = self.actor.sample(features)[0] if explore else self.actor(features)[0].tanh()
        return TensorDict({"action": action}, step.shape), state


class SAC(EncoderAlgorithm):
    """From pixels, it follows DrQ-v2 (Yarats et al., 2022): images are shifted, and only the critics train the encoder.

    It also takes the arguments of `EncoderAlgorithm`.

    Args:
        width, layers: The width and the number of the hidden layers in the actor and each critic.
        lr: Adam's learning rate for the actor, the critics and the temperature.
        discount: γ, the factor by which each later reward counts less.
        target_rate: τ. The target critics move this share of the way to the critics.
        target_every: The number of updates between two such moves of the target critics.
        initial_temperature: α at the start. It weighs the entropy against the reward, and is learned from there.
        random_shift: In an update, each image moves by up to so many pixels. None is 1/21 of its side.
    """

    def __init__(
        self,
        spec: Spec,
        *,
        width: Width = 256,
        layers: Layers = 2,
        lr: Positive = 3e-4,
        discount: Fraction = 0.99,
        target_rate: Fraction = 0.005,
        target_every: PositiveInt = 1,
        initial_temperature: Positive = 0.1,
        random_shift: NonNegativeInt | None = None,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, **encoding)
        spec.require_continuous_actions(type(self).__name__)
        self.width, self.layers = width, layers
        self.lr, self.discount, self.target_every = lr, discount, target_every
        self.encoder = ObservationEncoder(self.spec, self.encoding, normalized=True, shift=random_shift)
        self.actor = Actor(self.encoder.size, spec.action.size, width, layers)
        self.critic = Critics(self.encoder.size, spec.action.size, width, layers)
        self.target_critic = Target(self.critic, target_rate)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(initial_temperature)))
        self.target_entropy = -spec.action.size

    @property
    def temperature(self) -> Tensor:
        """α, held fixed."""
        return self.log_temperature.detach().exp()

    def training_step(self, batch: TensorDict) -> dict[str, Tensor] | None:
        self.optimize("critic", self.critic_loss(batch))
        actor_loss, log_prob = self.actor_loss(batch)
        self.optimize("actor", actor_loss)
        self.optimize("temperature", self.temperature_loss(log_prob))
        if self.global_step % self.target_every == 0:
            self.target_critic.track(self.critic)
        self.record(entropy=-log_prob, temperature=self.temperature)
        return td_errors(batch)

    def critic_loss(self, batch: TensorDict) -> Tensor:
        """Σ_i mean (Q_i(s, a) − y)², with y = r + γ(1 − terminated)(min_i Q̄_i(s′, a′) − α log π(a′|s′))."""
        with torch.no_grad():
            next_state = self.encoder(batch["next", "observation"])
            next_action, log_prob = self.actor.sample(next_state)
            next_value = self.target_critic(next_state, next_action).amin(0) - self.temperature * log_prob
            target = td_target(batch, next_value, self.discount)
        errors = self.critic(self.encoder(batch["observation"]), batch["action"]) - target
        return td_mean(batch, errors.square().sum(0), errors)

    def actor_loss(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        """mean(α log π(a|s) − min_i Q_i(s, a)) with a ∼ π, and those log-densities."""
        with torch.no_grad():
            state = self.encoder(batch["observation"])
        action, log_prob = self.actor.sample(state)
        return (self.temperature * log_prob - self.critic(state, action).amin(0)).mean(), log_prob.detach()

    def temperature_loss(self, log_prob: Tensor) -> Tensor:
        """α·(entropy − target entropy): α falls while the policy is more random than the target."""
        return self.log_temperature.exp() * (-log_prob.mean() - self.target_entropy)

    def optimizations(self) -> dict[str, Optimization]:
        groups: dict[str, Any] = {
            "critic": self.groups([*self.critic.parameters(), *self.encoder.parameters()]),
            "actor": self.actor.parameters(),
            "temperature": [self.log_temperature],
        }
        return {name: Optimization(torch.optim.Adam(group, self.lr, fused=True)) for name, group in groups.items()}

    def policy(self) -> SACPolicy:
        return SACPolicy(self.spec, self.actor, self.encoder)


class SACDataModule(ReplayDataModule):
    """Single steps `[B]` of the replay."""
