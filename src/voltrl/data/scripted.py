"""Scripted controllers for the three tasks of mt3, so that its data can be made with no download and no training."""

from collections.abc import Callable

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.core.policy import Policy

_MOST_NOISE = 1.5
_NOISE_MEMORY = 0.5
_UNSTEERED_SHARE = 0.35


def _balance_cartpole(observation: Tensor) -> Tensor:
    """Hold the pole up with a linear law. Once it has fallen, pump its energy back to that of standing upright."""
    position, cosine, sine, speed, spin = observation[:, :5].unbind(1)
    energy = 0.034 * spin.square() + cosine - 1
    pump = (2 * energy * spin * cosine).clamp(-1, 1) + 0.3 * (spin.abs() < 0.05) - 0.35 * position - 0.2 * speed
    hold = 4.5 * sine.atan2(cosine) + 1.1 * spin + 0.3 * position + 0.45 * speed
    return torch.where(cosine > 0.85, hold, pump)[:, None]


def _centre_point_mass(observation: Tensor) -> Tensor:
    return -25 * observation[:, :2] - 5 * observation[:, 2:4]


def _spin_pendulum(observation: Tensor) -> Tensor:
    return torch.where(observation[:, 2:3] < 0, -1.0, 1.0)


_CONTROLLERS: dict[str, Callable[[Tensor], Tensor]] = {
    "dmc/cartpole-balance": _balance_cartpole,
    "dmc/point_mass-easy": _centre_point_mass,
    "dmc/pendulum-spin": _spin_pendulum,
}


class ScriptedPolicy(Policy):
    """Exploring adds slowly changing noise, of a strength drawn for each episode, and some episodes are noise alone.

    Those reach the states that the controllers avoid. Without them, a planner is drawn to where its model has no data.
    """

    def initial_state(self, count: int) -> TensorDict:
        is_steered = torch.rand(count, 1) >= _UNSTEERED_SHARE
        strength = _MOST_NOISE * torch.where(is_steered, torch.rand(count, 1), 1)
        noise = torch.randn(count, self.spec.action.size)
        return TensorDict(is_steered=is_steered, strength=strength, noise=noise, batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        action = torch.zeros(len(step), self.spec.action.size)
        for number in step["task"].unique().tolist():
            own, task = step["task"] == number, self.spec.tasks[number]
            action[own, : task.spec.action.size] = _CONTROLLERS[task.name](step["observation"][own]).clamp(-1, 1)
        noise = _NOISE_MEMORY * state["noise"] + (1 - _NOISE_MEMORY**2) ** 0.5 * torch.randn_like(action)
        if explore:
            action = (state["is_steered"] * action + state["strength"] * noise).clamp(-1, 1)
        return TensorDict(action=action, batch_size=step.batch_size), state.clone(False).set("noise", noise)
