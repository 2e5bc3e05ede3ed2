"""These networks encode and decode images `[N, C, H, W]` in [0, 1]. Small images use fewer than the four stages."""

import math
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voltrl.algorithms.dreamer.layers import BLOCKS, BlockLinear, ChannelNormAct, glorot, normed_layer, truncated

Shape = tuple[int, int, int]


def stages_for(shape: Shape) -> int:
    """Return how many stages halve the image: four from 64 pixels up, three from 32, and two from 16."""
    return min(4, min(shape[1:]).bit_length() - 3)


class StridedEncoder(nn.Module):
    """V1's encoder uses unpadded convolutions with a stride of 2. Each has twice the channels of the one before."""

    def __init__(self, shape: Shape, depth: int) -> None:
        super().__init__()
        channels, sides = [shape[0], *(depth * 2**stage for stage in range(stages_for(shape)))], shape[1:]
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise(channels):
            self.layers.extend([glorot(nn.Conv2d(inputs, outputs, 4, 2)), nn.ReLU()])
            sides = (sides[0] // 2 - 1, sides[1] // 2 - 1)
        self.size = channels[-1] * math.prod(sides)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(_channels_last(images - 0.5)).flatten(1)


class TransposedDecoder(nn.Module):
    """V1's decoder applies unpadded transposed convolutions to a 1×1 map.

    The kernels after the first are 5 or 6 wide, whichever gives the exact size.
    """

    def __init__(self, feature_size: int, shape: Shape, depth: int) -> None:
        super().__init__()
        channels, sides, layers = shape[0], shape[1:], list[nn.Module]()
        for stage in range(stages_for(shape) - 1):  # from the image backwards
            kernel = (6 - sides[0] % 2, 6 - sides[1] % 2)
            layers[:0] = [nn.ReLU(), glorot(nn.ConvTranspose2d(depth * 2**stage, channels, kernel, 2))]
            channels, sides = depth * 2**stage, ((sides[0] - kernel[0]) // 2 + 1, (sides[1] - kernel[1]) // 2 + 1)
        self.dense = glorot(nn.Linear(feature_size, 32 * depth))
        self.first = glorot(nn.ConvTranspose2d(32 * depth, channels, sides, 2))
        self.layers = nn.Sequential(*layers)

    def forward(self, features: Tensor) -> Tensor:
        weight = self.first.weight  # on a 1×1 map, the convolution is a matrix product, and is faster as one
        first = (self.dense(features) @ weight.flatten(1)).unflatten(1, weight.shape[1:])
        return self.layers(_channels_last(first + self.first.get_parameter("bias")[:, None, None])).float() + 0.5


class PooledEncoder(nn.Module):
    """V3's encoder uses 5×5 convolutions, each followed by max-pooling."""

    def __init__(self, shape: Shape, depth: int) -> None:
        super().__init__()
        channels, sides = _pyramid(shape, depth)
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise(channels):
            convolution = truncated(nn.Conv2d(inputs, outputs, 5, padding=2))
            self.layers.extend([convolution, nn.MaxPool2d(2), ChannelNormAct(outputs)])
        self.size = channels[-1] * math.prod(sides)

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(_channels_last(images - 0.5)).movedim(1, -1).flatten(1)


class UpsamplingDecoder(nn.Module):
    """V3's decoder adds a small map from h to one from z, and then upsamples and convolves in turn."""

    def __init__(self, state_size: int, latent_size: int, width: int, shape: Shape, depth: int) -> None:
        super().__init__()
        channels, self.sides = _pyramid(shape, depth)
        channels[-1] += -channels[-1] % BLOCKS  # each block of h gives an equal share of the first map
        size, self.sizes = channels[-1] * math.prod(self.sides), [state_size, latent_size]
        self.from_h = BlockLinear(state_size, size)
        self.from_z = nn.Sequential(normed_layer(latent_size, 2 * width), truncated(nn.Linear(2 * width, size)))
        self.layers = nn.Sequential()
        for inputs, outputs in pairwise(reversed(channels)):
            self.layers.extend([ChannelNormAct(inputs), truncated(EnlargingConv(inputs, outputs))])

    def forward(self, features: Tensor) -> Tensor:
        h, z = features.split(self.sizes, -1)
        from_h = self.from_h(h.unflatten(1, (BLOCKS, -1))).reshape(len(h), -1, *self.sides)
        return self.layers(_channels_last(from_h + self.from_z(z).view_as(from_h))).float().sigmoid()


class EnlargingConv(nn.Conv2d):
    """Computes nearest-neighbour ×2 upsampling followed by a 5×5 convolution, in 9/25 of the work.

    Taps that fall on copies of one pixel are added up. That leaves a 3×3 kernel for each pixel of a 2×2 block.
    """

    folding: Tensor

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, 5)
        source = (torch.arange(2)[:, None] + torch.arange(5)) // 2
        taps = F.one_hot(source, 3).float()  # [place in the block, tap, pixel of the small image]
        self.register_buffer("folding", torch.einsum("pia,qjb->ijpqab", taps, taps).reshape(25, 36), persistent=False)

    def forward(self, input: Tensor) -> Tensor:
        kernels = (self.weight.flatten(2) @ self.folding).unflatten(2, (4, 3, 3)).transpose(1, 2).flatten(0, 1)
        bias = self.get_parameter("bias")[:, None].expand(-1, 4).flatten()
        return F.pixel_shuffle(F.conv2d(input, kernels, bias, padding=1), 2)


def _pyramid(shape: Shape, depth: int) -> tuple[list[int], tuple[int, int]]:
    """Return V3's channel counts, from the image to the smallest map, and the sides of that map."""
    stages = stages_for(shape)
    return [shape[0], *(depth * factor for factor in (2, 3, 4, 4)[:stages])], (shape[1] >> stages, shape[2] >> stages)


def _channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last)
