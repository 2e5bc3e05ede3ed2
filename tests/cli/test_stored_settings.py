"""A run continues on its stored settings, and refuses a difference that the user typed."""

import shutil
from pathlib import Path

import pytest
import torch
import yaml

from voltrl.cli.main import run
from voltrl.errors import UserError

from support import POINT, ROOT, assert_same_run, callback, last_checkpoint, result, snapshot, tiny, train, train_until
from toy_envs import Point

MINE = ("--config-dir=configs", "experiment=mine", "trainer.accelerator=cpu")
RECIPE = {
    "env": {"id": "toy_envs:Point-v0", "kwargs": {"reward_scale": 2}},
    "env_steps": 50,
    "model": {"width": 8},
    "data": {"warmup_steps": 20, "batch_size": 8, "eval_every": 10, "capacity": 100},
    "callbacks": {"evaluation": {"episodes": 2}},
}


def write_recipe(**changes):
    Path("configs/experiment").mkdir(parents=True, exist_ok=True)
    content = yaml.safe_dump({"defaults": ["sac", "_self_"], **RECIPE, **changes})
    Path("configs/experiment/mine.yaml").write_text(f"# @package _global_\n{content}")


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    return train_until(13, tmp_path_factory.mktemp("stopped"), *POINT)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("+data.burst=5", "data.burst is 5, but was 1"),
        ("+data.dataset=pendulum-random-local", "data.dataset is pendulum-random-local, but was null"),
        ("+env.kwargs.unrepeatable=null", "env.kwargs.unrepeatable is null, but was not set"),
        ("~model.width", "model.width is 256, but was 16"),
        ("model._target_=voltrl.algorithms.gac.GAC", "model._target_ is voltrl.algorithms.gac.GAC"),
        ("data=tdmpc2", "data._target_"),
    ],
)
def test_a_typed_difference_is_refused_even_if_no_yaml_lists_it(stopped, change, message):
    before = snapshot(shutil.copytree(stopped, "run"))
    with pytest.raises(UserError, match=message):
        train("run", *POINT, change)
    assert snapshot("run") == before


def test_spelling_out_what_the_run_had_is_no_difference(stopped):
    shutil.copytree(stopped, "run")
    train("run", *POINT, "+data.burst=1", "model.lr=0.001", "~model.layers", "model=sac")
    assert_same_run("run", train("straight", *POINT))


@pytest.mark.parametrize(
    ("changes", "notes"),
    [
        ({"model": {"width": 32, "lr": 0.1}}, ["model.width stays 8, not 32", "model.lr stays 0.001, not 0.1"]),
        (
            {"data": {**RECIPE["data"], "burst": 5, "eval_every": 7}},
            ["data.burst stays 1, not 5", "eval_every stays 10"],
        ),
        ({"env_steps": 30, "callbacks": {}, "seed": 4}, ["env_steps stays 50, not 30", "episodes stays 2, not 10"]),
        (
            {"env": {"id": "Pendulum-v1", "action_repeat": 2}},
            ["env.id stays toy_envs:Point-v0", "reward_scale stays 2"],
        ),
        (
            {"model": {"_target_": "voltrl.algorithms.gac.GAC", "head_start": 3}},
            ["_target_ stays voltrl.algorithms.sac"],
        ),
        ({"compile": "eager", "matmul_precision": "medium"}, ["compile stays auto", "matmul_precision stays highest"]),
    ],
)
def test_a_run_outlives_a_change_to_its_recipe_and_says_so(changes, notes, capsys):
    write_recipe()
    run(["train", *MINE, "run_dir=straight"])
    with pytest.raises(SystemExit):
        run(["train", *MINE, "run_dir=run", *callback("SignalAt", update=13, name="SIGTERM", ranks="all")])
    write_recipe(**changes)
    capsys.readouterr()
    run(["train", *MINE, "run_dir=run"])
    output = capsys.readouterr().out
    assert [note for note in notes if note not in output] == []
    assert_same_run("straight", "run")
    before = snapshot("run")
    run(["train", *MINE, "run_dir=run"])
    assert snapshot("run") == before


def test_a_class_that_has_moved_is_the_same_class(capsys):
    write_recipe()
    run(["train", *MINE, "run_dir=run", "env_steps=25"])
    write_recipe(model={"width": 8, "_target_": "voltrl.algorithms.sac.module.SAC"})
    run(["train", *MINE, "run_dir=run", "env_steps=50"])
    assert "stays" not in capsys.readouterr().out
    assert result("run")["env_steps"] == 50


def test_a_budget_stays_until_another_is_typed(capsys):
    assert result(train(train("run", *POINT, "trainer.max_steps=5"), *POINT))["updates"] == 5
    assert "trainer.max_steps stays 5, not 30" in capsys.readouterr().out


def test_a_released_run_continues_although_a_new_recipe_has_its_name(capsys):
    shutil.copytree(ROOT / "tests/frozen/format1/sac", "run")
    train("run", "experiment=sac", "trainer.max_steps=14")
    assert "model.width stays 4, not 16" in capsys.readouterr().out
    assert (result("run")["env"], result("run")["updates"]) == ("toy_envs:Point-v0", 14)


def test_debug_tiny_is_a_typed_difference_and_leaving_it_out_is_none(stopped, capsys):
    write_recipe()
    run(["train", *MINE, "run_dir=full", "env_steps=22"])
    with pytest.raises(UserError, match=r"model\.width is 16, but was 8"):
        train("full", *MINE)
    run(["train", *POINT, f"run_dir={shutil.copytree(stopped, 'run')}"])
    assert "trainer.max_steps stays 30" in capsys.readouterr().out
    assert result("run")["updates"] == 30


def test_the_command_that_began_a_run_continues_it_past_its_first_budget():
    train_until(35, train("run", *POINT), *POINT, "trainer.max_steps=40")
    assert result(train("run", *POINT))["updates"] == 40


def test_a_requeued_job_finds_its_folder_after_its_recipe_has_changed(monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "77")
    write_recipe()
    run(["train", *MINE])
    write_recipe(model={"width": 4})
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    run(["train", *MINE])
    (folder,) = Path("runs").iterdir()
    assert last_checkpoint(folder)["voltrl"]["arguments"]["width"] == 8


def test_matmul_precision_holds_for_the_run_and_its_evaluation_and_may_change(capsys, monkeypatch):
    train_until(5, "run", *POINT, "matmul_precision=high")
    assert last_checkpoint("run")["run"]["layout"]["matmul_precision"] == "high"
    seen, step = set(), Point.step
    monkeypatch.setattr(Point, "step", lambda *args: (seen.add(torch.get_float32_matmul_precision()), step(*args))[1])
    run(["eval", "ckpt_path=run/checkpoints/last.ckpt"])
    assert (seen, torch.get_float32_matmul_precision()) == ({"high"}, "highest")
    train("run", *POINT, "matmul_precision=highest")
    assert "matmul_precision high → highest. The run is no longer bit-identical" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"matmul_precision=tf32 is not valid.*'high'"):
        run(tiny(*POINT, "matmul_precision=tf32"))


def test_the_default_matmul_precision_yields_to_the_user_s_own_script():
    torch.set_float32_matmul_precision("high")
    try:
        folders = [
            train(name, *POINT, "trainer.max_steps=1", *words)
            for name, words in (("a", []), ("b", ["matmul_precision=highest"]))
        ]
    finally:
        torch.set_float32_matmul_precision("highest")
    assert [last_checkpoint(folder)["run"]["layout"]["matmul_precision"] for folder in folders] == ["high", "highest"]
