import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributions import Normal, TanhTransform, TransformedDistribution

from voltrl.functional.bins import from_bins, to_bins, two_hot_loss
from voltrl.functional.distributions import Categorical, squashed_normal
from voltrl.functional.returns import lambda_return, n_step_return, returns_to_go, rollout_return
from voltrl.functional.schedules import warmup_cosine


def test_bins_worked_values():
    bins = to_bins(torch.tensor([-1, -0.3, 0.3, 1]), 4)
    assert bins.tolist() == [0, 1, 2, 3]
    assert from_bins(bins, 4).tolist() == [-0.75, -0.25, 0.25, 0.75]


@pytest.mark.parametrize("count", [2, 255, 256, 1000])
def test_every_action_is_within_half_a_bin_of_its_decoding(count):
    actions = torch.linspace(-1, 1, 4001)
    assert (from_bins(to_bins(actions, count), count) - actions).abs().max() <= 1 / count + 1e-6


def test_schedule_worked_values_and_never_climbs_again():
    factors = [warmup_cosine(update, 1000) for update in (0, 50, 100, 325, 550, 1000, 1500)]
    assert factors == pytest.approx([0, 0.5, 1, 0.85355, 0.5, 0, 0], abs=1e-5)


@given(st.lists(st.lists(st.floats(-10, 10), min_size=1, max_size=40), min_size=1, max_size=6), st.floats(0, 1))
def test_returns_to_go_match_their_definition(episodes, discount):
    expected = [
        sum(discount**k * r for k, r in enumerate(rewards[t:])) for rewards in episodes for t in range(len(rewards))
    ]
    reward = torch.tensor([r for rewards in episodes for r in rewards], dtype=torch.float64)
    last = torch.tensor([t == len(rewards) - 1 for rewards in episodes for t in range(len(rewards))])
    assert returns_to_go(reward, last, discount).tolist() == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("shape", [(1, 1), (1, 3), (200, 1), (200, 3)])
def test_rollout_return_has_the_bits_of_lambda_return(shape):
    columns = torch.rand(4, *shape, generator=torch.Generator().manual_seed(0))
    assert rollout_return(*columns).equal(lambda_return(*columns))


def test_n_step_return_bootstraps_through_a_cut_but_not_a_termination():
    reward = torch.tensor([[1.0, 2, 4]] * 3)
    mask = torch.tensor([[1, 1, 1], [1, 1, 0], [1, 1, 0]]).bool()
    terminated = torch.tensor([[0, 0, 0], [0, 0, 0], [0, 1, 1]]).bool()
    assert n_step_return(reward, terminated, mask, torch.full((3,), 8.0), 0.5).tolist() == [4, 4, 2]


def test_squashed_normal_matches_torch():
    mean, log_std, noise = torch.randn(3, 50, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) / 2
    action, log_prob = squashed_normal(mean, log_std, noise)
    oracle = TransformedDistribution(Normal(mean, log_std.exp()), TanhTransform())
    torch.testing.assert_close(log_prob, oracle.log_prob(action).sum(-1, keepdim=True))


def test_squashed_normal_is_finite_where_tanh_saturates():
    action, log_prob = squashed_normal(torch.tensor([[40.0]]), torch.zeros(1, 1), torch.zeros(1, 1))
    assert action.item() == 1
    assert log_prob.item() == pytest.approx(80 - 1.38629 - 0.91894, abs=1e-3)


def test_entropy_and_kl_stay_in_float32_under_autocast():
    p, q = Categorical(torch.tensor([[0.3, 0.7]]).log()), Categorical(torch.tensor([[0.31, 0.69]]).log())
    with torch.autocast("cpu", torch.bfloat16):
        assert p.entropy().item() == pytest.approx(0.610864, abs=1e-6)
        assert p.kl(q).item() == pytest.approx(2.3517e-4, abs=2e-7)


def test_a_nan_target_gives_a_nan_loss():
    assert two_hot_loss(torch.zeros(1, 5), torch.tensor([[torch.nan]])).isnan().all()
