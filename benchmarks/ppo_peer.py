"""Stable-Baselines3's PPO with the settings of `experiment=ppo_hopper`, for docs/recipes.md.

    pip install stable-baselines3
    python benchmarks/ppo_peer.py [SEED ...]

Its value loss has no ½, and it standardises advantages in each minibatch where we do so over the rollout.
"""

import argparse
import time

import torch
import yaml
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import VecNormalize

from voltrl.cli.config.compose import CONFIGS


def train(seed: int) -> tuple[float, float]:
    """The mean and deviation of the final weights' return."""
    recipe = yaml.safe_load((CONFIGS / "experiment" / "ppo_hopper.yaml").read_text())
    task, model, data = recipe["env"]["id"], recipe["model"], recipe["data"]
    envs = VecNormalize(make_vec_env(task, data["num_envs"], seed))
    agent = PPO(
        "MlpPolicy",
        envs,
        learning_rate=model["lr"],
        n_steps=data["length"],
        batch_size=data["batch_size"],
        n_epochs=data["epochs"],
        gamma=model["discount"],
        ent_coef=model["entropy_weight"],
        vf_coef=model["value_weight"] / 2,
        policy_kwargs={"net_arch": [model["width"]] * 2},
        seed=seed,
        device="cpu",
    ).learn(recipe["env_steps"])
    fresh = VecNormalize(make_vec_env(task, 10, seed + 1000), training=False, norm_reward=False)
    fresh.obs_rms = envs.obs_rms
    return evaluate_policy(agent, fresh, n_eval_episodes=10, deterministic=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    torch.set_num_threads(1)
    for seed in parser.parse_args().seeds:
        started = time.monotonic()
        mean, deviation = train(seed)
        print(f"seed {seed}: {mean:.0f} ± {deviation:.0f} in {(time.monotonic() - started) / 60:.1f} min", flush=True)


if __name__ == "__main__":
    main()
