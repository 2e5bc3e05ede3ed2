"""A sentence model says in its `modules.json` how its tokens become one vector, in sentence-transformers' format."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn


def _weighted_mean(tokens: Tensor) -> Tensor:
    positions = torch.arange(1.0, len(tokens) + 1)
    return positions @ tokens / positions.sum()


_MODES: dict[str, tuple[str, Callable[[Tensor], Tensor]]] = {
    "cls": ("pooling_mode_cls_token", lambda tokens: tokens[0]),
    "max": ("pooling_mode_max_tokens", lambda tokens: tokens.amax(0)),
    "mean": ("pooling_mode_mean_tokens", lambda tokens: tokens.mean(0)),
    "mean_sqrt_len_tokens": ("pooling_mode_mean_sqrt_len_tokens", lambda tokens: tokens.sum(0) / len(tokens) ** 0.5),
    "weightedmean": ("pooling_mode_weightedmean_tokens", _weighted_mean),
    "lasttoken": ("pooling_mode_lasttoken", lambda tokens: tokens[-1]),
}
"""Older configs have a flag for each mode, and join the modes' vectors in this order."""
_ACTIVATIONS = {"Tanh": nn.Tanh, "Identity": nn.Identity}


class Pooling(nn.Module):
    """Maps one text's tokens `[T, width]` to `[size]`. It joins the vectors of the `modes`, and applies the layers."""

    def __init__(self, width: int, modes: list[str], layers: list[dict[str, Any]]) -> None:
        super().__init__()
        if unknown := {*modes, *(layer["activation"] for layer in layers)} - {*_MODES, *_ACTIVATIONS}:
            raise ValueError(f"it pools with {', '.join(sorted(unknown))}, which voltrl lacks.")
        self.modes, self.size, self.layers = modes, width * len(modes), nn.Sequential()
        for layer in layers:
            self.layers.extend(
                [nn.Linear(self.size, layer["size"], layer["bias"]), _ACTIVATIONS[layer["activation"]]()]
            )
            self.size = layer["size"]

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layers(torch.cat([_MODES[mode][1](tokens) for mode in self.modes]))


def declared_pooling(name: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the arguments and the weights of a model's `Pooling`. A model that declares none is averaged."""
    modes, layers, weights = ["mean"], list[dict[str, Any]](), {}
    for module in _json(name, "modules.json") if _file(name, "modules.json") else []:
        kind, folder = module["type"].rpartition(".")[2], module["path"]
        if kind in ("Transformer", "Normalize"):  # every embedding is scaled to length 1
            continue
        config = _json(name, f"{folder}/config.json") if kind in ("Pooling", "Dense") else {}
        if kind == "Pooling":
            named = config.get("pooling_mode") or [mode for mode, (flag, _) in _MODES.items() if config.get(flag)]
            modes = [named] if isinstance(named, str) else named or modes
        elif kind == "Dense" and not config.get("use_residual"):
            for key, tensor in _weights(name, folder).items():
                weights[f"layers.{2 * len(layers)}.{key.removeprefix('linear.')}"] = tensor
            activation = config["activation_function"].rpartition(".")[2]
            layers.append({"size": config["out_features"], "bias": config["bias"], "activation": activation})
        else:
            raise ValueError(f"it has a {kind} module of a kind that voltrl lacks.")
    return {"modes": modes, "layers": layers}, weights


def _weights(name: str, folder: str) -> dict[str, Tensor]:
    from safetensors.torch import load_file

    if path := _file(name, f"{folder}/model.safetensors"):
        return load_file(path)
    return torch.load(_needed(name, f"{folder}/pytorch_model.bin"), map_location="cpu", weights_only=True)


def _json(name: str, file: str) -> Any:
    return json.loads(_needed(name, file).read_bytes())


def _needed(name: str, file: str) -> Path:
    if (path := _file(name, file)) is None:
        raise FileNotFoundError(f"it has no {file}.")
    return path


def _file(name: str, file: str) -> Path | None:
    """Return None only if the model is known to lack the file. Without a network, the Hub's cache may not know."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    try:
        return Path(hf_hub_download(name, file))
    except errors.RemoteEntryNotFoundError:
        return None
    except errors.LocalEntryNotFoundError as error:  # a mirror's plain 404 arrives as the cause of this
        is_missing = isinstance(error.__cause__, errors.HfHubHTTPError) and error.__cause__.response.status_code == 404
        if is_missing or try_to_load_from_cache(name, file) is not None:
            return None
        raise
