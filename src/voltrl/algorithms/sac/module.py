"""Soft Actor-Critic with a learned temperature (Haarnoja et al., 2018)."""

import math
from typing import Annotated, Any, Literal, cast

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from voltrl.core import Optimization, Policy, Spec, Tree, distributed, td_errors, td_mean, td_target
from voltrl.data import ReplayDataModule
from voltrl.encoders import ActorCriticAlgorithm, Encoding, ObservationEncoder
from voltrl.errors import require
from voltrl.functional import squashed_normal
from voltrl.limits import Fraction, Layers, Limit, NonNegativeInt, Positive, PositiveInt, Width
from voltrl.nn import CategoricalCritics, Critics, NormalizedMLP, RewardScale, Target, mlp, onto_atoms

LOG_STD_MIN, LOG_STD_MAX = -5.0, 2.0


class Actor(nn.Module):
    """A tanh-squashed Gaussian over actions. If it is `normalized`, `by_batch` is as in `NormalizedMLP`."""

    def __init__(self, state_size: int, action_size: int, width: int, layers: int, normalized: bool = False) -> None:
        super().__init__()
        sizes = state_size, width, layers, 2 * action_size
        self.trunk: Any = NormalizedMLP(*sizes, initial_scale=0.1) if normalized else mlp(*sizes)

    def forward(self, state: Tensor, by_batch: bool = False) -> tuple[Tensor, Tensor]:
        """The mean and log standard deviation before squashing, each `[B, A]`."""
        mean, scale = (self.trunk(state, by_batch) if by_batch else self.trunk(state)).chunk(2, -1)
        return mean, LOG_STD_MIN + (LOG_STD_MAX - LOG_STD_MIN) / 2 * (scale.tanh() + 1)

    def sample(self, state: Tensor, by_batch: bool = False) -> tuple[Tensor, Tensor]:
        """A reparameterised action `[B, A]` and its log-density `[B, 1]`."""
        mean, log_std = self(state, by_batch)
        return squashed_normal(mean, log_std, torch.randn_like(mean))


class SACPolicy(Policy):
    """Samples the actor when exploring, and otherwise takes tanh of its mean."""

    def __init__(self, spec: Spec, actor: Actor, encoder: ObservationEncoder | None = None) -> None:
        encoder = encoder or ObservationEncoder(spec, Encoding("mlp"))
        super().__init__(spec, encoder.spec)
        self.actor, self.encoder = actor, encoder

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        features = self.encoder(step["observation"])
        action = self.actor.sample(features)[0] if explore else self.actor(features)[0].tanh()
        return TensorDict({"action": action}, step.shape), state


class SAC(ActorCriticAlgorithm):
    """From pixels, it follows DrQ-v2 (Yarats et al., 2022): images are shifted, and only the critics train the encoder.

    An actor that reads other parts than the critics trains an encoder of its own.
    SAC also takes the arguments of `ActorCriticAlgorithm`.

    Args:
        width, layers: The width and the number of the hidden layers in the actor and each critic.
        lr: Adam's learning rate for the actor, the critics and the temperature.
        discount: γ, the factor by which each later reward counts less.
        target_rate: τ. The target critics move this share of the way to the critics.
        target_every: The number of updates between two such moves of the target critics.
        initial_temperature: α at the start. It weighs the entropy against the reward, and is learned from there.
        random_shift: In an update, each image moves by up to so many pixels. None is 1/21 of its side.
        critic: `plain` critics have ReLU layers, to which `layer_norm` adds LayerNorm. `xqc` critics (Palenicek et
            al., 2025) have batch normalisation and weights of norm 1, as the actor then has too, and they predict a
            distribution of scaled returns.
        critics: The number of critics.
        critic_subset: A target takes the lowest of so many critics, drawn for each update, and the actor follows the
            mean of all (Chen et al., 2021). With None, both take the lowest of all.
        entropy_per_action: The target entropy, for each dimension of the action.
        entropy_backup: Whether the critics' targets include the entropy.
        actor_every: The number of updates between two steps of the actor and the temperature.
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
        critic: Literal["plain", "layer_norm", "xqc"] = "plain",
        critics: Annotated[PositiveInt, Limit(1000)] = 2,
        critic_subset: PositiveInt | None = None,
        entropy_per_action: float = -1.0,
        entropy_backup: bool = True,
        actor_every: PositiveInt = 1,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, **encoding)
        spec.require_continuous_actions(type(self).__name__)
        require(
            (critic_subset or 0) <= critics, f"model.critic_subset={critic_subset} exceeds model.critics={critics}."
        )
        require(critic != "xqc" or discount < 1, "model.critic=xqc needs bounded returns. Set model.discount below 1.")
        self.width, self.layers, self.is_xqc = width, layers, critic == "xqc"
        self.lr, self.discount, self.target_every, self.actor_every = lr, discount, target_every, actor_every
        self.critic_subset, self.entropy_backup = critic_subset, entropy_backup
        self.critic_kind, self.critic_count, self.random_shift = critic, critics, random_shift
        self.encoder = self.build_encoder(self.critic_spec)
        self.actor_encoder = self.build_encoder(self.actor_spec) if self.is_asymmetric else None
        self.actor = self.build_actor((self.actor_encoder or self.encoder).size, spec.action.size)
        self.critic: Any = self.build_critic(self.encoder.size, spec.action.size)
        self.target_critic = Target(self.critic, target_rate)
        self.reward_scale: Any = RewardScale() if self.is_xqc else None
        self.log_temperature = nn.Parameter(torch.tensor(math.log(initial_temperature)))
        self.target_entropy = entropy_per_action * spec.action.size

    def build_encoder(self, spec: Spec) -> ObservationEncoder:
        return ObservationEncoder(spec, self.encoding, normalized=True, shift=self.random_shift)

    def build_actor(self, state_size: int, action_size: int) -> Actor:
        return Actor(state_size, action_size, self.width, self.layers, self.is_xqc)

    def build_critic(self, state_size: int, action_size: int) -> nn.Module:
        """It maps a state and an action to the values `[critics, B, 1]`."""
        sizes = state_size, action_size, self.width, self.layers, self.critic_count
        return CategoricalCritics(*sizes) if self.is_xqc else Critics(*sizes, layer_norm=self.critic_kind != "plain")

    @property
    def temperature(self) -> Tensor:
        """α, held fixed."""
        return self.log_temperature.detach().exp()

    def training_step(self, batch: TensorDict) -> dict[str, Tensor] | None:
        self.optimize("critic", self.categorical_loss(batch) if self.is_xqc else self.critic_loss(batch))
        if self.actor_every == 1 or self.global_step % self.actor_every == 0:
            actor_loss, log_prob = self.actor_loss(batch)
            self.optimize("actor", actor_loss)
            self.optimize("temperature", self.temperature_loss(log_prob))
            self.record(entropy=-log_prob, temperature=self.temperature)
        if self.is_xqc:
            for network in (self.actor.trunk, *self.critic.members):
                network.rescale_weights()
            distributed.average_([*self.actor.buffers(), *self.critic.members.buffers(), self.reward_scale.largest])
        if self.global_step % self.target_every == 0:
            self.target_critic.track(self.critic)
        return td_errors(batch)

    def critic_loss(self, batch: TensorDict) -> Tensor:
        """Σ_i mean (Q_i(s, a) − y)², with y = r + γ(1 − terminated)(min_i Q̄_i(s′, a′) − α log π(a′|s′))."""
        with torch.no_grad():
            next_state, next_action, bonus = self.next_step(batch)
            next_value = self.subset(self.target_critic(next_state, next_action)).amin(0) + bonus
            target = td_target(batch, next_value, self.discount)
        errors = self.critic(self.encoder(batch["observation"]), batch["action"]) - target
        return td_mean(batch, errors.square().sum(0), errors)

    def categorical_loss(self, batch: TensorDict) -> Tensor:
        """Σ_i cross-entropy of Z_i(s, a) against r + γ(1 − terminated)(Z̄(s′, a′) − α log π(a′|s′)), with r scaled.

        Z̄ is the target critic with the lowest mean. (s, a) and (s′, a′) pass as one batch, and so share statistics.
        """
        state, count = self.encoder(batch["observation"]), len(batch)
        critic, slow = self.critic, cast(CategoricalCritics, self.target_critic.network)
        with torch.no_grad():
            next_state, next_action, bonus = self.next_step(batch)
        pairs = torch.cat([state, next_state]), torch.cat([batch["action"], next_action])
        with torch.no_grad():
            later = self.subset(slow.logits(*pairs, True, slice(count, None))).softmax(-1)
            later = later.take_along_dim(critic.mean(later).argmin(0, keepdim=True), 0)[0]
            reward = td_target(batch, torch.zeros_like(bonus), self.discount)
            continuation = td_target(batch, torch.ones_like(bonus), self.discount, torch.zeros_like)
            target = onto_atoms(self.reward_scale(reward, continuation) + continuation * (critic.atoms + bonus), later)
        log_probs = critic.logits(*pairs, True, slice(count)).log_softmax(-1)
        errors = critic.mean(log_probs.detach().exp() - target)
        return td_mean(batch, -(target * log_probs).sum(-1, keepdim=True).sum(0), errors)

    def next_step(self, batch: TensorDict) -> tuple[Tensor, Tensor, Tensor]:
        """The critics' features of s′, an action a′ ∼ π, and its entropy bonus −α log π(a′|s′)."""
        observation = batch["next", "observation"]
        state = self.encoder(observation)
        action, log_prob = self.actor.sample(self.actor_state(observation, state))
        return state, action, -self.temperature * log_prob if self.entropy_backup else torch.zeros_like(log_prob)

    def actor_state(self, observation: Tree, state: Tensor) -> Tensor:
        """The actor's features of an observation, whose features for the critics are `state`."""
        return state if self.actor_encoder is None else self.actor_encoder(observation)

    def subset(self, outputs: Tensor) -> Tensor:
        """Draw `critic_subset` of the critics' outputs `[critics, ...]`."""
        if self.critic_subset is None:
            return outputs
        return outputs[torch.rand(len(outputs), device=outputs.device).topk(self.critic_subset).indices]

    def actor_loss(self, batch: TensorDict) -> tuple[Tensor, Tensor]:
        """mean(α log π(a|s) − min_i Q_i(s, a)) with a ∼ π, and those log-densities. With a subset, Q is the mean."""
        with torch.no_grad():
            state = self.encoder(batch["observation"])
        action, log_prob = self.actor.sample(self.actor_state(batch["observation"], state), self.is_xqc)
        values = self.critic(state, action)
        value = values.amin(0) if self.critic_subset is None else values.mean(0)
        self.record(q=value)
        return (self.temperature * log_prob - value).mean(), log_prob.detach()

    def temperature_loss(self, log_prob: Tensor) -> Tensor:
        """α·(entropy − target entropy): α falls while the policy is more random than the target."""
        return self.log_temperature.exp() * (-log_prob.mean() - self.target_entropy)

    def critic_value(self, step: TensorDict) -> Tensor:
        """It includes the entropy bonuses of the later steps."""
        return self.critic(self.encoder(step["observation"]), step["action"]).mean(0)[:, 0]

    def critic_rewards(self, episode: TensorDict) -> Tensor:
        return self.reward_scale.scaled(episode["reward"]) if self.is_xqc else episode["reward"]

    def optimizations(self) -> dict[str, Optimization]:
        own_encoder = self.actor_encoder.parameters() if self.actor_encoder else ()
        groups: dict[str, Any] = {
            "critic": self.groups([*self.critic.parameters(), *self.encoder.parameters()]),
            "actor": self.groups([*self.actor.parameters(), *own_encoder]),
            "temperature": [self.log_temperature],
        }
        return {name: Optimization(torch.optim.Adam(group, self.lr, fused=True)) for name, group in groups.items()}

    def policy(self) -> SACPolicy:
        return SACPolicy(self.spec, self.actor, self.actor_encoder or self.encoder)


class SACDataModule(ReplayDataModule):
    """Single steps `[B]` of the replay."""
