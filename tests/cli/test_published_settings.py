"""The `_paper` recipes against seohongpark/fql's README and ikostrikov/implicit_q_learning's configs."""

import pytest
import torch
import yaml

from voltrl.algorithms.fql import FQL
from voltrl.algorithms.iql import IQL
from voltrl.cli.config.compose import run_with_config
from voltrl.cli.run.plan import settle_env
from voltrl.core import Box, Spec
from voltrl.data import OfflineDataModule
from voltrl.data.buffers.episode_sampler import EpisodeSampler

from support import write_hdf5

SPEC = Spec(Box((3,)), Box.unit(1))


def composed(experiment, dataset, *overrides, with_env=False):
    configs = []

    def keep(config, given):
        configs.append(settle_env(config, given) if with_env else config)

    run_with_config("train", [f"experiment={experiment}", f"data.dataset={dataset}", *overrides], keep)
    return configs[0]


@pytest.mark.parametrize(
    ("dataset", "expected"),
    [
        ("pen-human-v1", (10_000, "min", 0)),
        ("D4RL/pen/expert-v2", (3000, "min", 0)),
        ("hammer-cloned-v1", (10_000, "min", 0)),
        ("files/relocate-cloned-v1.hdf5", (30_000, "min", 0)),
        ("antmaze-umaze-v2", (10, "mean", -1)),
        ("antmaze-large-play-v2", (3, "mean", -1)),
        ("pen-of-mine.npz", (10, "mean", 0)),
    ],
)
def test_fql_takes_the_values_for_its_dataset(dataset, expected):
    model = composed("fql_paper", dataset)["model"]
    assert (model["alpha"], model["target_value"], model["reward_shift"]) == expected


@pytest.mark.parametrize(
    ("dataset", "typed", "expected"),
    [
        ("[antmaze-medium-play-v2,antmaze-medium-diverse-v2]", [], (0.9, 10, 0, 1, -1)),
        ("antmaze-umaze-v2", ["model.expectile=0.8"], (0.8, 10, 0, 1, -1)),
        ("kitchen-mixed-v0", [], (0.7, 0.5, 0.1, 1, 0)),
        ("walker2d-medium-v2", [], (0.7, 3, 0, None, 0)),
    ],
)
def test_iql_takes_the_values_for_its_family(dataset, typed, expected):
    model = composed("iql_paper", dataset, *typed)["model"]
    keys = ("expectile", "inverse_temperature", "actor_dropout", "reward_scale", "reward_shift")
    assert tuple(model[key] for key in keys) == expected


@pytest.mark.parametrize(
    ("experiment", "dataset", "expected"),
    [
        ("fql_paper", "pen-cloned-v1", ("AdroitHandPen-v1", 100)),
        ("iql_paper", "door-human-v1", ("AdroitHandDoor-v1", None)),
        ("fql_paper", "walker2d-medium-v2", ("Walker2d-v4", None)),
        ("td3bc_paper", "antmaze-umaze-v2", (None, None)),
    ],
)
def test_a_typed_dataset_has_its_environment(experiment, dataset, expected):
    env = composed(experiment, dataset, with_env=True)["env"]
    assert (env["id"], env["max_episode_steps"]) == expected


def test_iql_s_dropout_acts_in_updates_only():
    model, states = IQL(SPEC, actor_dropout=0.5), torch.ones(1, 3)
    assert model.state_dict().keys() == IQL(SPEC).state_dict().keys()
    assert model.actor(states).mode != model.actor(states).mode
    assert model.policy().act(states[0].numpy()) == model.policy().act(states[0].numpy())


def test_fql_shifts_each_reward():
    data = OfflineDataModule(write_hdf5("data.hdf5", rewards=[1.0] * 8), None, actions="continuous")
    batch, model = EpisodeSampler(data.episodes, data.spec).sample(4), FQL(SPEC, width=8, discount=0, reward_shift=-1)
    state = model.encoder(batch["observation"])
    assert model.critic_loss(state, batch).item() == pytest.approx(
        model.critic(state, batch["action"]).square().mean().item()
    )


@pytest.mark.parametrize(
    ("experiment", "change"),
    [("qc", {}), ("qc_paper", {"shift": -1}), ("qtransformer_ogbench", {"shift": -1})],
)
def test_a_puzzle_has_sparse_rewards_which_hydra_can_show(experiment, change, capsys):
    words = [f"experiment={experiment}", "data.dataset=puzzle-3x3-play-singletask-task4-local"]
    run_with_config("train", [*words, "--cfg", "job", "--resolve"], print)
    assert yaml.safe_load(capsys.readouterr().out)["data"]["rewards"] == {"sparse_at": 0, **change}


@pytest.mark.parametrize("experiment", ["qc", "qtransformer_ogbench"])
@pytest.mark.parametrize(("task", "ignored"), [("scene-play", [6, 7, 8, 9, 10, 11]), ("antmaze-large-navigate", None)])
def test_only_the_arm_has_its_velocities_ignored(experiment, task, ignored, capsys):
    words = [f"experiment={experiment}", f"data.dataset={task}-singletask-task1-v0"]
    run_with_config("train", [*words, "--cfg", "job", "--resolve"], print)
    assert yaml.safe_load(capsys.readouterr().out)["model"]["ignored_inputs"] == ignored
