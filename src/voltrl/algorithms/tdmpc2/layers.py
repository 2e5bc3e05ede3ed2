"""TD-MPC2's building blocks."""

import itertools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voltrl.core import Box
from voltrl.encoders import random_shift
from voltrl.nn import Float32Linear

_INITIAL_STD = 0.02
_SHIFT = 3

SIMNORM_GROUP = 8


class SimNorm(nn.Module):
    """A softmax within each consecutive group of features."""

    def __init__(self, group: int = SIMNORM_GROUP) -> None:
        super().__init__()
        self.group = group

    def forward(self, x: Tensor) -> Tensor:
        groups = x.unflatten(-1, (-1, self.group)).mT  # a CPU's softmax is five times as slow along a short last axis
        return groups.softmax(-2, dtype=torch.float32).mT.flatten(-2)


class _Mish(torch.autograd.Function):
    """x·tanh(softplus x) from one sigmoid: with s = σ(−x), the tanh is 2/(1 + s²) − 1."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        s = x.neg().sigmoid_()
        gate = torch.addcmul(x.new_tensor(0.5), s, s, value=0.5).reciprocal_().sub_(1)
        context.save_for_backward(x, s, gate)
        return x * gate

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: Tensor) -> Tensor:
        x, s, gate = context.saved_tensors
        slope = torch.addcmul(x.new_tensor(1.0), gate, gate, value=-1).mul_(torch.addcmul(x, x, s, value=-1))
        return slope.add_(gate).mul_(gradient)


@torch.overrides.wrap_torch_function(lambda x: (x,))  # so that it is seen as one activation
def mish(x: Tensor) -> Tensor:
    """On a CPU, torch's own takes longer than the matrix product before it."""
    return _Mish.apply(x) if x.is_cpu and x.dtype == torch.float32 and not torch.compiler.is_compiling() else F.mish(x)


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        nn.init.normal_(self.weight, std=_INITIAL_STD)
        nn.init.zeros_(self.bias)


class Output(Linear, Float32Linear):
    """In bf16, a value's logits would be too coarse for the planner to rank sequences by."""


class NormedLinear(Linear):
    """Linear, LayerNorm, then Mish or SimNorm."""

    def __init__(self, inputs: int, outputs: int, *, simnorm: bool = False) -> None:
        super().__init__(inputs, outputs)
        self.ln = nn.LayerNorm(outputs)
        self.activation = SimNorm() if simnorm else mish

    def forward(self, input: Tensor) -> Tensor:
        return self.activation(self.ln(super().forward(input)))


def with_shared_input(network: Any, shared: Tensor, own: Tensor) -> Tensor:
    """A network of [shared, own], where `shared` is `[B, 1, ·]` and `own` `[B, N, ·]`. An `mlp` reads `shared` once."""
    if type(network) is not nn.Sequential or type(first := network[0]) is not NormedLinear:
        return network(torch.cat([shared.expand(-1, own.shape[1], -1), own], -1))
    for_shared, for_own = first.weight.split([shared.shape[-1], own.shape[-1]], 1)
    hidden = first.activation(first.ln(F.linear(shared, for_shared, first.bias) + F.linear(own, for_own)))
    for layer in itertools.islice(network, 1, None):
        hidden = layer(hidden)
    return hidden


def mlp(inputs: int, hidden: list[int], outputs: int, *, simnorm: bool = False) -> nn.Sequential:
    """It ends in a plain linear layer, or with `simnorm` in a latent state."""
    layers = [NormedLinear(*pair) for pair in itertools.pairwise([inputs, *hidden])]
    last = NormedLinear(hidden[-1], outputs, simnorm=True) if simnorm else Output(hidden[-1], outputs)
    return nn.Sequential(*layers, last)


class Ensemble(nn.Module):
    """Independent MLPs with two hidden layers, stacked so that any of them run in one batched product.

    Dropout is in the first layer only. The output weights start at zero.
    """

    def __init__(self, count: int, inputs: int, width: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.count, self.dropout = count, dropout
        shapes = [(width, inputs), (width, width), (outputs, width)]
        self.weight = nn.ParameterList(torch.randn(count, *shape) * _INITIAL_STD for shape in shapes)
        self.bias = nn.ParameterList(torch.zeros(count, shape[0]) for shape in shapes)
        self.ln_weight = nn.ParameterList(torch.ones(count, width) for _ in range(2))
        self.ln_bias = nn.ParameterList(torch.zeros(count, width) for _ in range(2))
        nn.init.zeros_(self.weight[-1])

    def forward(self, x: Tensor, members: Tensor | None = None) -> Tensor:
        """`[..., inputs]` to `[members, ..., outputs]`. By default all members run."""
        chosen = slice(None) if members is None else members
        hidden = x.reshape(1, -1, x.shape[-1]).expand(self.count if members is None else len(members), -1, -1)

        def linear(layer: int, inputs: Tensor) -> Tensor:
            return torch.baddbmm(self.bias[layer][chosen, None], inputs, self.weight[layer][chosen].mT)

        for layer, dropout in enumerate((self.dropout, 0.0)):
            hidden = F.dropout(linear(layer, hidden), dropout, self.training)
            normed = F.layer_norm(hidden, hidden.shape[-1:])
            hidden = mish(self.ln_bias[layer][chosen, None].addcmul(normed, self.ln_weight[layer][chosen, None]))
        with torch.autocast(x.device.type, enabled=False):  # as in `Output`
            return linear(2, hidden.float()).unflatten(1, x.shape[:-1])

    def pair(self) -> Tensor | None:
        """Two distinct members, at random."""
        return None if self.count == 2 else torch.randperm(self.count, device=self.weight[0].device)[:2]


class PixelEncoder(nn.Module):
    """A random shift, also when acting, then four convolutions and SimNorm.

    64×64 images give 512 features. For any other latent size, one more layer maps to it.
    """

    SMALLEST_SIDE = 39

    def __init__(self, space: Box, latent_size: int, shift: int | None) -> None:
        super().__init__()
        assert space.image_shape is not None
        self.space, self.shift = space, _SHIFT if shift is None else shift
        channels, height, width = space.image_shape
        layers: list[nn.Module] = []
        for kernel, stride in ((7, 2), (5, 2), (3, 2), (3, 1)):
            layers += [nn.Conv2d(channels, 32, kernel, stride), nn.ReLU()]
            channels, height, width = 32, (height - kernel) // stride + 1, (width - kernel) // stride + 1
        self.convolutions = nn.Sequential(*layers[:-1], nn.Flatten())
        features = channels * height * width
        self.head = SimNorm() if features == latent_size else NormedLinear(features, latent_size, simnorm=True)

    def forward(self, observation: Tensor) -> Tensor:
        pixels = self.space.pixels(observation)
        images = random_shift(pixels.flatten(0, -4), self.shift)
        images = images if images.is_floating_point() else images / 255
        return self.head(self.convolutions(images - 0.5)).unflatten(0, pixels.shape[:-3])
