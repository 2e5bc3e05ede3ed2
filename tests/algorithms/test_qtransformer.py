import itertools
import re

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import voltrl
from voltrl.algorithms.qtransformer import QTransformer, QTransformerBC, QTransformerDataModule
from voltrl.algorithms.qtransformer.module import cloning_loss
from voltrl.algorithms.qtransformer.networks import ValueScale
from voltrl.cli.main import run
from voltrl.core import Box, Spec
from voltrl.core.record import step_record
from voltrl.nn import Standardizer

from support import last_checkpoint, quiet_trainer, result, train, write_hdf5

TWO_DIMENSIONS = Spec(Box((1,)), Box((2,), low=(-1, -1), high=(1, 1)))
ONLINE = [[0.2, 0.6, 0.1], [0.3, 0.4, 0.7]]
TARGET = {  # Q̄ rows by state, where state t is the one at step t
    0: [[0.0, 0.0, 0.9], [0.3, 0.5, 0.65]],
    1: [[0.1, 0.8, 0.2], [0.5, 0.1, 0.1]],
    2: [[0.4, 0.1, 0.1], [0.1, 0.1, 0.3]],
}


def worked_example(steps=1, present=1, terminated=False, floor=0.0, **settings):
    """A model with tables for networks, and one window whose first `present` steps exist."""
    model = QTransformer(TWO_DIMENSIONS, bins=3, discount=0.9, **settings)
    model.network.forward = lambda states, step, prefix: torch.tensor([ONLINE]).logit()
    model.target_network.network.forward = lambda states, step, prefix: torch.tensor(
        [TARGET[int(states[0, -1, 0])][: prefix.shape[1] + 1]]
    ).logit(1e-7)
    t = torch.arange(steps)[None]
    batch = step_record(
        observation=t[..., None].float(),
        next_observation=t[..., None] + 1.0,
        action=torch.zeros(1, steps, 2),
        step_count=t,
        reward=torch.full((1, steps), 0.1),
        terminated=(t >= present - 1) & terminated,
        truncated=torch.zeros(1, steps, dtype=torch.bool),
        mask=t < present,
        return_to_go=torch.where(t == 0, floor, 0.99),
        tail_discount=torch.zeros(1, steps),
    )
    targets = model.targets(batch, model.history_at(batch), model.logged_bins(batch))
    return (
        targets[0].tolist(),
        model.loss(batch).item(),
        {name: total for name, (total, _) in model.metrics.totals().items()},
    )


@pytest.mark.parametrize(
    ("case", "targets", "td", "loss"),
    [
        ({"floor": 0.7, "monte_carlo_floor": False}, [0.65, 0.82], 0.08945, 0.123475),
        ({"floor": 0.7}, [0.70, 0.82], 0.0932, 0.12535),
        ({"terminated": True}, [0.65, 0.10], 0.04625, 0.101875),
        ({"conservative_weight": 0.0}, [0.65, 0.82], 0.08945, 0.044725),
    ],
)
def test_q_loss_worked_values(case, targets, td, loss):
    found_targets, found_loss, recorded = worked_example(**case)
    assert found_targets == pytest.approx(targets, abs=1e-6)
    assert (recorded["td"], recorded["conservative"], found_loss) == pytest.approx((td, 0.1575, loss), abs=1e-6)


@pytest.mark.parametrize(
    ("case", "targets"),
    [
        ({"terminated": True, "floor": 0.3}, [0.65, 0.3]),
        ({"n_step": 2, "steps": 2, "present": 2}, [0.65, 0.1 + 0.09 + 0.81 * 0.4]),
        ({"n_step": 2, "steps": 2, "present": 2, "floor": 0.6}, [0.65, 0.6]),  # G_t, not G_{t+1}
        ({"n_step": 2, "steps": 2, "present": 2, "terminated": True}, [0.65, 0.19]),
        ({"n_step": 2, "steps": 2, "present": 1}, [0.65, 0.82]),
        ({"skip_dimensions": True, "steps": 2, "present": 2}, [0.1 + 0.9 * 0.5] * 2),
        ({"skip_dimensions": True, "steps": 2, "present": 1}, [0.82] * 2),  # no next action was logged
        ({"skip_dimensions": True, "n_step": 2, "steps": 3, "present": 3}, [0.19 + 0.81 * 0.3] * 2),
    ],
)
def test_targets_of_the_other_forms(case, targets):
    assert worked_example(**case)[0] == pytest.approx(targets, abs=1e-6)


def test_cross_entropy_worked_values():
    _, loss, recorded = worked_example(error="cross_entropy")
    td = -(0.65 * np.log(0.6) + 0.35 * np.log(0.4) + 0.82 * np.log(0.4) + 0.18 * np.log(0.6)) / 2
    conservative = -np.log([0.8, 0.9, 0.7, 0.3]).mean()
    expected = (td, conservative, (td + conservative) / 2)
    assert (recorded["td"], recorded["conservative"], loss) == pytest.approx(expected, abs=1e-6)


def test_cloning_loss_worked_value():
    assert cloning_loss(torch.tensor([[[2.0, 0, 0], [0, 1, 0]]]), torch.tensor([[0, 2]])) == pytest.approx(
        0.8955, abs=1e-4
    )


def test_scaling_worked_values():
    scale, returns = ValueScale(0.9), torch.tensor([5.23, 4.7, 3])
    scale.fit(returns)
    assert scale.returns(returns).tolist() == pytest.approx([1, 0.7623, 0], abs=1e-4)
    rewards = scale.rewards(torch.tensor([1.0, 2, 3]), torch.tensor([False, False, True]))
    assert rewards.tolist() == pytest.approx([0.3139, 0.7623, 0], abs=1e-4)


def test_constant_data_does_not_divide_by_zero():
    states, values = Standardizer(2), ValueScale(0.9)
    states.fit([torch.tensor([[5.0, 0], [5, 2]]), torch.tensor([[5.0, 4]])])
    values.fit(torch.zeros(3))
    assert states(torch.tensor([5.0, 4])).tolist() == pytest.approx([0, 1.5**0.5], abs=1e-3)
    assert values.returns(torch.zeros(1)).item() == 0


def first_batch(model, data):
    class Keep(pl.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            self.batch = batch

    quiet_trainer(max_steps=1, callbacks=[keep := Keep()]).fit(model, data)
    return keep.batch


@pytest.fixture
def three_episodes():
    """Lengths 6, 5 and 7, with negative rewards. The first terminates. Observations are row numbers."""
    rows = np.arange(18, dtype=np.float32)
    path = write_hdf5(
        "data.hdf5",
        18,
        1,
        rewards=-1 - rows,
        terminals=rows == 5,
        timeouts=np.isin(rows, [10, 17]),
        next_observations=np.where(np.isin(rows, [5, 10, 17]), -rows, rows + 1)[:, None],
    )
    return QTransformerDataModule(path, None, batch_size=500)


@pytest.mark.parametrize("settings", [{}, {"history": 3}, {"n_step": 3}, {"n_step": 2, "skip_dimensions": True}])
def test_no_target_reads_a_step_embedding_that_no_loss_trains(three_episodes, settings):
    model = QTransformer(three_episodes.spec, width=8, heads=1, step_embeddings=9, dropout=0, **settings)
    batch = first_batch(model, three_episodes)
    model.network.zero_grad()
    model.loss(batch).backward()
    trained = model.network.step_embedding.weight.grad.any(1)
    assert trained.tolist() == [True] * 7 + [False] * 2  # the longest episode ends at a time limit, after 7 steps
    model.target_network.network.step_embedding.weight[~trained] = torch.nan
    assert model.targets(batch, model.history_at(batch), model.logged_bins(batch)).isfinite().all()


def test_every_step_is_a_sample_with_the_history_that_acting_sees(three_episodes):
    model = QTransformer(three_episodes.spec, history=4, width=8, heads=1)
    batch, policy, acting = first_batch(model, three_episodes), model.policy(), {}
    model.network.greedy = lambda states, step, _: (
        acting.setdefault(len(acting), model.network._state_tokens(states, step)[0]).long()[:1, :1],
        None,
    )
    for row in range(18):
        if row in (0, 6, 11):
            policy.reset()
        policy.act(np.float32([row]))
    rows = batch["observation"][:, 3, 0].long().tolist()
    assert set(rows) == set(range(18))
    assert batch["step_count"][:, 3, 0].tolist() == [row - max(s for s in (0, 6, 11) if s <= row) for row in rows]
    now, following = (model.network._state_tokens(*model.history_at(batch, a)) for a in (None, torch.ones(500).long()))
    for sample, row in enumerate(rows):
        torch.testing.assert_close(now[sample], acting[row])
        if row not in (5, 10, 17):
            torch.testing.assert_close(following[sample], acting[row + 1])


def test_the_floor_is_the_sum_of_scaled_rewards_within_the_episode(three_episodes):
    """So an episode that is cut short counts its future as the lowest value, not as a return of zero."""
    model = QTransformer(three_episodes.spec, discount=0.9, width=8, heads=1)
    batch, scale = first_batch(model, three_episodes)[:, 0], model.value_scale
    rewards = scale.rewards(-1 - torch.arange(18.0), torch.arange(18) == 5)
    ends = [6] * 6 + [11] * 5 + [18] * 7
    expected = torch.tensor([sum(0.9**k * r for k, r in enumerate(rewards[row : ends[row]])) for row in range(18)])
    floor = scale.returns(batch["return_to_go"], batch["tail_discount"])
    torch.testing.assert_close(floor, expected[batch["observation"][:, 0].long()])


@pytest.mark.parametrize("sign", [1, -1])
def test_the_value_range_covers_what_bootstrapping_through_time_limits_leads_to(sign):
    path = write_hdf5("data.hdf5", 40, rewards=sign * np.repeat([0.5, 1], 20), timeouts=np.arange(40) % 20 == 19)
    data = QTransformerDataModule(path, None)
    model = QTransformer(data.spec, discount=0.99, width=8, heads=1)
    first_batch(model, data)
    assert model.value_scale.returns(torch.tensor(sign * 100.0)).item() == pytest.approx(max(sign, 0), abs=1e-5)


@pytest.mark.parametrize(("algorithm", "rows"), [(QTransformer, {0, 1, 2, 4, 5, 6}), (QTransformerBC, set(range(8)))])
def test_only_q_learning_skips_steps_whose_next_observation_is_missing(algorithm, rows):
    data = QTransformerDataModule(write_hdf5("data.hdf5", timeouts=np.arange(8) == 3), None)
    assert set(first_batch(algorithm(data.spec, width=8, heads=1), data)["observation"][:, 0, 0].tolist()) == rows


@pytest.mark.parametrize("weight", [pytest.param(0.0, marks=pytest.mark.slow), 0.5])
def test_q_values_reach_their_closed_form_on_a_small_mdp(weight):
    """Two steps, two action dimensions, two bins each, and every sequence of actions logged equally often."""
    discount, reward = 0.9, np.array([[[0.0, 0.3], [0.1, 0.2]], [[0.5, 0.0], [0.8, 1.0]]])  # [state, bin 1, bin 2]
    actions = np.array(list(itertools.product([0, 1], repeat=4))).reshape(-1, 2)
    states = np.arange(len(actions)) % 2
    rewards = reward[states, actions[:, 0], actions[:, 1]]
    write_hdf5(
        "mdp.hdf5", 32, observations=states[:, None] * 1.0, actions=actions - 0.5, rewards=rewards, terminals=states
    )

    # Returns span [0, 1.2]. A bin with probability ½ and target y settles at y·½ / (½ + α·½).
    span, shrink = 0.3 + discount * 1.0, 1 / (1 + weight)
    second = np.zeros((2, 2, 2))
    second[1] = shrink * reward[1] / span
    second[0] = shrink * (reward[0] / span + discount * shrink * second[1].max())
    first = shrink * second.max(-1)

    torch.manual_seed(0)
    data = QTransformerDataModule("mdp.hdf5", None, batch_size=128)
    settings = {"width": 16, "heads": 1, "layers": 1, "dropout": 0, "lr": 1e-2, "target_rate": 0.1}
    model = QTransformer(
        data.spec, bins=2, discount=discount, conservative_weight=weight, monte_carlo_floor=False, **settings
    )
    quiet_trainer(max_steps=700).fit(model, data)
    for state, chosen in itertools.product([0, 1], repeat=2):
        inputs = model.state_scale(torch.tensor([[[float(state)]]])), torch.tensor([state]), torch.tensor([[chosen]])
        learned = model.network(*inputs)[0].sigmoid().detach().numpy()
        np.testing.assert_allclose(learned, [first[state], second[state, chosen]], atol=0.03)


def test_cloning_learns_a_dimension_that_depends_on_the_one_before():
    """With as many bins as dimensions, a mixed-up class axis would raise no error."""
    state = np.tile([0.0, 1.0], 10)
    first = np.where(np.arange(20) < 14, state, 1 - state)
    actions = np.stack([first, 1 - first], 1) - 0.5
    data = QTransformerDataModule(
        write_hdf5("data.hdf5", 20, observations=state[:, None], actions=actions, terminals=np.ones(20)),
        None,
        action_bounds=[-1, 1],
    )
    torch.manual_seed(0)
    model = QTransformerBC(data.spec, bins=2, width=16, heads=1, layers=1, lr=1e-2)
    quiet_trainer(max_steps=150).fit(model, data)
    assert model.policy().act([[0.0], [1.0]]).tolist() == [[-0.5, 0.5], [0.5, -0.5]]


@pytest.mark.parametrize("experiment", ["qtransformer", "qtransformer_bc"])
@pytest.mark.parametrize("observations", ["box", "discrete", "dict"])
def test_discrete_actions_with_each_kind_of_observation(experiment, observations):
    kinds = [f"+env.kwargs.observations={observations}", "+env.kwargs.actions=discrete"]
    run(["collect", "policy=random", "env.id=toy_envs:Counting-v0", *kinds, "steps=100", "out=data.hdf5"])
    folder = train("run", f"experiment={experiment}", "data.dataset=data.hdf5", "model.dueling=true")
    assert result(folder)["env"] == "toy_envs:Counting-v0"  # which checks each action that it gets
    assert voltrl.load_policy(folder / "checkpoints" / "last.ckpt").network.bins == 3


def test_init_from_keeps_the_scales_that_the_weights_were_trained_with(capsys):
    short = ["experiment=qtransformer_pendulum", "trainer.max_steps=2"]
    first = last_checkpoint(train("first", *short))["state_dict"]
    other_data = [*short, "data.generated_steps=300"]
    fresh = last_checkpoint(train("fresh", *other_data))["state_dict"]
    tuned = last_checkpoint(train("tuned", *other_data, "init_from=first/checkpoints/last.ckpt"))["state_dict"]
    for name in ("value_scale.minimum", "state_scale.mean"):
        assert torch.equal(tuned[name], first[name])
        assert not torch.equal(fresh[name], first[name])
    assert "Warning" not in capsys.readouterr().out
    train("farther", *other_data, "init_from=first/checkpoints/last.ckpt", "model.discount=0.999")
    assert re.search(r"model\.discount=0\.98, which is now 0\.999(.|\n)*returns lie outside", capsys.readouterr().out)
