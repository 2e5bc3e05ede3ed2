"""voltrl: reinforcement learning on PyTorch Lightning. `docs/architecture.md` lists the public API."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from voltrl.core.policy import Policy

__all__ = ["load_policy"]


def load_policy(path: str | os.PathLike[str], **settings: Any) -> Policy:
    """Load the policy of a checkpoint onto the CPU. Needs no dataset, simulator or Hydra.

    `settings` replace the model's, such as `mpc=False` for TD-MPC2, whose reference's checkpoints load too.

    >>> policy = voltrl.load_policy("runs/a/checkpoints/best.ckpt")
    >>> policy.reset()
    >>> action = policy.act(observation)
    """
    from voltrl.core import loading  # imported here so that `import voltrl` does not wait for torch

    return loading.load_policy(path, **settings)
