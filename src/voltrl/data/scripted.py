"""These scripted controllers play the tasks of mt3 and pendulum2, whose data then needs no download or training."""

from collections.abc import Callable

import torch
from tensordict import TensorDict
from torch import Tensor

from voltrl.core.policy import Policy

_MOST_NOISE = 1.5
_NOISE_MEMORY = 0.5
_UNSTEERED_SHARES = {"dmc/point_mass-easy": 0.35}


def _swing_up_cartpole(observation: Tensor) -> Tensor:
    """Pump the pole's energy towards the upright position's. Near the top, balance it with a linear controller."""
    position, cosine, sine, speed, spin = observation[:, :5].unbind(1)
    energy = 0.034 * spin.square() + cosine - 1
    pump = (2 * energy * spin * cosine).clamp(-1, 1) + 0.3 * (spin.abs() < 0.05) - 0.35 * position - 0.2 * speed
    hold = 4.5 * sine.atan2(cosine) + 1.1 * spin + 0.3 * position + 0.45 * speed
    return torch.where(cosine > 0.85, hold, pump)[:, None]


def _centre_point_mass(observation: Tensor) -> Tensor:
    return -25 * observation[:, :2] - 5 * observation[:, 2:4]


def _spin_pendulum(observation: Tensor) -> Tensor:
    return torch.where(observation[:, 2:3] < 0, -1.0, 1.0)


def _swing_up_pendulum(observation: Tensor) -> Tensor:
    """Pump the energy to a little above the upright position's, against the friction. Near the top, hold it."""
    cosine, sine, spin = observation[:, :3].unbind(1)
    energy = 0.1255 * spin.square() + 4.905 * (cosine - 1)
    pump = 4 * (0.05 - energy) * torch.where(spin < 0, -1.0, 1.0) + 0.1 * spin
    return torch.where(cosine > 0.97, -12 * sine - 2 * spin, pump)[:, None]


_CONTROLLERS: dict[str, Callable[[Tensor], Tensor]] = {
    "dmc/cartpole-swingup": _swing_up_cartpole,
    "dmc/point_mass-easy": _centre_point_mass,
    "dmc/pendulum-spin": _spin_pendulum,
    "dmc/pendulum-swingup": _swing_up_pendulum,
}


class ScriptedPolicy(Policy):
    """Exploration adds slowly changing noise. Its strength is drawn anew for each episode.

    Some point-mass episodes use only noise. Otherwise no episode would reach the walls, and a planner would be drawn
    there.
    """

    def initial_state(self, count: int) -> TensorDict:
        strength, noise = _MOST_NOISE * torch.rand(count, 1), torch.randn(count, self.spec.action.size)
        return TensorDict(strength=strength, noise=noise, batch_size=[count])

    def forward(self, step: TensorDict, state: TensorDict, *, explore: bool) -> tuple[TensorDict, TensorDict]:
        action = torch.zeros(len(step), self.spec.action.size)
        for number in step["task"].unique().tolist():
            own, task = step["task"] == number, self.spec.tasks[number]
            action[own, : task.spec.action.size] = _CONTROLLERS[task.name](step["observation"][own]).clamp(-1, 1)
        noise = _NOISE_MEMORY * state["noise"] + (1 - _NOISE_MEMORY**2) ** 0.5 * torch.randn_like(action)
        if explore:
            shares = torch.tensor([_UNSTEERED_SHARES.get(task.name, 0.0) for task in self.spec.tasks])
            is_steered = state["strength"] <= _MOST_NOISE * (1 - shares[step["task"], None])  # the noisiest are not
            action = (is_steered * action + state["strength"] * noise).clamp(-1, 1)
        return TensorDict(action=action, batch_size=step.batch_size), state.clone(False).set("noise", noise)
