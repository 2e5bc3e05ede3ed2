"""Dreamer: learn a world model from replay, and an actor and a critic on the rollouts that it imagines.

V1 is Hafner et al., 2020, and V3 is Hafner et al., 2023. Their networks differ as `parts.py` says, and their losses as
the two classes here do. Sequences have time first: `[T, B, ...]`.
"""

from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.algorithms.dreamer.networks import State, WorldModel
from voltrl.algorithms.dreamer.parts import Parts, V1Parts, V3Parts
from voltrl.algorithms.dreamer.policy import DreamerPolicy
from voltrl.core import Algorithm, Optimization, Spec, distributed
from voltrl.core.console import say
from voltrl.errors import require, require_fraction, require_not_negative, require_positive
from voltrl.functional.percentiles import outer_percentiles
from voltrl.functional.returns import lambda_return
from voltrl.functional.schedules import warmup_cosine
from voltrl.limits import require_sizes
from voltrl.nn import LaProp, Target


class Filtered(NamedTuple):
    """A batch of windows, after the filter. Row t is an observation with the reward and the flags that came with it."""

    states: State
    features: Tensor
    posterior: Tensor
    prior: Tensor
    arrays: dict[str, Tensor]
    reward: Tensor
    is_terminal: Tensor
    is_last: Tensor

    @property
    def starts(self) -> State:
        """Every state, `[T·B]` and detached, to imagine from."""
        return self.states.map(lambda part: part.detach().flatten(0, 1))


class Dreamer(Algorithm):
    """What the versions share: the networks, the filter and the prediction losses."""

    exploration_std = 0.0

    def build(self, parts: Parts, horizon: int, discount: float, trace: float) -> None:
        require_fraction(discount=discount, trace=trace)
        require(horizon >= 2, f"model.horizon must be at least 2, not {horizon}.")
        require_sizes("model", horizon=horizon)
        self.horizon, self.discount, self.trace = horizon, discount, trace
        self.model = WorldModel(self.spec, parts)
        self.actor, self.critic = parts.actor(self.spec.action), parts.critic()

    def on_fit_start(self) -> None:
        for name, space in self.model.inputs.vectors.items():
            if len(space.shape) > 1 and space.size >= 1024:
                say(
                    f"Observation {name} {space} is flattened. To count as an image, it must be uint8 with 2 or 3 axes."
                )

    def filter(self, batch: TensorDict) -> Filtered:
        """A row is where a step of the batch led, so its state has seen the action that earned its reward.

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
        states, posterior = rssm.observe(start, batch["action"].transpose(0, 1), self.model.encoder(arrays), is_first)
        prior, reward, is_terminal = rssm.prior(states.h), outcome["reward"][..., 0], outcome["terminated"][..., 0]
        self.record(posterior_entropy=rssm.latent.entropy(posterior.detach()))
        self.record(prior_entropy=rssm.latent.entropy(prior.detach()))
        return Filtered(states, states.features, posterior, prior, arrays, reward, is_terminal, is_last)

    def prediction_losses(self, rows: Filtered, continuation: Tensor) -> dict[str, Tensor]:
        return {
            "reconstruction": self.model.decoder.loss(rows.features, rows.arrays),
            "reward": self.model.reward(rows.features).loss(rows.reward).mean(),
            "continuation": self.model.continuation(rows.features).loss(continuation).mean(),
        }

    def total(self, losses: dict[str, Tensor], weights: dict[str, float]) -> Tensor:
        """Logs each loss, and adds them up. A weight that is not given is 1."""
        self.record(**{f"{name}_loss": loss for name, loss in losses.items()})
        return torch.stack([weights.get(name, 1.0) * loss for name, loss in losses.items()]).sum()

    def new_contexts(self, rows: Filtered) -> dict[str, Any]:
        """What `training_step` returns: the states `[B, T]`, for the DataModule to store in place of the older ones."""
        return {"states": self.model.rssm.pack(rows.states.map(lambda part: part.transpose(0, 1)))}

    def policy(self) -> DreamerPolicy:
        return DreamerPolicy(self.spec, self.model, self.actor, self.exploration_std)


class DreamerV1(Dreamer):
    """Gaussian latents, and an actor that follows the gradient of its return through the model.

    Args:
        state_size, width, rssm_width, depth, latents: See `V1Parts`.
        trace: λ.
        free_nats: The KL is not pushed below this, as a mean over the batch.
        exploration_std: Of noise that is added to the actions in collection. The paper's is 0.3.
    """

    parts_class = V1Parts
    compiled = ("model_loss", "actor_loss", "critic_loss")
    held_fixed: ClassVar = {"actor_loss": "model"}

    def __init__(
        self,
        spec: Spec,
        *,
        state_size: int = 200,
        width: int = 400,
        rssm_width: int = 200,
        depth: int = 32,
        latents: int = 30,
        horizon: int = 15,
        discount: float = 0.99,
        trace: float = 0.95,
        free_nats: float = 3.0,
        kl_weight: float = 1.0,
        lr: float = 6e-4,
        actor_lr: float = 8e-5,
        critic_lr: float = 8e-5,
        max_grad_norm: float = 100.0,
        exploration_std: float = 0.0,
    ) -> None:
        super().__init__(spec)
        require_positive(lr=lr, actor_lr=actor_lr, critic_lr=critic_lr, max_grad_norm=max_grad_norm)
        require_not_negative(free_nats=free_nats, kl_weight=kl_weight, exploration_std=exploration_std)
        self.build(self.parts_class(state_size, width, rssm_width, depth, latents), horizon, discount, trace)
        self.free_nats, self.weights, self.max_grad_norm = free_nats, {"kl": kl_weight}, max_grad_norm
        self.rates = {"model": lr, "actor": actor_lr, "critic": critic_lr}
        self.exploration_std = exploration_std

    def training_step(self, batch: TensorDict) -> dict[str, Any]:
        model_loss, rows = self.model_loss(batch)
        self.optimize("model", model_loss)
        actor_loss, imagined = self.actor_loss(rows.starts)
        self.optimize("actor", actor_loss)
        self.optimize("critic", self.critic_loss(*imagined))
        with torch.no_grad():
            self.record(entropy=self.actor(rows.features).entropy())
        return self.new_contexts(rows)

    def model_loss(self, batch: TensorDict) -> tuple[Tensor, Filtered]:
        rows = self.filter(batch)
        return self.total(self.model_losses(rows), self.weights), rows

    def actor_loss(self, starts: State) -> tuple[Tensor, tuple[Tensor, Tensor, Tensor]]:
        """Equation 7, and what the critic learns from."""
        features = self.model.rssm.imagine(starts, self.actor, self.horizon)[0][1:]
        returns, weight = self.imagined_returns(features)
        self.record(imagined_return=returns)
        return -(weight * returns).mean(), (features[:-1].detach(), returns.detach(), weight)

    def critic_loss(self, features: Tensor, returns: Tensor, weight: Tensor) -> Tensor:
        """Equation 8."""
        return (weight * self.critic(features).loss(returns)).mean()

    def model_losses(self, rows: Filtered) -> dict[str, Tensor]:
        """The paper's equation 10."""
        kl = self.model.rssm.latent.kl(rows.posterior, rows.prior).mean()
        self.record(kl=kl)
        return {**self.prediction_losses(rows, (~rows.is_terminal).float()), "kl": kl.clamp(min=self.free_nats)}

    def imagined_returns(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """From f_1 … f_H, equation 6's R_t for t < H, which includes the reward of f_t itself, and its weight."""
        reward = self.model.reward(features[:-1]).mean
        continuation = self.discount * self.model.continuation(features[:-1]).mean
        returns = lambda_return(reward, continuation, self.critic(features[1:]).mean, self.trace)
        return returns, torch.cat([torch.ones_like(continuation[:1]), continuation[:-1]]).cumprod(0).detach()

    def optimizations(self) -> dict[str, Optimization]:
        return {
            name: Optimization(
                torch.optim.Adam(self.get_submodule(name).parameters(), lr, eps=1e-7, fused=True), self.max_grad_norm
            )
            for name, lr in self.rates.items()
        }


class DreamerV3(Dreamer):
    """Categorical latents, losses that suit any scale, and an actor that learns by REINFORCE.

    Args:
        size: A preset from `1m` to `400m`. The next five arguments replace its values; see `V3Parts`.
        trace: λ.
        free_nats: The KL of a step is not pushed below this.
        target_rate: How fast the slow critic follows the critic.
        range_rate: How fast the percentiles of the returns are tracked.
        lr_warmup: Updates over which the rate rises from 0.
        lr_decay: Also lowers it along a half cosine, to 0 at the run's end.
        adaptive_clip: A tensor's gradient has at most this share of its norm.
    """

    parts_class = V3Parts
    compiled = ("loss",)
    return_range: Tensor

    def __init__(
        self,
        spec: Spec,
        *,
        size: str = "200m",
        state_size: int | None = None,
        width: int | None = None,
        depth: int | None = None,
        latents: int | None = None,
        classes: int | None = None,
        horizon: int = 15,
        discount: float = 1 - 1 / 333,
        trace: float = 0.95,
        free_nats: float = 1.0,
        reconstruction_weight: float = 1.0,
        reward_weight: float = 1.0,
        continuation_weight: float = 1.0,
        dynamics_weight: float = 1.0,
        representation_weight: float = 0.1,
        replay_critic_weight: float = 0.3,
        entropy_weight: float = 3e-4,
        target_rate: float = 0.02,
        range_rate: float = 0.01,
        lr: float = 4e-5,
        lr_warmup: int = 1000,
        lr_decay: bool = False,
        adaptive_clip: float = 0.3,
    ) -> None:
        super().__init__(spec)
        require_positive(lr=lr, adaptive_clip=adaptive_clip)
        require_fraction(target_rate=target_rate, range_rate=range_rate)
        require_not_negative(lr_warmup=lr_warmup, free_nats=free_nats, entropy_weight=entropy_weight)
        sizes = {"state_size": state_size, "width": width, "rssm_width": width, "depth": depth}
        self.build(self.parts_class.of_size(size, **sizes, latents=latents, classes=classes), horizon, discount, trace)
        self.slow_critic = Target(self.critic, target_rate)
        self.register_buffer("return_range", torch.zeros(2))
        self.free_nats, self.entropy_weight, self.range_rate = free_nats, entropy_weight, range_rate
        self.weights = {
            "reconstruction": reconstruction_weight,
            "reward": reward_weight,
            "continuation": continuation_weight,
            "dynamics": dynamics_weight,
            "representation": representation_weight,
            "replay_critic": replay_critic_weight,
        }
        require_not_negative(**{f"{name}_weight": weight for name, weight in self.weights.items()})
        self.schedule = partial(warmup_cosine, warmup_fraction=0) if lr_decay else None
        self.lr, self.lr_warmup, self.adaptive_clip = lr, lr_warmup, adaptive_clip

    def training_step(self, batch: TensorDict) -> dict[str, Any]:
        loss, rows = self.loss(batch)
        self.optimize("total", loss)
        self.slow_critic.track(self.critic)
        return self.new_contexts(rows)

    def loss(self, batch: TensorDict) -> tuple[Tensor, Filtered]:
        rows = self.filter(batch)
        with torch.no_grad():
            features, actions = self.model.rssm.imagine(rows.starts, self.actor, self.horizon)
        losses, returns, slow_value = self.imagination_losses(features, actions)
        replay_loss = self.replay_critic_loss(rows, returns[0].view_as(rows.reward), slow_value[0].view_as(rows.reward))
        return self.total({**self.model_losses(rows), **losses, "replay_critic": replay_loss}, self.weights), rows

    def model_losses(self, rows: Filtered) -> dict[str, Tensor]:
        """The paper's equations 2 and 3. The continuation's label includes the discount."""
        kl = self.model.rssm.latent.kl
        dynamics, representation = kl(rows.posterior.detach(), rows.prior), kl(rows.posterior, rows.prior.detach())
        self.record(kl=dynamics)
        return {
            **self.prediction_losses(rows, self.discount * ~rows.is_terminal),
            "dynamics": dynamics.clamp(min=self.free_nats).mean(),
            "representation": representation.clamp(min=self.free_nats).mean(),
        }

    def imagination_losses(self, features: Tensor, actions: Tensor) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Equations 5 and 6, on f_0 … f_H. Also gives the returns and the slow critic's values, for t < H."""
        critic, policy = self.critic(features[:-1]), self.actor(features[:-1])
        with torch.no_grad():
            value = torch.cat([critic.mean, self.critic(features[-1:]).mean])
            continuation, slow_value = self.model.continuation(features).mean, self.slow_critic(features[:-1]).mean
            returns = lambda_return(self.model.reward(features[1:]).mean, continuation[1:], value[1:], self.trace)
            weight = continuation[:-1].cumprod(0)
            advantage = (returns - value[:-1]) / self.return_scale(returns)
        entropy = policy.entropy()
        self.record(imagined_return=returns, value=value, entropy=entropy)
        losses = {
            "actor": -(weight * (policy.log_prob(actions) * advantage + self.entropy_weight * entropy)).mean(),
            "critic": (weight * critic.loss(returns, slow_value)).mean(),
        }
        return losses, returns, slow_value

    def return_scale(self, returns: Tensor) -> Tensor:
        """Equation 7: follows the 5th and 95th percentiles of all ranks' returns, and gives their distance, or 1."""
        percentiles = outer_percentiles(distributed.concatenate(returns.flatten()))
        low, high = self.return_range.lerp_(percentiles, self.range_rate)
        self.record(return_range=high - low)
        return (high - low).clamp(min=1)

    def replay_critic_loss(self, rows: Filtered, imagined: Tensor, slow_value: Tensor) -> Tensor:
        """The critic on the real rewards, with each row's imagined return as its value. This trains the model too."""
        continuation, trace = self.discount * ~rows.is_terminal[1:], self.trace * ~rows.is_last[1:]
        returns = lambda_return(rows.reward[1:], continuation, imagined[1:], trace)
        return (~rows.is_last[:-1] * self.critic(rows.features[:-1]).loss(returns, slow_value[:-1])).mean()

    def optimizations(self) -> dict[str, Optimization]:
        weights = [weight for weight in self.parameters() if weight.requires_grad]
        optimizer = LaProp(weights, self.lr, clip=self.adaptive_clip, warmup=self.lr_warmup)
        return {"total": Optimization(optimizer, schedule=self.schedule)}
