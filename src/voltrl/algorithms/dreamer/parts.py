"""`Parts` lists the networks that differ between versions. To swap one, subclass a version's parts and override it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

from torch import Tensor, nn

from voltrl.algorithms.dreamer.heads import Flags, Head
from voltrl.algorithms.dreamer.images import Shape
from voltrl.algorithms.dreamer.latents import Latent
from voltrl.core import SMALLEST_SIDE, Action


@dataclass(frozen=True)
class Parts:
    """Builds the networks of `WorldModel` and the algorithms. The features f are h and z, concatenated.

    Attributes:
        state_size: The size of h.
        width: The width of the hidden layers outside the RSSM.
        rssm_width: The width of the hidden layers inside the RSSM.
        depth: Multiplies the convolutions' channels.
    """

    state_size: int
    width: int
    rssm_width: int
    depth: int

    error_weight: ClassVar[float]
    """The reconstruction loss is this times the summed squared error."""

    @property
    def feature_size(self) -> int:
        return self.state_size + self.latent().size

    def hidden(self, inputs: int, width: int) -> nn.Module:
        raise NotImplementedError

    def output(self, inputs: int, outputs: int) -> nn.Module:
        """Build an output layer that computes in float32, whatever the training precision."""
        raise NotImplementedError

    def latent(self) -> Latent:
        raise NotImplementedError

    def core(self, action_size: int) -> nn.Module:
        """Build the network that maps (h, z, action) to the next h."""
        raise NotImplementedError

    def prior(self) -> nn.Module:
        raise NotImplementedError

    def posterior(self, embedding_size: int) -> nn.Module:
        return self.mlp(self.state_size + embedding_size, 1, self.rssm_width, self.latent().raw_size)

    def squash(self, vector: Tensor) -> Tensor:
        """Transform an observed vector into the form that is encoded and reconstructed."""
        return vector

    def unsquash(self, vector: Tensor) -> Tensor:
        return vector

    def vector_encoder(self, inputs: int) -> nn.Module:
        """Build a network that outputs `width` values."""
        return self.mlp(inputs, 3, self.width)

    def vector_decoder(self, outputs: int) -> nn.Module:
        return self.mlp(self.feature_size, 3, self.width, outputs)

    def padded(self, shape: Shape) -> Shape:
        """Return the smallest shape that holds such an image, and that the image networks can be built for."""
        return shape[0], max(shape[1], SMALLEST_SIDE), max(shape[2], SMALLEST_SIDE)

    def image_encoder(self, shape: Shape) -> nn.Module:
        """Build a network whose attribute `size` is its number of outputs."""
        raise NotImplementedError

    def image_decoder(self, shape: Shape) -> nn.Module:
        raise NotImplementedError

    def reward(self) -> Head:
        raise NotImplementedError

    def continuation(self) -> Head:
        raise NotImplementedError

    def mask(self, choices: tuple[int, ...]) -> Head:
        return self.head(partial(Flags, choices), 1, sum(choices))

    def critic(self) -> Head:
        raise NotImplementedError

    def actor(self, space: Action) -> Head:
        raise NotImplementedError

    def mlp(self, inputs: int, layers: int, width: int, outputs: int | None = None) -> nn.Sequential:
        network = nn.Sequential(*(self.hidden(width if layer else inputs, width) for layer in range(layers)))
        return network if outputs is None else network.append(self.output(width, outputs))

    def head(self, kind: Callable[..., Any], layers: int, outputs: int, scale: float = 1.0) -> Head:
        """Build a network from f to a distribution. `scale` multiplies the initial weights of its output layer."""
        network = self.mlp(self.feature_size, layers, self.width, outputs)
        network[-1].get_parameter("weight").detach().mul_(scale)
        return Head(network, kind)
