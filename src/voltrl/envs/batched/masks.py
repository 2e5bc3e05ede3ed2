"""This file reads the action masks of a batched simulator, which gives those of all copies at once."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from voltrl.core.record import on_host
from voltrl.core.spec import MASK
from voltrl.envs.mask_values import mask_of_each
from voltrl.envs.masks import Masks, joined, mask_method
from voltrl.system.tree import Tree, leaves


def batch_method(env: Any) -> Callable[[], Any] | None:
    """Return the `action_masks` method of a vector environment, or else one that asks each of its copies."""
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    if (method := mask_method(env)) is not None or not isinstance(
        base := env.unwrapped, SyncVectorEnv | AsyncVectorEnv
    ):
        return method
    return (lambda: list(base.call("action_masks"))) if all(base.call("has_wrapper_attr", "action_masks")) else None


def given_by_batch(
    masks: Masks, count: int, observation: Any, info: Mapping[str, Any], method: Callable[[], Any] | None = None
) -> list[Any]:
    """Return each copy's mask as the simulator gives it. By Gymnasium's convention, `_NAME` says who has a `NAME`."""
    each = mask_of_each(masks.given(observation, info, method), count)
    if masks.source != "info" or (is_given := info.get(f"_{MASK}")) is None:
        return each
    return [mask if has_one else None for mask, has_one in zip(each, is_given, strict=True)]


def with_flags(observation: Tree, flags: np.ndarray) -> Tree:
    """Join the masks to a batch of tensors, on their device."""
    return joined(observation, torch.from_numpy(flags).to(next(leaves(observation))[1].device))


def flags_of(observation: dict[str, Tensor]) -> np.ndarray:
    return on_host(observation[MASK]).numpy()
