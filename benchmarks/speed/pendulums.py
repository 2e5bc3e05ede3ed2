"""A batch of pendulums that is written in torch, with the interface of an Isaac Lab task and Pendulum-v1's dynamics."""

import math
from typing import Any

import gymnasium
import torch
from gymnasium.vector.utils import batch_space
from torch import Tensor

EPISODE_LENGTH, MAX_SPEED, MAX_TORQUE, GRAVITY, TIME_STEP = 200, 8.0, 2.0, 10.0, 0.05
Observation = dict[str, Tensor]


class Pendulums(gymnasium.vector.VectorEnv):
    """The whole state is in tensors. A copy whose episode has ended starts a new one within the same step."""

    is_vector_env = True
    metadata = {"autoreset_mode": gymnasium.vector.AutoresetMode.SAME_STEP, "is_pure_torch": True}  # noqa: RUF012
    single_observation_space = gymnasium.spaces.Dict(policy=gymnasium.spaces.Box(-math.inf, math.inf, (3,)))
    single_action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs: int = 64, device: str = "cpu") -> None:
        self.num_envs, self.device, self.max_episode_length = num_envs, device, EPISODE_LENGTH
        self.observation_space = batch_space(self.single_observation_space, num_envs)
        self.action_space = batch_space(self.single_action_space, num_envs)
        self.angle = torch.zeros(num_envs, device=device)
        self.speed = torch.zeros(num_envs, device=device)
        self.episode_length_buf = torch.zeros(num_envs, dtype=torch.long, device=device)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Observation, dict[str, Any]]:
        if seed is not None:
            torch.manual_seed(seed)  # as Isaac Lab does
        self._restart(torch.ones(self.num_envs, dtype=torch.bool, device=self.device))
        return self.observe(), {}

    def step(self, actions: Tensor) -> tuple[Observation, Tensor, Tensor, Tensor, dict[str, Any]]:
        torque = MAX_TORQUE * actions[:, 0].clamp(-1, 1)
        tilt = (self.angle + math.pi).remainder(2 * math.pi) - math.pi
        cost = tilt.square() + 0.1 * self.speed.square() + 0.001 * torque.square()
        acceleration = 1.5 * GRAVITY * self.angle.sin() + 3 * torque
        self.speed = (self.speed + TIME_STEP * acceleration).clamp(-MAX_SPEED, MAX_SPEED)
        self.angle = self.angle + TIME_STEP * self.speed
        self.episode_length_buf = self.episode_length_buf + 1
        truncated = self.episode_length_buf >= self.max_episode_length
        extras = {"time_outs": truncated, "final_obs": self.observe()}
        self._restart(truncated)
        return self.observe(), -cost, torch.zeros_like(truncated), truncated, extras

    def observe(self) -> Observation:
        return {"policy": torch.stack([self.angle.cos(), self.angle.sin(), self.speed], 1)}

    def _restart(self, ended: Tensor) -> None:
        angle, speed = 2 * torch.rand(2, self.num_envs, device=self.device) - 1
        self.angle = torch.where(ended, math.pi * angle, self.angle)
        self.speed = torch.where(ended, speed, self.speed)
        self.episode_length_buf = torch.where(ended, 0, self.episode_length_buf)


gymnasium.register("Pendulums-v0", vector_entry_point=Pendulums)
