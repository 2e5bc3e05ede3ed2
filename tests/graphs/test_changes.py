"""Whatever changes between two updates, and whoever changes it, a compiled run ends on an eager run's weights."""

import copy
import dataclasses
import os
import sys
import time
import weakref
from collections import UserDict, deque
from functools import lru_cache
from types import ModuleType

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from graphs.test_user_steps import Between, Toy, compare, fit, graphs_of, optimizer_of, plain
from hypothesis import example, given, settings
from hypothesis import strategies as st
from pytorch_lightning.callbacks import LambdaCallback, LearningRateMonitor
from torch.nn import functional as F

from voltrl import callbacks
from voltrl.checkpoint.migrations import upgrade
from voltrl.errors import UserError
from voltrl.graphs.function import GraphedFunction
from voltrl.training.observers import only_observes

from toy_algorithms import FixedData

LEVEL = 1.0
config = ModuleType("a_config")


@dataclasses.dataclass
class Weights:
    first: float = 1.0


class Slotted:
    __slots__ = ("__weakref__", "value")


@lru_cache
def looked_up():
    return config.hidden


def prepare(model):
    """Give the model something of each kind that can hold a number."""
    global LEVEL
    LEVEL, os.environ["A_FACTOR"], config.named, config.hidden, config.imported = 1.0, "1", 1.0, 1.0, 1.0
    looked_up.cache_clear()
    model.weights, model.mapping, model.slotted, captured = Weights(), UserDict(a=1.0), Slotted(), 1.0
    model.slotted.value, model.distance, model.effort_weight = 1.0, F.mse_loss, 1.0
    model.teachers, model.queue, model.terms = torch.nn.ModuleList(), deque([1.0], 1), {"a": 1.0}
    model.waiting, model.active, model.weak = [2.0], [], weakref.ref(model.slotted)

    def capture(value):
        nonlocal captured
        captured = value

    model.capture, model.captured = capture, lambda: captured


def everything(model, loss, index):
    from a_config import imported

    factors = [model.beta, model.shared, LEVEL, model.options.table["a"][0], model.array.sum(), model.weak().value]
    factors += [*dataclasses.asdict(model.weights).values(), model.mapping["a"], model.queue[0], model.captured()]
    factors += [getattr(model, f"{name}_weight") for name in ["effort"]] + [getattr(config, "".join(["nam", "ed"]))]
    factors += [float(os.environ["A_FACTOR"]), looked_up(), imported, len(next(iter(model.terms))), *model.active]
    loss = loss * float(np.prod(factors)) * (1 + model.average) * model.prior.stddev * getattr(model, "late", 1)
    rows = torch.ones(2, 3)
    return loss + sum(model.distance(model.net(rows), each(rows)) for each in (model.target, *model.teachers))


def set_level(model, x):
    global LEVEL
    LEVEL = x


def group_of(model):
    return optimizer_of(model).param_groups[0]


CHANGES = {
    "an attribute": lambda m, x: setattr(m, "beta", x),
    "a computed name": lambda m, x: setattr(m, "effort_weight", x),
    "a class's attribute": lambda m, x: setattr(Toy, "shared", x),
    "one that is shadowed": lambda m, x: setattr(m, "shared", x),
    "a global": set_level,
    "a module's member": lambda m, x: setattr(config, "named", x),
    "a local import": lambda m, x: setattr(config, "imported", x),
    "a nested entry": lambda m, x: m.options.table["a"].insert(0, x),
    "a renamed key": lambda m, x: m.terms.update({"a" * int(4 * x): m.terms.popitem()[1]}),
    "a move between lists": lambda m, x: m.waiting and m.active.append(m.waiting.pop()),
    "an array": lambda m, x: m.array.fill(x),
    "a dataclass": lambda m, x: setattr(m.weights, "first", x),
    "a UserDict": lambda m, x: m.mapping.update(a=x),
    "a deque": lambda m, x: m.queue.append(x),
    "a slot": lambda m, x: setattr(m.slotted, "value", x),
    "a closure": lambda m, x: m.capture(x),
    "a cleared cache": lambda m, x: (setattr(config, "hidden", x), looked_up.cache_clear()),
    "the environment": lambda m, x: os.environ.update(A_FACTOR=str(x)),
    "a function": lambda m, x: setattr(m, "distance", F.l1_loss if m.distance is F.mse_loss else F.mse_loss),
    "a teacher": lambda m, x: m.teachers.append(copy.deepcopy(m.net).requires_grad_(False)),
    "a new buffer": lambda m, x: m.register_buffer("late", torch.tensor(x)),
    "a new tensor": lambda m, x: setattr(m, "average", torch.tensor(x)),
    "a tensor's memory": lambda m, x: setattr(m.net[0].weight, "data", torch.full((4, 3), x / 4)),
    "a distribution": lambda m, x: setattr(m.prior, "scale", torch.tensor(x)),
    "the dropout": lambda m, x: m.net.train(not m.net.training),
    "freezing": lambda m, x: m.net[0].bias.requires_grad_(not m.net[0].bias.requires_grad),
    "a module's hook": lambda m, x: m.net[0].register_forward_hook(lambda _, __, output: x * output),
    "a gradient's hook": lambda m, x: m.net[0].weight.register_hook(torch.neg),
    "the learning rate": lambda m, x: group_of(m).update(lr=x / 50),
    "the momentum": lambda m, x: group_of(m).update(betas=(x / 3, 0.9)),
    "epsilon": lambda m, x: group_of(m).update(eps=x),
    "the weight decay": lambda m, x: group_of(m).update(weight_decay=x),
    "a reset of Adam": lambda m, x: optimizer_of(m).state.clear(),
    "a loaded state": lambda m, x: optimizer_of(m).load_state_dict(copy.deepcopy(optimizer_of(m).state_dict())),
    "a new group": lambda m, x: optimizer_of(m).add_param_group({"params": [torch.zeros(1, requires_grad=True)]}),
    "an optimiser's hook": lambda m, x: optimizer_of(m).register_step_post_hook(
        lambda *_: m.net[2].bias.data.mul_(0.5)
    ),
}


@pytest.fixture(autouse=True)
def own_globals(monkeypatch):
    monkeypatch.setitem(sys.modules, "a_config", config)
    monkeypatch.setenv("A_FACTOR", "1")
    monkeypatch.setattr(Toy, "on_fit_start", prepare)


class Changing(FixedData):
    """Its changes stand for those of an environment, or of any other code that no hook tells of."""

    only_observes = True

    def __init__(self, plan):
        super().__init__()
        self.plan = plan

    def next_batch(self):
        for update, name, value in self.plan:
            if update == self.trainer.global_step:
                CHANGES[name](self.trainer.lightning_module, value)
        return super().next_batch()


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_is_followed_at_once(name, capsys):
    compiled = compare(everything, data=Changing([(2, name, 1.5)]), options={"max_steps": 4})
    assert graphs_of(compiled) >= 1
    assert ("eagerly" in capsys.readouterr().out) == (name == "an optimiser's hook")


@settings(max_examples=12)
@given(
    st.lists(
        st.tuples(st.integers(1, 8), st.sampled_from(list(CHANGES)), st.sampled_from([0.5, 1.25, 2.0])), max_size=5
    )
)
@example([(update, "epsilon", 1 / update) for update in range(1, 5)])
def test_any_changes_give_an_eager_run_s_weights(plan):
    compare(everything, data=Changing(plan), options={"max_steps": 9}, tolerance=1e-4)


def test_a_value_that_keeps_changing_makes_the_run_eager(capsys):
    compare(lambda m, loss, _: loss * m.beta, lambda m, update: setattr(m, "beta", 1.0 + update % 2))
    (line,) = capsys.readouterr().out.splitlines()
    assert line == "Toy.training_step runs eagerly from here on, because it depends on beta, which keeps changing."


@pytest.fixture
def patch_torch():
    """No snapshot holds a library's own code."""
    yield lambda *_: setattr(torch.Tensor, "square", torch.Tensor.abs)
    del torch.Tensor.square


def test_after_a_hook_between_epochs_even_a_change_to_torch_is_followed(patch_torch):
    def weights(backend):
        torch.Tensor.square = torch._C.TensorBase.square
        return fit(plain, backend, options={"callbacks": [LambdaCallback(on_train_epoch_end=patch_torch)]})[0]

    compiled = weights("eager")
    torch.testing.assert_close(compiled.state_dict(), weights(None).state_dict())
    assert graphs_of(compiled) == 2


@pytest.mark.parametrize("saves_at", [4, None])
def test_a_change_that_nothing_saw_stops_the_run_before_it_is_saved(patch_torch, saves_at, tmp_path):
    def act(model, update):
        if update == 2:
            patch_torch()
        if update == saves_at:
            model.trainer.save_checkpoint("wrong.ckpt")
        assert update <= (saves_at or 7)

    with pytest.raises(UserError, match="no longer does what its compiled graph does"):
        fit(plain, "eager", act)
    assert not list(tmp_path.rglob("*.ckpt"))


def ignore(*_):
    pass


class Undeclared(Between):
    def on_train_batch_end(self, *_):
        pass


class OwnData(FixedData):
    def after_update(self, outputs):
        pass


@pytest.mark.parametrize(
    ("hook", "given"),
    [
        ("Undeclared.on_train_batch_end", {"options": {"callbacks": [Undeclared(None)]}}),
        (
            "LambdaCallback.on_train_batch_start",
            {"options": {"callbacks": [LambdaCallback(on_train_batch_start=ignore)]}},
        ),
        ("OwnData.after_update", {"data": OwnData()}),
        ("Toy.on_train_batch_end", {"on_train_batch_end": ignore}),
    ],
)
def test_an_unknown_hook_at_each_update_makes_the_run_eager(hook, given, capsys):
    assert not fit(plain, "eager", **given)[0].is_compiled
    (line,) = capsys.readouterr().out.splitlines()
    assert line.startswith(f"This run is eager, because {hook} may change the step")
    assert "only_observes = True" in line


def test_who_only_observes():
    bundled = [kind for kind in vars(callbacks).values() if isinstance(kind, type) and issubclass(kind, pl.Callback)]
    assert all(map(only_observes, [*bundled, Between, LearningRateMonitor]))
    assert not any(map(only_observes, [Undeclared, LambdaCallback, type("Evaluation", (callbacks.Evaluation,), {})]))


def test_a_function_that_reads_the_clock_counts_or_holds_a_file_is_eager(capsys):
    class Holder(torch.nn.Module):
        device = torch.device("cpu")

    holder, calls = Holder(), iter(range(1, 9))
    timed = GraphedFunction(lambda x: x * time.perf_counter(), "timed", holder, "eager")
    assert timed(torch.ones((), dtype=torch.float64)) < timed(torch.ones((), dtype=torch.float64))
    counting = GraphedFunction(lambda x: x * next(calls), "counting", holder, "eager")
    assert [counting(torch.ones(())) for _ in range(3)] == [1, 2, 3]
    with open("log", "w") as holder.log:
        assert GraphedFunction(torch.neg, "logging", holder, "eager")(torch.ones(1)) == -1
    first, second, third = capsys.readouterr().out.splitlines()
    assert first.startswith("timed runs eagerly, because it calls perf_counter() at test_changes.py:")
    assert second.startswith("counting runs eagerly")
    assert third == "logging runs eagerly, because it can reach log, whose state cannot be checked."


def test_a_compiled_run_of_format_1_keeps_its_decision_and_records_afresh():
    old = {"varying": ["beta"], "graphs": [str(number) for number in range(12)], "has_given_up": False}
    header = {"format": 1, "algorithm": "own.Own", "arguments": {}, "spec": {}, "policy": {}}
    upgrade(checkpoint := {"voltrl": header | {"compilation": {"update": old, "policy": old, "pays": True}}})
    model, _ = fit(plain, "auto", options={"max_steps": 1})
    assert not model.is_compiled
    model.compilation.load_state_dict(checkpoint["voltrl"]["compilation"])
    assert (model.is_compiled, graphs_of(model)) == (True, 0)
