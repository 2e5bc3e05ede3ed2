"""SBX's sides, on the CPU and with no logging. Its networks and its defaults are those of Stable-Baselines3."""

import os

from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from speed.cores import keep_to_cores
from speed.laps import Laps
from speed.sb3 import Ticker

keep_to_cores(int(os.environ["OMP_NUM_THREADS"]))  # XLA ignores that variable, and starts a thread for each core

from sbx import PPO, SAC  # noqa: E402


def sac(laps: Laps) -> None:
    SAC("MlpPolicy", "Hopper-v4", learning_starts=1000).learn(10**9, Ticker(laps), log_interval=None)


def ppo_cartpole(laps: Laps) -> None:
    PPO("MlpPolicy", "CartPole-v1").learn(10**9, Ticker(laps), log_interval=None)


def ppo_hopper(laps: Laps) -> None:
    envs = VecNormalize(make_vec_env("Hopper-v4", 16))
    PPO("MlpPolicy", envs, n_steps=128, batch_size=128).learn(10**9, Ticker(laps), log_interval=None)
