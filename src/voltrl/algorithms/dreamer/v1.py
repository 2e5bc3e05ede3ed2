"""Dreamer V1 (Hafner et al., 2020). `V1Parts` states its networks, and `DreamerV1` its losses.

Sequences have time first: `[T, B, ...]`.
"""

from dataclasses import dataclass
from typing import Annotated, Any

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from voltrl.algorithms.dreamer import heads, images
from voltrl.algorithms.dreamer.base import Dreamer, Filtered
from voltrl.algorithms.dreamer.heads import Head
from voltrl.algorithms.dreamer.images import Shape
from voltrl.algorithms.dreamer.latents import GaussianLatent, Latent
from voltrl.algorithms.dreamer.layers import GRUCore, glorot
from voltrl.algorithms.dreamer.parts import Parts
from voltrl.algorithms.dreamer.world_model import State
from voltrl.core import Action, Optimization, Spec
from voltrl.errors import require
from voltrl.functional import lambda_return
from voltrl.limits import AtLeast, Fraction, Horizon, Limit, NonNegative, Positive, PositiveInt, Width
from voltrl.nn import Float32Linear


@dataclass(frozen=True)
class V1Parts(Parts):
    """The latent z consists of `latents` Gaussians."""

    latents: int

    error_weight = 0.5  # from the log-likelihood of a Gaussian with unit variance

    def hidden(self, inputs: int, width: int) -> nn.Module:
        return nn.Sequential(glorot(nn.Linear(inputs, width)), nn.ELU())

    def output(self, inputs: int, outputs: int) -> nn.Module:
        return glorot(Float32Linear(inputs, outputs))

    def latent(self) -> Latent:
        return GaussianLatent(self.latents)

    def core(self, action_size: int) -> nn.Module:
        return GRUCore(self.state_size, self.rssm_width, self.latent().size, action_size)

    def prior(self) -> nn.Module:
        return self.mlp(self.state_size, 1, self.rssm_width, self.latent().raw_size)

    def image_encoder(self, shape: Shape) -> nn.Module:
        return images.StridedEncoder(shape, self.depth)

    def image_decoder(self, shape: Shape) -> nn.Module:
        return images.TransposedDecoder(self.feature_size, shape, self.depth)

    def reward(self) -> Head:
        return self.head(heads.UnitGaussian, 2, 1)

    def continuation(self) -> Head:
        return self.head(heads.Bernoulli, 3, 1)

    def critic(self) -> Head:
        return self.head(heads.UnitGaussian, 3, 1)

    def actor(self, space: Action) -> Head:
        require(
            not space.choices,
            f"DreamerV1 needs continuous actions, and this task's are discrete ({space}). Try experiment=dreamer.",
        )
        return self.head(heads.TanhNormal, 4, 2 * space.size)


class DreamerV1(Dreamer):
    """V1 has Gaussian latents, and its actor follows the gradient of its return through the model.

    Args:
        state_size: The size of the recurrent state h.
        width: The width of the hidden layers outside the recurrent model.
        rssm_width: The width of the hidden layers inside the recurrent model.
        depth: Multiplies the number of channels in the convolutions.
        latents: The number of Gaussians in the stochastic state z.
        horizon: H, the number of steps in an imagined rollout.
        discount: γ, the factor by which each later reward counts less.
        td_lambda: The λ of the returns.
        free_nats: The batch's mean KL is not pushed below this.
        kl_weight: β, the weight of the KL between the posterior and the prior.
        reconstruction_weight: The weight of the decoder's loss. Raise it for small images, whose error is otherwise
            lost beside that of the reward.
        lr, actor_lr, critic_lr: Adam's learning rates for the world model, the actor and the critic.
        max_grad_norm: The gradient's norm is clipped to this.
        exploration_std: The standard deviation of the noise that is added to actions in collection. The paper uses 0.3.
    """

    parts_class = V1Parts

    def __init__(
        self,
        spec: Spec,
        *,
        state_size: Width = 200,
        width: Width = 400,
        rssm_width: Width = 200,
        depth: Annotated[PositiveInt, Limit(4096)] = 32,
        latents: Annotated[PositiveInt, Limit(4096)] = 30,
        horizon: Annotated[Horizon, AtLeast(2)] = 15,
        discount: Fraction = 0.99,
        td_lambda: Fraction = 0.95,
        free_nats: NonNegative = 3.0,
        kl_weight: NonNegative = 1.0,
        reconstruction_weight: NonNegative = 1.0,
        lr: Positive = 6e-4,
        actor_lr: Positive = 8e-5,
        critic_lr: Positive = 8e-5,
        max_grad_norm: Positive = 100.0,
        exploration_std: NonNegative = 0.0,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, **encoding)
        self.build(self.parts_class(state_size, width, rssm_width, depth, latents), horizon, discount, td_lambda)
        self.free_nats, self.max_grad_norm = free_nats, max_grad_norm
        self.weights = {"kl": kl_weight, "reconstruction": reconstruction_weight}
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
        """Return the loss of equation 7, and the features, returns and weights that the critic learns from."""
        features, actions = self.model.rssm.imagine(starts, self.actor, self.horizon)
        features, reward = features[1:], self.imagined_reward(features[:-1], actions[:-1])
        returns, weight = self.imagined_returns(features, reward)
        self.record(imagined_return=returns)
        return -(weight * returns).mean(), (features[:-1].detach(), returns.detach(), weight)

    def critic_loss(self, features: Tensor, returns: Tensor, weight: Tensor) -> Tensor:
        """Equation 8."""
        value = self.critic(features)
        self.record(value=value.mean)
        return (weight * value.loss(returns)).mean()

    def model_losses(self, rows: Filtered) -> dict[str, Tensor]:
        """The paper's equation 10."""
        kl = self.model.rssm.latent.kl(rows.posterior, rows.prior).mean()
        self.record(kl=kl)
        return {**self.prediction_losses(rows, (~rows.is_terminal).float()), "kl": kl.clamp(min=self.free_nats)}

    def imagined_returns(self, features: Tensor, reward: Tensor) -> tuple[Tensor, Tensor]:
        """Given f_1 … f_H and r_1 … r_{H−1}, return equation 6's R_t for t < H, and its weight. R_t includes r_t."""
        continuation = self.discount * self.model.continuation(features[:-1]).mean
        returns = lambda_return(reward, continuation, self.critic(features[1:]).mean, self.td_lambda)
        return returns, torch.cat([torch.ones_like(continuation[:1]), continuation[:-1]]).cumprod(0).detach()

    def value_after(self, features: Tensor) -> Tensor:
        return (self.critic(features).mean - self.model.reward(features).mean) / (self.discount or 1)

    def optimizations(self) -> dict[str, Optimization]:
        return {
            name: Optimization(
                torch.optim.Adam(self.groups(self.get_submodule(name).parameters()), lr, eps=1e-7, fused=True),
                self.max_grad_norm,
            )
            for name, lr in self.rates.items()
        }
