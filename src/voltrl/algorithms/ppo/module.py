"""Proximal Policy Optimization (Schulman et al., 2017).

`PolicyGradient` has the networks, the advantages and the terms of the loss. `PPO` adds those terms up, and the methods
in `algorithms/dcpg/` add them up in other ways.
"""

from copy import deepcopy
from functools import partial
from typing import Any, ClassVar, Literal

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.algorithms.ppo.networks import Activation, ActorCritic, ActorPolicy, Past, hidden_layers
from voltrl.core import Optimization, Spec, Tree, distributed
from voltrl.encoders import ActorCriticAlgorithm, Foreign, NatureConv, ObservationEncoder, Shape
from voltrl.errors import require
from voltrl.functional import rollout_return, warmup_cosine, warmup_linear
from voltrl.limits import Fraction, Layers, NonNegative, Positive, PositiveInt, Width
from voltrl.nn import Moments

MEMORY_SIZE, SEQUENCE_LENGTH = 128, 32
LR_FACTOR_RANGE = 0.01, 10.0


class PolicyGradient(ActorCriticAlgorithm):
    """A subclass defines `policy_loss`, and `auxiliary_loss` if it has that phase. Each phase has its own Adam.

    A batch has `[B]` steps. Each step has the `observation`, the `action` as it was drawn, its `log_prob` and `value`
    at that time, the standardised `advantage` and the value's `target`. `continues` says whether the batch's next row
    is the next step of the same episode. The auxiliary phase adds the columns that `annotate` returned.

    Args:
        encoder: The network for images: `conv`, `impala`, `drq`, `nature`, `mlp`, `timm/NAME` or `my_module:MyEncoder`.
            Vectors go through an MLP.
        conv_layers: The three convolutions of `conv` are `small` ones, or those of the `nature` CNN.
        width: The width of the features, and of the MLP's layers.
        layers, activation: The number of the MLP's layers, and the function after each.
        initial_std: The standard deviation of continuous actions at the start. It is learned from there.
        shared_encoder: Whether actor and critic have one encoder. None leaves it to the method, if they read the
            same parts.
        discount: γ, the factor by which each later reward counts less.
        gae_lambda: GAE's λ. Higher values trust the rewards more, and the critic less.
        clip: ε, which clips the probability ratio.
        entropy_weight: β, the weight of the entropy bonus. Raise it if the policy stops exploring too soon.
        lr: Adam's learning rate.
        lr_decay: Lowers the learning rate to 0 over the run, along a half cosine.
        anneal: Lowers both the learning rate and ε to 0 over the run, in a line, as the paper does on Atari.
        target_kl: The learning rate follows this KL divergence from the policy that collected the rollout. None keeps
            the rate.
        max_grad_norm: The gradient's norm is clipped to this. None turns the clipping off.
        normalize_rewards: Divides rewards by the running standard deviation of their discounted sum, and clips them at
            ±10.
        normalize_observations: Standardises vectors by their running moments, and clips them at ±10.
        greedy: Evaluates with the most probable action instead of a sampled one.
        recurrent: The actor and the critic remember the episode so far, with a GRU.
        memory_size: The number of units in a recurrent agent's GRU.
        sequence_length: A recurrent agent trains on sequences of so many steps. No gradient reaches further back.
    """

    refused_settings: ClassVar[tuple[str, ...]] = ("model.recurrent", "model.memory_size", "model.sequence_length")
    shares_encoder: bool | None = True
    """The method's default for `shared_encoder`. With None, the encoder is shared only if there are images."""
    auxiliary_purpose: str | None = None
    """Names the part that only the auxiliary phase trains. It is None if the method has no such phase."""
    needs_transitions = False
    """Whether the auxiliary phase reads `continues`."""
    clip_factor: Tensor | None
    """With `anneal`, this is the paper's α. It is a tensor, so that a compiled loss can follow it."""
    lr_factor: Tensor | None
    """With `target_kl`, this multiplies the learning rate of the policy phase."""

    def __init__(
        self,
        spec: Spec,
        *,
        encoder: str = "impala",
        conv_layers: Literal["small", "nature"] = "small",
        width: Width = 256,
        layers: Layers = 2,
        activation: Activation = "tanh",
        initial_std: Positive = 1.0,
        shared_encoder: bool | None = None,
        discount: Fraction = 0.999,
        gae_lambda: Fraction = 0.95,
        clip: Positive = 0.2,
        entropy_weight: NonNegative = 0.01,
        lr: Positive = 5e-4,
        lr_decay: bool = False,
        anneal: bool = False,
        target_kl: Positive | None = None,
        max_grad_norm: Positive | None = 0.5,
        normalize_rewards: bool = True,
        normalize_observations: bool = False,
        greedy: bool = False,
        recurrent: bool = False,
        memory_size: Width = MEMORY_SIZE,
        sequence_length: PositiveInt = SEQUENCE_LENGTH,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, encoder=encoder, **encoding)
        require(
            not (recurrent and self.auxiliary_purpose),
            f"{type(self).__name__}'s auxiliary phase trains on steps out of order, so it has no model.recurrent. "
            "Use experiment=ppo.",
        )
        require(not (anneal and lr_decay), "model.anneal and model.lr_decay both lower the learning rate. Choose one.")
        self.discount, self.gae_lambda, self.clip, self.entropy_weight = discount, gae_lambda, clip, entropy_weight
        self.lr, self.lr_decay, self.anneal = lr, lr_decay, anneal
        self.max_grad_norm, self.greedy = max_grad_norm, greedy
        self.register_buffer("clip_factor", torch.ones(()) if anneal else None, persistent=False)
        self.target_kl = target_kl
        self.register_buffer("lr_factor", torch.ones(()) if target_kl else None)
        self.sequence_length = sequence_length if recurrent else 1
        changed = {"memory_size": memory_size != MEMORY_SIZE, "sequence_length": sequence_length != SEQUENCE_LENGTH}
        self._unused = {name: "model.recurrent is false" for name in changed if changed[name] and not recurrent}
        has_images = any(space.image_shape for space in self.spec.parts.values())
        shared = next(c for c in (shared_encoder, self.shares_encoder, has_images) if c is not None)
        require(
            not (shared_encoder and self.is_asymmetric),
            f"The actor reads {', '.join(self.actor_spec.parts)} and the critic {', '.join(self.critic_spec.parts)}, "
            "so they cannot share an encoder.\n"
            "Set model.shared_encoder=null, or give model.actor_keys and model.critic_keys the same parts.",
        )

        self.width, self.layers, self.activation, self.conv_layers = width, layers, activation, conv_layers
        self.network = self.build_network(
            self.build_encoder(self.actor_spec),
            None if shared and not self.is_asymmetric else self.build_encoder(self.critic_spec),
            standardize=normalize_observations,
            memory_size=memory_size * recurrent,
            initial_std=initial_std,
        )
        for module in self.network.modules():
            if isinstance(module, Foreign):  # a ratio would compare two different networks
                module.has_dropout = False
                module.eval()
        self.feature_size = self.network.actor.output.in_features
        self.reward_moments = Moments() if normalize_rewards else None
        self.observation_moments = deepcopy(self.network.inputs.moments)
        self.critic_moments = deepcopy(self.network.critic_inputs and self.network.critic_inputs.moments)

    def build_encoder(self, spec: Spec) -> ObservationEncoder:
        """It has all the hidden layers of the actor, of the critic, or of both."""
        vector_network = partial(hidden_layers, width=self.width, layers=self.layers, activation=self.activation)
        networks: dict[str, Any] = {"image_network": self.build_image_network, "vector_network": vector_network}
        return ObservationEncoder(spec, self.encoding, width=self.width, **networks)

    def build_image_network(self, shape: Shape) -> torch.nn.Module:
        if self.conv_layers == "nature" and self.encoding.encoder in ("auto", "conv"):
            return self.encoding.adopt(NatureConv(shape, self.width))
        return self.encoding.image_network(shape, self.width)

    def build_network(
        self, encoder: ObservationEncoder, critic_encoder: ObservationEncoder | None, **options: Any
    ) -> ActorCritic:
        return ActorCritic(encoder, critic_encoder, **options)

    def unused_settings(self) -> dict[str, str]:
        unused = super().unused_settings() | self._unused
        if self.encoding.encoder == "impala":  # the family's default, which the user need not have chosen
            unused.pop("encoder", None)
        return unused

    def training_step(self, batch: TensorDict) -> None:
        phase = batch.get_non_tensor("phase")
        if self.clip_factor is not None and self.total_updates:
            self.clip_factor.fill_(warmup_linear(self.global_step - 1, self.total_updates, warmup_fraction=0))
        if phase != "policy":
            self.optimize(phase, self.auxiliary_loss(batch))
        elif self.lr_factor is None:
            self.optimize(phase, self.policy_loss(batch))
        else:
            self.optimize_scaled(self.policy_loss(batch), self.lr_factor)

    def optimize_scaled(self, loss: Tensor, factor: Tensor) -> None:
        """Stretch the optimiser's step by `factor`. To set its learning rate instead, the host would have to wait."""
        weights = [weight.detach() for weight in self.parameters() if weight.requires_grad]
        before = [weight.clone() for weight in weights]
        self.optimize("policy", loss)
        for weight, start in zip(weights, before, strict=True):
            weight.lerp_(start, 1 - factor)
        self.record(lr_factor=factor)

    def follow_kl(self, kl: Tensor) -> None:
        """As in rsl_rl, divide the rate by 1.5 above twice the target, and multiply it by 1.5 below half of it."""
        if self.lr_factor is not None and self.target_kl is not None:
            distributed.average_([kl])
            change = torch.where(kl > 2 * self.target_kl, 1 / 1.5, torch.where(kl < self.target_kl / 2, 1.5, 1.0))
            self.lr_factor.mul_(change).clamp_(*LR_FACTOR_RANGE)

    def policy_loss(self, batch: TensorDict) -> Tensor:
        raise NotImplementedError

    def auxiliary_loss(self, batch: TensorDict) -> Tensor:
        raise NotImplementedError

    def start_rollout(self) -> None:
        """Give the network new moments. They change only here, so a rollout is trained on as it was collected."""
        for moments, inputs, _ in self._normalizers():
            inputs.moments.load_state_dict(moments.state_dict())

    def _normalizers(self) -> list[tuple[Any, Any, Any]]:
        """The running moments, each with the layer that gets them and with the encoder whose vector they measure."""
        network = self.network
        actors = self.observation_moments, network.inputs, network.encoder
        critics = self.critic_moments, network.critic_inputs, network.critic_encoder
        return [(moments, inputs, encoder) for moments, inputs, encoder in (actors, critics) if moments is not None]

    def prepare(self, rollout: dict[str, Tensor], observations: Tree) -> dict[str, Tensor]:
        """Update the normalisers from a new rollout `[T, N]`, and return its advantages and value targets.

        δ_t = r_t + γ(1 − terminated)V(s′) − V(s_t), A_t = δ_t + γλ(1 − done)A_{t+1}, and R_t = A_t + V(s_t). The
        advantages are then standardised over the whole rollout, on all ranks together.
        """
        reward = rollout["reward"]
        if self.reward_moments is not None:
            variances = self.reward_moments.update(rollout["reward_sum"])
            reward = Moments.scale(reward, variances[:, None])
        for moments, _, encoder in self._normalizers():
            vectors = encoder.vector(encoder.spec.arrays(observations))
            moments.update(vectors.to(self.device).flatten(0, 1)[None])
        continuation, gae_lambda = self.discount * ~rollout["terminated"], self.gae_lambda * ~rollout["truncated"]
        target = rollout_return(reward.float(), continuation, rollout["next_value"], gae_lambda)
        advantage = target - rollout["value"]
        std, mean = torch.std_mean(distributed.concatenate(advantage))
        return {"advantage": (advantage - mean) / (std + 1e-5), "target": target}

    def annotate(self, observation: Tree) -> dict[str, Tensor]:
        """Return the outputs that the auxiliary phase needs from the networks as they are at its start."""
        return {"frozen_policy": self.network.actor(self.network.features(observation))}

    def surrogate_loss(self, features: Tensor, batch: TensorDict) -> Tensor:
        """L_π = −min(ρÂ, clip(ρ, 1 ± ε)Â) − β·entropy, with ρ = π(a|s) / π_old(a|s)."""
        policy, advantage = self.network.actor.policy(features, self.allowed(batch)), batch["advantage"]
        log_ratio, entropy = policy.log_prob(batch["action"]) - batch["log_prob"], policy.entropy().mean()
        ratio = log_ratio.exp()
        clip: Any = self.clip if self.clip_factor is None else self.clip * self.clip_factor
        clipped = ratio.clamp(1 - clip, 1 + clip)
        loss = -torch.minimum(ratio * advantage, clipped * advantage).mean()
        kl = (ratio - 1 - log_ratio).detach().mean()
        self.record(surrogate_loss=loss, entropy=entropy, clipped=ratio != clipped, kl=kl)
        self.follow_kl(kl.clone())
        return loss - self.entropy_weight * entropy

    def value_loss(self, value: Tensor, batch: TensorDict, clip: float | None = None) -> Tensor:
        """L_V = ½(V − R)². With `clip`, also compute it for V clipped to V_old ± clip, and take the larger loss."""
        error = (value - batch["target"]).square()
        if clip is not None:
            held = batch["value"] + (value - batch["value"]).clamp(-clip, clip)
            error = torch.maximum(error, (held - batch["target"]).square())
        self.record(value_loss=(loss := error.mean() / 2), value=value)
        return loss

    def policy_drift(self, features: Tensor, batch: TensorDict) -> Tensor:
        """C_π = KL(π_frozen ‖ π), where π_frozen is the policy at the start of the auxiliary phase."""
        actor, allowed = self.network.actor, self.allowed(batch)
        drift = actor.distribution(batch["frozen_policy"], allowed).kl(actor.policy(features, allowed)).mean()
        self.record(policy_drift=drift)
        return drift

    def allowed(self, batch: TensorDict) -> Tensor | None:
        return self.spec.action_mask(batch["observation"]) if self.spec.has_mask else None

    def past(self, batch: TensorDict) -> Past | None:
        return Past(batch["memory"], batch["continues"], self.sequence_length) if self.network.memory_size else None

    def value(self, observation: Tree, memory: Tensor | None = None) -> Tensor:
        """A recurrent agent that is given no `memory` takes the observations to be the first of their episodes."""
        if not self.network.memory_size:
            return self.network.value(observation)
        if memory is None:
            count = len(next(iter(self.spec.arrays(observation).values())))
            memory = torch.zeros(count, self.network.memory_size, device=self.device)
        return self.network(observation, Past(memory))[1]

    def scale_rewards(self, reward: Tensor) -> Tensor:
        """Convert rewards to the critic's units, without updating the normaliser."""
        return reward if self.reward_moments is None else Moments.scale(reward, self.reward_moments.variance)

    def critic_value(self, step: TensorDict) -> Tensor:
        return self.value(step["observation"], *[step["state", "memory"]] if self.network.memory_size else [])

    def critic_rewards(self, episode: TensorDict) -> Tensor:
        return self.scale_rewards(episode["reward"])

    def optimizations(self) -> dict[str, Optimization]:
        curve = warmup_linear if self.anneal else warmup_cosine
        schedule = partial(curve, warmup_fraction=0) if self.anneal or self.lr_decay else None
        return {
            phase: Optimization(
                torch.optim.Adam(self.groups(self.parameters()), self.lr, eps=1e-5, fused=True),
                self.max_grad_norm,
                schedule,
            )
            for phase in ("policy", "auxiliary")[: 1 + bool(self.auxiliary_purpose)]
        }

    def policy(self) -> ActorPolicy:
        return ActorPolicy(self.spec, self.network, self.greedy)


class PPO(PolicyGradient):
    """The actor and the critic learn together, from each rollout.

    Args:
        value_weight: The weight of the value loss.
        value_clip: The value gains nothing by moving further than this from V_old. None turns the clipping off.
    """

    refused_settings = tuple(f"data.aux_{name}" for name in ("every", "rollouts", "epochs", "batch_size", "length"))

    shares_encoder = None

    def __init__(
        self, spec: Spec, *, value_weight: NonNegative = 0.5, value_clip: Positive | None = 0.2, **shared: Any
    ) -> None:
        super().__init__(spec, **shared)
        self.value_weight, self.value_clip = value_weight, value_clip

    def policy_loss(self, batch: TensorDict) -> Tensor:
        """L_π + ½·L_Vclip"""
        features, value = self.network(batch["observation"], self.past(batch))
        return self.surrogate_loss(features, batch) + self.value_weight * self.value_loss(value, batch, self.value_clip)
