"""An `Encoding` holds the user's choice of networks for images and text, and builds them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

from torch import nn

from voltrl.core import Spec
from voltrl.encoders.convolutions import DrQConv, ImageNetwork, Impala, NatureConv, Shape, SmallConv
from voltrl.encoders.foreign import own_network, timm_network
from voltrl.encoders.text import Sentences, TextEncoder, Words
from voltrl.errors import did_you_mean, require

Network = TypeVar("Network", bound=nn.Module)

SENTENCE_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

_BUILT_IN: dict[str, Callable[[Shape, int, bool], ImageNetwork]] = {
    "auto": SmallConv,
    "conv": SmallConv,
    "impala": Impala,
    "drq": DrQConv,
    "nature": NatureConv,
}


@dataclass(frozen=True)
class Encoding:
    """`EncoderAlgorithm` describes these settings."""

    encoder: str = "auto"
    encoder_pretrained: bool | None = None
    encoder_frozen: bool = False
    encoder_lr: float | None = None
    text_encoder: str = SENTENCE_MODEL

    def __post_init__(self) -> None:
        names = [*_BUILT_IN, "mlp"]
        require(
            self.encoder in names or self.is_foreign,
            f"model.encoder is {', '.join(names)}, timm/NAME or my_module:MyEncoder, not {self.encoder}."
            f"{did_you_mean(self.encoder, names)}",
        )
        require(
            not (self.encoder_frozen and self.encoder_lr),
            "model.encoder_lr has no use with model.encoder_frozen=true. Give only one of them.",
        )
        require(
            not self.encoder_pretrained or self.is_timm,
            f"Only timm's encoders have pretrained weights, and model.encoder is {self.encoder}. Try timm/resnet18.",
        )

    @property
    def is_timm(self) -> bool:
        return self.encoder.startswith("timm/")

    @property
    def is_foreign(self) -> bool:
        return self.is_timm or ":" in self.encoder

    @cached_property
    def text(self) -> TextEncoder:
        """All encoders of one model share this."""
        return Words() if self.text_encoder == "words" else Sentences(self.text_encoder)

    def image_network(self, shape: Shape, size: int, normalized: bool = False) -> ImageNetwork:
        if self.is_timm:
            foreign = timm_network(self.encoder, shape, self.encoder_pretrained is not False)
        elif self.is_foreign:
            foreign = own_network(self.encoder, shape)
        else:
            return self.adopt(_BUILT_IN[self.encoder](shape, size, normalized))
        return self.adopt(ImageNetwork(foreign, foreign.features, size, normalized))

    def adopt(self, network: Network) -> Network:
        """Apply `encoder_frozen` and `encoder_lr` to an image network: to its `convolutions`, or else to all of it."""
        backbone = getattr(network, "convolutions", network)
        vars(backbone)["is_backbone"] = True
        if self.encoder_frozen:
            backbone.requires_grad_(False).train()
        return network

    def networks(self, spec: Spec) -> dict[str, Any]:
        """Return what a file must store, beside the weights, to build these encoders again without a download."""
        description = self.text.description if spec.has_text else None
        return {} if description is None else {self.text_encoder: description}

    def describe(self, auto: str = "conv") -> str:
        """Name the image network. `auto` is the algorithm's own choice."""
        details = [auto if self.encoder == "auto" else self.encoder]
        details += ["pretrained" if self.encoder_pretrained is not False else "from random weights"] * self.is_timm
        details += ["frozen"] * self.encoder_frozen + ([f"lr {self.encoder_lr:g}"] if self.encoder_lr else [])
        return ", ".join(details)
