"""voltrl: reinforcement learning on PyTorch Lightning. `docs/api.md` lists the public API."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from voltrl.system.trust import trusting

if TYPE_CHECKING:
    from voltrl.algorithms.gac import Reward
    from voltrl.core import Algorithm, EnvConfig, Policy

__all__ = ["load_model", "load_policy", "load_reward"]


def load_policy(path: str | os.PathLike[str], *, trust: bool = False, **settings: Any) -> Policy:
    """Load the policy of a checkpoint onto the CPU. Needs no dataset, simulator or Hydra.

    `settings` replace the model's, such as `mpc=False` for TD-MPC2, whose reference's checkpoints load too.
    With `trust`, the checkpoint may name a Python file that you have never run.

    >>> policy = voltrl.load_policy("runs/a/checkpoints/best.ckpt")
    >>> policy.reset()
    >>> action = policy.act(observation)
    """
    from voltrl import loading  # imported here so that `import voltrl` does not wait for torch

    with trusting(trust):
        return loading.load_policy(path, **settings)


def load_model(path: str | os.PathLike[str], *, trust: bool = False) -> Algorithm:
    """Load all the networks of a checkpoint onto the CPU, to look into them."""
    from voltrl import loading

    with trusting(trust):
        return loading.load_model(path)


def load_reward(path: str | os.PathLike[str], env: EnvConfig | str | None = None) -> Reward:
    """Load what GAC has learned, from a run's `reward.pt` or a checkpoint. The reference's files also need their `env`.

    >>> voltrl.load_reward("runs/a/reward.pt").of(observation, action)
    """
    from voltrl.algorithms.gac import reward_file

    return reward_file.load_reward(path, env)
