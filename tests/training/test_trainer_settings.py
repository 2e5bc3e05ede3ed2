"""The Trainer's settings mean what they mean elsewhere in Lightning, or a refusal names one that does the job."""

import logging
from pathlib import Path

import pytest
import torch
from pytorch_lightning.callbacks import LambdaCallback
from pytorch_lightning.plugins import MixedPrecision
from torch.nn.utils import parameters_to_vector

from voltrl.algorithms.sac import SAC, SACDataModule
from voltrl.callbacks import Evaluation
from voltrl.cli.main import run
from voltrl.data import OfflineDataModule
from voltrl.errors import UserError

from jobs import Job
from support import (
    POINT,
    assert_same_run,
    callback,
    differences,
    last_checkpoint,
    learned_state,
    metrics,
    probes,
    quiet_trainer,
    result,
    tiny,
    train,
    train_until,
    write_hdf5,
)
from toy_algorithms import FixedData, Regression


def evaluated_at(folder):
    return [int(row["step"]) for row in metrics(folder) if "eval/return_mean" in row]


@pytest.mark.parametrize(("algorithm", "size"), [("norm", torch.linalg.norm), ("value", lambda step: step.abs().max())])
def test_gradient_clip_val_clips_every_optimiser(algorithm, size):
    model = Regression(optimizers=2, max_grad_norm=1e-4)
    before = [parameters_to_vector(head.parameters()).clone() for head in model.heads]
    trainer = quiet_trainer(max_steps=1, gradient_clip_val=0.25, gradient_clip_algorithm=algorithm)
    trainer.fit(model, FixedData())
    for head, start in zip(model.heads, before, strict=True):
        assert size(parameters_to_vector(head.parameters()) - start).item() == pytest.approx(0.1 * 0.25, rel=1e-4)
    assert trainer.gradient_clip_val == 0.25


def test_clipping_is_a_part_of_the_run():
    train_until(7, "run", *POINT, "trainer.gradient_clip_val=0.01")
    with pytest.raises(UserError, match=r"gradient_clip_val is 0\.5, but was 0\.01"):
        train("run", *POINT, "+trainer.gradient_clip_val=0.5")
    assert_same_run(train("straight", *POINT, "trainer.gradient_clip_val=0.01"), train("run", *POINT))
    assert "train/critic_grad_norm" in metrics("run")[0]


@pytest.mark.parametrize("is_half", [False, True])
def test_accumulated_batches_give_the_step_of_their_joined_batch(is_half):
    """In 16 bits the scale doubles at each step, so a sum that ignored that would be far off."""
    models = []
    for batches in (1, 4):
        scaler = torch.amp.GradScaler("cpu", init_scale=4, growth_interval=1)
        data, model = FixedData(), Regression(optimizers=2)
        model.training_step = model.independent_step
        data.batch_size //= batches
        plugins = [MixedPrecision("16-mixed", "cpu", scaler)] * is_half
        quiet_trainer(max_steps=3, accumulate_grad_batches=batches, plugins=plugins).fit(model, data)
        assert model.sizes == [8 // batches] * 3 * batches
        models.append(model.state_dict())
    torch.testing.assert_close(*models, rtol=0, atol=3e-3 if is_half else 1e-6)


def test_targets_and_optimisers_move_once_in_an_accumulated_update():
    data = SACDataModule("toy_envs:Point-v0", warmup_steps=10, batch_size=4)
    model = SAC(data.spec, width=8, target_rate=0.5)
    start, trainer = (
        parameters_to_vector(model.critic.parameters()),
        quiet_trainer(max_steps=1, accumulate_grad_batches=3),
    )
    trainer.fit(model, data)
    halfway = (start + parameters_to_vector(model.critic.parameters())) / 2
    torch.testing.assert_close(parameters_to_vector(model.target_critic.parameters()), halfway, rtol=0, atol=1e-7)
    assert {state["step"].item() for each in trainer.optimizers for state in each.state.values()} == {1}


def test_ppo_with_two_half_batches_is_ppo_with_whole_ones():
    ppo = ["experiment=ppo", "env.id=CartPole-v1"]
    whole = learned_state(train("whole", *ppo))
    halves = learned_state(train("halves", *ppo, "data.batch_size=8", "trainer.accumulate_grad_batches=2"))
    assert whole["counters"] == halves["counters"]
    torch.testing.assert_close(whole["weights"], halves["weights"], rtol=0, atol=1e-4)


def test_each_accumulated_batch_is_mixed():
    train("offline", "experiment=qtransformer", "trainer.max_steps=1")
    online = ["experiment=qtransformer_finetune", "init_from=offline/checkpoints/last.ckpt", "trainer.max_steps=2"]
    online += ["data.dataset_fraction=0.5"]
    flags = probes(train("run", *online, "trainer.accumulate_grad_batches=2", *callback("Probe")))[0]["batch"][
        "from_dataset"
    ]
    assert [part.float().mean().item() for part in flags.chunk(2)] == [0.5, 0.5]


@pytest.mark.parametrize(
    ("settings", "updates"),
    [
        (["trainer.val_check_interval=12"], [12, 24, 30]),
        (["+trainer.val_check_interval=0.5", "trainer.max_steps=11"], [5, 10, 11]),
        (["trainer.check_val_every_n_epoch=2"], [20, 30]),
        (["trainer.limit_train_batches=8", "trainer.max_steps=17"], [8, 16, 17]),
    ],
)
def test_the_settings_for_validation_say_when_to_evaluate(settings, updates, capsys):
    train_until(7, "run", *POINT, *settings)
    assert evaluated_at(train("run", *POINT, *settings)) == updates
    assert "change data.eval_every from 10" in capsys.readouterr().out


def test_evaluating_more_often_leaves_a_run_of_epochs_as_long_as_it_was():
    model, data, ends = Regression(), FixedData(), []
    watch = LambdaCallback(on_train_epoch_end=lambda trainer, _: ends.append(trainer.global_step))
    trainer = quiet_trainer(max_epochs=2, val_check_interval=5, callbacks=[watch])
    trainer.fit(model, data)
    assert (ends, data.eval_every, trainer.max_epochs, trainer.val_check_interval) == ([5, 10, 14], 7, 2, 5)


@pytest.mark.parametrize("storage", ["memory", "disk"])
def test_overfit_batches_repeats_the_same_batches_with_new_noise(storage):
    data = OfflineDataModule(write_hdf5("data.hdf5", rows=500), None, batch_size=4, storage=storage)
    batches, noise = [], []

    def watch(trainer, module, batch, index):
        batches.append(tuple(batch["observation"][:, 0].tolist()))
        noise.append(torch.rand(()).item())

    callbacks = [LambdaCallback(on_train_batch_start=watch)]
    quiet_trainer(max_steps=7, overfit_batches=3, callbacks=callbacks).fit(Regression(max_grad_norm=1e-3), data)
    assert batches == (batches[:3] * 3)[:7]
    assert (len(set(batches)), len(set(noise))) == (3, 7)


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ([*POINT, "trainer.overfit_batches=2"], "data.warmup_updates"),
        (["experiment=qtransformer", "trainer.overfit_batches=0.1"], "data.num_episodes"),
        ([*POINT, "trainer.val_check_interval=00:00:10:00"], "every_seconds"),
        ([*POINT, "trainer.val_check_interval=3", "trainer.check_val_every_n_epoch=2"], "data.eval_every"),
        ([*POINT, "trainer.accumulate_grad_batches=0"], "at least 1"),
        (["experiment=ppo", "env.id=CartPole-v1", "trainer.accumulate_grad_batches=7"], "data.batch_size"),
        ([*POINT, "+trainer.enable_progress_bar=false"], "callbacks.progress=null"),
        ([*POINT, "trainer.max_time=90"], "DD:HH:MM:SS"),
        ([*POINT, "trainer.max_time=soon"], "DD:HH:MM:SS"),
    ],
)
def test_what_cannot_work_is_refused_with_what_would(settings, advice):
    with pytest.raises(UserError, match=advice):
        train("run", *settings)
    assert not Path("run/config.yaml").exists()


@pytest.mark.parametrize("devices", [1, 2])
def test_max_time_saves_and_stops_and_the_same_command_goes_on(devices):
    command = [*POINT, "trainer.max_steps=3", "data.eval_every=2", f"trainer.devices={devices}"]
    for update in (1, 2, 3):  # within an epoch, at its end, and the run's last
        job = Job(tiny("run_dir=run", *command, "trainer.max_time={microseconds: 1}"))
        assert (job.wait(), job.stdout.count("Stopped by trainer.max_time")) == (0, update < 3)
        assert (last_checkpoint("run")["global_step"], Path("run/result.json").exists()) == (update, update == 3)
    assert_same_run(train("straight", *command, "+trainer.max_time=00:01:00:00"), "run")


def test_a_sweep_goes_on_after_a_job_runs_out_of_time():
    run(tiny("-m", *POINT, "seed=1,2", "run_dir=sweep", "trainer.max_time={microseconds: 1}"))
    assert [last_checkpoint(job)["global_step"] for job in Path("sweep").glob("sac-*")] == [1, 1]


def test_the_profiler_reports_on_the_parts_of_an_update_and_changes_nothing(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pytorch_lightning"), "propagate", True)
    profiled = train("run", *POINT, "+trainer.profiler=simple")
    assert all(part in caplog.text for part in ("Profiler Report", "train_dataloader_next", "critic.backward"))
    assert differences(learned_state(profiled), learned_state(train("plain", *POINT))) == []


def test_fast_dev_run_makes_a_few_updates():
    data, evaluation = SACDataModule("toy_envs:Point-v0", warmup_steps=10, batch_size=4), Evaluation(episodes=1)
    trainer = quiet_trainer(fast_dev_run=3, callbacks=[evaluation])
    trainer.fit(SAC(data.spec, width=8), data)
    assert (trainer.global_step, evaluation.latest["episodes"]) == (3, 1)


def test_a_budget_in_steps_is_met_with_accumulation():
    assert result(train("run", *POINT, "env_steps=33", "trainer.accumulate_grad_batches=2"))["env_steps"] == 33


@pytest.mark.parametrize("precision", ["32", "bf16-mixed"])
def test_a_hook_that_logs_gradients_sees_them_before_they_are_clipped(precision):
    norms = []

    class Logging(Regression):
        def on_before_optimizer_step(self, optimizer):
            norms.append(self.heads[0].bias.grad.norm().item())

    model = Logging()
    quiet_trainer(max_steps=1, gradient_clip_val=0.01, precision=precision).fit(model, FixedData())
    assert norms[0] > 1 > 0.01 >= model.heads[0].bias.grad.norm().item()


def test_dreamer_accumulates_in_bf16():
    settings = ["trainer.precision=bf16-mixed", "trainer.accumulate_grad_batches=2", "trainer.max_steps=2"]
    assert result(train("run", "experiment=dreamer", *settings))["updates"] == 2


def test_a_run_goes_on_after_fast_dev_run_and_with_a_default_spelled_out():
    train("run", *POINT, "+trainer.fast_dev_run=true")
    assert result(train("run", *POINT, "trainer.accumulate_grad_batches=1"))["updates"] == 30


def test_a_limit_on_validation_batches_is_not_ignored_in_silence(capsys):
    train("run", *POINT, "trainer.max_steps=1", "+trainer.limit_val_batches=2")
    assert "callbacks.evaluation.episodes" in capsys.readouterr().out
