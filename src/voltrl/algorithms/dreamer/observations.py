"""The encoder turns observations into embeddings, and the decoder turns states back into observations.

Both keep any leading axes.
"""

from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voltrl.algorithms.dreamer.images import Shape
from voltrl.algorithms.dreamer.parts import Parts
from voltrl.core import Box, Spec, Tree
from voltrl.encoders import Encoding, ObservationEncoder


class Inputs:
    """Prepares an observation. Its images are stacked as channels, and its other arrays are joined into one vector.

    Attributes:
        images: The shape of each image. All are brought to the largest height and width among them.
        vectors: The size of each other array. A text counts as its embedding.
        discrete: The number of classes of each element, for the arrays of categories.
        padded_shape: The networks are built for the stacked images at this size, which may have a margin.
    """

    def __init__(self, spec: Spec, parts: Parts, encoding: Encoding) -> None:
        self.spec, self._parts = spec, parts
        shapes = {name: space.image_shape for name, space in spec.parts.items() if space.image_shape}
        height, width = (max((shape[axis] for shape in shapes.values()), default=0) for axis in (1, 2))
        self.images: dict[str, Shape] = {name: (shape[0], height, width) for name, shape in shapes.items()}
        self.text_encoder = encoding.text if spec.has_text else None
        self.vectors = {
            name: encoding.text.size if space.kind == "text" else space.feature_size
            for name, space in spec.parts.items()
            if space.kind not in ("image", "mask")
        }
        self.discrete = {name: _classes(space) for name, space in spec.parts.items() if space.kind == "category"}
        self.sides, self.vector_size = (height, width), sum(self.vectors.values())
        channels = sum(shape[0] for shape in shapes.values())
        self.padded_shape = parts.padded((channels, height, width)) if shapes else None

    def __call__(self, observation: Tree) -> dict[str, Tensor]:
        """Return each array in the form that is encoded and reconstructed.

        Images have their channels first and lie in [0, 1]. Discrete values are one-hot. The rest is flat and squashed.
        """
        arrays = self.spec.arrays(observation)
        vectors = {name: self._vector(name, arrays[name]) for name in self.vectors}
        return {**vectors, **{name: self._image(name, arrays[name]) for name in self.images}}

    def shown(self, arrays: dict[str, Tensor]) -> dict[str, Tensor]:
        """Join the prepared arrays into one `image` and one `vector` for display. The vector is unsquashed."""
        plain = {name: self._parts.unsquash(arrays[name]) for name in self.vectors if name not in self.discrete}
        kinds: dict[str, Any] = {"image": (self.images, -3), "vector": (self.vectors, -1)}
        return {kind: _join(arrays | plain, names, axis) for kind, (names, axis) in kinds.items() if names}

    def _vector(self, name: str, values: Tensor) -> Tensor:
        space: Any = self.spec.parts[name]
        if self.text_encoder is not None and space.kind == "text":
            return self._parts.squash(self.text_encoder(values) * self.text_encoder.size**0.5)
        return space.features(values) if name in self.discrete else self._parts.squash(space.features(values))

    def _image(self, name: str, values: Tensor) -> Tensor:
        images = cast(Any, self.spec.parts[name]).pixels(values)
        images = images if images.is_floating_point() else images / 255
        if images.shape[-2:] == self.sides:
            return images
        return F.interpolate(images.flatten(0, -4), self.sides, mode="bilinear").unflatten(0, images.shape[:-3])


class Encoder(nn.Module):
    """With `encoder=auto`, the version's own network takes the stacked images. Any other takes each camera apart."""

    def __init__(self, inputs: Inputs, parts: Parts, encoding: Encoding) -> None:
        super().__init__()
        self.inputs, self.text_encoder = inputs, inputs.text_encoder
        self.vector = parts.vector_encoder(inputs.vector_size) if inputs.vectors else None
        self.image: Any = None
        if inputs.padded_shape and encoding.encoder == "auto":
            self.image = encoding.adopt(parts.image_encoder(inputs.padded_shape))
        elif inputs.padded_shape:
            cameras = {name: Box(shape, read_as="image", channels_last=False) for name, shape in inputs.images.items()}
            self.image = ObservationEncoder(
                Spec(cameras, inputs.spec.action), encoding, width=parts.width, normalized=True
            )
        self.size = parts.width * bool(inputs.vectors) + cast(int, getattr(self.image, "size", 0))

    def forward(self, arrays: dict[str, Tensor]) -> Tensor:
        """Embed the `arrays` that `Inputs` prepared."""
        embeddings, inputs = [], self.inputs
        if self.vector is not None:
            embeddings.append(self.vector(_join(arrays, inputs.vectors, -1)))
        if isinstance(self.image, ObservationEncoder):
            embeddings.append(self.image(arrays))
        elif inputs.padded_shape is not None:
            images = _join(arrays, inputs.images, -3)
            if inputs.padded_shape[1:] != inputs.sides:
                below, right = (full - side for full, side in zip(inputs.padded_shape[1:], inputs.sides, strict=True))
                images = F.pad(images, (0, right, 0, below), value=0.5)
            embeddings.append(self.image(images.flatten(0, -4)).unflatten(0, images.shape[:-3]))
        return torch.cat(embeddings, -1)


class Decoder(nn.Module):
    def __init__(self, inputs: Inputs, parts: Parts) -> None:
        super().__init__()
        self.inputs, self.error_weight = inputs, parts.error_weight
        self.vector = parts.vector_decoder(inputs.vector_size) if inputs.vectors else None
        self.image = parts.image_decoder(inputs.padded_shape) if inputs.padded_shape else None

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """Reconstruct the arrays that `Inputs` prepares. For a discrete array, return logits."""
        inputs = self.inputs
        outputs: list[Tensor] = []
        if self.vector is not None:
            outputs += self.vector(features).split(list(inputs.vectors.values()), -1)
        if self.image is not None:
            images = self.image(features.flatten(0, -2)).unflatten(0, features.shape[:-1])
            images = images[..., : inputs.sides[0], : inputs.sides[1]]
            outputs += images.split([shape[0] for shape in inputs.images.values()], -3)
        return dict(zip([*inputs.vectors, *inputs.images], outputs, strict=True))

    def means(self, features: Tensor) -> dict[str, Tensor]:
        classes = self.inputs.discrete
        return {
            name: _log_probs(x, classes[name]).exp() if name in classes else x for name, x in self(features).items()
        }

    def loss(self, features: Tensor, arrays: dict[str, Tensor]) -> Tensor:
        """Average over states, but sum over pixels and values, because a mean over those would let the KL dominate."""
        losses = [
            -(arrays[name] * _log_probs(output, self.inputs.discrete[name])).sum()
            if name in self.inputs.discrete
            else self.error_weight * F.mse_loss(output, arrays[name], reduction="sum")
            for name, output in self(features).items()
        ]
        return torch.stack(losses).sum() / features.shape[:-1].numel()


def _join(arrays: dict[str, Tensor], names: dict[str, Any], axis: int) -> Tensor:
    chosen = [arrays[name] for name in names]
    return chosen[0] if len(chosen) == 1 else torch.cat(chosen, axis)


def _classes(space: Any) -> tuple[int, ...]:
    return space.choices or (space.feature_size // space.size,) * space.size


def _log_probs(logits: Tensor, classes: tuple[int, ...]) -> Tensor:
    if len(set(classes)) == 1:
        return logits.unflatten(-1, (len(classes), -1)).log_softmax(-1).flatten(-2)
    return torch.cat([part.log_softmax(-1) for part in logits.split(list(classes), -1)], -1)
