"""Format 1 had other image and text encoders, its Dreamer predicted no masks, and it accepted any termination."""

from typing import Any

import torch


def upgrade(checkpoint: dict[str, Any]) -> None:
    header, weights = checkpoint["voltrl"], checkpoint.get("state_dict", {})
    upgrade_encoders(header.get("networks") or {}, weights, header["policy"])
    is_gac = any(isinstance(state, dict) and {"starts", "ranks"} <= state.keys() for state in checkpoint.values())
    match checkpoint:
        case {"run": {"config": {"data": dict(data)}}} if is_gac:
            data["allow_terminations"] = True
        case {"run": {"config": {"data": {"her": True} as data}}}:
            data["her_keeps_ends"] = True
    match header["spec"]:
        case {"observation": {"spaces": {"action_mask": {"type": "Mask", "size": options}}}}:
            if any(name.startswith("model.rssm.") for name in weights):
                _add_mask_head(weights, checkpoint.get("optimizer_states", []), options)


def upgrade_encoders(networks: dict[str, Any], *state_dicts: dict[str, torch.Tensor]) -> None:
    """Every sentence model was averaged, and batch normalisation used its statistics even if it had seen no batch."""
    for description in networks.values():
        description["pooling"] = {"modes": ["mean"], "layers": []}
    for weights in state_dicts:
        for name in weights:
            if "convolutions.network." in name and name.endswith(".num_batches_tracked"):
                weights[name] = weights[name].clamp(min=1)


def _add_mask_head(weights: dict[str, torch.Tensor], optimizers: list[dict[str, Any]], options: int) -> None:
    """The head starts from the continuation's hidden layer, and allows every action. Dreamer builds it first."""
    prefix = "model.continuation."
    head = {name.removeprefix(prefix): weights[name].clone() for name in weights if name.startswith(prefix)}
    *_, weight, bias = head
    head |= {weight: torch.zeros(options, head[weight].shape[1]), bias: torch.full([options], 3.0)}
    weights |= {f"model.mask.{name}": tensor for name, tensor in head.items()}
    for optimizer in optimizers[:1]:
        count = sum(len(group["params"]) for group in optimizer["param_groups"])
        optimizer["param_groups"][0]["params"][:0] = range(count, count + len(head))
