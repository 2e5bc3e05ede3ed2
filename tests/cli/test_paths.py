"""Paths and names stay the text that was typed."""

import os
import shutil
from pathlib import Path

import pytest
import yaml

from voltrl.cli.config.compose import run_with_config
from voltrl.cli.main import run

from support import POINT, described, result, tiny, train

NAMES = ["1.10", "1e-3", "true", "20240101_1", "007", "inf", "it's", 'say "a"', "a,b", "[1]", "{a}", "f(2)"]
NAMES += ["a=b", "a:b", "a::b", "-x", "~draft", "$a$", "%d", "*", "é ü", "a\\b"]


def composed(command, *words):
    configs = []
    run_with_config(command, words, lambda config, given: configs.append(config))
    return configs


@pytest.mark.parametrize("name", NAMES)
def test_every_path_and_name_arrives_as_typed(name):
    Path(name).touch()
    words = [f"{key}={name}" for key in ("run_dir", "ckpt_path", "init_from", "run_id", "logger.name", "env.id")]
    (config,) = composed("train", "experiment=sac", "logger=wandb", *words)
    assert {config[key] for key in ("run_dir", "ckpt_path", "init_from", "run_id")} == {name}
    assert (config["logger"]["name"], config["env"]["id"]) == (name, name)
    assert composed("collect", f"out={name}")[0]["out"] == name
    if name not in ("[1]", "a,b"):  # for these keys, that is a list
        assert composed("report", f"runs={name}", f"published=[{name}, x]")[0]["runs"] == name
        assert composed("describe", f"dataset=[x,{name}]")[0]["dataset"] == ["x", name]


@pytest.mark.parametrize(
    ("typed", "value"),
    [
        ("null", None),
        ("NULL", None),
        ("'1.10'", "1.10"),
        ("'null'", "null"),
        (r"a\=b", "a=b"),
        ("r${seed}", "r0"),
        ("é${seed}", "é0"),
    ],
)
def test_hydra_s_own_spellings_keep_their_meaning(typed, value):
    assert composed("train", "experiment=sac", f"run_dir={typed}")[0]["run_dir"] == value


@pytest.mark.parametrize("values", ["1.10,1.1,it's,'a,b'", "choice(1.10, 1.1, it's, 'a,b')"])
def test_a_sweep_over_paths(values):
    configs = composed("train", "-m", "experiment=sac", f"run_dir={values}")
    assert [config["run_dir"] for config in configs] == ["1.10", "1.1", "it's", "a,b"]


def test_a_sweep_over_paths_in_a_yaml_file_of_an_experiment_named_like_a_number():
    Path("mine/experiment").mkdir(parents=True)
    recipe = "defaults: [sac, _self_]\nhydra: {sweeper: {params: {run_dir: '7.10,7.1', seed: 3}}}\n"
    Path("mine/experiment/2024.yaml").write_text(f"# @package _global_\n{recipe}")
    configs = composed("train", "-m", "--config-dir=mine", "experiment=2024")
    assert [(config["run_dir"], config["seed"]) for config in configs] == [("7.10", 3), ("7.1", 3)]


def test_paths_in_a_yaml_file():
    Path("mine/experiment").mkdir(parents=True)
    recipe = "defaults: [qtransformer, _self_]\nrun_dir: 1.10\ninit_from: no\nseed: 0x10\ndata: {dataset: [007, 1e3]}\n"
    Path("mine/experiment/own.yaml").write_text(f"# @package _global_\n{recipe}")
    (config,) = composed("train", "--config-dir=mine", "experiment=own")
    assert [config[key] for key in ("run_dir", "init_from", "ckpt_path", "seed")] == ["1.10", "no", None, 16]
    assert config["data"]["dataset"] == ["007", "1e3"]


@pytest.mark.parametrize("name", ["1.10", "a::b", "-it's", "~draft"])
def test_a_run_in_such_a_folder_is_filmed_resumed_evaluated_and_reported(name, capsys):
    words = ["experiment=sac", "env.id=toy_envs:Lamp-v0", "video=true", "callbacks.video.size=16", "logger=tensorboard"]
    for steps in (1, 2):
        run(tiny(*words, f"run_dir={name}", f"trainer.max_steps={steps}"))
    assert (os.listdir(), result(name)["updates"]) == ([name], 2)
    assert Path(name, "media/eval-00000002.mp4").exists()
    assert yaml.safe_load(Path(name, "config.yaml").read_text())["run_dir"] == name
    run(["eval", f"ckpt_path={name}/checkpoints/last.ckpt", f"run_dir={name}0", "seed=0"])
    assert result(f"{name}0")["returns"] == result(name)["returns"]
    run(["collect", "policy=random", "env.id=CartPole-v1", "steps=9", f"out={name}1/a.hdf5"])
    assert described(capsys, f"{name}1")["steps"] == 9


def test_a_report_takes_folders_that_look_like_numbers():
    shutil.copytree(train("20240101_1", *POINT, "trainer.max_steps=1"), "202401011")
    Path("202401011/result.json").unlink()
    run(["report", "runs=20240101_1", "out=1.10"])
    assert "unfinished" not in Path("1.10/tables/runs.csv").read_text()
