"""`compile=true`. Every graph is built with `fullgraph=True`, so a break would be an error.

CI traces each family. Having Inductor generate their code takes minutes, and counts as slow.
"""

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch._dynamo.utils import counters

import voltrl
from voltrl.algorithms.sac import SAC
from voltrl.errors import UserError

from support import POINT, callback, last_checkpoint, metrics, needs_gpu, replay_rows, result, train, train_until

TOY = "env.id=toy_envs:Point-v0"
SHORT = ("trainer.max_steps=12", "data.eval_every=6", "callbacks.evaluation.episodes=3")
FAMILIES = {
    "sac": [TOY],
    "gac": ["model.reward_stop=9", "callbacks.imitation=null", "env.max_episode_steps=20"],
    "qtransformer_finetune": ["data.dataset=pendulum-random-local", "env.max_episode_steps=20"],
    "tdmpc2": [TOY, "model.num_q=3", "model.iterations=1", "model.horizon=2"],
    "dreamer": [TOY, "data.length=3", "model.horizon=2"],
    "ddcpg": ["env.id=CartPole-v1"],
}
OTHERS = {
    "qtransformer_bc": ["data.dataset=pendulum-random-local"],
    "tdmpc2_multitask": ["env.max_episode_steps=20"],
    "dreamer_v1": [TOY, "data.length=3", "model.horizon=2"],
    "dreamer_pixels": ["data.length=3", "model.horizon=2", "env.max_episode_steps=40"],
    "daac": [TOY],
    "ppg": ["env.max_episode_steps=20"],
    "ppo_hopper": [],
}
CASES = [
    pytest.param(name, backend, marks=[pytest.mark.slow] * (name in OTHERS or backend == "true"))
    for name in FAMILIES | OTHERS
    for backend in ("eager", "true")
]


class GraphCounts(pl.Callback):
    seen = {}  # noqa: RUF012

    def on_train_epoch_start(self, trainer, module):
        self.seen[trainer.global_step] = counters["stats"]["unique_graphs"]

    on_train_end = on_train_epoch_start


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
def test_a_compiled_run_has_whole_graphs_that_last_and_agrees_with_an_eager_one(name, backend):
    run = [f"experiment={name}", *SHORT, *(FAMILIES | OTHERS)[name]]
    if name in ("ddcpg", "daac", "ppg"):  # both phases come within the first epoch
        run += ["trainer.max_steps=40", "data.eval_every=20"]
    counters.clear()
    GraphCounts.seen.clear()
    compiled = train("compiled", *run, f"compile={backend}", f"+callbacks.graphs._target_={__name__}.GraphCounts")
    at_start, after_an_epoch, at_end = GraphCounts.seen.values()
    assert at_start == 0
    assert 2 <= after_an_epoch == at_end
    assert not counters["graph_break"]
    assert_close_runs(compiled, train("eager", *run), 1e-5)


def test_a_run_moves_between_compiled_and_eager(capsys):
    train_until(4, "moved", *POINT, *SHORT)
    train_until(8, "moved", *POINT, *SHORT, "compile=eager")
    assert voltrl.load_policy("moved/checkpoints/last.ckpt").act([0, 1]).shape == (1,)
    assert_close_runs(train("moved", *POINT, *SHORT), train("straight", *POINT, *SHORT), 1e-6)
    assert "compile False → True" in capsys.readouterr().out


def test_a_loss_that_branches_on_a_value_is_named(monkeypatch):
    def temperature_loss(self, log_prob):
        return self.log_temperature if log_prob.sum() > 0 else -self.log_temperature

    monkeypatch.setattr(SAC, "compiled", ("temperature_loss",))
    monkeypatch.setattr(SAC, "temperature_loss", temperature_loss)
    with pytest.raises(torch._dynamo.exc.TorchDynamoException, match="temperature_loss does not compile as one graph"):
        train("run", *POINT, "compile=eager", "data.warmup_updates=5")


def test_an_unknown_backend_is_refused():
    with pytest.raises(UserError, match="Did you mean inductor"):
        train("run", *POINT, "compile=induktor")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sac", "tdmpc2", "dreamer"])
def test_it_compiles_on_two_ranks(name):
    run = [f"experiment={name}", *SHORT, *FAMILIES[name], "trainer.devices=2", *callback("Probe")]
    assert_close_runs(train("compiled", *run, "compile=aot_eager"), train("eager", *run), 1e-5)


@needs_gpu
@pytest.mark.parametrize("name", FAMILIES)
def test_cuda_graphs_with_the_replay_on_the_device(name):
    run = [f"experiment={name}", *SHORT, *FAMILIES[name], "trainer.accelerator=cuda"]
    run += ["data.storage=device"] * (name != "ddcpg")
    counters.clear()
    assert result(train("compiled", *run, "compile=true"))["updates"] == 12
    assert not counters["inductor"]["cudagraph_skips"]
