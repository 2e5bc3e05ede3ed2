"""A user's `training_step` may do anything in Python. Compiled, it must either follow that, or say so and run eagerly.

These tests use the `eager` backend, which records as every backend does, and needs no compiler.
"""

import itertools
import logging
import math
import os
import random
import time
from copy import deepcopy
from functools import cached_property, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.callbacks import LambdaCallback
from tensordict import TensorDict
from torch.distributions import Categorical, MultivariateNormal, Normal
from torch.utils.checkpoint import checkpoint

from voltrl.core import Algorithm, Optimization, Policy
from voltrl.core.policy import RandomPolicy
from voltrl.errors import DivergedError
from voltrl.functional.schedules import warmup_cosine, warmup_linear
from voltrl.graphs import function
from voltrl.nn import LaProp, Target
from voltrl.system import console

from support import quiet_trainer
from toy_algorithms import SPEC, FixedData

UPDATES, NOW = 20, partial(time.monotonic)
FACTOR, SETTINGS, CALLS = 1.0, {"factor": 1.0}, 0


class Rows(pl.loggers.Logger):
    name = version = None

    def __init__(self):
        self.rows = {}

    def log_hyperparams(self, *_):
        pass

    def log_metrics(self, metrics, step):
        self.rows |= {(step, name): float(value) for name, value in metrics.items()}


class Toy(Algorithm):
    """`term` maps the model and its loss to the loss that is optimised."""

    shared = 1.0

    def __init__(self, spec=SPEC):
        super().__init__(spec)
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.Dropout(0.2), torch.nn.Linear(4, 1))
        self.norm, self.target = torch.nn.BatchNorm1d(3), Target(self.net, 0.3)
        self.beta, self.flag, self.history, self.last = 1.0, False, [], None
        self.options, self.array = SimpleNamespace(table={"a": [1.0]}), np.ones(2)
        self.counter, self.rng, self.memo = itertools.count(1), np.random.default_rng(0), {}
        self.prior, self.table = torch.distributions.Normal(0.0, 1.0), TensorDict(mean=torch.ones(()))
        self.register_buffer("average", torch.zeros(()))
        self.make_optimizer, self.schedule = lambda weights: torch.optim.Adam(weights, 0.01), None

    @cached_property
    def cached(self):
        return 2.0

    def training_step(self, batch, batch_idx):
        rows = self.norm(batch["observation"])
        loss = (self.net(rows) - self.target(rows) - 3).square().mean()
        self.optimize("net", self.term(self, loss, batch_idx))
        self.target.track(self.net)
        return {"loss": loss.detach(), "step": self.global_step}

    def optimizations(self):
        weights = [*self.net.parameters(), *self.norm.parameters()]
        return {"net": Optimization(self.make_optimizer(weights), 5.0, self.schedule)}

    def policy(self):
        return RandomPolicy(self.spec)


class Between(pl.Callback):
    """Logs what an update has left, and then acts. Its claim is false, so only the graph's own checks can follow it."""

    only_observes = True

    def __init__(self, act):
        self.act = act

    def on_train_batch_end(self, trainer, model, outputs, batch, index):
        gradient = model.net[2].bias.grad
        trainer.logger.log_metrics({**outputs, "gradient": 0 if gradient is None else gradient}, trainer.global_step)
        if self.act is not None:
            self.act(model, trainer.global_step)


def fit(term, backend, between=None, options=None, data=None, **attributes):
    global FACTOR, CALLS
    FACTOR, CALLS, SETTINGS["factor"], Toy.shared = 1.0, 0, 1.0, 1.0
    console.already_said.clear()
    model, logger = Toy(), Rows()
    vars(model).update(term=term, **attributes)
    if backend:
        model.enable_compile(backend)
    options = {"max_steps": UPDATES, "callbacks": [Between(between)], **(options or {})}
    quiet_trainer(logger=logger, log_every_n_steps=2, **options).fit(model, data or FixedData())
    return model, logger.rows


def compare(term, between=None, tolerance=1e-5, **attributes):
    runs = (fit(term, backend, between, **deepcopy(attributes)) for backend in (None, "eager"))
    (eager, expected), (compiled, rows) = runs
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), atol=tolerance, rtol=tolerance)
    assert rows == pytest.approx(expected, rel=10 * tolerance, abs=10 * tolerance)
    assert compiled.history == eager.history
    return compiled


def graphs_of(model):
    return len(model.compilation.update.history.digests)


def plain(model, loss, index):
    return loss


def recording(model, loss, index):
    model.record(step=model.global_step, half=model.global_step / 2, twice=loss, constant=3)
    model.record(twice=2 * loss)
    if model.global_step % 4 == 0:
        model.record(rare=loss)
    return loss


def logging_through_lightning(model, loss, index):
    model.log("own", loss)
    model.log_dict({"epoch_mean": 2 * loss, "step": model.global_step * 1.0}, on_epoch=True, batch_size=8)
    return loss


def averaging(model, loss, index):
    model.average.lerp_(loss.detach(), 0.1)
    model.average.data.mul_(0.9)
    return loss / model.average


def remembered(model):
    if "factor" in model.memo:
        return model.memo["factor"]
    return model.memo.setdefault("factor", torch.full((), 2.0))


FOLLOWED = {
    "a branch": (lambda m, loss, _: 2 * loss if m.global_step % 3 == 0 or m.global_step > 15 else loss, 2),
    "a branch through the trainer": (lambda m, loss, _: 2 * loss if m.trainer.global_step >= 9 else loss, 2),
    "a linear schedule": (lambda m, loss, _: loss * min(1, m.global_step / 10), 2),
    "a bundled schedule": (lambda m, loss, _: loss * warmup_linear(m.global_step, m.total_updates + 1, 0.2), 1),
    "a decay": (
        lambda m, loss, _: 0.9**m.global_step * np.exp(-np.sqrt(m.global_step)) * loss,
        1,
    ),
    "a table": (lambda m, loss, _: loss * [1, 2, 3][m.global_step % 3], 3),
    "the epoch": (lambda m, loss, _: loss * (1 + m.current_epoch), 1),
    "the batch's index": (lambda m, loss, index: loss * (1 + index), 1),
    "a check of the type": (lambda m, loss, _: loss * m.global_step if isinstance(m.global_step, int) else loss, 1),
    "a cached property": (lambda m, loss, _: loss * m.cached, 1),
    "a memo": (lambda m, loss, _: loss * remembered(m), 1),
    "a distribution": (lambda m, loss, _: -Categorical(logits=Normal(loss, 1.0).rsample([3])).entropy() + loss, 1),
    "a covariance": (lambda m, x, _: -MultivariateNormal(x.expand(2), torch.eye(2)).log_prob(torch.zeros(2)), 1),
    "one that is told to validate": (lambda m, x, _: -Normal(x, 1.0, validate_args=True).log_prob(x.new_zeros(())), 1),
    "a variable of the environment": (lambda m, loss, _: loss * float(os.getenv("NO_SUCH_FACTOR", "2")), 1),
    "noise": (lambda m, loss, _: loss * torch.rand(()), 1),
    "record": (recording, 2),
    "log": (logging_through_lightning, 1),
    "a running average": (averaging, 1),
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_step_that_depends_on_the_update_is_followed(name, capsys):
    term, graphs = FOLLOWED[name]
    assert graphs_of(compare(term)) == graphs
    assert capsys.readouterr().out.startswith(f"Toy.training_step can be compiled, as {graphs} graph")


def at(update, action):
    return lambda model, now: now == update and action(model)


def optimizer_of(model):
    return model.stepper.optimizations["net"].optimizer


def counting(model, loss, index):
    model.beta += 1
    return loss * model.beta


def counting_globally(model, loss, index):
    global CALLS
    CALLS += 1
    return loss * CALLS


def counting_in_the_data(model, loss, index):
    model.trainer.datamodule.env_steps += 1
    return loss * model.trainer.datamodule.env_steps


def rebinding(model, loss, index):
    model.last = loss.detach() if model.last is None else (model.last + loss.detach()) / 2
    return loss / model.last


def starting_once(model, loss, index):
    if model.last is None:
        model.last = True
        model.average.fill_(2)
    return loss * model.average


REFUSED = {
    "reads a tensor's value": lambda m, loss, _: loss if loss > 5 else 2 * loss,
    "reads a tensor's value in Python": lambda m, loss, _: loss * loss.tolist(),
    "shape depends on values": lambda m, loss, _: loss * torch.ones(4)[torch.rand(4) < 2].sum(),
    "changes beta": counting,
    "changes CALLS": counting_globally,
    "changes last": rebinding,
    "changes last in Python": starting_once,
    "changes history": lambda m, loss, _: m.history.append(m.global_step) or loss,
    "as float() and math.cos() do": lambda m, loss, _: loss * math.cos(m.global_step),
    "into a plain one": lambda m, loss, _: loss / float(m.global_step),
    "NumPy's or Python's generator": lambda m, loss, _: loss * np.random.rand(),
    "calls random()": lambda m, loss, _: loss * random.random(),
    "changes rng": lambda m, loss, _: loss * m.rng.random(),
    "changes counter": lambda m, loss, _: loss * next(m.counter),
    "time()": lambda m, loss, _: loss * (time.time() > 0),
    "monotonic()": lambda m, loss, _: loss * (NOW() > 0),
    "() at test_user_steps.py:": lambda m, loss, _: loss * len(Path(__file__).read_bytes()[:2]),
    "changes array": lambda m, loss, _: loss * np.add(m.array, 1, out=m.array)[0],
    "changes memo": lambda m, loss, _: loss * m.memo.setdefault(len(m.memo), len(m.memo) + 1),
    "type(self.global_step)": lambda m, x, _: 2 * x if type(m.global_step) is int and m.global_step > 9 else x,
    "gives other results": lambda m, loss, _: loss * {int: 2}.get(type(m.global_step), 1),
    "self.trainer.datamodule.env_steps": counting_in_the_data,
    "self.metrics": lambda m, loss, _: loss * (1 + len(m.metrics.totals())) ** 0,
    "calls print()": lambda m, loss, _: print("printed") or loss,
    "because": lambda m, loss, _: logging.getLogger("mine").warning("logged") or loss,
    "uses self.trainer.logger": lambda m, loss, _: m.logger.log_metrics({"mine": 1}, m.global_step) or loss,
    "gradients of an earlier update": lambda m, x, _: x if m.net[2].bias.grad is None else x * m.net[2].bias.grad.sum(),
    "changes table.mean": lambda m, loss, _: loss / m.table.set("mean", m.table["mean"] + loss.detach())["mean"],
    "uses self.stepper.optimizations": lambda m, loss, _: optimizer_of(m).state.clear() or loss,
    "sets the state of torch's": lambda m, x, _: x + checkpoint(m.net, torch.ones(9, 3), use_reentrant=False).mean(),
    "calls ": lambda m, loss, _: torch.save(1, "saved.pt") or loss,
    "calls print": lambda m, loss, _: m.print("printed") or loss,
    "fails when it is recorded": lambda m, loss, _: loss * m.global_step.bit_length(),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_step_that_a_graph_cannot_repeat_runs_eagerly_and_says_so_once(reason, capsys):
    compare(REFUSED[reason], tolerance=1e-5 if reason == "changes last in Python" else 0)
    output = capsys.readouterr().out
    (line,) = [line for line in output.splitlines() if "eagerly" in line]
    assert line.startswith("Toy.training_step runs eagerly")
    assert reason in line
    assert output.count("printed") == 2 * UPDATES * ("print" in reason)


def test_only_the_path_that_reads_a_value_is_eager(capsys):
    def term(model, loss, index):
        if model.global_step % 5 == 0:
            model.history.append(round(loss.item(), 2))
        return loss

    compiled = compare(term)
    assert (len(compiled.history), graphs_of(compiled)) == (4, 1)
    assert "runs eagerly on this path" in capsys.readouterr().out


def test_a_step_is_compiled_once_its_first_call_has_set_a_flag():
    assert graphs_of(compare(starting_once)) == 1


def test_what_the_step_adds_to_its_batch_reaches_the_callbacks(monkeypatch):
    monkeypatch.setattr(
        Toy, "training_step", lambda m, batch: batch.set("error", m.net(batch["observation"])).get("none", None)
    )
    seen = []
    monkeypatch.setattr(
        Between, "on_train_batch_end", lambda *arguments: seen.append(arguments[4]["error"].sum().item())
    )
    assert graphs_of(fit(plain, "eager")[0]) == 1
    assert len(set(seen)) > UPDATES / 2


def test_a_gradient_that_is_kept_stays_as_it_was():
    def kept(backend):
        gradients = []
        fit(plain, backend, lambda model, _: gradients.append(model.net[2].bias.grad))
        return gradients

    torch.testing.assert_close(kept("eager"), kept(None))


class Decaying(Policy):
    def __init__(self, spec, epsilon):
        super().__init__(spec)
        self.epsilon = epsilon

    def forward(self, step, state, *, explore):
        return TensorDict(action=torch.ones(1) * self.epsilon(), batch_size=[1]), state


@pytest.mark.parametrize("epsilon", [lambda m: m.beta, lambda m: 1 / m.global_step], ids=["attribute", "global_step"])
def test_a_policy_follows_the_model_s_schedule(epsilon, monkeypatch):
    monkeypatch.setattr(Toy, "policy", lambda model: Decaying(SPEC, lambda: epsilon(model)))
    actions = []

    def act(model, update):
        model.beta, policy = 1 / update, model.policy()
        output, _ = policy.act_batch(np.zeros((1, 3)), np.zeros(1, bool), policy.initial_state(1), explore=True)
        actions.append(output["action"].item())

    assert fit(plain, "eager", act)[0].policy().is_compiled
    assert actions == pytest.approx([1 / n for n in range(1, UPDATES + 1)])


def test_auto_builds_each_policy_anew():
    model, _ = fit(plain, "auto")
    assert model.policy() is not model.policy()


def test_there_is_a_limit_to_the_graphs(monkeypatch, capsys):
    monkeypatch.setattr(function, "MOST_GRAPHS", 3)
    assert graphs_of(compare(lambda m, loss, _: loss * int(m.global_step % 7 + 1))) == 3
    assert "more than 3 graphs" in capsys.readouterr().out


OPTIMIZERS = {
    "AdamW": lambda weights: torch.optim.AdamW(weights, 0.01, weight_decay=0.5, fused=True),
    "amsgrad": lambda weights: torch.optim.Adam(weights, 0.1, (0.5, 0.5), weight_decay=0.5, amsgrad=True),
    "two groups": lambda weights: torch.optim.Adam([{"params": weights[:2], "lr": 0.1}, {"params": weights[2:]}]),
    "SGD": lambda weights: torch.optim.SGD(weights, 0.01, maximize=True),
    "Nesterov": lambda weights: torch.optim.SGD(weights, 0.01, 0.9, weight_decay=0.1, nesterov=True),
    "LaProp": lambda weights: LaProp(weights, 0.01, warmup=7),
    "RMSprop": lambda weights: torch.optim.RMSprop(weights, 0.01),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_optimizer_and_its_schedule_do_what_they_do_eagerly(name, capsys):
    compiled = compare(plain, make_optimizer=OPTIMIZERS[name], schedule=warmup_cosine)
    assert ("steps RMSprop" in capsys.readouterr().out) == (name == "RMSprop")
    assert graphs_of(compiled) == (name != "RMSprop")


@pytest.mark.parametrize("options", [{"accumulate_grad_batches": 2}, {"precision": "bf16-mixed"}], ids=str)
def test_the_trainer_s_settings_are_in_the_graph(options, capsys, monkeypatch):
    monkeypatch.setattr(FixedData, "shard_size", lambda *_: 4)
    assert graphs_of(compare(recording, options=options)) == 2
    assert "eager" not in capsys.readouterr().out


def test_weights_that_are_cast_twice_give_the_same_tape_before_an_evaluation():
    options = {"precision": "bf16-mixed", "max_steps": 2}
    assert graphs_of(compare(lambda m, loss, _: loss + m.net(torch.ones(1, 3)).sum(), options=options)) == 1


def test_a_hook_within_the_update_keeps_the_run_eager(capsys):
    calls = []
    model, _ = fit(
        plain, "eager", options={"callbacks": [LambdaCallback(on_after_backward=lambda *_: calls.append(1))]}
    )
    assert (len(calls), model.is_compiled) == (UPDATES, False)
    assert "eager, because LambdaCallback.on_after_backward" in capsys.readouterr().out


def test_a_loss_that_is_not_finite_is_named_at_once():
    with pytest.raises(DivergedError, match="The net loss is inf at update 5"):
        fit(lambda m, loss, _: loss / (m.global_step - 5) ** 2, "eager")


def test_a_bug_in_the_step_keeps_its_own_error():
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        fit(lambda m, loss, _: m.net(torch.ones(1, 7)), "eager")
