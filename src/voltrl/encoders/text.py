"""These frozen encoders turn each text into a vector of length 1."""

import re
import zlib
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from voltrl.checkpoint.networks import stored_networks
from voltrl.core.record import to_device
from voltrl.core.spaces import Text
from voltrl.encoders.pooling import Pooling, declared_pooling
from voltrl.errors import UserError, require
from voltrl.system.extras import install_extra
from voltrl.system.tree import leaves

_KEPT_TEXTS = 100_000
_MOST_TOKENS = 256
_WITHOUT = "model.text_encoder=words needs no download, but knows nothing of a word's meaning."


class TextEncoder(nn.Module):
    """Maps UTF-8 bytes `[..., length]` to `[..., size]`. Each distinct text is embedded once, on the CPU.

    Floats count as embedded already. A compiled step and an exported policy get those, as a graph cannot read text.
    """

    size: int
    description: dict[str, Any] | None = None
    """A checkpoint keeps this, to build the encoder again."""

    def __init__(self) -> None:
        super().__init__()
        self._embedded: dict[str, Tensor] = {}

    def embed_text(self, text: str) -> Tensor:
        raise NotImplementedError

    def take_pooling(self, pooling: dict[str, Any]) -> None:
        """Pool the tokens as in the checkpoint whose weights are about to be loaded."""

    def forward(self, texts: Tensor) -> Tensor:
        if texts.is_floating_point():
            return texts
        distinct, rows = np.unique(Text().decode(texts.cpu().numpy()).ravel(), return_inverse=True)
        if len(self._embedded) > _KEPT_TEXTS:
            self._embedded.clear()
        self._embedded |= {text: self.embed_text(text) for text in distinct.tolist() if text not in self._embedded}
        table = torch.stack([self._embedded[text] for text in distinct.tolist()])
        return to_device(table[torch.from_numpy(rows)], texts.device).view(*texts.shape[:-1], self.size)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """Target networks share it, because it never changes."""
        return self


class Words(TextEncoder):
    """Adds up a fixed random vector for each word, and for each pair of neighbouring words."""

    size = 128

    def embed_text(self, text: str) -> Tensor:
        words = re.findall(r"\w+", text.casefold())
        total = np.zeros(self.size)
        for term in (*words, *map(" ".join, pairwise(words))):
            # NumPy promises never to change this generator's numbers.
            total += np.random.RandomState(zlib.crc32(term.encode())).standard_normal(self.size)
        return nn.functional.normalize(torch.from_numpy(total).float(), dim=0)


class Sentences(TextEncoder):
    """Pools a pretrained transformer's outputs over the tokens, as Sentence-BERT does (Reimers and Gurevych, 2019).

    The transformer is no submodule, so it stays on the CPU and out of every optimiser. Its weights are in the state
    dict all the same.

    Args:
        name: A model of the Hugging Face Hub, or a folder that holds one.
    """

    def __init__(self, name: str) -> None:
        super().__init__()
        try:
            import tokenizers
            import transformers
        except ImportError:
            raise UserError(
                f"Text needs the transformers package. To install it, run: {install_extra('text')}\nOr {_WITHOUT}"
            ) from None
        transformers.logging.disable_progress_bar()
        options = {"trust_remote_code": False, "attn_implementation": "eager", "dtype": torch.float32}
        stored = stored_networks.get()
        require(stored is None or name in stored, f"This checkpoint does not hold model.text_encoder={name}.")
        self.description = None if stored is None else stored[name]
        try:
            with torch.random.fork_rng(devices=[]):
                if self.description is None:
                    model = transformers.AutoModelForTextEncoding.from_pretrained(name, **options)
                    tokenizer: Any = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
                    pooling, weights = declared_pooling(name)
                    self.description = {
                        "config": _of_a_text_model(model.config.to_dict()),
                        "tokenizer": tokenizer.backend_tokenizer.to_str(),
                        "pooling": pooling,
                    }
                    model.pooling = Pooling(model.config.hidden_size, **pooling)
                    model.pooling.load_state_dict(weights)
                else:
                    config = transformers.AutoConfig.for_model(**_of_a_text_model(self.description["config"]))
                    model = transformers.AutoModelForTextEncoding.from_config(config, **options)
                    model.pooling = Pooling(config.hidden_size, **self.description["pooling"])
            self._tokenizer = tokenizers.Tokenizer.from_str(self.description["tokenizer"])
        except Exception as error:  # the hub's client fails in many ways
            raise UserError(
                f"Cannot load model.text_encoder={name}: {(str(error).strip() or repr(error)).splitlines()[0]}\n"
                f"Check the name and the network, or give a folder. Or {_WITHOUT}"
            ) from None
        self._tokenizer.no_padding()
        self._tokenizer.enable_truncation(_MOST_TOKENS)
        vars(self)["_model"] = model.eval().requires_grad_(False)
        self.size = model.pooling.size
        self.register_state_dict_post_hook(Sentences._save_weights)
        self.register_load_state_dict_pre_hook(Sentences._load_weights)

    def embed_text(self, text: str) -> Tensor:
        with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            model, tokens = vars(self)["_model"], torch.tensor([self._tokenizer.encode(text).ids])
            return nn.functional.normalize(model.pooling(model(input_ids=tokens)[0][0]), dim=0)

    def take_pooling(self, pooling: dict[str, Any]) -> None:
        if self.description is not None and pooling != self.description["pooling"]:
            model, self.description = vars(self)["_model"], {**self.description, "pooling": pooling}
            model.pooling = Pooling(model.config.hidden_size, **pooling)

    def _save_weights(self, state_dict: dict[str, Tensor], prefix: str, _: Any) -> None:
        state_dict.update(vars(self)["_model"].state_dict(prefix=prefix))

    def _load_weights(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        own = {key.removeprefix(prefix): state_dict.pop(key) for key in list(state_dict) if key.startswith(prefix)}
        missing, unexpected = vars(self)["_model"].load_state_dict(own, strict=False)
        others[2].extend(prefix + key for key in missing)
        others[3].extend(prefix + key for key in unexpected)
        self._embedded.clear()


def _of_a_text_model(config: dict[str, Any]) -> dict[str, Any]:
    """Return the public settings. Other kinds of model, and nested ones, may fetch whatever a checkpoint names."""
    from transformers.models.auto.modeling_auto import MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES

    is_nested = any(key.endswith("/model_type") for key, _ in leaves(config))
    if is_nested or config["model_type"] not in MODEL_FOR_TEXT_ENCODING_MAPPING_NAMES:
        raise ValueError(f"a {config['model_type']} model is no plain text encoder.")
    return {key: value for key, value in config.items() if not key.startswith("_")}
