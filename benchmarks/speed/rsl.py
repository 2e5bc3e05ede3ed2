"""rsl_rl's sides, on our pendulums and with fused Adam. Without a log folder, it keeps no statistics of episodes."""

from typing import Any

import torch
from rsl_rl.env import VecEnv
from rsl_rl.runners import OffPolicyRunner, OnPolicyRunner
from tensordict import TensorDict
from torch import Tensor

from speed.laps import Laps
from speed.pendulums import Pendulums


class Task(VecEnv):
    def __init__(self, copies: int, device: str) -> None:
        self.pendulums = Pendulums(copies, device)
        self.pendulums.reset(seed=0)
        self.num_envs, self.num_actions, self.device, self.cfg = copies, 1, device, {}

    def get_observations(self) -> TensorDict:
        return TensorDict(self.pendulums.observe(), [self.num_envs])

    def step(self, actions: Tensor) -> tuple[TensorDict, Tensor, Tensor, dict[str, Any]]:
        observation, reward, terminated, truncated, extras = self.pendulums.step(actions)
        return TensorDict(observation, [self.num_envs]), reward, terminated | truncated, extras


def learn(laps: Laps, kind: type, copies: int, **config: Any) -> None:
    """A tick is an iteration, which collects and then updates."""
    torch.distributions.Distribution.set_default_validate_args(False)
    groups = {"actor": ["policy"], "critic": ["policy"]}
    runner = kind(Task(copies, laps.device), {**config, "obs_groups": groups}, device=laps.device)
    for optimizer in vars(runner.alg).values():
        if isinstance(optimizer, torch.optim.Adam):
            optimizer.param_groups[0]["fused"] = True
    runner.iteration_callbacks.append(lambda *_: laps.tick())
    runner.learn(10**9)


def ppo(laps: Laps, copies: int, length: int, epochs: int, minibatches: int) -> None:
    network = {"class_name": "MLPModel", "hidden_dims": [64, 64], "activation": "tanh"}
    actor = {**network, "distribution_cfg": {"class_name": "GaussianDistribution"}}
    algorithm = {"class_name": "PPO", "num_learning_epochs": epochs, "num_mini_batches": minibatches}
    algorithm |= {"learning_rate": 3e-4, "schedule": "fixed"}
    learn(laps, OnPolicyRunner, copies, num_steps_per_env=length, algorithm=algorithm, actor=actor, critic=network)


def sac(laps: Laps, copies: int, updates: int, batch_size: int) -> None:
    """Its defaults are FlashSAC's. These settings make it the plain SAC that ours is."""
    network = {"hidden_dims": [256, 256], "activation": "relu"}
    actor = {**network, "class_name": "MLPModel", "distribution_cfg": {"class_name": "SquashedGaussianDistribution"}}
    algorithm = {
        "class_name": "SAC",
        "num_updates": updates,
        "batch_size": batch_size,
        "num_warmup_transitions": 4 * copies,
        "replay_buffer_capacity": 1_000_000,
        "num_return_steps": 1,
        "actor_update_interval": 1,
        "critic_loss_type": "mse",
        "reward_normalization": False,
        "exploration_type": "gaussian",
    }
    critic = {**network, "class_name": "QMLPModel"}
    learn(laps, OffPolicyRunner, copies, num_steps_per_env=1, algorithm=algorithm, actor=actor, critic=critic)
