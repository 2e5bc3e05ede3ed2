"""Action chunks. The conformance suite resumes, fine-tunes and exports chunked runs, on one rank and on two."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from voltrl.algorithms.bc import BC
from voltrl.algorithms.fql import FQL
from voltrl.algorithms.fql.module import Network
from voltrl.algorithms.qtransformer import QTransformer, QTransformerBC
from voltrl.cli.main import run
from voltrl.core import Box, ChunkPolicy, Discrete, Spec
from voltrl.core.record import step_record
from voltrl.errors import UserError
from voltrl.export.standalone import Standalone

from support import result, train

SPEC = Spec(Box((1,)), Box.unit(1))
SMALL = {"width": 8, "heads": 1, "layers": 1, "dropout": 0}


class Counting(ChunkPolicy):
    """From the observation x, it chooses x, x + 1, …"""

    def choose(self, step, state, *, explore):
        self.asked += len(step)
        return step["observation"][:, None] + torch.arange(self.chunk)[:, None]


def test_each_copy_plays_its_own_chunk_out_before_it_chooses_again():
    policy, actions = Counting(SPEC, 3), []
    policy.asked, state = 0, policy.initial_state(2)
    for time in range(5):
        if time == 1:  # the second copy starts a new episode
            state[1:] = policy.initial_state(1)
        output, state = policy.act_batch(
            torch.full((2, 1), 10.0 * time), torch.zeros(2, dtype=bool), state, explore=False
        )
        actions.append(output["action"][:, 0].tolist())
    assert np.transpose(actions).tolist() == [[0, 1, 2, 30, 31], [0, 10, 11, 12, 40]]
    assert policy.asked == 5


@pytest.mark.parametrize("action", [Box.unit(2), Discrete(5)])
@pytest.mark.parametrize(("kind", "settings"), [(BC, {"width": 8}), (QTransformerBC, {**SMALL, "history": 2})])
def test_an_exported_policy_plays_the_same_chunks(kind, settings, action, monkeypatch):
    torch.manual_seed(0)
    policy, observations = kind(Spec(Box((1,)), action), chunk=3, **settings).policy(), torch.randn(7, 4, 1)
    for weight in policy.parameters():
        torch.nn.init.normal_(weight)
    expected = [policy.act(each.numpy()) for each in observations]
    monkeypatch.setattr(torch.compiler, "is_exporting", lambda: True)
    _, _, *state = (standalone := Standalone(policy, None)).example(4).values()
    for time, observation in enumerate(observations):
        found, *state = standalone(observation, torch.full((4,), time == 0), *state)
        np.testing.assert_allclose(found.detach(), expected[time], atol=1e-5)


def test_a_compiled_policy_plays_the_same_chunks(capsys):
    model, observations = QTransformerBC(SPEC, **SMALL, chunk=2), np.float32([[0], [1], [2], [3], [4]])
    for weight in model.parameters():
        torch.nn.init.normal_(weight, generator=torch.Generator().manual_seed(0))
    eager, compiled = model.policy(), model.policy()
    compiled.compile("eager")
    assert [compiled.act(each) for each in observations] == [eager.act(each) for each in observations]
    assert len(compiled._graphs.history.digests) == 1
    assert "eagerly" not in capsys.readouterr().out


def test_a_chunk_cannot_know_later_action_masks():
    with pytest.raises(UserError, match=r"Set model\.chunk=1"):
        BC(Spec(Box((1,)), Discrete(3)).with_mask(), chunk=2)


def test_qc_takes_the_best_of_its_draws():
    """A flow that stands still draws from N(0, 1). The lowest of 3 such draws, clipped to ±1, has the mean −0.618."""
    torch.manual_seed(0)
    model = FQL(SPEC, width=8, chunk=2, candidates=3)
    model.flow.finish = lambda state, action, time: 0 * action
    model.critic.of_draws = lambda state, action: -action[..., :1].expand(2, -1, -1, -1)
    policy = model.policy()
    means = [policy.act(np.zeros((4000, 1))).mean() for _ in range(2)]
    assert means == pytest.approx([-0.618, 0], abs=0.03)


def window(length, present, terminated=False):
    """Step t sees t, takes the action in bin t of 8, and earns 0.1. Only the first `present` steps exist."""
    time = torch.arange(length)[None]
    held = time.clamp(max=present - 1)
    return step_record(
        observation=held[..., None].float(),
        next_observation=held[..., None] + 1.0,
        action=(held[..., None] + 0.5) / 4 - 1,
        step_count=held,
        reward=torch.full((1, length), 0.1),
        terminated=(time >= present - 1) & terminated,
        truncated=torch.zeros(1, length, dtype=torch.bool),
        mask=time < present,
    )


@pytest.mark.parametrize(
    ("settings", "present", "terminated", "targets"),
    [
        ({}, 2, False, [0.01, 0.1 + 0.05 + 0.25 * 0.2]),
        ({}, 1, True, [0.01, 0.1]),
        ({"n_step": 2}, 4, False, [0.01, 0.1 + 0.05 + 0.025 + 0.0125 + 0.0625 * 0.4]),
        ({"skip_dimensions": True}, 4, False, [0.1 + 0.05 + 0.25 * 0.23] * 2),
    ],
)
def test_q_transformer_s_worked_targets(settings, present, terminated, targets):
    """Q̄ is a tenth of the state, plus a hundredth of 1 + the bin before."""

    def target_network(states, step, prefix):
        before = torch.cat([prefix.new_zeros(1, 1), prefix + 1], 1)
        return (states[:, -1] / 10 + before / 100)[..., None].logit(1e-7)

    model = QTransformer(SPEC, **SMALL, bins=8, chunk=2, discount=0.5, monte_carlo_floor=False, **settings)
    model.target_network.network.forward, batch = target_network, window(model.lookahead + 1, present, terminated)
    found = model.targets(batch, model.history_at(batch), model.logged_bins(batch))
    assert found[0].tolist() == pytest.approx(targets, abs=1e-6)


@pytest.mark.parametrize("terminated", [False, True])
def test_what_fills_a_chunk_is_learned_only_after_a_termination(terminated):
    def losses(filler):
        torch.manual_seed(0)
        steps = window(2, 1, terminated)
        steps["action"][0, 1] = filler
        batch = steps[:, 0].set("chunk", TensorDict(action=steps["action"], batch_size=[1]))
        batch["chunk", "mask"] = torch.tensor([[True, terminated]])
        found = [QTransformerBC(SPEC, **SMALL, chunk=2).loss(steps), BC(SPEC, width=8, chunk=2).cloning_loss(batch)]
        found += [QTransformer(SPEC, **SMALL, chunk=2, monte_carlo_floor=False).loss(steps)]
        return torch.stack([*found, FQL(SPEC, width=8, chunk=2).critic_loss(batch["observation"], batch)])

    assert (losses(-0.9) != losses(0.5)).tolist() == [terminated] * 4


CROSSING = ["data.dataset=crossing-scripted-local", "model.chunk=3", "model.lr=3e-3", "trainer.max_steps=1500"]
QC = ["experiment=qc", *CROSSING, "model.width=64", "model.target_rate=0.05", "data.batch_size=128"]
TOKENS = [*CROSSING, "model.bins=9", "model.width=32", "model.step_embeddings=1"]
SLALOM = [
    "experiment=bc",
    "data.dataset=slalom-scripted-local",
    "model.width=64",
    "model.lr=3e-3",
    "trainer.max_steps=4000",
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "control", "least"),
    [
        (QC, [*QC, "model.candidates=1"], 0.8),
        (["experiment=qtransformer_stitching", *TOKENS], ["experiment=qtransformer_bc", *TOKENS], 0.8),
        ([*SLALOM, "model.flow=true"], SLALOM, 0.5),
    ],
)
def test_it_learns_and_its_control_does_not(method, control, least):
    for name, words in {"method": method, "control": control}.items():
        run(["train", *words, f"run_dir={name}", "seed=101", "compile=false", "callbacks.evaluation.episodes=200"])
    assert result("method")["success"] >= least
    assert result("control")["success"] <= 0.2


def test_a_network_s_two_halves_make_the_whole():
    network, state, draws = Network(3, 4, 8, 2, 2, frequency=4.0), torch.randn(5, 3), torch.randn(5, 6, 4)
    whole = network(state[:, None].expand(-1, 6, -1), draws[..., :3], draws[..., 3:])
    torch.testing.assert_close(network.finish(network.start(state)[:, None], draws[..., :3], draws[..., 3:]), whole)


def test_qc_s_cross_entropy_is_least_at_the_target_and_refuses_other_rewards():
    model = FQL(Spec(Box((3,)), Box.unit(1)), width=8, candidates=2, error="cross_entropy")
    outcome = {
        "observation": torch.zeros(4, 3),
        "reward": torch.tensor([[1.0], [0], [0], [0]]),
        "terminated": torch.ones(4, 1).bool(),
    }
    batch = TensorDict(observation=torch.zeros(4, 3), action=torch.zeros(4, 1), next=outcome, batch_size=[4])
    logit = torch.logit(torch.tensor(0.25)).requires_grad_()
    model.critic.outputs = lambda *_: logit.expand(2, 4, 1)
    loss = model.critic_loss(batch["observation"], batch)
    assert loss.item() == pytest.approx(0.5623, abs=1e-4)  # the entropy of a chance of a quarter
    assert torch.autograd.grad(loss, logit)[0].item() == pytest.approx(0, abs=1e-6)
    with pytest.raises(UserError, match="cross_entropy needs rewards that are 0"):
        train("run", "experiment=qc", "data.dataset=pendulum-random-local", "model.error=cross_entropy")
