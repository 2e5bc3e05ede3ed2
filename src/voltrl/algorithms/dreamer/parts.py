"""The parts in which the versions' networks differ. To swap one, subclass these and override its method."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import ClassVar

from torch import Tensor, nn

from voltrl.algorithms.dreamer import heads, images
from voltrl.algorithms.dreamer.heads import Head
from voltrl.algorithms.dreamer.images import Shape
from voltrl.algorithms.dreamer.latents import CategoricalLatent, GaussianLatent, Latent
from voltrl.algorithms.dreamer.layers import BLOCKS, BlockGRUCore, GRUCore, glorot, normed_layer, truncated
from voltrl.core import Box, Discrete
from voltrl.errors import require, require_positive
from voltrl.functional.two_hot import symexp, symlog
from voltrl.limits import MAX_SIZES, require_sizes
from voltrl.nn import Float32Linear


@dataclass(frozen=True)
class Parts:
    """What `WorldModel` and the algorithms are built from. The features f are h and z, joined.

    Attributes:
        state_size: Of h.
        width: Of the hidden layers, outside the RSSM.
        rssm_width: Of those in it.
        depth: Multiplies the convolutions' channels.
    """

    state_size: int
    width: int
    rssm_width: int
    depth: int

    error_weight: ClassVar[float]
    """The reconstruction loss is this times the summed squared error."""

    def __post_init__(self) -> None:
        require_positive(**{f"model.{name}": value for name, value in vars(self).items()})
        require_sizes("model", **{name: value for name, value in vars(self).items() if name in MAX_SIZES})

    @property
    def feature_size(self) -> int:
        return self.state_size + self.latent().size

    def hidden(self, inputs: int, width: int) -> nn.Module:
        raise NotImplementedError

    def output(self, inputs: int, outputs: int) -> nn.Module:
        """In float32, whatever the precision."""
        raise NotImplementedError

    def latent(self) -> Latent:
        raise NotImplementedError

    def core(self, action_size: int) -> nn.Module:
        """(h, z, action) to the next h."""
        raise NotImplementedError

    def prior(self) -> nn.Module:
        raise NotImplementedError

    def posterior(self, embedding_size: int) -> nn.Module:
        return self.mlp(self.state_size + embedding_size, 1, self.rssm_width, self.latent().raw_size)

    def squash(self, vector: Tensor) -> Tensor:
        """An observed vector, as it is encoded and reconstructed."""
        return vector

    def unsquash(self, vector: Tensor) -> Tensor:
        return vector

    def vector_encoder(self, inputs: int) -> nn.Module:
        """To `width` values."""
        return self.mlp(inputs, 3, self.width)

    def vector_decoder(self, outputs: int) -> nn.Module:
        return self.mlp(self.feature_size, 3, self.width, outputs)

    def image_encoder(self, shape: Shape) -> nn.Module:
        """To as many values as its attribute `size` says."""
        raise NotImplementedError

    def image_decoder(self, shape: Shape) -> nn.Module:
        raise NotImplementedError

    def reward(self) -> Head:
        raise NotImplementedError

    def continuation(self) -> Head:
        raise NotImplementedError

    def critic(self) -> Head:
        raise NotImplementedError

    def actor(self, space: Box | Discrete) -> Head:
        raise NotImplementedError

    def mlp(self, inputs: int, layers: int, width: int, outputs: int | None = None) -> nn.Sequential:
        network = nn.Sequential(*(self.hidden(width if layer else inputs, width) for layer in range(layers)))
        return network if outputs is None else network.append(self.output(width, outputs))

    def head(self, kind: type, layers: int, outputs: int, scale: float = 1.0) -> Head:
        """From f to a distribution. `scale` multiplies the initial weights of the output."""
        network = self.mlp(self.feature_size, layers, self.width, outputs)
        network[-1].get_parameter("weight").detach().mul_(scale)
        return Head(network, kind)


@dataclass(frozen=True)
class V1Parts(Parts):
    """Hafner et al., 2020. `latents` counts the Gaussians."""

    latents: int

    error_weight = 0.5  # a Gaussian's with unit variance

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

    def actor(self, space: Box | Discrete) -> Head:
        require(
            isinstance(space, Box),
            f"DreamerV1 needs continuous actions, and this task's are discrete ({space}). Try experiment=dreamer.",
        )
        return self.head(heads.TanhNormal, 4, 2 * space.size)


# A preset, named by its parameters, is one width. The state has 8 times as many values, and the depth is a sixteenth.
_WIDTHS = {"1m": 64, "12m": 256, "25m": 384, "50m": 512, "100m": 768, "200m": 1024, "400m": 1536}


@dataclass(frozen=True)
class V3Parts(Parts):
    """Hafner et al., 2023. z has `latents` categoricals of `classes` each."""

    latents: int
    classes: int

    error_weight = 1.0

    @classmethod
    def of_size(cls, size: str, **given: int | None) -> V3Parts:
        """The preset, with the `given` values that are not None."""
        require(size in _WIDTHS, f"model.size is one of {', '.join(_WIDTHS)}, not {size}.")
        width = _WIDTHS[size]
        preset = cls(8 * width, width, width, depth=width // 16, latents=32, classes=width // 16)
        return replace(preset, **{name: value for name, value in given.items() if value is not None})

    def hidden(self, inputs: int, width: int) -> nn.Module:
        return normed_layer(inputs, width)

    def output(self, inputs: int, outputs: int) -> nn.Module:
        return truncated(Float32Linear(inputs, outputs))

    def latent(self) -> Latent:
        require(self.classes >= 2, f"model.classes must be at least 2, not {self.classes}.")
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

    def actor(self, space: Box | Discrete) -> Head:
        if isinstance(space, Discrete):
            return self.head(heads.Categorical, 3, space.size, scale=0.01)
        return self.head(heads.BoundedNormal, 3, 2 * space.size, scale=0.01)
