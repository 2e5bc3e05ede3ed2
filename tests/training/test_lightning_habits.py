"""A Lightning user's callbacks, logging, loading and evaluation work as they do elsewhere."""

import copy
import re
from functools import partial
from pathlib import Path

import gymnasium as gym
import pytest
import torch
from pytorch_lightning.callbacks import EarlyStopping, LambdaCallback, LearningRateMonitor, ModelCheckpoint

import voltrl
from voltrl.algorithms.ppo import PPO
from voltrl.algorithms.sac import SAC, SACDataModule
from voltrl.callbacks import Checkpoints, Evaluation, MetricsCSV
from voltrl.cli.main import run
from voltrl.data import OfflineDataModule, RolloutDataModule
from voltrl.errors import UserError
from voltrl.report import write_report
from voltrl.report.groups import group_runs
from voltrl.report.runs import read_runs

from support import POINT, differences, metrics, quiet_trainer, result, snapshot, train, write_hdf5
from toy_algorithms import FixedData, Regression
from toy_envs import Point

TASK = "toy_envs:Point-v0"


def sac(env=TASK, seed=0, batch_size=8, **settings):
    torch.manual_seed(seed)
    data = SACDataModule(env, warmup_steps=10, batch_size=batch_size, eval_every=10, seed=seed)
    return SAC(data.spec, width=8, **settings), data


def fit(folder, model, data, **options):
    callbacks = [Evaluation(episodes=2), Checkpoints()]
    kept = {"default_root_dir": folder, "logger": MetricsCSV(folder), "enable_checkpointing": True}
    trainer = quiet_trainer(max_steps=20, callbacks=callbacks, **kept, **options)
    trainer.fit(model, data)
    return trainer


@pytest.mark.parametrize("period", [2, 100])
def test_early_stopping_and_model_checkpoint_monitor_recorded_values(period, capsys):
    stop = EarlyStopping("train/step", mode="min", patience=2)
    best = ModelCheckpoint("saved", "{step}", monitor="train/step", mode="min")
    trainer = quiet_trainer(max_steps=100, log_every_n_steps=period, callbacks=[stop, best], enable_checkpointing=True)
    trainer.fit(Regression(), FixedData())
    assert (trainer.global_step, Path(best.best_model_path).name) == (21, "step=7.ckpt")
    assert "stopped early, at update 21 of 100. Monitored metric train/step did not improve" in capsys.readouterr().out


def test_a_run_that_uses_up_its_budget_has_not_stopped_early(capsys):
    train("run", *POINT, "env_steps=33")
    assert "early" not in capsys.readouterr().out


def test_early_stopping_from_the_command_line(capsys):
    stop = [
        "+callbacks.stop._target_=pytorch_lightning.callbacks.EarlyStopping",
        "+callbacks.stop.stopping_threshold=1e9",
    ]
    assert result(train("run", *POINT, *stop, "+callbacks.stop.monitor=train/critic_loss"))["updates"] == 10
    assert "stopped early, at update 10 of 30" in capsys.readouterr().out
    with pytest.raises(UserError, match=r"val_loss.*train/critic_loss"):
        train("other", *POINT, *stop, "+callbacks.stop.monitor=val_loss")


def test_log_record_and_learning_rates_share_their_rows_across_a_resume():
    class Logging(Regression):
        def training_step(self, batch):
            super().training_step(batch)
            self.log("mine", float(self.global_step))

    for resumed, updates in ((0, 8), (8, 13)):
        options = {"logger": MetricsCSV(".", resumed), "callbacks": [LearningRateMonitor()], "log_every_n_steps": 4}
        trainer = quiet_trainer(max_steps=updates, **options)
        trainer.fit(Logging(optimizers=2), FixedData(), ckpt_path="saved.ckpt" if resumed else None)
        trainer.save_checkpoint("saved.ckpt")
    rows = [
        [float(row[name]) for name in ("step", "mine", "train/step", "lr-head0", "lr-head1")] for row in metrics(".")
    ]
    assert rows == [[step, step, mean, 0.1, 0.1] for step, mean in ((4, 2.5), (8, 6.5), (12, 10.5), (13, 13))]


def test_load_from_checkpoint():
    path = train("run", *POINT) / "checkpoints/last.ckpt"
    model = SAC.load_from_checkpoint(path, map_location="cpu", discount=0.5)
    assert (model.discount, model.width) == (0.5, 16)
    assert differences(dict(model.state_dict()), dict(voltrl.load_model(path).state_dict())) == []
    with pytest.raises(UserError, match="Did you mean discount"):
        SAC.load_from_checkpoint(path, discont=0.5)
    with pytest.raises(UserError, match=r"holds a .*SAC, not a PPO"):
        PPO.load_from_checkpoint(path)


@pytest.mark.parametrize(
    "make", [lambda: gym.make(TASK), lambda: lambda: gym.make(TASK), lambda: gym.wrappers.TimeLimit(Point(), 15)]
)
def test_an_environment_object_or_function_trains_as_its_id_does(make):
    named, given = fit("named", *sac()), fit("given", *sac(make()))
    assert differences(*(dict(each.lightning_module.state_dict()) for each in (named, given))) == []
    assert metrics("named") == metrics("given")
    with pytest.raises(UserError, match=r"Set env\.id"):
        run(["eval", "ckpt_path=given/checkpoints/last.ckpt"])
    run(["eval", "ckpt_path=given/checkpoints/last.ckpt", f"env.id={TASK}", "run_dir=evaluated", "seed=0"])
    assert result("evaluated")["return_mean"] == float(metrics("given")[-1]["eval/return_mean"])


def test_every_datamodule_takes_an_environment_class():
    path = write_hdf5("data.hdf5", observation_size=2)
    assert OfflineDataModule(path, Point).spec == RolloutDataModule(Point).spec == SACDataModule(TASK).spec


def test_a_function_that_shares_one_environment_is_refused():
    env = Point()
    with pytest.raises(UserError, match="same environment each time"):
        SACDataModule(lambda: env)


@pytest.mark.parametrize("method", ["validate", "test"])
def test_validate_and_test_evaluate_and_leave_the_run_alone(method):
    model, data = sac()
    trainer = fit("run", model, data)
    returns, files = [float(row["eval/return_mean"]) for row in metrics("run")], snapshot("run")
    latest, best = getattr(trainer, method)(model, data)[0], getattr(trainer, method)(ckpt_path="best")[0]
    for logged, expected in ((latest, returns[-1]), (best, max(returns))):  # `test` plays new episodes
        assert (logged["eval/return_mean"] == pytest.approx(expected)) == (method == "validate")
    assert snapshot("run") == files
    trainer.fit_loop.epoch_loop.max_steps = 30
    trainer.fit(model, data)
    assert (metrics("run")[-1]["step"], data.env_steps) == ("30", 40)


def test_a_bare_trainer_evaluates_a_loaded_model():
    path, trainer = train("run", *POINT, "callbacks.evaluation.episodes=10") / "checkpoints/last.ckpt", quiet_trainer()
    (logged,) = trainer.validate(SAC.load_from_checkpoint(path), datamodule=SACDataModule(TASK))
    assert logged["eval/return_mean"] == pytest.approx(result("run")["return_mean"])
    assert not any(isinstance(callback, Evaluation) for callback in trainer.callbacks)
    with pytest.raises(UserError, match="has no environment"):
        trainer.test(Regression(), FixedData())


def test_a_validation_loop_of_the_user_s_own_runs_as_usual():
    class Validating(Regression):
        def validation_step(self, batch):
            self.log("val_step", float(self.global_step), batch_size=1)

    class WithValidation(FixedData):
        def val_dataloader(self):
            return [torch.zeros(1)]

    trainer = quiet_trainer(max_steps=7, val_check_interval=3, logger=MetricsCSV("."))
    trainer.fit(Validating(), WithValidation())
    assert [(row["step"], row["val_step"]) for row in metrics(".") if "val_step" in row] == [("3", "3.0"), ("6", "6.0")]


def test_a_script_s_runs_go_into_a_report():
    returns = {}
    for name, settings in {"a": {}, "b": {"lr": 0.01}, "c": {"batch_size": 4}}.items():
        for seed in (0, 1):
            fit(f"runs/{name}{seed}", *sac(seed=seed, **settings))
        returns[name] = sum(float(metrics(f"runs/{name}{seed}")[-1]["eval/return_mean"]) for seed in (0, 1)) / 2
    write_report("runs", "report")
    text = "".join(path.read_text() for path in Path("report").rglob("*.csv"))
    for name, label in {"a": "8 lr=0.0003", "b": "8 lr=0.01", "c": "4 lr=0.0003"}.items():
        assert any(
            f"SAC batch_size={label}" in line and f"{returns[name]:.3g}"[:-1] in line for line in text.split("\n")
        )


def test_a_script_that_resumes_keeps_its_curve(capsys):
    fit("run", *sac())
    options = {"logger": MetricsCSV("run"), "callbacks": [Evaluation(2), Checkpoints()], "enable_checkpointing": True}
    trainer = quiet_trainer(max_steps=30, default_root_dir="run", gradient_clip_val=3, **options)
    trainer.fit(*sac(), ckpt_path="run/checkpoints/last.ckpt")
    assert [row["step"] for row in metrics("run")] == ["10", "20", "30"]
    assert re.findall("starts anew|gradient_clip_val None → 3", capsys.readouterr().out) == [
        "gradient_clip_val None → 3"
    ]


def test_a_report_tells_a_script_s_tasks_apart():
    for scale in (1.0, 2.0):
        fit(f"runs/{scale}", *sac(partial(gym.make, TASK, reward_scale=scale)))
    tasks = [group.task for group in group_runs(read_runs([Path("runs")])[0])[0]]
    assert tasks == [f"Point-v0 (from Python) reward_scale={scale}" for scale in (1.0, 2.0)]


class Narrow(SAC):
    def __init__(self, spec, width=4):
        super().__init__(spec, width=width, layers=1)


def test_a_subclass_with_fewer_arguments_loads():
    data = sac()[1]
    fit("run", Narrow(data.spec, width=6), data)
    model = Narrow.load_from_checkpoint("run/checkpoints/last.ckpt")
    assert (model.width, model.layers) == (6, 1)
    with pytest.raises(UserError, match="no setting discount"):
        voltrl.load_policy("run/checkpoints/last.ckpt", discount=0.5)


def test_a_model_can_be_copied_while_it_trains():
    copies, (model, data) = [], sac()
    snapshots = LambdaCallback(on_train_batch_end=lambda _, module, *rest: copies.append(copy.deepcopy(module)))
    quiet_trainer(max_steps=2, accumulate_grad_batches=2, callbacks=[snapshots]).fit(model, data)
    assert [torch.equal(each.log_temperature, model.log_temperature) for each in copies] == [False, True]


def test_callbacks_that_wait_for_validation_act_after_the_evaluation():
    stop = EarlyStopping("train/step", patience=1, check_on_train_epoch_end=False)
    best = ModelCheckpoint("saved", "{step}", monitor="train/step", save_on_train_epoch_end=False)
    trainer = quiet_trainer(max_steps=100, callbacks=[stop, best], enable_checkpointing=True)
    trainer.fit(Regression(), FixedData())
    assert (trainer.global_step, Path(best.best_model_path).name) == (14, "step=7.ckpt")


def test_a_subclass_that_drops_our_callback_is_told():
    model = Regression()
    model.configure_callbacks = list
    with pytest.raises(UserError, match=r"super\(\).configure_callbacks"):
        quiet_trainer(max_steps=1).fit(model, FixedData())
