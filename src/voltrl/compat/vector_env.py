"""`VectorEnv` is the released interface to a batch of environments. It takes NumPy arrays and indices."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from voltrl import evaluation
from voltrl.core import EnvConfig, Policy
from voltrl.envs import BatchedEnv, make_envs, protocol
from voltrl.system.console import say_once
from voltrl.system.tree import Tree, map_tree


class Outcome(NamedTuple):
    observation: Tree
    reward: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray


class VectorEnv:
    """Programs that use this expect no action mask in an observation, so it has one only with `action_masks=True`."""

    def __init__(self, env: EnvConfig | str, count: int = 1, *, render: bool = False) -> None:
        batch = make_envs(env, count, render=render, is_training=True)
        if batch.spec.has_mask and batch.config.action_masks is None:
            say_once(f"VectorEnv ignores the action masks of {batch.config.id}, unless it gets action_masks=True.")
            batch.close()
            batch = make_envs(replace(batch.config, action_masks=False), count, **batch.made_with)
        self.batch = batch
        self.config, self.spec, self.repeatable = batch.config, batch.spec, batch.can_resume
        self.max_episode_steps = batch.spec.episode_length
        self.success, self.steps_cut = np.full(count, np.nan), np.zeros(count, np.int64)

    def __len__(self) -> int:
        return len(self.batch)

    def reset(self, indices: np.ndarray, seeds: Sequence[int], tasks: Sequence[int] | None = None) -> Tree:
        mask, order = self._mask_and_order(indices)
        chosen = None if tasks is None else [tasks[row] for row in order]
        return _as_asked(self.batch.reset(mask, [seeds[row] for row in order], chosen), order)

    def step(self, indices: np.ndarray, actions: np.ndarray) -> Outcome:
        mask, order = self._mask_and_order(indices)
        *outcome, success, skipped = self.batch.step(torch.tensor(np.asarray(actions)[order]), mask)
        self.success[indices] = np.nan if success is None else _as_asked(success, order)
        self.steps_cut[indices] = 0 if skipped is None else _as_asked(skipped, order)
        return Outcome(*(_as_asked(part, order) for part in outcome))

    def draw(self, index: int, size: int) -> np.ndarray:
        return self.batch.draw(index, size)

    def frames_per_second(self, index: int) -> float:
        return self.batch.frames_per_second(index)

    def close(self) -> None:
        self.batch.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _mask_and_order(self, indices: np.ndarray) -> tuple[torch.Tensor, np.ndarray]:
        """Indices may come in any order, and the rows of a batch are in ascending order."""
        chosen = np.arange(len(self))[indices]
        return protocol.mask_of(chosen, len(self)), chosen.argsort()


class _AsBatch(BatchedEnv):
    """This adapts in the other direction, so that an evaluation calls the methods of a user's subclass."""

    def __init__(self, envs: VectorEnv) -> None:
        self._envs, self.config, self.spec = envs, envs.config, envs.spec
        self.normalizers = envs.batch.normalizers if hasattr(envs, "batch") else []
        self.made_with = envs.batch.made_with if hasattr(envs, "batch") else {}

    def __len__(self) -> int:
        return len(self._envs)

    def reset(self, mask: torch.Tensor, seeds: Sequence[int], tasks: Sequence[int] | None = None) -> Tree:
        return map_tree(torch.as_tensor, self._envs.reset(np.flatnonzero(mask), seeds, *[tasks] * (tasks is not None)))

    def step(self, actions: torch.Tensor, mask: torch.Tensor | None = None) -> protocol.Outcome:
        indices = np.arange(len(self)) if mask is None else np.flatnonzero(mask)
        parts = (*self._envs.step(indices, actions.numpy()), self._envs.success[indices])
        return protocol.Outcome(*(map_tree(torch.as_tensor, part) for part in parts))

    def use_statistics(self, statistics: dict[str, Any], *, frozen: bool) -> None:
        self._envs.batch.use_statistics(statistics, frozen=frozen)

    def close(self) -> None:
        self._envs.close()


def evaluate(policy: Policy, envs: Any, *arguments: Any, **options: Any) -> Any:
    batch = envs if isinstance(envs, BatchedEnv) else _AsBatch(envs)
    if batch is envs or batch.spec.has_mask or not policy.spec.has_mask:
        return evaluation.evaluate(policy, batch, *arguments, **options)
    with make_envs(replace(batch.config, action_masks=True), len(batch), **batch.made_with) as masked:
        return evaluation.evaluate(policy, masked, *arguments, **options)


def _as_asked(rows: Tree, order: np.ndarray) -> Tree:
    return map_tree(lambda tensor: tensor.numpy()[order.argsort()], rows)
