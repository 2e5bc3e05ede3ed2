"""These networks map images `[B, C, H, W]` to `[B, size]`. The images are floats in [0, 1], or bytes."""

from functools import partial
from itertools import pairwise
from typing import TypeAlias

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from voltrl.errors import require
from voltrl.nn.layers import orthogonal_linear

Shape: TypeAlias = tuple[int, int, int]

_CPU_FRAMES, _KEPT_FRAMES = 64, 512


def convolution(inputs: int, outputs: int, size: int = 3, stride: int = 1, padding: int = 1) -> nn.Conv2d:
    layer = nn.Conv2d(inputs, outputs, size, stride, padding)
    nn.init.xavier_uniform_(layer.weight)
    nn.init.zeros_(layer.bias)  # type: ignore[arg-type]
    return layer


def as_floats(images: Tensor) -> Tensor:
    """Return floats in [0, 1], in the `channels_last` memory format."""
    pixels = torch.stack(images.unbind(1), -1)  # on a CPU, several times faster than `to(memory_format=…)`
    return (pixels if pixels.is_floating_point() else pixels.float().div_(255)).permute(0, 3, 1, 2)


def random_shift(images: Tensor, most: int) -> Tensor:
    """Move each image by up to `most` pixels along each axis. Its edge repeats into the gap (Yarats et al., 2022)."""
    count, _, height, width = images.shape
    offsets = torch.randint(-most, most + 1, (2, count, 1), device=images.device)
    rows, columns = (
        (torch.arange(size, device=images.device) + offset).clamp(0, size - 1)
        for size, offset in zip((height, width), offsets, strict=True)
    )
    each = torch.arange(count, device=images.device)[:, None, None]
    return images[each, :, rows[:, :, None], columns[:, None, :]].movedim(-1, 1)


class ImageNetwork(nn.Module):
    """`convolutions` give so many `features`, as maps or flat, and one linear layer maps those to `size`.

    Args:
        normalized: Ends in LayerNorm and tanh, as off-policy methods need, in place of a ReLU.
    """

    def __init__(self, convolutions: nn.Module, features: int, size: int, normalized: bool) -> None:
        super().__init__()
        self.convolutions, self.size = convolutions, size
        ending = [nn.LayerNorm(size), nn.Tanh()] if normalized else [nn.ReLU(True)]
        self.output = nn.Sequential(nn.Flatten(), orthogonal_linear(features, size), *ending)

    def forward(self, images: Tensor) -> Tensor:
        maps = self.convolutions(as_floats(images))
        return self.output(maps.permute(0, 2, 3, 1) if maps.ndim == 4 else maps)  # flattened as it lies in memory


class SmallConv(ImageNetwork):
    """Three plain convolutions, with 1/35 of IMPALA's arithmetic.

    Images under 32 pixels a side get smaller patches, and grids under 14 keep their size.
    """

    def __init__(self, shape: Shape, size: int, normalized: bool = False) -> None:
        patch = 4 if min(shape[1:]) >= 32 else 2
        plan = [(16, patch, patch, 0), (32, 3, 2, 0), (32, 3, 1, 0)]
        super().__init__(*_stack(shape, plan if min(shape[1:]) >= 14 else [(32, 3, 1, 1)] * 3), size, normalized)


class NatureConv(ImageNetwork):
    """These are the three convolutions of DQN (Mnih et al., 2015), with the orthogonal weights that PPO gives them."""

    def __init__(self, shape: Shape, size: int, normalized: bool = False) -> None:
        _require_side(shape, 36, "The nature network", "model.encoder=conv (in PPO, with model.conv_layers=small)")
        plan = [(32, 8, 4, 0), (64, 4, 2, 0), (64, 3, 1, 0)]
        super().__init__(*_stack(shape, plan, orthogonal=True), size, normalized)


class DrQConv(ImageNetwork):
    """These are the four convolutions of DrQ-v2 (Yarats et al., 2022). They take 30 times `SmallConv`'s arithmetic."""

    def __init__(self, shape: Shape, size: int, normalized: bool = False) -> None:
        _require_side(shape, 15, "model.encoder=drq", "model.encoder=conv")
        super().__init__(*_stack(shape, [(32, 3, 2, 0), *[(32, 3, 1, 0)] * 3], orthogonal=True), size, normalized)


class Residual(nn.Sequential):
    def __init__(self, channels: int) -> None:
        super().__init__(nn.ReLU(), convolution(channels, channels), nn.ReLU(True), convolution(channels, channels))

    def forward(self, input: Tensor) -> Tensor:
        return input + super().forward(input)


class Impala(ImageNetwork):
    """Three stages of a convolution, a max-pool and two residual blocks (Espeholt et al., 2018).

    On a CPU, a batch is split into pieces that fit the cache. The backward pass needs over 1 MB a frame, so for a large
    batch it recomputes each piece's activations instead of storing them.
    """

    def __init__(self, shape: Shape, size: int, normalized: bool = False) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs in pairwise([shape[0], 16, 32, 32]):
            layers += [convolution(inputs, outputs), nn.MaxPool2d(3, 2, 1), Residual(outputs), Residual(outputs)]
        features = 32 * ((shape[1] + 7) // 8) * ((shape[2] + 7) // 8)
        super().__init__(channels_last(nn.Sequential(*layers, nn.ReLU(True))), features, size, normalized)

    def forward(self, images: Tensor) -> Tensor:
        encode = super().forward
        if images.device.type != "cpu" or torch.compiler.is_exporting() or len(images) <= 2 * _CPU_FRAMES:
            return encode(images)
        each = encode if len(images) <= _KEPT_FRAMES else partial(checkpoint, encode, use_reentrant=False)
        return torch.cat([each(piece) for piece in images.split(_CPU_FRAMES)])


def channels_last(network: nn.Module) -> nn.Module:
    return network.to(memory_format=torch.channels_last)


def _stack(shape: Shape, plan: list[tuple[int, int, int, int]], orthogonal: bool = False) -> tuple[nn.Module, int]:
    """Build a convolution and a ReLU for each (channels, kernel, stride, padding). Also count their outputs."""
    (channels, *sides), layers = shape, list[nn.Module]()
    for outputs, kernel, stride, padding in plan:
        layers += [layer := convolution(channels, outputs, kernel, stride, padding), nn.ReLU(True)]
        if orthogonal:
            nn.init.orthogonal_(layer.weight, 2**0.5)
        channels, sides = outputs, [(side + 2 * padding - kernel) // stride + 1 for side in sides]
    return channels_last(nn.Sequential(*layers)), channels * sides[0] * sides[1]


def _require_side(shape: Shape, least: int, setting: str, instead: str) -> None:
    require(
        min(shape[1:]) >= least,
        f"{setting} needs images of at least {least}×{least} pixels, and these have {shape[1]}×{shape[2]}. "
        f"Raise env.image_size, or set {instead}.",
    )
