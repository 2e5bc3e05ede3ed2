"""Stable-Baselines3's side of the `sweep` row: python -m speed.sb3_sweep SEEDS STEPS JOBS

Each of the `JOBS` processes imports the libraries once. A seed is evaluated as often as ours and on as many episodes,
and it saves its best and its last model.
"""

import statistics
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import torch
from stable_baselines3 import PPO
from stable_baselines3.common.callbacks import EvalCallback
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

from voltrl.cli.run.allocator import keep_freed_memory

from speed.sb3 import FUSED

EPISODES, EVALUATE_EVERY = 10, 20 * 2048  # as in experiment=ppo_hopper


def train(seed: int, steps: int) -> float:
    keep_freed_memory()
    torch.distributions.Distribution.set_default_validate_args(False)
    envs, folder = make_vec_env("CartPole-v1", EPISODES, seed + 1000), f"runs/{seed}"
    evaluation = EvalCallback(
        envs, n_eval_episodes=EPISODES, eval_freq=EVALUATE_EVERY, best_model_save_path=folder, verbose=0
    )
    agent = PPO("MlpPolicy", "CartPole-v1", policy_kwargs=FUSED, seed=seed, device="cpu")
    agent.learn(steps, evaluation, log_interval=None).save(f"{folder}/last_model")
    return float(evaluate_policy(agent, envs, EPISODES)[0])


if __name__ == "__main__":
    seeds, steps, jobs = map(int, sys.argv[1:])
    with ProcessPoolExecutor(jobs) as pool:
        print(f"The mean return is {statistics.mean(pool.map(partial(train, steps=steps), range(seeds))):.1f}.")
