"""An `EncoderAlgorithm` is an algorithm that has the settings of an `ObservationEncoder`."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor

from voltrl.checkpoint.format import Checkpoint
from voltrl.core import Algorithm, Spec, reading
from voltrl.encoders.encoding import SENTENCE_MODEL, Encoding
from voltrl.limits import Positive
from voltrl.system.console import say

NO_IMAGE = "no part of the observation is read as an image"


class EncoderAlgorithm(Algorithm):
    """A subclass builds `ObservationEncoder(self.spec, self.encoding)`, and gives `self.groups` to its optimisers.

    Args:
        encoder: The network for images: `auto` for the method's own, `conv`, `impala`, `drq`, `nature`,
            `timm/NAME` or `my_module:MyEncoder`. With `mlp`, images are flattened.
        encoder_pretrained: Whether a timm model starts from its published weights. By default it does.
        encoder_frozen: The image network does not train. A linear layer after it still does.
        encoder_lr: The image network's learning rate, if not that of the other weights.
        text_encoder: A sentence model of the Hugging Face Hub, a folder that holds one, or `words`. It is frozen.
        read_as: Replaces the guess of what an array is, with `vector`, `category`, `image`, `image_chw` or
            `image_hwc`. For an observation with several parts, it is a dict, such as `{"grid": "image"}`.
    """

    own_encoder = "conv"
    """This names what `encoder=auto` builds."""

    def __init__(
        self,
        spec: Spec,
        *,
        encoder: str = "auto",
        encoder_pretrained: bool | None = None,
        encoder_frozen: bool = False,
        encoder_lr: Positive | None = None,
        text_encoder: str = SENTENCE_MODEL,
        read_as: str | dict[str | int, str] | None = None,
    ) -> None:
        as_read = reading.read_as(spec, read_as)  # type: ignore[arg-type]
        super().__init__(reading.flattened(as_read) if encoder == "mlp" else as_read)
        self.encoding = Encoding(encoder, encoder_pretrained, encoder_frozen, encoder_lr, text_encoder)

    def groups(self, weights: Iterable[Tensor], **options: Any) -> list[dict[str, Any]]:
        """Return an optimiser's groups for these weights, with `encoder_lr` applied. Frozen ones may thaw later."""
        trained = list(weights)
        backbones = [each for each in self.modules() if self.encoding.encoder_lr and hasattr(each, "is_backbone")]
        apart = {id(weight) for backbone in backbones for weight in backbone.parameters()}
        groups = [
            {"params": [weight for weight in trained if id(weight) not in apart], **options},
            {"params": [weight for weight in trained if id(weight) in apart], "lr": self.encoding.encoder_lr},
        ]
        return [group for group in groups if group["params"]]

    def take_spaces_from(self, header: Mapping[str, Any]) -> None:
        super().take_spaces_from(header)
        if stored := (header.get("networks") or {}).get(self.encoding.text_encoder):
            self.encoding.text.take_pooling(stored["pooling"])

    def graph_inputs(self, batch: Any) -> Any:
        """A graph cannot read text, so it is given the embeddings."""
        if self.spec.has_text:
            texts = [name for name, space in self.spec.parts.items() if space.kind == "text"]
            endings = tuple(f"/observation/{name}".rstrip("/") for name in texts)
            for key in list(batch.keys(True, True)):
                if "/".join(["", *([key] if isinstance(key, str) else key)]).endswith(endings):
                    batch.set(key, self.encoding.text(batch[key]))
        return batch

    def describe_observation(self) -> dict[str, str]:
        networks = {"image": self.encoding.describe(self.own_encoder), "text": f"{self.encoding.text_encoder}, frozen"}
        networks["mask"] = "the choice of actions"
        lines = {
            name: f"{line} → {networks.get(self.spec.parts[name].kind, 'linear layers')}"
            for name, line in super().describe_observation().items()
        }
        ignored = self.hparams.get("ignored_inputs")
        return lines | ({"ignored": f"positions {list(ignored)} of the vector"} if ignored else {})

    def unused_settings(self) -> dict[str, str]:
        """Return the settings that were given and have no effect, each with the reason."""
        encoding, kinds = self.encoding, {space.kind for space in self.spec.parts.values()}
        unused = {}
        if "text" not in kinds and encoding.text_encoder not in (SENTENCE_MODEL, "words"):
            unused["text_encoder"] = "no part of the observation is text"
        if "image" not in kinds:
            names = ["encoder"] * (encoding.encoder not in ("auto", "conv", "mlp"))
            names += [name for name in ("encoder_frozen", "encoder_lr", "random_shift") if self.hparams.get(name)]
            unused |= dict.fromkeys(names, NO_IMAGE)
        return unused

    def on_fit_start(self) -> None:
        for name, reason in self.unused_settings().items():
            say(f"Warning: model.{name} has no effect, because {reason}.")

    def on_save_checkpoint(self, checkpoint: Checkpoint) -> None:
        super().on_save_checkpoint(checkpoint)
        if networks := self.encoding.networks(self.spec):
            checkpoint["voltrl"]["networks"] = networks


class ActorCriticAlgorithm(EncoderAlgorithm):
    """Its actor reads `actor_spec`, and its critic `critic_spec`. It also takes the arguments of `EncoderAlgorithm`.

    Args:
        actor_keys: The parts of a dict observation that the actor reads, and so all that the trained policy needs.
            None is all of them but a simulator's privileged group, `critic` or `privileged_state`.
        critic_keys: The parts that the critic reads. None is all of them.
    """

    def __init__(
        self, spec: Spec, *, actor_keys: list[str] | None = None, critic_keys: list[str] | None = None, **encoding: Any
    ) -> None:
        super().__init__(spec, **encoding)
        self.actor_spec, self.critic_spec = reading.actor_and_critic(self.spec, actor_keys, critic_keys)
        self.is_asymmetric = self.actor_spec != self.critic_spec

    def describe_observation(self) -> dict[str, str]:
        lines = super().describe_observation()
        if self.actor_spec == self.critic_spec == self.spec:
            return lines
        readers = {"the actor": self.actor_spec.parts, "the critic": self.critic_spec.parts}
        for name, line in lines.items():
            who = " and ".join(reader for reader, parts in readers.items() if name in parts)
            lines[name] = f"{line}, for {who}" if who else "no network reads it"
        return lines
