"""TD3+BC (Fujimoto and Gu, 2021) adds a cloning term to the actor's loss in TD3."""

from functools import partial
from typing import Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from voltrl.core import Optimization, Policy, Spec, td_errors, td_mean, td_target
from voltrl.encoders import EncoderAlgorithm, ObservationEncoder, StandardizedEncoder
from voltrl.limits import Fraction, Layers, NonNegative, NonNegativeInt, Positive, PositiveInt, Width
from voltrl.nn import Critics, Target, mlp


class TD3Policy(Policy):
    """Exploration adds Gaussian noise to the actor's action."""

    def __init__(self, spec: Spec, actor: nn.Module, encoder: ObservationEncoder, exploration_std: float) -> None:
        super().__init__(spec)
        self.actor, self.encoder, self.exploration_std = actor, encoder, exploration_std

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        action = self.actor(self.encoder(step["observation"]))
        if explore:
            action = (action + self.exploration_std * torch.randn_like(action)).clamp(-1, 1)
        return TensorDict({"action": action}, step.shape), state


class TD3BC(EncoderAlgorithm):
    """Only the critics train an image network. It also takes the arguments of `EncoderAlgorithm`.

    Args:
        width, layers: The width and the number of the hidden layers in the actor and each critic.
        lr: Adam's learning rate.
        discount: γ, the factor by which each later reward counts less.
        alpha: α, the weight of the critic's value in the actor's loss. At 0, the actor clones the data.
        cloning_weight: Multiplies the cloning term. At 0, this is TD3.
        target_rate: τ. The target networks move this share of the way to the trained ones.
        target_noise, target_noise_clip: The deviation and the bound of the noise on the target's action.
        actor_every: The actor and both target networks move once in so many updates.
        exploration_std: The noise on the actions that are played in fine-tuning.
        standardize: Scales the observation's vectors by the dataset's mean and deviation.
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
        alpha: NonNegative = 2.5,
        cloning_weight: NonNegative = 1.0,
        target_rate: Fraction = 0.005,
        target_noise: NonNegative = 0.2,
        target_noise_clip: NonNegative = 0.5,
        actor_every: PositiveInt = 2,
        exploration_std: NonNegative = 0.1,
        standardize: bool = True,
        random_shift: NonNegativeInt | None = None,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, **encoding)
        spec.require_continuous_actions(type(self).__name__)
        self.lr, self.discount, self.alpha, self.cloning_weight = lr, discount, alpha, cloning_weight
        self.target_noise, self.target_noise_clip = target_noise, target_noise_clip
        self.actor_every, self.exploration_std = actor_every, exploration_std
        options: dict[str, Any] = {"standardize": standardize, "normalized": True, "shift": random_shift}
        self.encoder = StandardizedEncoder(self.spec, self.encoding, **options)
        self.width, self.layers = width, layers
        self.actor = self.build_actor(self.encoder.size, spec.action.size)
        self.critic = self.build_critic(self.encoder.size, spec.action.size)
        self.target_actor, self.target_critic = Target(self.actor, target_rate), Target(self.critic, target_rate)

    def build_actor(self, state_size: int, action_size: int) -> nn.Module:
        return nn.Sequential(mlp(state_size, self.width, self.layers, action_size), nn.Tanh())

    def build_critic(self, state_size: int, action_size: int) -> Critics:
        return Critics(state_size, action_size, self.width, self.layers)

    def training_step(self, batch: TensorDict) -> dict[str, Tensor] | None:
        state = self.encoder(batch["observation"])
        self.optimize("critic", self.critic_loss(state, batch))
        if self.global_step % self.actor_every == 0:
            self.optimize("actor", self.actor_loss(state.detach(), batch["action"]))
            self.target_actor.track(self.actor)
            self.target_critic.track(self.critic)
        return td_errors(batch)

    def critic_loss(self, state: Tensor, batch: TensorDict) -> Tensor:
        """Σ_i mean (Q_i(s, a) − y)², with y = r + γ(1 − terminated)·min_i Q̄_i(s′, π̄(s′) + clipped noise)."""
        with torch.no_grad():
            next_state, bound = self.encoder(batch["next", "observation"]), self.target_noise_clip
            noise = (self.target_noise * torch.randn_like(batch["action"])).clamp(-bound, bound)
            next_action = (self.target_actor(next_state) + noise).clamp(-1, 1)
            target = td_target(batch, self.target_critic(next_state, next_action).amin(0), self.discount)
        errors = self.critic(state, batch["action"]) - target
        return td_mean(batch, errors.square().sum(0), errors)

    def actor_loss(self, state: Tensor, action: Tensor) -> Tensor:
        """Equations 3 and 5: mean (π(s) − a)² − λ·mean Q₁(s, π(s)), with λ = α / mean |Q₁|."""
        proposal = self.actor(state)
        value = self.critic.members[0](torch.cat([state, proposal], -1))
        weight = self.alpha / value.detach().abs().mean().clamp(min=1e-8)
        cloning_loss = (proposal - action).square().mean()
        self.record(q=value, cloning_loss=cloning_loss)
        return self.cloning_weight * cloning_loss - weight * value.mean()

    def critic_value(self, step: TensorDict) -> Tensor:
        return self.critic(self.encoder(step["observation"]), step["action"]).mean(0)[:, 0]

    def measure_dataset(self, dataset: Any) -> None:
        self.encoder.fit(dataset)

    def optimizations(self) -> dict[str, Optimization]:
        adam = partial(torch.optim.Adam, lr=self.lr, fused=True)
        return {
            "critic": Optimization(adam(self.groups([*self.critic.parameters(), *self.encoder.parameters()]))),
            "actor": Optimization(adam(self.actor.parameters())),
        }

    def policy(self) -> TD3Policy:
        return TD3Policy(self.spec, self.actor, self.encoder, self.exploration_std)
