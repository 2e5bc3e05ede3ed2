"""A checkpoint is chosen on what its method may see, and is then measured on episodes that did not choose it."""

from dataclasses import replace

import h5py
import numpy as np
import pytest

from voltrl.algorithms.sac import SAC, SACDataModule
from voltrl.callbacks import Checkpoints, Evaluation
from voltrl.checkpoint.format import read_checkpoint
from voltrl.checkpoint.migrations import upgrade_config
from voltrl.cli.main import run
from voltrl.core import EnvConfig
from voltrl.envs.batched.pools import PoolEnvs
from voltrl.envs.suites.procgen_levels import LEVELS, levels_to_test

from support import POINT, metrics, quiet_trainer, result, train, write_hdf5

COINRUN = EnvConfig("procgen/coinrun")


def test_eval_plays_new_episodes_unless_it_gets_the_run_s_seed():
    train("run", *POINT, "seed=3", "trainer.max_steps=1")
    for name, words in {"fresh": [], "again": [], "same": ["seed=3"]}.items():
        run(["eval", "ckpt_path=run/checkpoints/best.ckpt", f"run_dir={name}", *words])
    assert result("same")["returns"] == result("run")["returns"]
    assert result("fresh")["returns"] == result("again")["returns"]
    assert not set(result("fresh")["returns"]) & set(result("run")["returns"])


def test_validate_repeats_the_run_s_episodes_and_test_plays_new_ones():
    data, evaluation = SACDataModule("toy_envs:Point-v0", warmup_steps=5, batch_size=4), Evaluation(2)
    (trainer := quiet_trainer(max_steps=1, callbacks=[evaluation])).fit(model := SAC(data.spec, width=8), data)
    logged = evaluation.latest["returns"]
    trainer.validate(model, data, verbose=False)
    assert evaluation.latest["returns"] == logged
    trainer.test(model, data, verbose=False)
    assert not set(evaluation.latest["returns"]) & set(logged)


def test_a_method_that_may_not_see_the_reward_keeps_its_latest_weights():
    class Worsening(Evaluation):
        def _metrics(self, policy):
            self.count = getattr(self, "count", 0) + 1
            return {"eval/return_mean": -float(self.count)}

    for folder, sees_reward, best in (("seeing", True, 1), ("blind", False, 3)):
        data = SACDataModule("toy_envs:Point-v0", warmup_steps=5, batch_size=4, eval_every=1)
        (model := SAC(data.spec, width=8)).sees_reward = sees_reward
        options = {"callbacks": [Worsening(1), Checkpoints()], "enable_checkpointing": True, "default_root_dir": folder}
        quiet_trainer(max_steps=3, **options).fit(model, data)
        assert read_checkpoint(f"{folder}/checkpoints/best.ckpt")["global_step"] == best


def test_procgen_chooses_on_its_training_levels_and_eval_takes_those_from_the_checkpoint(monkeypatch):
    train("run", "experiment=ppo", "env.id=procgen/coinrun", "env.num_levels=300", "trainer.max_steps=1")
    column = "eval/training_levels/return_mean"
    best = read_checkpoint("run/checkpoints/best.ckpt")["run"]["best"]
    assert best == {"monitor": column, "score": float(metrics("run")[-1][column]), "updates": 1}

    asked, new_pool = [], PoolEnvs._new_pool

    def noting(envs, seeds):
        asked.append((envs._settings["start_level"], envs._settings["num_levels"]))
        return new_pool(envs, seeds)

    monkeypatch.setattr(PoolEnvs, "_new_pool", noting)
    for words in (["env.start_level=500", "env.num_levels=500"], ["env.id=procgen/coinrun", "max_length=2"]):
        run(["eval", "ckpt_path=run/checkpoints/last.ckpt", *words])
    assert asked == [(500, 500), (0, 300), (300, LEVELS - 301), (0, 300)]


@pytest.mark.parametrize(
    ("trained", "start", "size", "expected"),
    [
        (COINRUN, None, 50, [(200, 50), (0, 200)]),
        (COINRUN, 900, None, [(900, LEVELS - 901), (0, 200)]),
        (replace(COINRUN, start_level=100), 0, 100, [(0, 100), (100, 200)]),
        (COINRUN, 199, 5, [(199, 5)]),  # one of these was seen, so there is no gap to report
        (COINRUN, None, 0, [(0, 0)]),
        (replace(COINRUN, num_levels=0), None, None, [(0, 0)]),
        (replace(COINRUN, difficulty="hard"), 500, 5, [(500, 5)]),
        (EnvConfig("procgen/maze"), 500, 5, [(500, 5)]),
        (None, None, None, [(0, 0)]),
    ],
)
def test_the_levels_to_test_on(trained, start, size, expected):
    assert [(env.start_level, env.num_levels) for env in levels_to_test(COINRUN, trained, start, size)] == expected


@pytest.mark.parametrize(("stored", "expected"), [("eval/return_mean", None), ("eval/score", "eval/score")])
def test_an_old_run_gets_today_s_choice_and_loses_the_keys_that_had_no_effect(stored, expected):
    config = {
        "callbacks": {"checkpoints": {"monitor": stored}},
        "env": {"id": "A", "wrappers": [{"entry_point": "a:B", "c": 1}]},
    }
    upgrade_config(config)
    assert config["callbacks"] == {"checkpoints": {"monitor": expected}}
    assert config["env"]["wrappers"] == [{"entry_point": "a:B"}]


def test_a_policy_that_was_trained_without_an_environment_is_evaluated_in_wider_bounds():
    actions = np.linspace(0.1, 0.3, 8, dtype=np.float32)[:, None]
    train("run", "experiment=bc", f"data.dataset={write_hdf5('a.hdf5', actions=actions)}", "env.id=null")
    run(
        [
            "collect",
            "ckpt_path=run/checkpoints/last.ckpt",
            "env.id=Pendulum-v1",
            "steps=9",
            "out=b.hdf5",
            "explore=false",
        ]
    )
    with h5py.File("b.hdf5") as file:
        assert np.abs(file["actions"][:] - 0.2).max() <= 0.101
