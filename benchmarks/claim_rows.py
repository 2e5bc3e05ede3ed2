"""The claims of `claims.py`. Each trains a method and its control for one seed, and has a rule for when it holds.

The tasks, recipes and rules were tuned on seeds 100 to 102, and `stitching`, `finetuning` and `planning` also on
20 to 22. Test them on others.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from voltrl import load_policy
from voltrl.data import OfflineDataModule
from voltrl.data.generated import generating_policy
from voltrl.envs import make_envs
from voltrl.evaluation.playing import evaluate

from claim_probes import pole_error, value_error_gap
from trials import Trial, quoted

EPISODES = "episodes=100"
Figures = dict[str, float]
"""A seed's `method` and `control`, and any other figure that the claim needs."""


@dataclass(frozen=True)
class Claim:
    measure: Callable[[Trial], Figures]
    holds: Callable[[Figures], bool]
    unit: str
    rule: str


CLAIMS: dict[str, Claim] = {}


def claim(unit: str, rule: str, holds: Callable[[Figures], bool]) -> Callable[[Callable[[Trial], Figures]], None]:
    def register(measure: Callable[[Trial], Figures]) -> None:
        CLAIMS[measure.__name__] = Claim(measure, holds, unit, rule)

    return register


def trained(trial: Trial, name: str, *overrides: str, episodes: str = EPISODES) -> dict[str, Any]:
    return trial.evaluate(name, trial.train(name, *overrides), episodes)


def constant(result: dict[str, Any]) -> float:
    return result["baselines"]["constant"]["return_mean"]


@claim(
    "success rate",
    "Q-Transformer at least 0.9. Cloning, Q-learning with no conservative term and the best constant at most 0.2.",
    lambda seed: seed["method"] >= 0.9 and max(seed["control"], seed["constant"]) <= 0.2,
)
def stitching(trial: Trial) -> Figures:
    recipe, episodes = "experiment=qtransformer_stitching", "episodes=200"
    network = ("model.bins=9", "model.width=32", "model.step_embeddings=1", "model.lr=3e-3", "trainer.max_steps=1500")
    cloning = ("experiment=qtransformer_bc", "data.dataset=crossing-scripted-local", *network)
    method = trained(trial, "method", recipe, episodes=episodes)
    controls = {
        "cloning": trained(trial, "cloning", *cloning, episodes=episodes)["success"],
        "unconstrained": trained(trial, "alpha-0", recipe, "model.conservative_weight=0", episodes=episodes)["success"],
    }
    return {"method": method["success"], "control": max(controls.values()), **controls, "constant": constant(method)}


@claim(
    "return",
    "Q-Transformer at least 1.5 times cloning and the best constant, with over half of its targets bootstrapped.",
    lambda seed: seed["method"] >= 1.5 * max(seed["control"], seed["constant"]) and seed["bootstrapped"] > 0.5,
)
def mixed_data(trial: Trial) -> Figures:
    method = trained(trial, "method", "experiment=qtransformer")
    floored = trial.logged("method", "train/floored_targets")
    return {
        "method": method["return_mean"],
        "control": trained(trial, "cloning", "experiment=qtransformer_bc")["return_mean"],
        "bootstrapped": 1 - fmean(floored[len(floored) // 2 :]),
        "data": method["data_return"],
        "constant": constant(method),
    }


@claim(
    "return at g = 15",
    "Online at least −500, and 300 above the start, as many offline updates and the best constant.",
    lambda seed: seed["method"] >= max(-500, 300 + max(seed["start"], seed["control"], seed["constant"])),
)
def finetuning(trial: Trial) -> Figures:
    """The data was recorded at g = 10, as in a simulator that is wrong. Only new episodes show the true gravity."""
    model = ("model.step_embeddings=1", "model.target_rate=0.05", "model.n_step=3")
    offline = ("experiment=qtransformer_pendulum", "+env.kwargs.g=15", *model)
    start = trial.train("start", *offline, "trainer.max_steps=3000")
    weights, updates = quoted("init_from", start), "trainer.max_steps=6000"
    online = trained(trial, "online", "experiment=qtransformer_finetune", weights, updates)
    return {
        "method": online["return_mean"],
        "control": trained(trial, "offline", *offline, weights, updates)["return_mean"],
        "start": trial.evaluate("start", start, EPISODES)["return_mean"],
        "constant": constant(online),
    }


@claim(
    "share of the data's best tenth",
    "The worse task at least 0.8. With the task ids swapped, the better task at most 0.5.",
    lambda seed: seed["method"] >= 0.8 and seed["control"] <= 0.5,
)
def task_embedding(trial: Trial) -> Figures:
    dataset, count = "pendulum2-scripted-local", 20
    weights = trial.train("method", "experiment=tdmpc2_multitask", f"data.dataset={dataset}")
    tasks = trial.evaluate("method", weights, f"episodes={count}")["tasks"].values()
    data = OfflineDataModule(dataset).episodes
    by_task = [np.sort(data.returns[data.tasks == task]) for task in range(2)]
    best = np.array([returns[-len(returns) // 10 :].mean() for returns in by_task])
    own, swapped = np.array([task["return_mean"] for task in tasks]), with_swapped_ids(trial, weights, count)
    names = ("swingup", "spin", "swapped swingup", "swapped spin")
    returns = dict(zip(names, [*own.tolist(), *swapped.tolist()], strict=True))
    return {"method": float((own / best).min()), "control": float((swapped / best).max()), **returns}


def with_swapped_ids(trial: Trial, weights: Path, count: int) -> np.ndarray:
    """Play the two tasks, and tell the policy each time that it is in the other one. No command does that."""
    policy = load_policy(weights)
    policy.register_forward_pre_hook(lambda _, inputs: (inputs[0].set("task", 1 - inputs[0]["task"]), *inputs[1:]))
    with make_envs("pendulum2", 2 * count, can_resume=False) as envs:
        episodes = sorted(evaluate(policy, envs, count, trial.evaluation_seed))
    return np.reshape([episode.episode_return for episode in episodes], (count, 2)).mean(0)


@claim(
    "return",
    "The planner at least 100 above its own policy prior, and above the best constant.",
    lambda seed: seed["method"] >= 100 + max(seed["control"], seed["constant"]),
)
def planning(trial: Trial) -> Figures:
    """This stops at 30% of the recipe's budget. Soon after, the prior begins to catch up on so simple a task."""
    weights = trial.train("method", "experiment=tdmpc2", "trainer.max_steps=3000")
    planner = trial.evaluate("method", weights, "episodes=20")
    prior = trial.evaluate("prior", weights, "episodes=20", "mpc=false")
    return {"method": planner["return_mean"], "control": prior["return_mean"], "constant": constant(planner)}


@claim(
    "return from pixels",
    "V3 and V1 both at least −400, and 500 above the best constant. Both predict the pole with under half the error "
    "of a decoder that is blind to it.",
    lambda seed: (
        seed["method"] >= max(-400, 500 + seed["control"])
        and max(seed["V3's pole error"], seed["V1's pole error"]) < 0.5
    ),
)
def pixels(trial: Trial) -> Figures:
    """The task is to swing up Pendulum. On cartpole-balance, doing nothing already returns about 750."""
    task = ("env.id=Pendulum-v1", "env.obs=pixels", "env.image_size=16", "env.action_repeat=2")
    task += ("model.discount=0.95", "model.horizon=10")
    v3 = ("experiment=dreamer_pixels", "~env.kwargs.fast_rendering", "model.lr_decay=true")
    recipes = {
        "V3": (*v3, "model.reconstruction_weight=30", "trainer.max_steps=3000"),
        "V1": ("experiment=dreamer_v1", "model.reconstruction_weight=200", "trainer.max_steps=4000"),
    }
    figures = {}
    for name, recipe in recipes.items():
        weights = trial.train(name, *recipe, *task)
        result = trial.evaluate(name, weights, EPISODES)
        figures |= {name: result["return_mean"], f"{name}'s pole error": trial.probe(pole_error, name)}
    return {"method": min(figures["V3"], figures["V1"]), "control": constant(result), **figures}


def _beats_a_constant(seed: Figures) -> bool:
    return min(seed["DCPG's lead in errors"], seed["PPG's lead in errors"]) >= 3


@claim(
    "stiffness of the value",
    "DCPG stiffer than PPG, with a smaller rise in the value's error from training to unseen levels. On unseen levels, "
    "both return three standard errors more than the best constant.",
    lambda seed: (
        seed["method"] > seed["control"] and seed["DCPG's gap"] < seed["PPG's gap"] and _beats_a_constant(seed)
    ),
)
def delayed_critic(trial: Trial) -> Figures:
    """Stiffness is noisy, so it is averaged over all of a run's evaluations."""
    task = ("env.id=procgen/starpilot", "env.num_levels=200", "callbacks.values.stiffness_states=128")
    figures = {}
    for name in ("DCPG", "PPG"):
        weights = trial.train(name, f"experiment={name.lower()}", *task, "callbacks.evaluation.episodes=10")
        result = trial.evaluate(name, weights, "episodes=500")
        blind = result["baselines"]["constant"]
        error = math.hypot(*(each["return_std"] / math.sqrt(each["episodes"]) for each in (result, blind)))
        figures |= {
            name: fmean(trial.logged(name, "value/stiffness")),
            f"{name}'s gap": trial.probe(value_error_gap, name),
            f"{name}'s return": result["return_mean"],
            f"{name}'s lead in errors": (result["return_mean"] - blind["return_mean"]) / error,
        }
    return {"method": figures.pop("DCPG"), "control": figures.pop("PPG"), **figures, "constant": constant(result)}


@claim(
    "return at g = 12",
    "A new policy on the frozen reward at least −300. The expert behind the demonstrations at most −600.",
    lambda seed: seed["method"] >= -300 and seed["control"] <= -600,
)
def reward_transfer(trial: Trial) -> Figures:
    gravity, expert = "+env.kwargs.g=12", generating_policy("pendulum-expert-local")
    assert expert is not None
    trial.train("reward", "experiment=gac")
    reward = quoted("init_from", trial.folder("reward") / "reward.pt")
    method = trained(trial, "method", "experiment=gac", reward, "model.reward_stop=0", gravity)
    return {
        "method": method["return_mean"],
        "control": trial.evaluate("expert", expert, "env.id=Pendulum-v1", gravity, EPISODES)["return_mean"],
        "constant": constant(method),
    }


@claim(
    "success rate",
    "IQL at least 0.9. With β = 0, which is cloning, and with the best constant, at most 0.2.",
    lambda seed: seed["method"] >= 0.9 and max(seed["control"], seed["constant"]) <= 0.2,
)
def iql(trial: Trial) -> Figures:
    """The task is that of `stitching`. The settings are like the paper's for antmaze, which needs stitching too."""
    run = ("experiment=iql", "data.dataset=crossing-scripted-local", "trainer.max_steps=2000", "model.width=64")
    run += ("model.expectile=0.9", "model.reward_scale=10", "model.discount=0.9")
    method = trained(trial, "method", *run, "model.inverse_temperature=10", episodes="episodes=200")
    control = trained(trial, "beta-0", *run, "model.inverse_temperature=0", episodes="episodes=200")
    return {"method": method["success"], "control": control["success"], "constant": constant(method)}


@claim(
    "return",
    "TD3+BC above its data and the best constant. Without the cloning term, under half of the data's return.",
    lambda seed: seed["method"] > max(seed["data"], seed["constant"]) and seed["control"] < seed["data"] / 2,
)
def td3bc(trial: Trial) -> Figures:
    method = trained(trial, "method", "experiment=td3bc")
    control = trained(trial, "td3", "experiment=td3bc", "model.cloning_weight=0")
    returns = {"method": method["return_mean"], "control": control["return_mean"]}
    return {**returns, "data": method["data_return"], "constant": constant(method)}


@claim(
    "success rate",
    "FQL at least 0.8, which is above its data. IQL's Gaussian and the best constant at most 0.3.",
    lambda seed: seed["method"] >= max(0.8, seed["data"]) and max(seed["control"], seed["constant"]) <= 0.3,
)
def fql(trial: Trial) -> Figures:
    """The data passes each post on the left or on the right. The mean of the two hits it."""
    run = ("data.dataset=slalom-scripted-local", "trainer.max_steps=4000", "model.width=64", "model.lr=3e-3")
    flow, episodes = ("experiment=fql", "model.alpha=3", "model.flow_steps=10"), "episodes=500"
    method = trained(trial, "method", *flow, *run, episodes=episodes)
    control = trained(trial, "iql", "experiment=iql", *run, "model.reward_scale=1", episodes=episodes)
    successes = {"method": method["success"], "control": control["success"]}
    return {**successes, "data": method["data_return"], "constant": constant(method)}


@claim(
    "return",
    "DQN at least 475 on CartPole. With no replay and no target network, and with the best constant, at most 250.",
    lambda seed: seed["method"] >= 475 and max(seed["control"], seed["constant"]) <= 250,
)
def dqn(trial: Trial) -> Figures:
    """The control's replay holds only the last few steps, and its target follows the network at once."""
    method = trained(trial, "method", "experiment=dqn")
    control = trained(trial, "q-learning", "experiment=dqn", "data.capacity=16", "model.target_every=1")
    return {"method": method["return_mean"], "control": control["return_mean"], "constant": constant(method)}


@claim(
    "success rate",
    "With hindsight goals at least 0.9 on 15 bits. The same run without them at most 0.1.",
    lambda seed: seed["method"] >= 0.9 and seed["control"] <= 0.1,
)
def her(trial: Trial) -> Figures:
    method = trained(trial, "method", "experiment=dqn_her")
    control = trained(trial, "plain", "experiment=dqn_her", "data.her=false")
    return {"method": method["success"], "control": control["success"]}
