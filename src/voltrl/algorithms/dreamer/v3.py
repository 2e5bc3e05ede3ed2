"""Dreamer V3 (Hafner et al., 2023). `V3Parts` states its networks, and `DreamerV3` its losses.

Sequences have time first: `[T, B, ...]`.
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Annotated, Any, Self

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from voltrl.algorithms.dreamer import heads, images
from voltrl.algorithms.dreamer.base import Dreamer, Filtered
from voltrl.algorithms.dreamer.heads import Head
from voltrl.algorithms.dreamer.images import Shape
from voltrl.algorithms.dreamer.latents import CategoricalLatent, Latent
from voltrl.algorithms.dreamer.layers import BLOCKS, BlockGRUCore, normed_layer, truncated
from voltrl.algorithms.dreamer.parts import Parts
from voltrl.core import Action, Discrete, Optimization, Spec, distributed
from voltrl.errors import require
from voltrl.functional import lambda_return, outer_percentiles, symexp, symlog, warmup_cosine
from voltrl.limits import AtLeast, Fraction, Horizon, Limit, NonNegative, NonNegativeInt, Positive, PositiveInt, Width
from voltrl.nn import Float32Linear, LaProp, Target

# A preset is named after its parameter count, and sets the width. The size of h is 8 × width, and depth is width / 16.
_WIDTHS = {"1m": 64, "12m": 256, "25m": 384, "50m": 512, "100m": 768, "200m": 1024, "400m": 1536}


@dataclass(frozen=True)
class V3Parts(Parts):
    """The latent z consists of `latents` categoricals with `classes` classes each."""

    latents: int
    classes: int

    error_weight = 1.0

    @classmethod
    def of_size(cls, size: str, **given: int | None) -> Self:
        """Return the preset. Each `given` value that is not None replaces the preset's own."""
        require(size in _WIDTHS, f"model.size is one of {', '.join(_WIDTHS)}, not {size}.")
        width = _WIDTHS[size]
        preset = cls(8 * width, width, width, depth=width // 16, latents=32, classes=width // 16)
        return replace(preset, **{name: value for name, value in given.items() if value is not None})

    def hidden(self, inputs: int, width: int) -> nn.Module:
        return normed_layer(inputs, width)

    def output(self, inputs: int, outputs: int) -> nn.Module:
        return truncated(Float32Linear(inputs, outputs))

    def latent(self) -> Latent:
        return CategoricalLatent(self.classes, self.latents)

    def core(self, action_size: int) -> nn.Module:
        require(self.state_size % BLOCKS == 0, f"model.state_size={self.state_size} is not a multiple of {BLOCKS}.")
        return BlockGRUCore(self.state_size, self.rssm_width, self.latent().size, action_size)

    def prior(self) -> nn.Module:
        return self.mlp(self.state_size, 2, self.rssm_width, self.latent().raw_size)

    def squash(self, vector: Tensor) -> Tensor:
        return symlog(vector)

    def unsquash(self, vector: Tensor) -> Tensor:
        return symexp(vector)

    def padded(self, shape: Shape) -> Shape:
        """The networks halve and double the sides several times, so those must be multiples of a power of 2."""
        shape = super().padded(shape)
        multiple = 2 ** images.stages_for(shape)
        padded = shape[0], shape[1] + -shape[1] % multiple, shape[2] + -shape[2] % multiple
        return shape if padded == shape else self.padded(padded)  # a larger image may get one more stage

    def image_encoder(self, shape: Shape) -> nn.Module:
        return images.PooledEncoder(shape, self.depth)

    def image_decoder(self, shape: Shape) -> nn.Module:
        return images.UpsamplingDecoder(self.state_size, self.latent().size, self.width, shape, self.depth)

    def reward(self) -> Head:
        return self.head(heads.TwoHot, 1, heads.TwoHot.BINS, scale=0)

    def continuation(self) -> Head:
        return self.head(heads.Bernoulli, 1, 1)

    def critic(self) -> Head:
        return self.head(heads.TwoHot, 3, heads.TwoHot.BINS, scale=0)

    def actor(self, space: Action) -> Head:
        if isinstance(space, Discrete):
            return self.head(heads.Categorical, 3, space.size, scale=0.01)
        if space.choices:
            return self.head(partial(heads.Mixed, space.choices), 3, space.continuous + space.size, scale=0.01)
        return self.head(heads.BoundedNormal, 3, 2 * space.size, scale=0.01)


class DreamerV3(Dreamer):
    """V3 has categorical latents and losses that suit any scale. Its actor learns by REINFORCE.

    Args:
        size: A preset of sizes: `1m`, `12m`, `25m`, `50m`, `100m`, `200m` or `400m` parameters. The next five settings
            replace its values.
        state_size: The size of the recurrent state h.
        width: The width of the hidden layers.
        depth: Multiplies the number of channels in the convolutions.
        latents, classes: The stochastic state z has so many categoricals, with so many classes each.
        horizon: H, the number of steps in an imagined rollout.
        discount: γ, the factor by which each later reward counts less.
        td_lambda: The λ of the returns.
        free_nats: The KL of a step is not pushed below this.
        reconstruction_weight: The weight of the decoder's loss. Raise it for small images or short vectors.
        reward_weight, continuation_weight: The weights of the losses that predict the reward and the episode's end.
        dynamics_weight: The weight of the KL that trains the prior to predict the posterior.
        representation_weight: The weight of the KL that trains the posterior to be predictable.
        replay_critic_weight: The weight of the critic's loss on real steps.
        entropy_weight: η, the weight of the actor's entropy bonus.
        target_rate: How fast the slow critic follows the critic.
        range_rate: How fast the percentiles of the returns are tracked.
        lr: The learning rate of all networks.
        lr_warmup: The number of updates over which the learning rate rises from 0.
        lr_decay: Whether the learning rate also falls along a half cosine, to 0 at the end of the run.
        adaptive_clip: The norm of a tensor's gradient is clipped to this fraction of the tensor's own norm.
    """

    parts_class = V3Parts
    return_range: Tensor

    def __init__(
        self,
        spec: Spec,
        *,
        size: str = "200m",
        state_size: Width | None = None,
        width: Width | None = None,
        depth: Annotated[PositiveInt, Limit(4096)] | None = None,
        latents: Annotated[PositiveInt, Limit(4096)] | None = None,
        classes: Annotated[int, AtLeast(2), Limit(4096)] | None = None,
        horizon: Annotated[Horizon, AtLeast(2)] = 15,
        discount: Fraction = 1 - 1 / 333,
        td_lambda: Fraction = 0.95,
        free_nats: NonNegative = 1.0,
        reconstruction_weight: NonNegative = 1.0,
        reward_weight: NonNegative = 1.0,
        continuation_weight: NonNegative = 1.0,
        dynamics_weight: NonNegative = 1.0,
        representation_weight: NonNegative = 0.1,
        replay_critic_weight: NonNegative = 0.3,
        entropy_weight: NonNegative = 3e-4,
        target_rate: Fraction = 0.02,
        range_rate: Fraction = 0.01,
        lr: Positive = 4e-5,
        lr_warmup: NonNegativeInt = 1000,
        lr_decay: bool = False,
        adaptive_clip: Positive = 0.3,
        **encoding: Any,
    ) -> None:
        super().__init__(spec, **encoding)
        sizes = {"state_size": state_size, "width": width, "rssm_width": width, "depth": depth}
        self.build(
            self.parts_class.of_size(size, **sizes, latents=latents, classes=classes), horizon, discount, td_lambda
        )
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
        self.schedule = partial(warmup_cosine, warmup_fraction=0) if lr_decay else None
        self.lr, self.lr_warmup, self.adaptive_clip = lr, lr_warmup, adaptive_clip

    def training_step(self, batch: TensorDict) -> dict[str, Any]:
        loss, rows = self.loss(batch)
        self.optimize("total", loss)
        self.slow_critic.track(self.critic)
        return self.new_contexts(rows)

    def loss(self, batch: TensorDict) -> tuple[Tensor, Filtered]:
        rows = self.filter(batch)
        losses, returns, slow_value = self.imagination_losses(*self.imagine(rows))
        replay_loss = self.replay_critic_loss(rows, returns[0].view_as(rows.reward), slow_value[0].view_as(rows.reward))
        return self.total({**self.model_losses(rows), **losses, "replay_critic": replay_loss}, self.weights), rows

    @torch.no_grad()
    def imagine(self, rows: Filtered) -> tuple[Tensor, ...]:
        """Return the features f_0 … f_H and the actions from each row on, and also their masks if the task has any.

        The first mask is the row's own, and the model predicts the others.
        """
        if self.model.mask is None or rows.allowed is None:
            return self.model.rssm.imagine(rows.starts, self.actor, self.horizon)
        predicted, first, masks = self.model.mask, rows.allowed.flatten(0, 1), list[Tensor]()

        def masked_actor(features: Tensor) -> Any:
            masks.append(predicted(features).sample() if masks else first)
            return self.actor(features, masks[-1])

        return *self.model.rssm.imagine(rows.starts, masked_actor, self.horizon), torch.stack(masks)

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

    def imagination_losses(
        self, features: Tensor, actions: Tensor, *allowed: Tensor
    ) -> tuple[dict[str, Tensor], Tensor, Tensor]:
        """Return the losses of equations 5 and 6 on f_0 … f_H, and the returns and slow critic's values for t < H."""
        critic, policy = self.critic(features[:-1]), self.actor(features[:-1], *allowed)
        with torch.no_grad():
            value = torch.cat([critic.mean, self.critic(features[-1:]).mean])
            continuation, slow_value = self.model.continuation(features).mean, self.slow_critic(features[:-1]).mean
            returns = lambda_return(
                self.imagined_reward(features, actions), continuation[1:], value[1:], self.td_lambda
            )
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
        """Equation 7: track the 5th and 95th percentiles of all ranks' returns, and return max(1, their distance)."""
        percentiles = outer_percentiles(distributed.concatenate(returns.flatten()))
        low, high = self.return_range.lerp_(percentiles, self.range_rate)
        self.record(return_range=high - low)
        return (high - low).clamp(min=1)

    def replay_critic_loss(self, rows: Filtered, imagined: Tensor, slow_value: Tensor) -> Tensor:
        """Fit the critic to real rewards, bootstrapping from each row's imagined return. This trains the model too."""
        continuation, td_lambda = self.discount * ~rows.is_terminal[1:], self.td_lambda * ~rows.is_last[1:]
        returns = lambda_return(rows.reward[1:], continuation, imagined[1:], td_lambda)
        return (~rows.is_last[:-1] * self.critic(rows.features[:-1]).loss(returns, slow_value[:-1])).mean()

    def optimizations(self) -> dict[str, Optimization]:
        optimizer = LaProp(self.groups(self.parameters()), self.lr, clip=self.adaptive_clip, warmup=self.lr_warmup)
        return {"total": Optimization(optimizer, schedule=self.schedule)}
