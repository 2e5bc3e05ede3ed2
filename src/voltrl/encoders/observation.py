"""An `ObservationEncoder` has a network for each part of an observation, and joins their features."""

from collections.abc import Callable, Collection
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from voltrl.core.reading import flattened
from voltrl.core.spaces import Box
from voltrl.core.spec import Spec
from voltrl.encoders.convolutions import Shape, random_shift
from voltrl.encoders.encoding import Encoding
from voltrl.limits import NonNegativeInt
from voltrl.nn import Moments, Standardizer
from voltrl.system.arguments import check_arguments
from voltrl.system.tree import Tree


class Inputs(NamedTuple):
    """An observation, sorted by kind. An entry is None if the task has no such part.

    Attributes:
        images: `[..., C, H, W]` for each camera, as `Box.pixels` gives them.
        vector: All vectors and categories, joined.
        text: The embeddings of all texts, joined. Each value has a size of about 1.
    """

    images: list[Tensor]
    vector: Tensor | None
    text: Tensor | None


class ObservationEncoder(nn.Module):
    """Maps observations with any leading axes to `[..., size]`: each image's features, the vector, and the text.

    For vectors and categories alone it has no weights, and gives `spec.features`.

    >>> encoder = ObservationEncoder(spec, Encoding("impala"), width=64)
    >>> critic = mlp(encoder.size, 256, 2, 1)
    >>> value = critic(encoder(batch["observation"]))

    Args:
        width: The number of features of each image, and of a `vector_network`.
        normalized: Image features end in LayerNorm and tanh, as off-policy methods need.
        shift: In training, each image moves at random by up to this many pixels. None is 1/21 of its side.
        image_network: Builds the network for an image's shape, in place of `encoding`. It must have a `size`.
        vector_network: Builds a network for the joined vector and text, from their length.
        conditioned: The text goes to the image networks as a second argument, if there are any, and not to the vector.
    """

    def __init__(
        self,
        spec: Spec,
        encoding: Encoding | None = None,
        *,
        width: int = 64,
        normalized: bool = False,
        shift: NonNegativeInt | None = 0,
        image_network: Callable[[Shape], nn.Module] | None = None,
        vector_network: Callable[[int], nn.Module] | None = None,
        conditioned: bool = False,
    ) -> None:
        super().__init__()
        check_arguments(self)
        self.encoding = encoding = encoding or Encoding()
        self.spec = spec = flattened(spec) if encoding.encoder == "mlp" else spec
        kinds = {name: space.kind for name, space in spec.parts.items()}
        self.images: dict[str, Any] = {name: spec.parts[name] for name in kinds if kinds[name] == "image"}
        self.vectors: dict[str, Any] = {n: spec.parts[n] for n in kinds if kinds[n] in ("vector", "category")}
        self.texts = [name for name in kinds if kinds[name] == "text"]
        self.is_plain = not (self.images or self.texts)
        self.text_encoder = encoding.text if self.texts else None
        self.vector_size = sum(space.feature_size for space in self.vectors.values())
        self.text_size = len(self.texts) * encoding.text.size if self.texts else 0
        self.conditioned = conditioned and bool(self.images and self.texts)
        self.shifts = [shift_for(space, shift) for space in self.images.values()]
        build = image_network or (lambda shape: encoding.image_network(shape, width, normalized))
        networks: list[Any] = [build(space.image_shape) for space in self.images.values()]
        self.image_size = sum(network.size for network in networks)
        joined = self.vector_size + self.text_size * (not self.conditioned)
        if vector_network is not None and joined:
            networks.append(vector_network(joined))
            joined = width
        for number, network in enumerate(networks):
            self.add_module(str(number), network)
        self.size = self.image_size + joined

    def forward(self, observation: Tree) -> Tensor:
        return self.join(self.split(observation))

    def split(self, observation: Tree) -> Inputs:
        """This half has nothing to train, so several encoders of one spec can share its result."""
        if self.is_plain:
            return Inputs([], self.spec.features(observation), None)
        arrays, embed = self.spec.arrays(observation), self.text_encoder
        texts = [] if embed is None else [embed(arrays[name]) * embed.size**0.5 for name in self.texts]
        images = [space.pixels(arrays[name]) for name, space in self.images.items()]
        return Inputs(images, self.vector(arrays), _joined(texts))

    def vector(self, arrays: dict[str, Tensor]) -> Tensor | None:
        """Return the `vector` of the `Inputs`, from the arrays by their paths."""
        return _joined([space.features(arrays[name]) for name, space in self.vectors.items()])

    def join(self, inputs: Inputs) -> Tensor:
        features = []
        for number, images in enumerate(inputs.images):
            if self.training and self.shifts[number]:  # all frames of a sample move together
                stacked = images.reshape(images.shape[0], -1, *images.shape[-2:])
                images = random_shift(stacked, self.shifts[number]).reshape(images.shape)
            text = [inputs.text.flatten(0, -2)] if self.conditioned and inputs.text is not None else []
            encoded = getattr(self, str(number))(images.flatten(0, -4), *text).float()
            features.append(encoded if images.ndim == 4 else encoded.unflatten(0, images.shape[:-3]))
        rest = (inputs.vector, None if self.conditioned else inputs.text)
        if (vector := _joined([part for part in rest if part is not None])) is not None:
            network = getattr(self, str(len(inputs.images)), None)
            features.append(vector if network is None else network(vector))
        return features[0] if len(features) == 1 else torch.cat(features, -1)


def shift_for(space: Box, shift: int | None) -> int:
    """By default, DrQ-v2's 4 pixels in 84 are kept in proportion. Small grids, whose cells matter, are not shifted."""
    assert space.image_shape is not None
    side = min(space.image_shape[1:])
    return (round(side / 21) if side >= 32 else 0) if shift is None else shift


def _joined(parts: list[Tensor]) -> Tensor | None:
    return torch.cat(parts, -1) if len(parts) > 1 else parts[0] if parts else None


class Standardizing(nn.Module):
    """Standardises the vector of an encoder's `Inputs`, if it has `moments`."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.moments = Moments(size) if size else None

    def forward(self, inputs: Inputs) -> Inputs:
        if self.moments is None or inputs.vector is None:
            return inputs
        return inputs._replace(vector=self.moments.standardize(inputs.vector))


class StandardizedEncoder(ObservationEncoder):
    """The algorithm calls `fit` in its `measure_dataset`. Until then, or without `standardize`, nothing is scaled."""

    def __init__(
        self,
        spec: Spec,
        encoding: Encoding | None = None,
        *,
        standardize: bool = True,
        ignored: Collection[int] = (),
        **options: Any,
    ) -> None:
        super().__init__(spec, encoding, **options)
        self.standardize = standardize and bool(self.vector_size)
        self.scale = Standardizer(self.vector_size, ignored) if self.standardize or ignored else None

    def fit(self, dataset: Any) -> None:
        """Measure an `OfflineDataModule`. Weights from another run keep the scale that they were trained with."""
        if self.standardize and self.scale is not None and not self.scale.is_fitted:
            self.scale.fit(cast(Tensor, self.vector(arrays)) for arrays in dataset.observations(self.vectors))

    def join(self, inputs: Inputs) -> Tensor:
        return super().join(inputs if self.scale is None else inputs._replace(vector=self.scale(inputs.vector)))
