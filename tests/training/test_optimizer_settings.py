"""`optimizers.…` is the one route to another optimiser, schedule or clipping."""

import pytest
import torch

from voltrl.errors import UserError

from support import POINT, assert_same_run, last_checkpoint, metrics, quiet_trainer, train, train_until
from toy_algorithms import FixedData, Regression


def groups(folder):
    return [state["param_groups"] for state in last_checkpoint(folder)["optimizer_states"]]


def test_a_named_optimiser_s_settings_win_over_those_for_all(capsys):
    settings = ["optimizers.all.kind=sgd", "optimizers.all.momentum=0.5", "+optimizers.actor.momentum=0.9"]
    train("run", *POINT, *settings, "optimizers.actor.lr=1e-2", "optimizers.critic.max_grad_norm=3")
    assert [(group["lr"], group["momentum"]) for (group,) in groups("run")] == [(1e-3, 0.5), (1e-2, 0.9), (1e-3, 0.5)]
    assert all(float(metrics("run")[0][f"train/{name}_grad_norm"]) > 0 for name in ("actor", "critic", "temperature"))
    assert "critic: SGD, lr 0.001, gradient norm up to 3" in capsys.readouterr().out


@pytest.mark.parametrize("kind", ["Adam", "AdamW", "torch.optim:RAdam"])
def test_groups_keep_the_ratio_of_their_rates(kind):
    settings = [f"optimizers.model.kind={kind}", "optimizers.model.lr=0.002", "optimizers.model.betas=[0.5,0.6]"]
    train("run", "experiment=tdmpc2", "trainer.max_steps=1", "model.encoder_lr_scale=0.25", *settings)
    found = [(group.get("initial_lr", group["lr"]), tuple(group["betas"])) for group in groups("run")[0]]
    assert found == [(0.002, (0.5, 0.6)), (0.0005, (0.5, 0.6))]


@pytest.mark.parametrize(
    ("schedule", "factors"),
    [("linear", [0, 0.5, 1, 2 / 3, 1 / 3]), ("cosine", [0, 0.5, 1, 0.75, 0.25]), ("constant", [0, 0.5, 1, 1, 1])],
)
def test_schedules(schedule, factors):
    model, rates = Regression(), []
    model.optimizer_settings = {"all": {"schedule": schedule, "warmup_fraction": 0.4}}
    model.on_train_batch_end = lambda *_: rates.append(model.trainer.optimizers[0].param_groups[0]["lr"])
    quiet_trainer(max_steps=5).fit(model, FixedData())
    assert rates == pytest.approx([0.1 * factor for factor in factors])


def test_an_algorithm_s_own_schedule_and_clipping_can_be_switched_off():
    model = Regression(scheduled=True, max_grad_norm=1e-6)
    model.optimizer_settings, plain = {"head0": {"schedule": "constant", "max_grad_norm": None}}, Regression()
    for each in (model, plain):
        quiet_trainer(max_steps=3).fit(each, FixedData())
    assert torch.equal(model.heads[0].weight, plain.heads[0].weight)


def test_they_are_a_part_of_the_run():
    settings = ["optimizers.all.kind=AdamW", "optimizers.all.schedule=cosine"]
    train_until(7, "run", *POINT, *settings)
    with pytest.raises(UserError, match=r"optimizers\.all\.lr is 0\.1"):
        train("run", *POINT, *settings, "optimizers.all.lr=0.1")
    assert_same_run(train("straight", *POINT, *settings), train("run", *POINT))


def test_a_script_cannot_resume_with_other_settings_in_silence():
    trainer, model = quiet_trainer(max_steps=1), Regression()
    trainer.fit(Regression(), FixedData())
    trainer.save_checkpoint("saved.ckpt")
    model.optimizer_settings = {"all": {"lr": 0.5}}
    with pytest.raises(UserError, match="optimizer_settings"):
        quiet_trainer(max_steps=2).fit(model, FixedData(), ckpt_path="saved.ckpt")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["optimizers.actr.lr=1"], "has all, critic, actor, temperature"),
        (["optimizers.lr=1"], "has all, critic"),
        (["optimizers.all.kind=Adamm"], "Did you mean adam"),
        (["optimizers.all.kind=LBFGS"], "not an optimiser that works here"),
        (["optimizers.all.kind=torch.nn:Linear"], "is not a torch.Optimizer class"),
        (["optimizers.all.weight_decy=1"], "Did you mean optimizers.critic.weight_decay"),
        (["optimizers.all.weight_decay=-1"], "Invalid weight_decay"),
        (["optimizers.all.lr=0"], "greater than 0"),
        (["optimizers.all.schedule=step"], "'cosine'"),
        (["optimizers.all.warmup_fraction=0.1"], "needs optimizers.critic.schedule"),
        (["optimizers.all.max_grad_norm=1", "trainer.gradient_clip_val=2"], "only one of them"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        train("run", *POINT, *settings)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_a_weight_in_no_optimiser_is_named(is_frozen, capsys):
    model = Regression()
    model.forgotten = torch.nn.Parameter(torch.zeros(1), requires_grad=not is_frozen)
    quiet_trainer(max_steps=1).fit(model, FixedData())
    assert ("no optimiser has forgotten" in capsys.readouterr().out) != is_frozen
