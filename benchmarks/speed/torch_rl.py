"""TorchRL's TD-MPC2, whose defaults are size 5. It gets one batch over and over, so it pays for no sampling."""

from types import SimpleNamespace
from typing import Any

import torch
from hydra.utils import instantiate
from tensordict import TensorDict
from torchrl.modules import TdMpc2Planner
from torchrl.objectives import TdMpc2Loss
from torchrl.trainers.algorithms import TdMpc2OptimizationStepper, configs

from speed.laps import Laps
from speed.tasks import ACTION_SIZE, STATE_SIZE


def networks(device: str) -> list[Any]:
    sizes = {"latent_dim": 512, "action_dim": ACTION_SIZE}
    world = configs.TdMpc2WorldModelConfig(observation_dim=STATE_SIZE, **sizes)
    parts = (world, configs.TdMpc2PolicyPriorConfig(**sizes), configs.TdMpc2QEnsembleConfig(**sizes))
    return [instantiate(part).to(device) for part in parts]


def update(laps: Laps) -> None:
    world, prior, q = networks(laps.device)
    loss = TdMpc2Loss(world, prior, q).to(laps.device)
    weights = [weight for weight in (*world.parameters(), *q.parameters()) if weight.requires_grad]
    optimizers = [torch.optim.Adam(group, 3e-4, fused=True) for group in (weights, prior.parameters())]
    stepper = TdMpc2OptimizationStepper(loss, *optimizers)
    trainer = SimpleNamespace(loss_module=loss, clip_grad_norm=True, clip_norm=20.0)
    states, ends = torch.randn(256, 4, STATE_SIZE), torch.zeros(256, 3, 1, dtype=torch.bool)
    outcome = {"observation": states[:, 1:], "reward": torch.randn(256, 3, 1), "terminated": ends, "done": ends}
    steps = {"observation": states[:, :-1], "action": torch.rand(256, 3, ACTION_SIZE), "next": outcome}
    batch = TensorDict(steps, [256, 3], laps.device)
    laps.repeat(lambda: stepper.step(trainer, batch))


@torch.no_grad()
def plan(laps: Laps) -> None:
    planner = TdMpc2Planner(*(network.eval() for network in networks(laps.device)))
    step = TensorDict({"observation": torch.zeros(STATE_SIZE), "is_init": [True]}, [], laps.device)
    laps.repeat(lambda: planner(step.clone()))
