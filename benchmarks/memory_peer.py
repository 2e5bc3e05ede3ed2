"""Recurrent PPO beside sb3-contrib's, and beside PPO without a memory, on one POPGym task. For docs/recipes.md.

    pip install popgym sb3-contrib
    python benchmarks/memory_peer.py [--only voltrl|plain|sb3] [SEED ...]

All get the same budget, rollouts, minibatches, rates and layer sizes. sb3-contrib has an LSTM where we have a GRU, and
its gradients reach back over a whole rollout.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

TASK, STEPS, EPISODES = "popgym:popgym-PositionOnlyCartPoleEasy-v0", 122_880, 100
ENVS, LENGTH, BATCH, EPOCHS, LR, DISCOUNT, WIDTH, MEMORY = 16, 64, 256, 4, 2e-3, 0.98, 64, 64


def ours(seed: int, recurrent: bool) -> float:
    data = {"num_envs": ENVS, "length": LENGTH, "batch_size": BATCH, "epochs": EPOCHS, "eval_rollouts": STEPS}
    model = {"lr": LR, "discount": DISCOUNT, "width": WIDTH, "memory_size": MEMORY, "recurrent": recurrent}
    settings = [f"data.{key}={value}" for key, value in data.items()]
    settings += [f"model.{key}={value}" for key, value in model.items()]
    settings += [f"env.id={TASK}", f"env_steps={STEPS}", f"callbacks.evaluation.episodes={EPISODES}", f"seed={seed}"]
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "voltrl", "train", "experiment=ppo", *settings, f"run_dir={folder}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return json.loads(Path(folder, "result.json").read_text())["return_mean"]


def theirs(seed: int) -> float:
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    agent = RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(make_vec_env(TASK, ENVS, seed), norm_obs=False),
        learning_rate=LR,
        n_steps=LENGTH,
        batch_size=BATCH,
        n_epochs=EPOCHS,
        gamma=DISCOUNT,
        ent_coef=0.01,
        vf_coef=0.25,  # its value loss has no ½
        policy_kwargs={"net_arch": [WIDTH] * 2, "lstm_hidden_size": MEMORY},
        seed=seed,
        device="cpu",
    ).learn(STEPS)
    return evaluate_policy(agent, make_vec_env(TASK, 10, seed + 1000), EPISODES, deterministic=False)[0]


def main() -> None:
    agents = {"voltrl": partial(ours, recurrent=True), "plain": partial(ours, recurrent=False), "sb3": theirs}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("seeds", nargs="*", type=int, default=[0, 1, 2])
    parser.add_argument("--only", choices=agents)
    options = parser.parse_args()
    for name in [options.only] if options.only else agents:
        for seed in options.seeds:
            started = time.monotonic()
            print(f"{name}, seed {seed}: {agents[name](seed):.2f} in {time.monotonic() - started:.0f} s", flush=True)


if __name__ == "__main__":
    main()
