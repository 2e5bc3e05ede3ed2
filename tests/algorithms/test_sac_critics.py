"""SAC's other critics: XQC's, and RLPD's ensemble."""

from collections import Counter

import pytest
import torch
from torch.nn.functional import batch_norm

from voltrl.algorithms.sac import SAC
from voltrl.core import Box, Spec
from voltrl.core.record import step_record
from voltrl.errors import UserError
from voltrl.nn import RewardScale, onto_atoms
from voltrl.nn.xqc import BatchNorm

SPEC, ATOMS = Spec(Box((2,)), Box.unit(1)), torch.linspace(-5, 5, 101)


def steps(observation, reward, terminated, next_observation=None):
    count = len(observation)
    return step_record(
        observation=observation,
        next_observation=observation if next_observation is None else next_observation,
        action=torch.rand(count, 1) * 2 - 1,
        step_count=torch.zeros(count, dtype=torch.long),
        reward=reward,
        terminated=terminated,
        truncated=torch.zeros(count, dtype=torch.bool),
    )


def test_a_return_is_split_between_its_two_atoms_or_clipped():
    returns, probabilities = torch.zeros(2, 1, 101)
    returns[0, :3], probabilities[0, :3] = torch.tensor([0.125, -9, 5]), torch.tensor([0.8, 0.15, 0.05])
    expected = torch.zeros(1, 101)
    expected[0, [51, 52, 0, 100]] = torch.tensor([0.6, 0.2, 0.15, 0.05])
    torch.testing.assert_close(onto_atoms(returns, probabilities), expected)


def test_batch_normalisation_matches_torch():
    norm, values = BatchNorm(3), torch.randn(2000, 3) * 4 + 7
    mean, variance = torch.zeros(3), torch.ones(3)
    for by_batch in (True, False):
        expected = batch_norm(values, mean, variance, training=by_batch, momentum=0.01, eps=1e-3)
        torch.testing.assert_close(norm(values, by_batch), expected, atol=1e-3, rtol=1e-3)


def test_a_terminal_reward_counts_once_in_the_scale():
    """For ever, 1 is worth 10. That is more than the penalty of 8, and becomes 5."""
    scaled = RewardScale()(torch.tensor([1.0, -8.0]), torch.tensor([0.9, 0.0]))
    assert scaled.tolist() == pytest.approx([0.5, -4])
    assert RewardScale()(torch.zeros(2), torch.full([2], 0.9)).tolist() == [0, 0]


def test_rare_rewards_keep_their_proportion_within_the_atoms():
    scale, ends = RewardScale(), torch.zeros(1)
    rewards = [0.0] * 50 + [10.0] + [0.0] * 50 + [1.0]
    scaled = [scale(torch.tensor([reward]), ends).item() for reward in rewards]
    assert (scaled[50], scaled[-1]) == pytest.approx((5, 0.5), rel=0.01)


def test_xqc_learns_the_values_of_a_chain_whatever_the_rewards_units():
    """The first state pays 100 and leads to the second, which pays −400 and ends. So 400 is 5, and Q is −100, −400."""
    torch.manual_seed(0)
    model = SAC(SPEC, width=32, critic="xqc", discount=0.5, lr=2e-2, target_rate=0.3, entropy_backup=False)
    optimizers = {name: each.optimizer for name, each in model.optimizations().items()}

    def optimize(name, loss):
        optimizers[name].zero_grad()
        loss.backward()
        optimizers[name].step()

    model.optimize, is_last = optimize, torch.arange(32) % 2 == 1
    states = torch.eye(2)[is_last.long()]
    batch = steps(states, torch.where(is_last, -400.0, 100.0), is_last, torch.eye(2)[[1] * 32])
    for _ in range(100):
        model.training_step(batch)
    pairs = torch.cat([states, batch["next", "observation"]]), torch.cat([batch["action"]] * 2)
    values = model.critic.logits(*pairs, True).softmax(-1) @ ATOMS
    assert values[:, :32].unflatten(1, (16, 2)).mean((0, 1)).tolist() == pytest.approx([-1.25, -5], abs=0.25)
    for weight in (*model.actor.parameters(), *model.critic.parameters()):
        assert weight.ndim == 1 or torch.allclose(weight.norm(dim=1), torch.ones(()))


def test_a_target_takes_the_lowest_of_a_random_subset_and_the_actor_the_mean():
    """Critic i always says i. Of the six pairs of four critics, half have 0 as their lowest, and the rest 1 or 2."""
    torch.manual_seed(0)
    model = SAC(SPEC, width=4, critic="layer_norm", critics=4, critic_subset=2, discount=1, entropy_backup=False)
    for critics in (model.critic, model.target_critic.network):
        for number, member in enumerate(critics.members):
            assert sum(isinstance(layer, torch.nn.LayerNorm) for layer in member) == 2
            member[-1].weight.data.zero_()
            member[-1].bias.data.fill_(number)
    batch = steps(torch.randn(2, 2), torch.zeros(2), torch.zeros(2, dtype=torch.bool))
    losses = Counter(model.critic_loss(batch).item() for _ in range(200))
    assert {loss: count / 200 for loss, count in losses.items()} == pytest.approx({14: 0.5, 6: 0.5}, abs=0.1)
    loss, log_prob = model.actor_loss(batch)
    assert loss.item() == pytest.approx(0.1 * log_prob.mean().item() - 1.5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"critic_subset": 3}, "exceeds model.critics=2"), ({"critic": "xqc", "discount": 1}, "model.discount below 1")],
)
def test_settings_that_cannot_work_are_refused(settings, message):
    with pytest.raises(UserError, match=message):
        SAC(SPEC, **settings)
