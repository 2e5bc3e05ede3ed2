"""What earlier releases stored must still open, whole."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import voltrl
from voltrl.cli.main import run
from voltrl.data import OfflineDataModule, ReplayDataModule
from voltrl.system.tree import leaves

import toy_envs  # noqa: F401  the files name it, and may because it has been run
from support import ROOT, last_checkpoint, metrics, replay_rows, report_table, result, tiny, train

FROZEN = ROOT / "tests" / "frozen"
SAC = ("experiment=sac", "env.id=toy_envs:Point-v0", "model.width=4", "trainer.max_steps=12", "baseline_seconds=0")


@pytest.fixture(autouse=True)
def expected():
    for folder in ("format1", "format1/later"):
        shutil.copytree(FROZEN / folder, ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns("later", "images"))
    return {
        name: case
        for path in FROZEN.glob("format1/**/expected.json")
        if path.parent.name != "images"
        for name, case in json.loads(path.read_text()).items()
    }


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
            for old, new in zip(*(leaves(rows["observation"]) for rows in (before, after)), strict=True):
                assert np.array_equal(old[1], new[1][: len(old[1])])
    assert "cut short" not in capsys.readouterr().out
    assert not list(Path().glob("*/*.damaged"))
    assert last_checkpoint("dqn_her")["run"]["config"]["data"]["her_keeps_ends"]


def test_runs_appear_in_a_report(expected):
    run(["report", f"runs=[{','.join(expected)}]", "out=out"])
    assert sum(int(row["Seeds"]) for row in report_table("results")) == len(expected)


def test_a_sweep_and_a_study_go_on_in_their_folders(capsys):
    run([*tiny(*SAC, "seed=0,1", "run_dir=sweep"), "-m"])
    search = ("seed=0", "hydra/sweeper=optuna", "hydra.sweeper.n_trials=2", "model.lr=interval(1e-4,1e-3)")
    run([*tiny(*SAC, *search, "run_dir=study"), "-m"])
    assert "study-707e5e/study.log: 1 of 2 trials are done" in capsys.readouterr().out
    assert [len(list(Path(root).rglob("result.json"))) for root in ("sweep", "study")] == [2, 2]


@pytest.mark.parametrize("is_old", [True, False])
def test_a_run_keeps_an_argument_whose_default_has_changed(monkeypatch, is_old):
    folder = "sac" if is_old else train("new", *SAC)
    monkeypatch.setitem(ReplayDataModule.__init__.__kwdefaults__, "burst", 7)
    assert last_checkpoint(train(folder, *SAC, "trainer.max_steps=14"))["run"]["config"]["data"]["burst"] == 1


def test_rewards_give_what_they_gave(expected):
    case = expected["gac"]
    np.testing.assert_allclose(
        voltrl.load_reward("gac/reward.pt").of(case["observations"], case["actions"]), case["rewards"], atol=1e-6
    )


def test_datasets_keep_their_environment_and_steps(expected):
    data = OfflineDataModule("point.hdf5")
    assert (data.env.id, data.episodes.steps) == ("toy_envs:Point-v0", 60)
