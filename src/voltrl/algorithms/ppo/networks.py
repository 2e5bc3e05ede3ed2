"""The actor and the critic either share an encoder or have one each. The same goes for their memory."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from voltrl.algorithms.ppo.memory import Memory, Past
from voltrl.algorithms.ppo.moments import Moments
from voltrl.core import Box, Discrete
from voltrl.core.composite import Action
from voltrl.encoders.observation import Inputs, ObservationEncoder
from voltrl.errors import require
from voltrl.functional.distributions import Categorical, Joint, MaskedCategorical, Normal
from voltrl.nn import Float32Linear
from voltrl.nn.linear import orthogonal_linear as linear
from voltrl.system.tree import Tree


def tanh_layers(inputs: int, width: int) -> nn.Sequential:
    return nn.Sequential(linear(inputs, width), nn.Tanh(), linear(width, width), nn.Tanh())


class Scalar(nn.Sequential):
    """Maps `[B, inputs]` to `[B]` in float32, through any `hidden` ReLU layers."""

    def __init__(self, inputs: int, *hidden: int) -> None:
        sizes = [inputs, *hidden]
        layers = [layer for n, size in enumerate(hidden) for layer in (linear(sizes[n], size), nn.ReLU(True))]
        super().__init__(*layers, linear(sizes[-1], 1, 1.0, Float32Linear), nn.Flatten(0))


class Actor(nn.Module):
    """Maps features to a distribution's parameters: a Normal's means, then logits, then the Normal's log deviations.

    The deviations do not depend on the state. A Normal's draws are clipped only on their way to the environment.
    """

    def __init__(self, inputs: int, space: Action, *, is_masked: bool = False) -> None:
        super().__init__()
        self.is_masked = is_masked
        self.space, self.size, self.output = space, space.size, linear(inputs, space.size, 0.01, Float32Linear)
        self.log_std = nn.Parameter(torch.zeros(space.continuous)) if space.continuous else None

    def forward(self, features: Tensor) -> Tensor:
        output = self.output(features)
        return output if self.log_std is None else torch.cat([output, self.log_std.expand(*output.shape[:-1], -1)], -1)

    def distribution(self, parameters: Tensor, mask: Tensor | None = None) -> Any:
        return self._distribution(parameters[..., : self.size], parameters[..., self.size :], mask)

    def policy(self, features: Tensor, mask: Tensor | None = None) -> Any:
        return self._distribution(self.output(features), self.log_std, mask)

    def clip(self, draw: Tensor) -> Tensor:
        if self.log_std is None or isinstance(self.space, Box):
            return draw if self.log_std is None else draw.clamp(-1, 1)
        return torch.cat([draw[..., : self.space.continuous].clamp(-1, 1), draw[..., self.space.continuous :]], -1)

    def as_vector(self, draw: Tensor) -> Tensor:
        """Return `[B, size]`, with choices as one-hot, and continuous values clipped as the environment got them."""
        return self.space.as_vector(draw)

    def _distribution(self, output: Tensor, log_std: Any, mask: Tensor | None) -> Any:
        require(
            mask is not None or not self.is_masked,
            "This task has action masks, so a loss must use them as acting does. Pass self.allowed(batch) to the "
            "actor as a second argument, or set env.action_masks=false.",
        )
        if isinstance(self.space, Discrete):
            return Categorical(output) if mask is None else MaskedCategorical(output, mask)
        if not self.space.choices:
            return Normal(output, log_std)
        means, logits = output[..., : self.space.continuous], output[..., self.space.continuous :]
        return Joint(None if self.log_std is None else Normal(means, log_std), logits, self.space.choices, mask)


class Standardizing(nn.Module):
    """Standardises the vector of an encoder's `Inputs`, if it has `moments`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.moments = Moments(size) if size else None

    def forward(self, inputs: Inputs) -> Inputs:
        if self.moments is None or inputs.vector is None:
            return inputs
        return inputs._replace(vector=self.moments.standardize(inputs.vector))


class ActorCritic(nn.Module):
    """With a memory, the state that an agent carries is `[B, memory_size]`: the actor's, and then the critic's own."""

    def __init__(
        self, new_encoder: Callable[[], ObservationEncoder], *, shared: bool, standardize: bool, memory_size: int
    ) -> None:
        super().__init__()
        self.encoder = new_encoder()
        self.critic_encoder = None if shared else new_encoder()
        self.inputs, size = Standardizing(self.encoder.vector_size * standardize), self.encoder.size + memory_size
        self.actor = Actor(size, self.encoder.spec.action, is_masked=self.encoder.spec.has_mask)
        self.critic = Scalar(size)
        self.memory = Memory(self.encoder.size, memory_size, 1 if shared else 2) if memory_size else None
        self.memory_size = memory_size * (1 if shared else 2)

    def forward(self, observation: Tree, past: Past | None = None) -> tuple[Tensor, Tensor]:
        """Return the actor's features `[B, F]` and the value `[B]`."""
        return self.remembering(observation, past)[:2]

    def remembering(self, observation: Tree, past: Past | None) -> tuple[Tensor, Tensor, Tensor | None]:
        """Also return the memory after each step."""
        inputs = self.inputs(self.encoder.split(observation))
        features = [each.join(inputs) for each in (self.encoder, self.critic_encoder) if each is not None]
        memory = None
        if self.memory is not None:
            require(past is not None, "With model.recurrent=true, call self.network(observation, self.past(batch)).")
            features, memory = self.memory(features, past)
        return features[0], self.critic(features[-1]), memory

    def features(self, observation: Tree) -> Tensor:
        if self.memory is not None:
            return self(observation)[0]
        return self.encoder.join(self.inputs(self.encoder.split(observation)))

    def value(self, observation: Tree) -> Tensor:
        encoder = self.encoder if self.critic_encoder is None else self.critic_encoder
        return self.critic(encoder.join(self.inputs(encoder.split(observation))))
