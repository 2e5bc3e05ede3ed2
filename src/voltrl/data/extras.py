"""A policy may return more than its action. `Extras` decides which of those outputs become columns of a buffer."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from tensordict import TensorDict
from torch import Tensor

from voltrl.core import Policy
from voltrl.core.record import as_stored
from voltrl.system.console import say_once
from voltrl.system.tree import Tree, map_tree

_INPUTS = ("observation", "is_init", "task")  # a policy may hand back its input, with the action in it


class Extras:
    """An output is stored if it has a row for each environment, keeps its shape, and its name is not `reserved`."""

    def __init__(self, reserved: Collection[str]) -> None:
        self._shapes: dict[tuple[str, ...], tuple[int, ...]] = {}
        self._reserved = set(reserved)
        self._skipped: set[tuple[str, ...]] = {("action",), *((name,) for name in _INPUTS if name in reserved)}

    def of(self, output: Mapping[str, Any], count: int, parents: tuple[str, ...] = ()) -> dict[str, Tree]:
        """Return the columns of an output for `count` environments."""
        columns: dict[str, Tree] = {}
        for name, part in output.items():
            if (path := (*parents, name)) in self._skipped:
                continue
            if not parents and name in self._reserved:
                self._skip(path, "the buffer has a column of that name")
            elif isinstance(part, Tensor):
                shape = part.shape
                if shape and shape[0] == count and shape[1:] == self._shapes.setdefault(path, shape[1:]):
                    columns[name] = as_stored(part)
                else:
                    self._skip(path, "it does not have a row of one fixed shape for each environment")
            elif isinstance(part, TensorDict | dict) and (inner := self.of(part, count, path)):
                columns[name] = inner
        return columns

    def example(self, policy: Policy, count: int) -> dict[str, Tree]:
        """Return one row of the columns that the policy gives for `count` blank observations, with no action masked."""
        spec = policy.spec
        observation, task = spec.blank_observations(count), np.zeros(count, np.int64) if spec.tasks else None
        if (mask := spec.action_mask(observation)) is not None:
            mask[:] = True
        output, _ = policy.act_batch(
            observation, np.ones(count, bool), policy.initial_state(count), explore=True, task=task
        )
        return map_tree(lambda column: column[:1], self.of(output, count))

    def _skip(self, path: tuple[str, ...], reason: str) -> None:
        self._skipped.add(path)
        say_once(f"Warning: the policy's output {'/'.join(path)} is not stored, because {reason}.")
