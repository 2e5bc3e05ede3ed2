"""Both versions share this world model. Sequences have time first: `[T, B, ...]`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from voltrl.algorithms.dreamer.observations import Decoder, Encoder, Inputs
from voltrl.algorithms.dreamer.parts import Parts
from voltrl.core import Spec
from voltrl.encoders import Encoding


class State(NamedTuple):
    """A state has a deterministic part h and a stochastic part z."""

    h: Tensor
    z: Tensor

    @property
    def features(self) -> Tensor:
        return torch.cat(self, -1)

    def map(self, function: Callable[[Tensor], Tensor]) -> State:
        return State(function(self.h), function(self.z))

    @staticmethod
    def stack(states: list[State]) -> State:
        return State(*map(torch.stack, zip(*states, strict=True)))


class RSSM(nn.Module):
    """h_t = core(h_{t−1}, z_{t−1}, a_{t−1}), with a prior p(z_t | h_t) and a posterior q(z_t | h_t, e_t)."""

    def __init__(self, spec: Spec, embedding_size: int, parts: Parts) -> None:
        super().__init__()
        self.action_space, self.state_size, self.latent = spec.action, parts.state_size, parts.latent()
        self.core = parts.core(spec.action.size)
        self.to_prior, self.to_posterior = parts.prior(), parts.posterior(embedding_size)

    def initial(self, count: int) -> State:
        weight = next(self.parameters())
        return State(weight.new_zeros(count, self.state_size), weight.new_zeros(count, self.latent.size))

    def prior(self, h: Tensor) -> Tensor:
        return self.latent.distribution(self.to_prior(h))

    def observe(self, state: State, actions: Tensor, embeddings: Tensor, is_first: Tensor) -> tuple[State, Tensor]:
        """Filter a sequence. Return the state after each observation, and the posterior that its z was drawn from.

        `actions` led to the observations. Where `is_first` is set, the state and that action count as zero.
        """
        states, posteriors, goes_on = [], [], (~is_first)[..., None].float()
        for keep, action, embedding in zip(goes_on, self.as_input(actions) * goes_on, embeddings, strict=True):
            h = self.core(state.h * keep, state.z * keep, action)
            posteriors.append(self.latent.distribution(self.to_posterior(torch.cat([h, embedding.float()], -1))))
            states.append(state := State(h, self.latent.sample(posteriors[-1])))
        return State.stack(states), torch.stack(posteriors)

    def predict(self, state: State, action: Tensor) -> State:
        """Predict the next state from the prior, without an observation."""
        h = self.core(state.h, state.z, self.as_input(action))
        return State(h, self.latent.sample(self.prior(h)))

    def imagine(self, state: State, actor: Callable[[Tensor], Any], horizon: int) -> tuple[Tensor, Tensor]:
        """Return the features f_0 … f_H and the actions a_0 … a_{H−1}. No gradient passes through the actor's input."""
        features, actions = [state.features], []
        for _ in range(horizon):
            actions.append(actor(features[-1].detach()).sample())
            state = self.predict(state, actions[-1])
            features.append(state.features)
        return torch.stack(features), torch.stack(actions)

    def pack(self, state: State) -> dict[str, Tensor]:
        """Compress a state for storage in the replay. h lies within ±1, where float16 keeps three digits."""
        return {"h": state.h.detach().half(), "z": self.latent.pack(state.z.detach())}

    def unpack(self, packed: dict[str, Tensor]) -> State:
        return State(packed["h"].float(), self.latent.unpack(packed["z"]))

    def as_input(self, action: Tensor) -> Tensor:
        """Return the action as the core reads it: `[..., size]`, clipped, and with choices as one-hot."""
        if self.action_space.choices:
            return self.action_space.as_vector(action)
        return action / action.detach().abs().clamp(min=1)


class WorldModel(nn.Module):
    """`continuation` predicts the chance that the episode goes on from a state, and `mask` the allowed actions."""

    def __init__(self, spec: Spec, parts: Parts, encoding: Encoding | None = None) -> None:
        super().__init__()
        self.mask = parts.mask(spec.action.choices) if spec.has_mask else None
        self.inputs = Inputs(spec, parts, encoding := encoding or Encoding())
        self.encoder = Encoder(self.inputs, parts, encoding)
        self.rssm = RSSM(spec, self.encoder.size, parts)
        self.decoder = Decoder(self.inputs, parts)
        self.reward, self.continuation = parts.reward(), parts.continuation()
