"""Stable-Baselines3's side of the `sweep` row: python -m speed.sb3_sweep STEPS JOBS

It trains one seed in each job, since further seeds would each take as long, and prints the seconds without its imports.
A seed is evaluated as often as ours and on as many episodes, and it saves its best and its last model.
"""

import sys
import time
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
    (steps, jobs), started = map(int, sys.argv[1:]), time.perf_counter()
    with ProcessPoolExecutor(jobs) as pool:
        returns = list(pool.map(partial(train, steps=steps), range(jobs)))
    print(f"The returns are {returns}, after\n{time.perf_counter() - started}")
