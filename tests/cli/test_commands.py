import gc
import os
import pty
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import h5py
import numpy as np
import pytest
import pytorch_lightning as pl

import voltrl
from voltrl.algorithms.sac import SAC
from voltrl.cli.main import main, run
from voltrl.core import EnvConfig
from voltrl.core.policy import RandomPolicy
from voltrl.data import OfflineDataModule, dataset_writer
from voltrl.data.dataset_writer import record_dataset
from voltrl.envs import env_spec
from voltrl.errors import UserError

from support import POINT, ROOT, callback, command, last_checkpoint, result, shell, snapshot, tiny, train, write_hdf5


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return train(tmp_path_factory.mktemp("run"), "experiment=sac") / "checkpoints" / "last.ckpt"


def test_the_scripts_print_plain_lines_and_no_warnings():
    done = shell([sys.executable, ROOT / "src" / "train.py", "experiment=qtransformer", "debug=tiny"])
    assert (done.returncode, done.stderr) == (0, "")
    assert not re.search("[\x1b\r]", done.stdout)
    labels = [line.split()[0] for line in done.stdout.splitlines() if not line.startswith("Generating")]
    assert labels == [
        "Algorithm",
        "Data",
        "Task",
        "Observation",
        "Devices",
        "Run",
        "10/30",
        "20/30",
        "30/30",
        "Result",
        "Time",
        "Curve",
    ]
    assert os.listdir() == ["runs"]
    (folder,) = Path("runs").iterdir()
    done = shell([sys.executable, ROOT / "src" / "eval.py", f"ckpt_path={folder}/checkpoints/best.ckpt", "episodes=3"])
    assert (done.returncode, done.stderr) == (0, "")
    (evaluated,) = set(Path("runs").iterdir()) - {folder}
    assert (result(evaluated)["episodes"], result(evaluated)["experiment"]) == (3, "qtransformer")


@pytest.mark.slow
def test_a_terminal_gets_one_bar_over_the_whole_run():
    reader, writer = pty.openpty()
    variables = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}
    with subprocess.Popen(command(*tiny(*POINT)), stdout=writer, stderr=writer, env=variables) as job:
        os.close(writer)
        screen = b""
        with open(reader, "rb", buffering=0) as terminal, pytest.raises(OSError, match="Input/output"):  # noqa: PT012
            while True:
                screen += terminal.read(4096)
    assert job.returncode == 0
    (bar,) = [line for line in screen.decode().split("\n") if "━" in line]
    assert re.search(r"30/30 updates +[\d.]+/s +0:00:00 left +return -\d", bar)


@pytest.mark.parametrize("arguments", [[], ["train"], ["--help"]])
def test_no_arguments_list_what_exists(arguments, capsys):
    main(arguments)
    assert re.search(r"voltrl collect(.|\n)*qtransformer_bc +\w(.|\n)*sac_paper", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean train"),
        ("train seed=1", "Choose an experiment"),
        ("train experiment=qtransformr", r"Did you mean qtransformer\?(.|\n)*sac_paper"),
        ("train experiment=sac logger=wanb", "Did you mean wandb"),
        ("train experiment=sac model.widht=3", "no setting model.widht. Did you mean model.width"),
        ("train experiment=sac +model.widht=3", "no setting model.widht. Did you mean model.width"),
        ("train experiment=qtransformer +model.laers=3", "Did you mean model.layers"),
        ("train experiment=sac model.learning_rate=1e-3", r"Did you mean model\.lr\?"),
        ("train experiment=sac +model.gamma=0.9", r"Did you mean model\.discount\?"),
        ("train experiment=sac model.batch_size=8", r"Did you mean data\.batch_size\?"),
        ("train experiment=sac model.effort=1", r"no setting model\.effort\.\n.*\+model\.effort"),
        ("train experiment=mine", r"add --config-dir FOLDER\.$"),
        ("train experiment=sac env.id=toy_envs.py:Point-v0", "write env.id=toy_envs:Point-v0"),
        ("train experimnt=sac", "Did you mean experiment"),
        ("train experiment=sac model.lr=fast", "model.lr=fast is not valid"),
        ("train experiment=sac model.discount=2", "discount must be between 0 and 1"),
        ("train experiment=sac model._target_=no.Such", "Cannot build model"),
        ("train experiment=sac seed=${nothing}", "seed"),
        ("train experiment=sac data.batch_size=0", "batch_size must be greater than 0"),
        ("train experiment=sac data.storage=tape", "data.storage=tape.*'memory', 'host', 'disk' or 'device'"),
        ("train experiment=sac env.id=Pendulm-v1", "Did you mean.*Pendulum"),
        ("train experiment=sac env.id=CartPole-v1", r"SAC needs continuous actions.*\n.*try experiment=dqn"),
        ("train experiment=sac env.id=null", "needs an environment"),
        ("train experiment=sac env_steps=500", "before its first update"),
        ("train experiment=sac env_steps=null", "no end"),
        ("train experiment=sac trainer.max_steps=0", "at least 1"),
        ("train experiment=sac trainer.devices=0", "trainer settings"),
        ("train experiment=sac trainer.num_nodes=2", "torchrun or srun"),
        ("train experiment=sac ~seed", "seed cannot be deleted"),
        ("train experiment=sac ~trainer.max_steps", "trainer.max_steps cannot be deleted"),
        (
            "train experiment=sac +trainer.plugins={_target_:pytorch_lightning.plugins.DoublePrecision}",
            "64-true is not",
        ),
        (
            "train experiment=sac "
            "env.wrappers=[{entry_point:gymnasium.wrappers.FrameStackObservation,kwargs:{stack_size:0}}]",
            "Cannot apply the wrapper",
        ),
        ("train experiment=sac trainer=null", "string or a list"),
        ("train experiment=sac trainer.precision=64", "bf16-mixed"),
        ("train experiment=sac ckpt_path=missing.ckpt", "no checkpoint at missing.ckpt"),
        ("train experiment=sac run_dir=nan.hdf5/run", "Cannot write"),
        ("train experiment=qtransformer env_steps=5", "learns offline"),
        ("train experiment=qtransformer model.heads=5", "multiple of 10, which is twice heads=5"),
        ("train experiment=qtransformer data.dataset=missing.hdf5", "no file missing.hdf5"),
        ("train experiment=qtransformer data.dataset=hopper-medum-v2", "Did you mean hopper-medium-v2"),
        ("train experiment=qtransformer data.dataset=hopper-medium-v2", "Cannot download"),
        ("train experiment=qtransformer data.dataset=empty", "folder without a dataset"),
        ("train experiment=qtransformer data.dataset=nan.hdf5", "rewards has a NaN in row 0"),
        ("train experiment=qtransformer data.dataset=small.hdf5", "does not fit Hopper-v4"),
        ("eval", "ckpt_path="),
        ("collect policy=random env.id=Pendulum-v1 steps=5 out=a.hdf5 device=gpu", "device is cpu, cuda"),
        ("collect policy=random env.id=Pendulum-v1 steps=5 out=a.hdf5 device=cuda:99", "cuda:99 is not here"),
        ("collect policy=random env.id=Pendulum-v1", "steps=N out="),
        ("collect steps=5 out=a.hdf5", "either ckpt_path"),
        ("collect policy=random steps=5 out=a.hdf5", "Set env.id"),
        ("collect policy=random env.id=Pendulum-v1 steps=5 out=nan.hdf5", "overwrite=true"),
    ],
)
def test_a_mistake_gets_a_short_message_and_leaves_nothing_behind(arguments, message, capsys):
    write_hdf5("nan.hdf5", rewards=np.full(8, np.nan))
    write_hdf5("small.hdf5")
    Path("empty").mkdir()
    with pytest.raises(SystemExit) as stop:
        main(arguments.split())
    errors = capsys.readouterr().err
    assert stop.value.code == 2
    assert re.search(message, errors)
    assert len(errors.partition("Experiments:")[0].splitlines()) <= 3
    assert list(Path().glob("runs/*")) == []


class WithAPath(SAC):
    def __init__(self, spec, *, table: Path = Path(), **settings):
        super().__init__(spec, **settings)


class KeepsAnArray(pl.Callback):
    def state_dict(self):
        return {"counts": np.zeros(2)}


def test_what_a_checkpoint_cannot_hold_is_refused_early():
    with pytest.raises(UserError, match=r"model\.table is .*a checkpoint cannot hold that PosixPath"):
        train(
            "run",
            *POINT,
            f"model._target_={__name__}.WithAPath",
            "+model.table=t",
            *callback("FailAt", update=1, rank=0),
        )
    assert not Path("run").exists()
    with pytest.raises(UserError, match="cannot be read back, because it holds a numpy"):
        train("run", *POINT, f"+callbacks.own._target_={__name__}.KeepsAnArray", *callback("FailAt", update=11, rank=0))


def test_a_bug_keeps_its_traceback():
    with pytest.raises(ZeroDivisionError):
        main(tiny(*POINT, *callback("FailAt", update=2, rank=0)))


@pytest.mark.parametrize(
    ("budgets", "updates"),
    [
        (["env_steps=70"], 50),
        (["env_steps=7e1", "trainer.max_steps=40"], 40),
        (["env_steps=30", "trainer.max_steps=40"], 10),
    ],
)
def test_a_given_budget_replaces_the_recipe_s_and_the_first_of_two_ends_the_run(budgets, updates):
    assert result(train("run", *POINT, *budgets))["updates"] == updates


def test_a_user_s_own_configs_and_awkward_paths():
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/own.yaml").write_text(
        "# @package _global_\ndefaults: [sac, _self_]\nenv: {id: 'toy_envs:Point-v0'}"
    )
    run(["train", "experiment=own", "--config-dir", "mine", "debug=tiny", "run_dir=résultats (2)/a b"])
    assert result("résultats (2)/a b")["env"] == "toy_envs:Point-v0"


@pytest.mark.parametrize(("env", "length"), [("auto", 7), ("Pendulum-v1", 7), ("Hopper-v4", 200)])
def test_a_recipe_s_env_settings_hold_unless_the_dataset_is_for_another_task(env, length):
    Path("mine/experiment").mkdir(parents=True)
    recipe = f"# @package _global_\ndefaults: [qtransformer, _self_]\nenv: {{id: {env}, max_episode_steps: 7}}"
    Path("mine/experiment/own.yaml").write_text(recipe)
    folder = train("run", "--config-dir=mine", "experiment=own", "data.dataset=pendulum-random-local", "logger=null")
    assert (result(folder)["env"], result(folder)["length_mean"]) == ("Pendulum-v1", length)


def test_a_monitor_that_is_not_logged_is_refused_with_nothing_lost():
    with pytest.raises(UserError, match=r"eval/score is not logged.*eval/return_mean"):
        train("run", *POINT, "callbacks.checkpoints.monitor=eval/score")
    assert last_checkpoint("run")["global_step"] == 10


def test_without_an_environment_a_run_trains_and_reports_no_evaluation():
    folder = train("run", "experiment=qtransformer", f"data.dataset={write_hdf5('data.hdf5', 8, 2)}", "env.id=null")
    assert [result(folder)[key] for key in ("updates", "env", "return_mean", "episodes")] == [30, None, None, 0]
    run(["eval", "ckpt_path=run/checkpoints/last.ckpt", "env.id=toy_envs:Point-v0", "run_dir=evaluated"])
    assert result("evaluated")["episodes"] == 2


def test_eval_refuses_another_task_and_a_training_folder(checkpoint):
    before = snapshot(checkpoint.parents[1])
    with pytest.raises(UserError, match=r"does not fit Hopper-v4.*\[3\].*\[11\]"):
        run(["eval", f"ckpt_path={checkpoint}", "env.id=Hopper-v4"])
    with pytest.raises(UserError, match="holds a training run"):
        run(["eval", f"ckpt_path={checkpoint}", f"run_dir={checkpoint.parents[1]}"])
    assert snapshot(checkpoint.parents[1]) == before


def test_collect_records_a_policy_in_the_environment_s_units(checkpoint):
    run(["collect", f"ckpt_path={checkpoint}", "steps=1234", "out=new/data.hdf5", "explore=false"])
    data = OfflineDataModule("new/data.hdf5")
    assert (data.env.id, data.episodes.lengths.tolist()) == ("Pendulum-v1", [200] * 6 + [34])
    np.testing.assert_allclose(
        data.episodes.actions, voltrl.load_policy(checkpoint).act(data.episodes.observations), atol=1e-5
    )
    assert len(np.unique(data.episodes.observations[::200], axis=0)) == 7


def test_collect_writes_flags_and_final_observations_right():
    for out, seed in (("a.hdf5", 0), ("b.hdf5", 0), ("c.hdf5", 1)):
        run(["collect", "policy=random", "env.id=toy_envs:Counting-v0", "steps=2500", f"out={out}", f"seed={seed}"])
    assert Path("a.hdf5").read_bytes() == Path("b.hdf5").read_bytes() != Path("c.hdf5").read_bytes()
    with h5py.File("a.hdf5") as file:
        data = {name: array[()] for name, array in file.items()}
    tag, count = data["next_observations"].T
    terminated = (tag % 2 == 0) & (count == 2 + tag % 5)
    assert np.array_equal(data["observations"] + [0, 1], data["next_observations"])
    assert np.array_equal(data["rewards"], count)
    assert np.array_equal(data["terminals"], terminated)
    assert np.array_equal(data["timeouts"], ((count == 8) | (np.arange(2500) == 2499)) & ~terminated)
    assert data["actions"].max(0) == pytest.approx([10, 4], abs=0.1)


@pytest.mark.parametrize("env", ["Pendulum-v1", "toy_envs:Endless-v0"])
def test_collect_s_memory_does_not_grow_with_its_steps(env, monkeypatch):
    monkeypatch.setattr(dataset_writer, "_CHUNK_BYTES", 4000)
    monkeypatch.setattr(dataset_writer, "_MAX_ENVS", 2)
    gc.set_threshold(700)  # as in a command
    peaks = []
    for steps in (50, 1100, 3000):  # the first also imports, and the others use both environments
        gc.collect()
        tracemalloc.start()
        record_dataset(
            Path("data.hdf5"), RandomPolicy(env_spec(env)), EnvConfig(env), steps=steps, seed=0, explore=True, origin=""
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 30_000  # the further steps' arrays alone would be 49 kB
    assert OfflineDataModule("data.hdf5").episodes.lengths.tolist() == ([200] * 15 if "Pendulum" in env else [3000])


def test_a_simulator_s_lost_connection_is_not_called_a_full_disk(monkeypatch):
    def step(*_):
        raise ConnectionResetError

    monkeypatch.setattr("toy_envs.Point.step", step)
    with pytest.raises(RuntimeError, match="The environment or the policy failed"):
        run(["collect", "policy=random", "env.id=toy_envs:Point-v0", "steps=5", "out=a.hdf5"])
    assert os.listdir() == []
