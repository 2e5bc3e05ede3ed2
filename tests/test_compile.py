"""Whole runs, compiled. `tests/graphs/` has the Python that a step may contain, and the compiler itself.

CI records each family and runs its tapes as they are. The runs that Inductor compiles count as slow.
"""

import re
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from torch._dynamo.utils import counters

import voltrl
from voltrl.algorithms.dreamer.heads import TwoHot
from voltrl.algorithms.ppo.networks import Actor
from voltrl.algorithms.sac import SAC
from voltrl.cli.main import run
from voltrl.errors import UserError
from voltrl.graphs import function
from voltrl.graphs.backends import build, has_compiler
from voltrl.training import compiling

from support import (
    POINT,
    ROOT,
    SignalAfter,
    callback,
    differences,
    last_checkpoint,
    learned_state,
    metrics,
    needs_gpu,
    replay_rows,
    result,
    train,
    train_until,
)
from toy_envs import Point

TOY = "env.id=toy_envs:Point-v0"
SHORT = ("trainer.max_steps=12", "data.eval_every=6", "callbacks.evaluation.episodes=3")
PHASES = ("trainer.max_steps=40", "data.eval_every=20")
ONE_EPOCH = "data.eval_every=12"  # each epoch records the graphs again, which takes seconds for the largest
DREAMS = ("data.length=3", "model.horizon=2", ONE_EPOCH)
# Each has the number of graphs that its update needs, and settings with which it crosses its branches and schedules.
FAMILIES = {
    "sac": (2, TOY, "model.target_every=3"),
    "gac": (4, "model.reward_stop=9", "callbacks.imitation=null", "env.max_episode_steps=20", ONE_EPOCH),
    "qtransformer_finetune": (1, "data.dataset=pendulum-random-local", "env.max_episode_steps=20"),
    "tdmpc2": (1, TOY, "model.iterations=1", "model.horizon=2", "model.lr_decay=true", ONE_EPOCH),
    "dreamer": (1, TOY, *DREAMS, "model.lr_warmup=5", "model.lr_decay=true"),
    "dreamer_v1": (1, TOY, *DREAMS),
    "ddcpg": (2, "env.id=CartPole-v1", *PHASES),
    "daac": (2, TOY, *PHASES),
    "ppg": (2, "env.id=CartPole-v1", *PHASES),
    "ppo_hopper": (1, TOY, "model.anneal=true"),
    "qtransformer_bc": (1, "data.dataset=pendulum-random-local"),
    "dqn": (2, "data.prioritized=true", "model.epsilon_updates=1000"),
}
OTHERS = {
    **dict.fromkeys(["bc", "iql", "fql"], (1, "data.dataset=pendulum-random-local")),
    **dict.fromkeys(["qc", "qtransformer_ogbench"], (1, "data.dataset=crossing-scripted-local", "model.chunk=2")),
    "td3bc": (2, "data.dataset=pendulum-random-local"),
    "td3": (2, TOY, f"--config-dir={ROOT / 'examples'}"),
    "tdmpc2_hour": (1, TOY, "model.iterations=1", ONE_EPOCH),
    "tdmpc2_multitask": (1, "env.max_episode_steps=20"),
    "dreamer_pixels": (1, *DREAMS, "env.max_episode_steps=40", "trainer.max_steps=6"),
    "dcpg": (2, "env.max_episode_steps=20", *PHASES),
}
CASES = [
    pytest.param(name, backend, marks=[pytest.mark.slow] * (name in OTHERS or backend == "true"))
    for name in FAMILIES | OTHERS
    for backend in ("eager", "true")
]
INDUCTOR = pytest.param("true", marks=pytest.mark.slow)


def settings_of(name):
    return [f"experiment={name}", *SHORT, *(FAMILIES | OTHERS)[name][1:]]


def is_compiled(folder):
    return last_checkpoint(folder)["run"]["layout"]["compile"]


def assert_close_runs(first, second, tolerance):
    """Adam turns a gradient that is all rounding into a whole step, so a few weights may differ by that."""
    weights = [
        torch.cat([w.double().flatten() for w in last_checkpoint(f)["state_dict"].values()]) for f in (first, second)
    ]
    assert ((weights[0] - weights[1]).abs() > tolerance).double().mean() < 0.01
    for ours, theirs in zip(metrics(first), metrics(second), strict=True):
        assert ours.keys() == theirs.keys()
        for name in [name for name in ours if name.startswith("train/")]:
            assert float(ours[name]) == pytest.approx(float(theirs[name]), rel=100 * tolerance, abs=100 * tolerance), (
                name
            )
    for ours, theirs in zip(replay_rows(first), replay_rows(second), strict=True):
        np.testing.assert_allclose(ours["action"], theirs["action"], atol=100 * tolerance)


@pytest.mark.parametrize(("name", "backend"), CASES)
def test_a_compiled_run_agrees_with_an_eager_one(name, backend, capsys, monkeypatch):
    # In a new Dreamer, a bin at e²⁰ turns the last bit of its probability into 0.1 of value.
    monkeypatch.setattr(TwoHot, "LOG_LIMIT", 3)
    monkeypatch.syspath_prepend(ROOT / "examples")
    compiled = train("compiled", *settings_of(name), f"compile={backend}")
    assert "runs eagerly" not in capsys.readouterr().out
    graphs = last_checkpoint(compiled)["voltrl"]["compilation"]
    assert len(graphs["update"]["graphs"]) == (FAMILIES | OTHERS)[name][0]
    assert graphs["policy"]["graphs"]
    assert_close_runs(compiled, train("eager", *settings_of(name)), 1e-5)


@pytest.mark.parametrize("backend", ["eager", INDUCTOR])
@pytest.mark.parametrize(
    ("name", "devices"), [("gac", 1), ("ppo_hopper", 1), ("sac", 2), pytest.param("tdmpc2", 2, marks=pytest.mark.slow)]
)
def test_a_compiled_run_resumes_to_the_same_bits(name, devices, backend):
    words = [*settings_of(name), f"compile={backend}", f"trainer.devices={devices}"]
    if devices > 1:
        words += [*callback("Probe"), ONE_EPOCH]
    straight, resumed = train("straight", *words), train(train_until(5, "resumed", *words, when=SignalAfter), *words)
    assert last_checkpoint(resumed)["voltrl"]["compilation"]["update"]["graphs"]
    assert differences(learned_state(straight), learned_state(resumed)) == []
    assert metrics(straight) == metrics(resumed)
    if devices > 1:
        assert_close_runs(straight, train("eager", *words, "compile=false"), 1e-5)


def test_a_run_moves_between_compiled_and_eager(capsys):
    train_until(4, "moved", *POINT, *SHORT)
    train_until(8, "moved", *POINT, *SHORT, "compile=eager", when=SignalAfter)
    assert voltrl.load_policy("moved/checkpoints/last.ckpt").act([0, 1]).shape == (1,)
    assert_close_runs(train("moved", *POINT, *SHORT, "compile=false"), train("straight", *POINT, *SHORT), 1e-6)
    output = capsys.readouterr().out
    assert "compile False → True" in output
    assert "compile True → False" in output


def test_a_diverging_loss_is_named_before_it_is_saved():
    with pytest.raises(UserError, match=r"The \w+ loss is (nan|-?inf) at update [12]\."):
        train("run", *POINT, "compile=eager", "model.lr=1e30")
    assert not list(Path("run").rglob("*.ckpt"))


def test_an_unknown_backend_is_refused():
    with pytest.raises(UserError, match="Did you mean inductor"):
        train("run", *POINT, "compile=induktor")


def test_another_of_torch_s_backends_gets_the_whole_update():
    counters.clear()
    words = [*POINT, *SHORT, "callbacks.evaluation=null"]
    assert_close_runs(train("compiled", *words, "compile=aot_eager"), train("eager", *words), 1e-5)
    assert counters["stats"]["unique_graphs"] == 2  # the update and the policy


def test_a_backend_that_fails_leaves_the_work_to_torch(capsys):
    def failing(*_):
        raise ValueError("no GPU is this old")

    torch._dynamo.register_backend(failing, "failing")
    words = [*POINT, *SHORT, "callbacks.evaluation=null"]
    assert_close_runs(train("compiled", *words, "compile=failing"), train("eager", *words), 1e-5)
    assert capsys.readouterr().out.count("no GPU is this old") == 2


class TestAuto:
    RUN = (*POINT, "compile=auto")

    @pytest.fixture(autouse=True)
    def short_runs_pay(self, monkeypatch):
        """Runs of ten updates are compiled, with tapes in the place of libraries."""
        monkeypatch.setattr(SAC, "compile_pays_from", 10)
        monkeypatch.setattr(compiling, "has_compiler", lambda: True)
        monkeypatch.setattr(function, "build", lambda tape, _, *rest: build(tape, "eager", *rest))

    def test_it_is_the_default_but_for_a_tiny_run(self):
        assert not is_compiled(train("tiny", *POINT))
        run(["train", *POINT, "data.warmup_steps=20", "trainer.max_steps=10", "run_dir=plain"])
        assert is_compiled("plain")

    @pytest.mark.parametrize(("updates", "later"), [(9, 14), (10, 11)])
    def test_the_budget_decides_and_the_run_remembers(self, updates, later, capsys, monkeypatch):
        assert is_compiled(train("run", *self.RUN, f"trainer.max_steps={updates}")) == (updates == 10)
        monkeypatch.setattr(SAC, "compile_pays_from", 12)
        assert is_compiled(train("run", *self.RUN, f"trainer.max_steps={later}")) == (updates == 10)
        output = capsys.readouterr().out
        assert ("stays eager" in output) == (updates == 9)
        assert "no longer bit-identical" not in output

    def test_an_eager_decision_changes_no_bit(self):
        words = [*POINT, "trainer.max_steps=9", "data.num_envs=3", "data.warmup_steps=20"]
        runs = [learned_state(train(mode, *words, f"compile={mode}")) for mode in ("auto", "false")]
        assert differences(*runs) == []

    def test_evaluation_gives_what_eval_gives(self):
        folder = train("run", *self.RUN)
        run(["eval", "ckpt_path=run/checkpoints/last.ckpt", "run_dir=evaluated", "seed=0"])
        assert result("evaluated")["returns"] == result(folder)["returns"]
        assert len(last_checkpoint(folder)["voltrl"]["compilation"]["policy"]["graphs"]) == 1

    def test_without_a_compiler_it_says_so_and_true_is_refused(self, monkeypatch, capsys):
        monkeypatch.setattr(compiling, "has_compiler", has_compiler)
        monkeypatch.setenv("CXX", "no-such-compiler")
        assert not is_compiled(train("run", *self.RUN))
        assert capsys.readouterr().out.count("eager, because compiling needs a C++ compiler") == 1
        with pytest.raises(UserError, match="compile=true needs a C"):
            train("other", *POINT, "compile=true")


@needs_gpu
@pytest.mark.parametrize("name", ["sac", "gac", "qtransformer_finetune", "tdmpc2", "dreamer", "ddcpg"])
def test_cuda_graphs_with_the_replay_on_the_device(name, capsys):
    words = [*settings_of(name), "trainer.accelerator=cuda", *["data.storage=device"] * (name != "ddcpg")]
    counters.clear()
    assert is_compiled(train("compiled", *words, "compile=true"))
    assert "runs eagerly" not in capsys.readouterr().out
    assert not counters["inductor"]["cudagraph_skips"]


class Limiting(Point):
    """An environment of the user's, which changes what the policy reads in the middle of a rollout."""

    limit = 1.0

    def step(self, action):
        assert abs(action[0]) <= Limiting.limit
        Limiting.limit = 1.0 if Limiting.limit < 1 else 1e-3
        return super().step(action)


def test_a_policy_follows_what_an_environment_changes_between_two_steps(monkeypatch):
    monkeypatch.setattr(Actor, "clip", lambda _, draw: draw.clamp(-Limiting.limit / 2, Limiting.limit / 2))
    words = ["env.id=Limiting-v0", f"env.entry_point={__name__}:Limiting", "env.max_episode_steps=5", "data.num_envs=1"]
    words += ["data.batch_size=8", "callbacks.values=null"]
    folder = train(
        "run", "experiment=ppo_hopper", *words, "trainer.max_steps=1", "callbacks.evaluation=null", "compile=eager"
    )
    assert len(last_checkpoint(folder)["voltrl"]["compilation"]["policy"]["graphs"]) == 2


def test_the_time_left_ignores_compiling(monkeypatch, capsys):
    def an_hour_long(*arguments):
        monkeypatch.setattr(time, "monotonic", lambda earlier=time.monotonic: earlier() + 3600)
        return build(*arguments)

    monkeypatch.setattr(function, "build", an_hour_long)
    train("run", *POINT, "trainer.max_steps=2", "data.eval_every=1", "callbacks.evaluation=null", "compile=eager")
    assert set(re.findall(r"(\d+:\d\d):\d\d left", capsys.readouterr().out)) == {"0:00"}
