"""The on-policy methods add the value's stiffness to its statistics."""

from typing import Annotated, Any

import numpy as np
import torch
from tensordict import TensorDict

from voltrl import callbacks
from voltrl.algorithms.ppo.module import PolicyGradient
from voltrl.core import check_arguments, derive_seed, distributed
from voltrl.data import RolloutDataModule
from voltrl.errors import require
from voltrl.limits import AtLeast


class ValueStatistics(callbacks.ValueStatistics):
    """
    Args:
        stiffness_states: Also measures stiffness, on this many states of the latest rollout on each rank.
    """

    only_observes = True

    def __init__(self, stiffness_states: Annotated[int, AtLeast(2)] | None = None) -> None:
        check_arguments(self)
        self.stiffness_states = stiffness_states

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        has_rollouts = isinstance(trainer.datamodule, RolloutDataModule)
        require(
            has_rollouts or not self.stiffness_states, "stiffness_states needs the rollouts of an on-policy method."
        )

    def measure(self, trainer: Any, model: Any) -> dict[str, float]:
        statistics, data = super().measure(trainer, model), trainer.datamodule
        if self.stiffness_states is not None:
            generator = np.random.default_rng(derive_seed(data.seed, "stiffness", distributed.rank()))
            steps = data.sample(self.stiffness_states, generator).to(model.device)
            statistics["stiffness"] = float(np.mean(distributed.gather(stiffness(model, steps))))
        return statistics


@torch.enable_grad()
def stiffness(model: PolicyGradient, steps: TensorDict) -> float:
    """Return the mean cosine between the gradients of ½(V − R)² at pairs of states. Low values suggest memorising."""
    parameters, total, squares = (
        [p for p in model.parameters() if p.requires_grad],
        torch.zeros((), device=model.device),
        0.0,
    )
    for step in steps.split(1):
        memory = [step["memory"]] if model.network.memory_size else []
        loss = (model.value(step["observation"], *memory) - step["target"]).square().sum() / 2
        gradients = torch.autograd.grad(loss, parameters, allow_unused=True)
        direction = torch.nn.functional.normalize(torch.cat([g.flatten() for g in gradients if g is not None]), dim=0)
        total, squares = total + direction, squares + direction.square().sum().item()
    return (total.square().sum().item() - squares) / max(1, len(steps) * (len(steps) - 1))
