"""A dataset must have its environment's action repeat and rewards."""

from types import SimpleNamespace

import numpy as np
import pytest

from voltrl.core import Box, EnvConfig, Spec
from voltrl.data import OfflineDataModule
from voltrl.datasets.compatibility import check_action_repeat
from voltrl.datasets.settings import Reading
from voltrl.errors import UserError

from support import read, train

RANDOM = np.random.default_rng(0).normal(size=400)


def log(length):
    rows = np.arange(400)
    steps = {"obs": np.ones((400, 3)), "actions": np.full((400, 1), 0.5), "rewards": RANDOM}
    return steps | {"timeouts": rows % length == length - 1}


def test_a_declared_action_repeat_must_be_the_environment_s():
    name, env = "pendulum-random-local", EnvConfig("Pendulum-v1", action_repeat=2)
    with pytest.raises(UserError, match=r"action repeat of 1, and Pendulum-v1 has 2. Set env\.action_repeat=1"):
        read(name, env, generated_steps=50)
    assert "action repeat of 1" in read(name, env, generated_steps=50, strict=False).notes[-1]
    resumed = OfflineDataModule(name, env, generated_steps=50)
    resumed.trainer = SimpleNamespace(ckpt_path="last.ckpt")
    assert resumed.episodes.steps == 50


@pytest.mark.parametrize(
    ("env", "limit", "length", "reading", "questions", "notes"),
    [
        (EnvConfig("dmc/walker-walk"), 100, 200, Reading(), 1, 0),
        (EnvConfig("dmc/walker-walk", action_repeat=1), 200, 100, Reading(), 1, 0),
        (EnvConfig("dmc/walker-walk"), 100, 100, Reading(), 0, 0),
        (EnvConfig("dmc/walker-walk"), 100, 50, Reading(episode_length=50), 0, 0),
        (EnvConfig("Pendulum-v1"), 200, 100, Reading(), 0, 1),
    ],
)
def test_the_lengths_of_episodes_show_another_repeat(env, limit, length, reading, questions, notes):
    episodes, spec = read(log(length)), Spec(Box((3,)), Box.unit(1), episode_length=limit)
    checked = check_action_repeat(episodes, (), env, spec, reading)
    assert (len(checked.questions), len(checked.notes) - len(episodes.notes)) == (questions, notes)


def test_a_wrapper_must_not_change_only_the_environment_s_rewards():
    np.savez("log.npz", **log(200))
    clip = "env.wrappers=[{entry_point:'gymnasium.wrappers:ClipReward',kwargs:{min_reward:-1,max_reward:1}}]"
    with pytest.raises(UserError, match=r"ClipReward changes the environment's rewards.*\n.*data\.strict=false"):
        train("run", "experiment=td3bc_finetune", "data.dataset=log.npz", "env.id=Pendulum-v1", clip)
