"""The networks of the on-policy methods, and the policy that acts with them.

The actor and the critic either share an encoder or have one each. The same goes for their memory.
"""

import math
from typing import Any, Literal, NamedTuple

import torch
from tensordict import TensorDict
from torch import Tensor, nn

from voltrl.core import Action, Box, Discrete, Policy, Spec, Tree, leaves
from voltrl.encoders import Inputs, ObservationEncoder, Standardizing
from voltrl.errors import require
from voltrl.functional import Categorical, Joint, MaskedCategorical, Normal
from voltrl.nn import Float32Linear
from voltrl.nn import orthogonal_linear as linear

Activation = Literal["tanh", "elu", "relu", "silu"]
_ACTIVATIONS = {"tanh": nn.Tanh, "elu": nn.ELU, "relu": nn.ReLU, "silu": nn.SiLU}


class Past(NamedTuple):
    """Says what came before each of a batch's rows. The rows form sequences of `length` consecutive steps.

    Attributes:
        memory: `[B, M]`, as the agent had it before each step. It is zero at an episode's start.
        continues: `[B]`, whether the next row is the next step of the same episode.
    """

    memory: Tensor
    continues: Tensor | None = None
    length: int = 1


class Memory(nn.Module):
    """Has a GRU (Cho et al., 2014) for each of `count` streams of features, and appends its state to those features.

    An agent can thus use what it sees from the start, before its memory has learned to pass that on.
    """

    def __init__(self, inputs: int, size: int, count: int) -> None:
        super().__init__()
        self.size = size
        self.from_input = nn.Parameter(torch.stack([_gate_weights(inputs, size) for _ in range(count)]))
        self.from_state = nn.Parameter(torch.stack([_gate_weights(size, size) for _ in range(count)]))
        self.bias = nn.Parameter(torch.zeros(count, 1, 3 * size))
        self.bias.detach()[..., size : 2 * size] = 2  # at first, a step keeps most of the state

    def forward(self, features: list[Tensor], past: Past) -> tuple[list[Tensor], Tensor]:
        """Return the longer features, each `[B, F + size]`, and the memory after each step, `[B, count × size]`.

        A sequence starts from the stored memory, and so does a new episode within it.
        """
        inputs, size, states = torch.stack(features).float(), self.size, list[Tensor]()
        with torch.autocast(inputs.device.type, enabled=False):  # rounding would add up over the steps
            gates = torch.baddbmm(self.bias, inputs, self.from_input).unflatten(1, (-1, past.length))
            stored = past.memory.unflatten(1, (-1, size)).transpose(0, 1).unflatten(1, (-1, past.length))
            for time, (given, state) in enumerate(zip(gates.unbind(2), stored.unbind(2), strict=True)):
                if time and past.continues is not None:
                    state = states[-1].where(past.continues[time - 1 :: past.length, None], state)
                own, own_new = torch.bmm(state, self.from_state).split([2 * size, size], -1)
                given, given_new = given.split([2 * size, size], -1)
                reset, keep = (given + own).sigmoid().chunk(2, -1)
                states.append(torch.addcmul(given_new, reset, own_new).tanh().lerp(state, keep))
        after = torch.stack(states, 2).flatten(1, 2)
        return list(torch.cat([inputs, after], -1)), after.transpose(0, 1).flatten(1)


def _gate_weights(inputs: int, size: int) -> Tensor:
    """Return `[inputs, 3 × size]`, for the reset gate, the update gate and the new state."""
    return torch.cat([nn.init.orthogonal_(torch.empty(inputs, size)) for _ in range(3)], 1)


def hidden_layers(inputs: int, width: int, layers: int, activation: Activation) -> nn.Sequential:
    sizes = [inputs, *[width] * (layers - 1)]
    return nn.Sequential(*(part for size in sizes for part in (linear(size, width), _ACTIVATIONS[activation]())))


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

    def __init__(self, inputs: int, space: Action, *, is_masked: bool = False, initial_std: float = 1.0) -> None:
        super().__init__()
        self.is_masked = is_masked
        self.space, self.size, self.output = space, space.size, linear(inputs, space.size, 0.01, Float32Linear)
        self.log_std = nn.Parameter(torch.full([space.continuous], math.log(initial_std))) if space.continuous else None

    def forward(self, features: Tensor) -> Tensor:
        output = self.output(features)
        return output if self.log_std is None else torch.cat([output, self.log_std.expand(*output.shape[:-1], -1)], -1)

    def distribution(self, parameters: Tensor, mask: Tensor | None = None) -> Any:
        return self._distribution(parameters[..., : self.size], parameters[..., self.size :], mask)

    def policy(self, features: Tensor, mask: Tensor | None = None) -> Any:
        return self._distribution(self.output(features), self.log_std, mask)

    def clip(self, draw: Tensor) -> Tensor:
        if self.log_std is None or isinstance(self.space, Box):
            return draw if self.log_std is None else self.space.as_vector(draw)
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


class ActorCritic(nn.Module):
    """With a memory, the state that an agent carries is `[B, memory_size]`: the actor's, and then the critic's own.

    Args:
        critic_encoder: None if the critic shares the actor's `encoder`. It may read other parts of the observation.
    """

    def __init__(
        self,
        encoder: ObservationEncoder,
        critic_encoder: ObservationEncoder | None,
        *,
        standardize: bool,
        memory_size: int,
        initial_std: float = 1.0,
    ) -> None:
        super().__init__()
        self.encoder, self.critic_encoder = encoder, critic_encoder
        spec, critics = encoder.spec, critic_encoder or encoder
        require(
            not memory_size or critics.size == encoder.size,
            "With model.recurrent=true, the actor and the critic must have as many features, and here one has an "
            "image more. Change model.actor_keys or model.critic_keys.",
        )
        self.inputs = Standardizing(encoder.vector_size * standardize)
        self.critic_inputs = None if critics.spec == spec else Standardizing(critics.vector_size * standardize)
        self.actor = Actor(encoder.size + memory_size, spec.action, is_masked=spec.has_mask, initial_std=initial_std)
        self.critic = Scalar(critics.size + memory_size)
        streams = 1 if critic_encoder is None else 2
        self.memory = Memory(encoder.size, memory_size, streams) if memory_size else None
        self.memory_size = memory_size * streams

    def forward(self, observation: Tree, past: Past | None = None) -> tuple[Tensor, Tensor]:
        """Return the actor's features `[B, F]` and the value `[B]`."""
        return self.remembering(observation, past)[:2]

    def remembering(
        self, observation: Tree, past: Past | None, *, with_critic: bool = True
    ) -> tuple[Tensor, Tensor, Tensor | None]:
        """Also return the memory after each step. Without the critic, its value and its memory mean nothing."""
        inputs = self.inputs(self.encoder.split(observation))
        features = [self.encoder.join(inputs)]
        if self.critic_encoder is not None:
            features.append(self._critic_features(observation, inputs) if with_critic else features[0])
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
        return self.critic(self._critic_features(observation))

    def has_critic_parts(self, observation: TensorDict) -> bool:
        """A trained policy is given only the actor's parts."""
        if self.critic_inputs is None or self.critic_encoder is None:
            return True
        return self.critic_encoder.spec.parts.keys() <= dict(leaves(observation.to_dict())).keys()

    def _critic_features(self, observation: Tree, actor_inputs: Inputs | None = None) -> Tensor:
        encoder = self.critic_encoder or self.encoder
        if self.critic_inputs is None and actor_inputs is not None:
            return encoder.join(actor_inputs)
        return encoder.join((self.critic_inputs or self.inputs)(encoder.split(observation)))


class ActorPolicy(Policy):
    """Samples an allowed action. If it is `greedy` and not exploring, it takes the most probable one instead.

    When it explores, it also returns the `draw` and its `log_prob`, and the `value` if that comes cheaply. A recurrent
    policy's state is its memory, which it returns as it was before the step and after it.
    """

    def __init__(self, spec: Spec, network: ActorCritic, greedy: bool) -> None:
        super().__init__(spec, network.encoder.spec)
        self.network, self.greedy = network, greedy

    def initial_state(self, count: int) -> TensorDict:
        if not self.network.memory_size:
            return super().initial_state(count)
        return TensorDict(memory=torch.zeros(count, self.network.memory_size, device=self.device), batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        network, observation, extras = self.network, step["observation"], {}
        if network.memory_size:
            with_critic = network.has_critic_parts(observation)
            features, value, memory = network.remembering(observation, Past(state["memory"]), with_critic=with_critic)
            extras = {"value": value, "memory": state["memory"].clone(), "next_memory": memory}
            state = TensorDict({"memory": memory}, step.shape)
        else:
            features = network.features(observation)
            if explore and network.critic_encoder is None:
                extras = {"value": network.critic(features)}
        policy = network.actor.policy(features, self.spec.action_mask(observation))
        draw = policy.mode if self.greedy and not explore else policy.sample()
        output = {"action": network.actor.clip(draw)}
        if explore:
            output |= {"draw": draw, "log_prob": policy.log_prob(draw), **extras}
        return TensorDict(output, step.shape), state
