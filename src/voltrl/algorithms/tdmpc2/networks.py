"""TD-MPC2's world model. z is a latent state, e a task's embedding and a an action."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor, nn

from voltrl.algorithms.tdmpc2.layers import SIMNORM_GROUP, Ensemble, PixelEncoder, mlp, with_shared_input
from voltrl.core import Box, Spec, Tree
from voltrl.encoders import Encoding, ObservationEncoder, Standardizing
from voltrl.errors import require
from voltrl.functional import LOG_ROOT_TAU, two_hot_value

BINS = 101
_LOG_STD_MIN, _LOG_STD_RANGE = -10, 12


@dataclass(frozen=True)
class Sizes:
    encoder_width: int
    encoder_layers: int
    width: int
    latent_size: int
    num_q: int
    task_size: int = 96


_PRESETS = {
    1: Sizes(256, 2, 384, 128, 2),
    5: Sizes(256, 2, 512, 512, 5),
    19: Sizes(1024, 3, 1024, 768, 5),
    48: Sizes(1792, 4, 1792, 768, 5),
    317: Sizes(4096, 5, 4096, 1376, 8),
}
_ON_MT30 = {5: {"task_size": 64}, 19: {"task_size": 64, "latent_size": 512}, 48: {"task_size": 64}}


def sizes_of(size: int, tasks: int, **given: int | None) -> Sizes:
    """The preset, as published for 30 tasks if there are that many, with the `given` values that are not None."""
    require(size in _PRESETS, f"model.size is one of {', '.join(map(str, _PRESETS))}, not {size}.")
    changes = (_ON_MT30.get(size, {}) if tasks == 30 else {}) | {k: v for k, v in given.items() if v is not None}
    sizes = replace(_PRESETS[size], **changes)
    require(
        sizes.latent_size % SIMNORM_GROUP == 0,
        f"model.latent_size must be a multiple of SimNorm's groups of {SIMNORM_GROUP}, and is {sizes.latent_size}.",
    )
    return sizes if tasks else replace(sizes, task_size=0)


class TaskInputs(NamedTuple):
    """What depends on the task, each `[B, 1, ·]` so that it broadcasts over time or samples.

    With a single task, the embedding has no features and the mask is all ones.
    """

    embedding: Tensor
    action_mask: Tensor
    discount: Tensor

    def detach(self) -> "TaskInputs":
        return self._replace(embedding=self.embedding.detach())


class PriorSample(NamedTuple):
    """`action` is tanh(`mean` + `std`·ε), and `mean_action` is tanh(`mean`)."""

    action: Tensor
    mean_action: Tensor
    entropy: Tensor
    mean: Tensor
    std: Tensor


class WorldModel(nn.Module):
    """Latents and actions are `[B, T, ·]`, where T counts time steps or planning samples.

    Args:
        discounts: One for each task.
    """

    action_masks: Tensor
    discounts: Tensor

    def __init__(
        self,
        spec: Spec,
        sizes: Sizes,
        discounts: list[float],
        *,
        dropout: float,
        episodic: bool,
        encoding: Encoding | None = None,
        shift: int | None = None,
        standardize: bool = False,
    ) -> None:
        super().__init__()
        self.spec, self.sizes, self.dropout, encoding = spec, sizes, dropout, encoding or Encoding()
        space, actions = spec.observation, spec.action.size
        state, shape = sizes.latent_size + sizes.task_size, getattr(space, "image_shape", None)
        self.features: ObservationEncoder | None = None
        self.encoder: nn.Module
        if (
            isinstance(space, Box)
            and shape
            and min(shape[1:]) >= PixelEncoder.SMALLEST_SIDE
            and encoding.encoder == "auto"
        ):
            self.encoder = encoding.adopt(PixelEncoder(space, sizes.latent_size, shift))
        else:
            self.features = ObservationEncoder(spec, encoding, width=sizes.encoder_width, normalized=True, shift=shift)
            self.encoder = self.build_encoder(self.features.size + sizes.task_size)
        self.inputs = Standardizing(self.features.vector_size if standardize and self.features else 0)
        self.dynamics = self.build_dynamics(state + actions)
        self.reward = self.build_reward(state + actions)
        self.termination = self.build_termination(state) if episodic else None
        self.prior = self.build_prior(state)
        self.q = self.build_q(state + actions)
        self.embedding = (
            nn.Parameter(torch.empty(len(spec.tasks), sizes.task_size).uniform_(-0.02, 0.02)) if spec.tasks else None
        )
        used = torch.tensor([task.spec.action.size for task in spec.tasks] or [actions])
        self.register_buffer("action_masks", (torch.arange(actions) < used[:, None]).float(), persistent=False)
        self.register_buffer("discounts", torch.tensor(discounts), persistent=False)

    def build_encoder(self, inputs: int) -> nn.Module:
        widths = [self.sizes.encoder_width] * max(self.sizes.encoder_layers - 1, 1)
        return mlp(inputs, widths, self.sizes.latent_size, simnorm=True)

    def build_dynamics(self, inputs: int) -> nn.Module:
        return mlp(inputs, [self.sizes.width] * 2, self.sizes.latent_size, simnorm=True)

    def build_reward(self, inputs: int) -> nn.Module:
        network = mlp(inputs, [self.sizes.width] * 2, BINS)
        nn.init.zeros_(network[-1].get_parameter("weight"))
        return network

    def build_termination(self, inputs: int) -> nn.Module:
        return mlp(inputs, [self.sizes.width] * 2, 1)

    def build_prior(self, inputs: int) -> nn.Module:
        return mlp(inputs, [self.sizes.width] * 2, 2 * self.spec.action.size)

    def build_q(self, inputs: int) -> Ensemble:
        return Ensemble(self.sizes.num_q, inputs, self.sizes.width, BINS, self.dropout)

    def task_inputs(self, task: Tensor | None) -> TaskInputs:
        """`task` is `[B]` ids, or None for a single task."""
        if self.embedding is None:
            mask = self.action_masks[:, None]
            return TaskInputs(mask[..., :0], mask, self.discounts[:, None, None])
        assert task is not None
        embedding = nn.functional.embedding(task, self.embedding)
        return TaskInputs(embedding[:, None], self.action_masks[task, None], self.discounts[task, None, None])

    @torch.no_grad()
    def limit_embeddings(self) -> None:
        """Keep each to norm 1. Doing so on lookup would let ranks drift apart, and evaluation change the weights."""
        if self.embedding is not None:
            self.embedding.renorm_(2, 0, 1)

    def encode(self, observation: Tree, task: TaskInputs) -> Tensor:
        """z = h(o, e)."""
        if self.features is None:
            return self.encoder(observation)
        return self.encoder(join(self.features.join(self.inputs(self.features.split(observation))), task))

    def measure(self, observation: Tree) -> None:
        """Add the first observation of each window to the moments that standardise vectors, if there are any."""
        if self.features is not None and self.inputs.moments is not None:
            vector = self.features.vector(self.features.spec.arrays(observation))
            assert vector is not None
            self.inputs.moments.update(vector[None, :, 0])

    def predict(self, latent: Tensor, action: Tensor, task: TaskInputs) -> tuple[Tensor, Tensor]:
        """The reward's logits and the next latent. One latent `[B, 1, L]` may stand for all of the actions."""
        if latent.shape[1] < action.shape[1]:
            shared = join(latent, task)
            return with_shared_input(self.reward, shared, action), with_shared_input(self.dynamics, shared, action)
        inputs = join(latent, task, action)
        return self.reward(inputs), self.dynamics(inputs)

    def sample_prior(self, latent: Tensor, task: TaskInputs) -> PriorSample:
        """a = tanh(μ + σε). The entropy is −nℓ: the Gaussian's own, times the number of the task's action values."""
        mean, raw = self.prior(join(latent, task)).float().chunk(2, -1)
        log_std, noise = _LOG_STD_MIN + _LOG_STD_RANGE / 2 * (raw.tanh() + 1), torch.randn_like(mean)
        mask = task.action_mask
        log_density = ((-noise.square() / 2 - log_std - LOG_ROOT_TAU) * mask).sum(-1, keepdim=True)
        entropy = -mask.sum(-1, keepdim=True) * log_density
        std = log_std.exp()
        return PriorSample((mean + std * noise).tanh() * mask, mean.tanh() * mask, entropy, mean, std)

    def value(self, latent: Tensor, action: Tensor, task: TaskInputs) -> Tensor:
        """The mean of two random Q networks, `[B, T, 1]`."""
        return two_hot_value(self.q(join(latent, task, action), self.q.pair())).mean(0)


def join(features: Tensor, task: TaskInputs, action: Tensor | None = None) -> Tensor:
    """[z, e, a], in the order that published checkpoints expect."""
    embedding = task.embedding.expand(*features.shape[:-1], -1)
    return torch.cat([features, embedding] if action is None else [features, embedding, action], -1)
