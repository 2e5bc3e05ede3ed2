"""These networks turn one camera's image into tokens, guided by the instruction, as in RT-1 (Brohan et al., 2023).

Each maps images `[B, C, H, W]`, and any text embedding `[B, E]`, to `[B, size]`: its tokens, one after another.
"""

import torch
from torch import Tensor, nn

from voltrl.encoders import Shape, as_floats, channels_last, convolution

_CHANNELS, _LARGEST_MAP = 32, 12


class FiLM(nn.Module):
    """x ← (1 + γ(e))·x + β(e) for each channel (Perez et al., 2018). It starts as the identity."""

    def __init__(self, text_size: int, channels: int) -> None:
        super().__init__()
        self.linear, self.scale = nn.Linear(text_size, 2 * channels), text_size**-0.25
        nn.init.zeros_(self.linear.weight)
        nn.init.zeros_(self.linear.bias)

    def forward(self, features: Tensor, text: Tensor) -> Tensor:
        gain, bias = self.linear(text * self.scale)[(..., *[None] * (features.ndim - 2))].chunk(2, 1)
        return torch.addcmul(bias, features, 1 + gain)


class FiLMConv(nn.Module):
    """Convolutions with FiLM after each, and then TokenLearner (Ryoo et al., 2021).

    Each token attends to the last map, and holds what it found there and where. That keeps an object's position, which
    plain pooling would lose.
    """

    places: Tensor

    def __init__(self, shape: Shape, text_size: int, tokens: int, width: int) -> None:
        super().__init__()
        patch = 4 if min(shape[1:]) >= 64 else 2 if min(shape[1:]) >= 16 else 1
        layers = [convolution(shape[0], _CHANNELS // 2, patch, patch, 0)]
        sides = [side // patch for side in shape[1:]]
        while len(layers) < 3 or max(sides) > _LARGEST_MAP:
            stride = 2 if max(sides) > _LARGEST_MAP else 1
            layers.append(convolution(layers[-1].out_channels, _CHANNELS, stride=stride))
            sides = [(side + stride - 1) // stride for side in sides]
        self.films = nn.ModuleList(FiLM(text_size, layer.out_channels) for layer in layers if text_size)
        self.convolutions = nn.ModuleList(map(channels_last, layers))
        self.attention, self.size = nn.Linear(_CHANNELS, tokens), tokens * width
        self.content, self.place = nn.Linear(_CHANNELS, width), nn.Linear(2, width, bias=False)
        self.norm = nn.LayerNorm(_CHANNELS)
        rows, columns = (torch.linspace(-1, 1, side) for side in sides)
        self.register_buffer("places", torch.cartesian_prod(rows, columns), persistent=False)

    def forward(self, images: Tensor, text: Tensor | None = None) -> Tensor:
        maps = as_floats(images)
        for number, layer in enumerate(self.convolutions):
            maps = layer(maps)
            maps = (maps if text is None else self.films[number](maps, text)).relu()
        cells = self.norm(maps.permute(0, 2, 3, 1).flatten(1, 2))
        weights = self.attention(cells).mT.softmax(-1)  # [B, tokens, cells]
        return (self.content(weights @ cells) / 4 + self.place(weights @ self.places)).flatten(1)


class LateFiLM(nn.Module):
    """Any other image network gives the tokens as its features, and FiLM is applied to those."""

    def __init__(self, network: nn.Module, size: int, text_size: int) -> None:
        super().__init__()
        self.network, self.size, self.film = network, size, FiLM(text_size, size) if text_size else None

    def forward(self, images: Tensor, text: Tensor | None = None) -> Tensor:
        features = self.network(images)
        return features if self.film is None or text is None else self.film(features, text)
