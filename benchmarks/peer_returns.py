"""Train our algorithms beside those of d3rlpy, Stable-Baselines3 and sb3-contrib, and print the final returns.

The peer reads the settings of our run. The peers are installed into `.venv-peers` on first use.
"""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import gymnasium
import numpy as np
import torch
import yaml

from voltrl.data import OfflineDataModule

from speed.peers import FOLDER, peer_python
from trials import Trial, command_line, listed, measure_rows, parse, print_header, print_row


def make_env(config: dict[str, Any]) -> gymnasium.Env:
    env = config["env"]
    if not env["id"].startswith("minatar"):
        return gymnasium.make(env["id"])
    from minatar.gym import BaseEnv

    return gymnasium.wrappers.TimeLimit(BaseEnv(**env["kwargs"]), env["max_episode_steps"])


def d3rlpy_return(config: dict[str, Any], episodes: int) -> float:
    import d3rlpy
    import structlog

    structlog.configure(wrapper_class=structlog.make_filtering_bound_logger(logging.WARNING))

    model, data = config["model"], OfflineDataModule(config["data"]["dataset"]).episodes
    dataset = d3rlpy.dataset.MDPDataset(data.observations, data.actions, data.rewards, *data.flags())
    network = d3rlpy.models.VectorEncoderFactory([model["width"]] * model["layers"])
    shared = {"batch_size": config["data"]["batch_size"], "gamma": model["discount"], "tau": model["target_rate"]}
    shared |= {f"{part}_learning_rate": model["lr"] for part in ("actor", "critic")}
    shared |= {f"{part}_encoder_factory": network for part in ("actor", "critic")}
    shared["observation_scaler"], updates = (
        d3rlpy.preprocessing.StandardObservationScaler(),
        config["trainer"]["max_steps"],
    )
    if config["experiment"] == "iql":
        cosine = d3rlpy.optimizers.CosineAnnealingLRFactory(updates)
        settings = d3rlpy.algos.IQLConfig(
            **shared,
            value_encoder_factory=network,
            actor_optim_factory=d3rlpy.optimizers.AdamFactory(lr_scheduler_factory=cosine),
            reward_scaler=d3rlpy.preprocessing.ReturnBasedRewardScaler(multiplier=1000.0),
            expectile=model["expectile"],
            weight_temp=model["inverse_temperature"],
        )
    else:
        settings = d3rlpy.algos.TD3PlusBCConfig(**shared, alpha=model["alpha"])
    d3rlpy.seed(config["seed"])
    agent = settings.create()
    agent.fit(dataset, updates, updates, logger_adapter=d3rlpy.logging.NoopAdapterFactory(), show_progress=False)
    env = make_env(config)
    env.reset(seed=config["seed"] + 1000)
    return d3rlpy.metrics.evaluate_qlearning_with_environment(agent, env, episodes)


def dqn_return(config: dict[str, Any], episodes: int) -> float:
    """Stable-Baselines3's DQN is neither double nor duelling."""
    from stable_baselines3 import DQN
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    model, data, steps = config["model"], config["data"], config["env_steps"]
    steps_per_update = round(1 / data["updates_per_step"])
    agent = DQN(
        "MlpPolicy",
        make_vec_env(lambda: make_env(config), data["num_envs"], config["seed"]),
        learning_rate=lambda left: model["lr"] * np.sin(np.pi / 2 * left) ** 2,
        buffer_size=data["capacity"],
        learning_starts=data["warmup_steps"],
        batch_size=data["batch_size"],
        gamma=model["discount"],
        train_freq=steps_per_update // data["num_envs"],
        n_steps=data["n_step"],
        target_update_interval=model["target_every"] * steps_per_update,
        exploration_fraction=(data["warmup_steps"] + model["epsilon_updates"] * steps_per_update) / steps,
        exploration_final_eps=model["final_epsilon"],
        policy_kwargs={"net_arch": [model["width"]] * model["layers"]},
        seed=config["seed"],
        device="cpu",
    ).learn(steps, log_interval=None)
    return evaluate_policy(agent, make_vec_env(lambda: make_env(config), 10, config["seed"] + 1000), episodes)[0]


def ppo_return(config: dict[str, Any], episodes: int) -> float:
    """The peer standardises advantages in each minibatch. Its memory is an LSTM, which trains on whole rollouts."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy
    from stable_baselines3.common.vec_env import VecNormalize

    task, model, data, seed = config["env"]["id"], config["model"], config["data"], config["seed"]
    envs = VecNormalize(make_vec_env(task, data["num_envs"], seed), norm_obs=model["normalize_observations"])
    kind, policy, network = PPO, "MlpPolicy", {"net_arch": [model["width"]] * 2}
    if model["recurrent"]:
        kind, policy, network = RecurrentPPO, "MlpLstmPolicy", {**network, "lstm_hidden_size": model["memory_size"]}
    agent = kind(
        policy,
        envs,
        learning_rate=model["lr"],
        n_steps=data["length"],
        batch_size=data["batch_size"],
        n_epochs=data["epochs"],
        gamma=model["discount"],
        ent_coef=model["entropy_weight"],
        vf_coef=model["value_weight"] / 2,  # its value loss has no ½
        policy_kwargs=network,
        seed=seed,
        device="cpu",
    ).learn(config["env_steps"])
    fresh = VecNormalize(make_vec_env(task, 10, seed + 1000), False, envs.norm_obs, norm_reward=False)
    if envs.norm_obs:
        fresh.obs_rms = envs.obs_rms
    return evaluate_policy(agent, fresh, episodes, deterministic=model["greedy"])[0]


class Row(NamedTuple):
    settings: str
    peer_return: Callable[[dict[str, Any], int], float]
    packages: tuple[str, ...]
    episodes: int = 50


MINATAR = (
    "experiment=dqn env.id=minatar.gym:BaseEnv +env.kwargs={game:breakout,use_minimal_action_set:true} "
    "env.max_episode_steps=2000"
)
POPGYM = (
    "experiment=ppo env.id=popgym:popgym-PositionOnlyCartPoleEasy-v0 env_steps=122880 data.num_envs=16 data.length=64 "
    "data.batch_size=256 data.epochs=4 data.eval_rollouts=120 model.lr=2e-3 model.discount=0.98 model.width=64"
)
ROWS = {
    "iql": Row("experiment=iql", d3rlpy_return, ("d3",)),
    "td3bc": Row("experiment=td3bc", d3rlpy_return, ("d3",)),
    "cartpole": Row("experiment=dqn", dqn_return, ("sb3",)),
    "minatar": Row(MINATAR, dqn_return, ("sb3", "minatar")),
    "ppo_hopper": Row("experiment=ppo_hopper", ppo_return, ("sb3", "contrib"), 10),
    "popgym": Row(f"{POPGYM} model.recurrent=true model.memory_size=64", ppo_return, ("sb3", "contrib", "popgym"), 100),
    "popgym_plain": Row(POPGYM, ppo_return, ("sb3", "contrib", "popgym"), 100),
}


def compare(name: str, trial: Trial) -> tuple[float, float]:
    row, saved = ROWS[name], trial.folder("peer.json")
    ours = trial.evaluate("run", trial.train("run", *row.settings.split()), f"episodes={row.episodes}")["return_mean"]
    if not saved.exists():
        config = yaml.safe_load((trial.folder("run") / "config.yaml").read_text())
        saved.write_text(json.dumps(float(trial.probe(lambda *_: row.peer_return(config, row.episodes), "run"))))
    return ours, json.loads(saved.read_text())


def main() -> None:
    parser = command_line(__doc__, "peers")
    parser.add_argument("--peers", type=Path, default=FOLDER, help="the peers' environment")
    options = parse(parser, ROWS)
    python = peer_python(*(each for name in options.names for each in ROWS[name].packages), folder=options.peers)
    if python != sys.executable:
        source = {"PYTHONPATH": str(Path(__file__).resolve().parents[1] / "src")}
        sys.exit(subprocess.call([python, *sys.argv], env=os.environ | source))
    torch.set_num_threads(1)
    print_header("Row", "voltrl", "Peer")
    for name, pairs in measure_rows(options, compare):
        print_row(f"`{name}`", *map(listed, zip(*pairs, strict=True)))


if __name__ == "__main__":
    main()
