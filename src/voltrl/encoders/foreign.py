"""These image networks come from outside voltrl: from timm, or from the user."""

import math
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from voltrl.checkpoint.networks import stored_networks
from voltrl.encoders.convolutions import Shape
from voltrl.errors import UserError, did_you_mean, require
from voltrl.system.extras import install_extra
from voltrl.system.imports import load_class

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_GROUP_CHANNELS = 16
_CONTRACT = "It must take (channels, height, width), and map floats [B, C, H, W] in [0, 1] to [B, features]."


class Foreign(nn.Module):
    """Runs a `network` that gives `[B, features]`.

    Batch normalisation keeps the statistics that it came with. They would otherwise differ between acting and training,
    and between ranks. A layer that came with none normalises each image by groups of channels instead. A frozen network
    also has no dropout.
    """

    has_dropout = True

    def __init__(self, network: nn.Module, shape: Shape, name: str) -> None:
        super().__init__()
        self.network = network
        for layer in network.modules():
            if isinstance(layer, _BATCH_NORMS) and layer.track_running_stats:
                _choose_norm(layer)
                layer.register_load_state_dict_post_hook(_choose_norm)
                layer.register_forward_pre_hook(_normalize_groups)
        self.eval()
        with torch.no_grad():
            try:
                output: Any = self(torch.zeros(2, *shape))
            except (RuntimeError, AssertionError, ValueError) as error:
                raise UserError(f"model.encoder={name} fails on images {list(shape)}: {error}\n{_CONTRACT}") from None
        given = list(output.shape) if isinstance(output, Tensor) else f"a {type(output).__name__}"
        require(
            isinstance(output, Tensor) and output.ndim == 2 and len(output) == 2,
            f"model.encoder={name} gave {given} for 2 images.\n{_CONTRACT}",
        )
        self.features = output.shape[1]
        self.train()

    def forward(self, images: Tensor) -> Tensor:
        return self.network(images.contiguous())

    def train(self, mode: bool = True) -> Self:
        super().train(mode and self.has_dropout and any(weight.requires_grad for weight in self.parameters()))
        for module in self.modules():
            if isinstance(module, _BATCH_NORMS):
                module.eval()
        return self


def _choose_norm(layer: Any, *_: Any) -> None:
    """Ported weights may have statistics and no count of batches."""
    has_statistics = layer.num_batches_tracked > 0 or layer.running_mean.any() or (layer.running_var != 1).any()
    layer.by_groups = not has_statistics


def _normalize_groups(layer: Any, inputs: tuple[Tensor]) -> Tensor | None:
    """With its first statistics, the layer only scales and shifts. With this before it, it is a GroupNorm."""
    groups = math.gcd(layer.num_features, max(1, layer.num_features // _GROUP_CHANNELS))
    return F.group_norm(inputs[0], groups) if layer.by_groups else None


class Timm(nn.Module):
    """A timm model without its classifier. Images get its colour statistics, and its size if it takes no other."""

    mean: Tensor
    std: Tensor

    def __init__(self, model: Any, channels: int) -> None:
        super().__init__()
        self.model, config = model, model.pretrained_cfg
        self.sides = tuple(config["input_size"][1:]) if config.get("fixed_input_size") else None
        for name in ("mean", "std"):
            values = torch.tensor(config[name])
            values = values.repeat(channels // len(values)) if channels % len(values) == 0 else values.mean()
            self.register_buffer(name, values.view(-1, 1, 1), persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        if self.sides is not None and images.shape[-2:] != self.sides:
            images = F.interpolate(images, self.sides, mode="bilinear")
        return self.model((images - self.mean) / self.std)


def timm_network(setting: str, shape: Shape, pretrained: bool) -> Foreign:
    name = setting.removeprefix("timm/")
    try:
        import timm
    except ImportError as error:
        raise UserError(
            f"model.encoder={setting} needs timm: {error}\nTo install it, run: {install_extra('timm')}"
        ) from None
    # timm also takes the names of folders and repositories, which a checkpoint must not be able to choose.
    require(
        ":" not in name and timm.is_model(name),
        f"timm has no model {name}.{did_you_mean(name, timm.list_models())} Try model.encoder=timm/resnet18.",
    )
    download = pretrained and stored_networks.get() is None
    try:
        model = timm.create_model(name, pretrained=download, num_classes=0, in_chans=shape[0])
    except Exception as error:  # the hub's client fails in many ways
        raise UserError(
            f"Cannot load timm's {name}: {str(error).strip().splitlines()[0]}\n"
            "Check the name and the network, or set model.encoder_pretrained=false to start from random weights."
        ) from None
    return Foreign(Timm(model, shape[0]), shape, setting)


def own_network(name: str, shape: Shape) -> Foreign:
    kind = load_class(name, nn.Module, "Check model.encoder.")
    try:
        return Foreign(kind(shape), shape, name)
    except TypeError as error:
        raise UserError(f"Cannot use model.encoder={name}: {error}\n{_CONTRACT}") from None
