"""What earlier releases stored must still open, whole."""

import json
import pkgutil
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import voltrl
from voltrl.compat.old_arguments import spelled_like
from voltrl.data import OfflineDataModule
from voltrl.system.arguments import defaults_of

from support import ROOT, metrics, replay_rows, result, train


@pytest.fixture(params=[1])
def expected(request):
    shutil.copytree(ROOT / "tests" / "frozen" / f"format{request.param}", ".", dirs_exist_ok=True)
    with open("expected.json") as file:
        return json.load(file)


def test_policies_act_as_they_did(expected):
    for name, case in expected.items():
        torch.manual_seed(0)  # Dreamer draws its state
        actions = voltrl.load_policy(f"{name}/checkpoints/last.ckpt").act(case["observations"])
        np.testing.assert_allclose(actions, case["actions"], atol=1e-5)


def test_runs_resume_with_their_history_and_replay(expected, capsys):
    for name, case in expected.items():
        history, stored = metrics(name), replay_rows(name)
        train(name, *case["overrides"], "trainer.max_steps=20")
        assert result(name)["updates"] == 20
        assert metrics(name)[: len(history)] == history
        for before, after in zip(stored, replay_rows(name), strict=True):
            assert np.array_equal(before["observation"], after["observation"][: len(before["observation"])])
    assert "cut short" not in capsys.readouterr().out


def test_rewards_give_what_they_gave(expected):
    case = expected["gac"]
    np.testing.assert_allclose(
        voltrl.load_reward("gac/reward.pt").of(case["observations"], case["actions"]), case["rewards"], atol=1e-6
    )


def test_datasets_keep_their_environment_and_steps(expected):
    data = OfflineDataModule("point.hdf5")
    assert (data.env.id, data.episodes.steps) == ("toy_envs:Point-v0", 60)


def test_defaults_are_what_they_were(expected):
    """A run stores only the arguments that its YAML lists. For the others it relies on the constructors' defaults."""
    for name, defaults in json.loads(Path("defaults.json").read_text()).items():
        now = defaults_of(pkgutil.resolve_name(name))
        defaults = spelled_like(now, defaults)
        assert {key: now[key] for key in defaults} == defaults, name
