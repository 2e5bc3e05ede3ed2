import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict
from torch import nn
from torchrl.objectives.value.functional import generalized_advantage_estimate

import voltrl
from voltrl.algorithms.dcpg import DAAC, DCPG, DDCPG, PPG
from voltrl.algorithms.dcpg.module import from_other_rows
from voltrl.algorithms.ppo import PPO
from voltrl.algorithms.ppo.callbacks import stiffness
from voltrl.core import Box, Discrete, EnvConfig, Spec
from voltrl.data import RolloutDataModule
from voltrl.encoders import convolutions
from voltrl.envs import make_envs
from voltrl.errors import UserError
from voltrl.evaluation import evaluate
from voltrl.nn import Moments

from support import metrics, quiet_trainer, result, train

PROCGEN = Spec(Box((3, 64, 64), "uint8"), Discrete(15))
VECTORS = Spec(Box((3,)), Discrete(2))
METHODS = [PPO, DAAC, PPG, DCPG, DDCPG]
T = torch.tensor


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def count(module):
    return sum(parameter.numel() for parameter in module.parameters())


def constant(head, value):
    """Make a head's output this value, whatever its input."""
    layer = [module for module in head.modules() if isinstance(module, nn.Linear)][-1]
    layer.weight.data.zero_()
    layer.bias.data[:] = T(value)


def worked(method, **settings):
    """π = (0.9, 0.1) and V = 1 everywhere. Two steps, with ρ = 1.3, Â = 1 and with ρ = 0.7, Â = −1."""
    model = method(VECTORS, width=4, **settings)
    constant(model.network.actor, [math.log(0.9), math.log(0.1)])
    constant(model.network.critic, 1.0)
    batch = {"observation": torch.randn(2, 3), "action": T([0, 1]), "log_prob": T([0.9 / 1.3, 0.1 / 0.7]).log()}
    batch |= {"advantage": T([1.0, -1]), "value": T([0.5, 0.5]), "target": T([1.2, 1.2])}
    return model, TensorDict(batch | {"frozen_policy": torch.zeros(2, 2), "continues": T([True, False])}, [2])


POLICY_LOSS = (-1.2 + 0.8) / 2 + 0.01 * (0.9 * math.log(0.9) + 0.1 * math.log(0.1))


@pytest.mark.parametrize(
    ("method", "parameters"), [(PPO, 626_256), (DCPG, 626_256), (DDCPG, 827_473), (PPG, 1_248_657), (DAAC, 1_248_672)]
)
def test_parameter_counts_and_initial_entropy(method, parameters):
    model = method(PROCGEN)
    assert (count(model), count(model.network.encoder)) == (parameters, 622_144)
    features = model.network.features(torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8))
    assert model.network.actor.policy(features).entropy().tolist() == pytest.approx([math.log(15)] * 2, abs=2e-3)


@pytest.mark.parametrize(
    ("method", "policy_phase", "auxiliary_phase"),
    [
        (PPO, 0.5 * 0.125, None),
        (DAAC, 0.25 * (0.5**2 + 1.5**2) / 2, 0.125),
        (PPG, 0.02, 0.5 * 0.7**2 + 0.02 + 0.5108),
        (DCPG, 0.125, 0.02 + 0.5108),
        (DDCPG, 0.125, 0.02 + 0.5108 + 1.7329),
    ],
)
def test_losses_on_worked_numbers(method, policy_phase, auxiliary_phase):
    model, batch = worked(method)
    for name, value in {"advantage": 0.5, "auxiliary_value": 0.5, "discriminator": 0.0}.items():
        if hasattr(model, name):
            constant(getattr(model, name), value)
    assert model.policy_loss(batch).item() == pytest.approx(POLICY_LOSS + policy_phase, abs=1e-4)
    if auxiliary_phase is not None:
        assert model.auxiliary_loss(batch).item() == pytest.approx(auxiliary_phase, abs=1e-4)
    assert len({id(each.optimizer) for each in model.optimizations().values()}) == 1 + (auxiliary_phase is not None)


@pytest.mark.parametrize(
    ("method", "loss", "weight", "term"),
    [
        (PPO, "policy_loss", "value_weight", 0.125),
        (DAAC, "policy_loss", "advantage_weight", 1.0),
        (PPG, "auxiliary_loss", "policy_drift_weight", 0.5108),
        (DCPG, "policy_loss", "value_drift_weight", 0.125),
        (DCPG, "auxiliary_loss", "policy_drift_weight", 0.5108),
        (DDCPG, "auxiliary_loss", "dynamics_weight", 1.7329),
    ],
)
def test_each_weight_scales_its_own_term(method, loss, weight, term):
    losses = []
    for model, batch in (worked(method, **{weight: value}) for value in (0, 3)):
        for head in {"advantage", "auxiliary_value", "discriminator"} & dict(model.named_children()).keys():
            constant(getattr(model, head), 0.0)
        losses.append(getattr(model, loss)(batch).item())
    assert losses[1] - losses[0] == pytest.approx(3 * term, abs=1e-3)


def test_the_discriminator_gets_true_pairs_and_both_kinds_of_false_ones():
    class Knowing(nn.Module):
        """States are row numbers, and row n takes action n mod 2."""

        def forward(self, joined):
            state, took_one, next_state = joined[:, 0], joined[:, 2], joined[:, 3]
            return torch.where(next_state != state + 1, -1.0, torch.where(took_one == state % 2, 2.0, 0.5))

    model, rows = DDCPG(VECTORS, width=1), torch.arange(6)
    model.discriminator = Knowing()
    batch = TensorDict(action=rows % 2, continues=T([1, 1, 0, 1, 1, 0]).bool())
    states = T([0.0, 1, 2, 11, 12, 13])[:, None]
    assert [model.dynamics_loss(states, batch).item() for _ in range(9)] == pytest.approx([0.9272] * 9, abs=1e-4)


def test_wrong_actions_and_states_are_drawn_as_the_paper_draws_them():
    model = DDCPG(Spec(Box((3,)), Discrete(3)), width=1)
    draws = model.wrong_actions(T([0, 0, 1, 2]).repeat(3000)).view(-1, 4)
    shares = nn.functional.one_hot(draws).float().mean(0)
    np.testing.assert_allclose(shares[[0, 2]], [[0, 1 / 2, 1 / 2], [2 / 3, 0, 1 / 3]], atol=0.03)
    assert set(model.wrong_actions(torch.ones(50, dtype=torch.long)).tolist()) == {0, 2}
    others = torch.stack([from_other_rows(torch.arange(3)) for _ in range(50)])
    assert [set(column.tolist()) for column in others.T] == [{1, 2}, {0, 2}, {0, 1}]


@pytest.mark.parametrize(
    ("method", "loss", "untouched"),
    [
        (DAAC, "policy_loss", ("network.critic",)),
        (DAAC, "auxiliary_loss", ("network.encoder", "network.actor", "advantage")),
        (PPG, "policy_loss", ("auxiliary_value",)),
        (PPG, "auxiliary_loss", ()),
        (DDCPG, "policy_loss", ("discriminator",)),
        (DDCPG, "auxiliary_loss", ()),
    ],
)
def test_which_weights_each_phase_trains(method, loss, untouched):
    model, batch = method(VECTORS, width=4), worked(method)[1]
    getattr(model, loss)(batch).backward()
    for name, parameter in model.named_parameters():
        assert (parameter.grad is None) == name.startswith(untouched), name


def rollout(reward, value, next_value, terminated, truncated):
    columns = {"reward": reward, "value": value, "next_value": next_value}
    return {**columns, "terminated": terminated, "truncated": truncated}


def test_advantages_on_worked_numbers():
    columns = (T([1.0, 0, 2]), T([0.5, 0.4, 0.3]), T([0.4, 9, 0.2]), T([False, True, False]), T([False] * 3))
    prepared = PPO(VECTORS, normalize_rewards=False).prepare(rollout(*(column[:, None] for column in columns)), None)
    assert prepared["target"].flatten().tolist() == pytest.approx([1.0200, 0, 2.1998], abs=1e-4)
    assert prepared["advantage"].flatten().tolist() == pytest.approx([-0.1324, -0.9272, 1.0596], abs=1e-4)


def test_targets_match_torchrl_across_terminations_and_time_limits():
    (reward, value, next_value), (terminated, truncated) = torch.randn(3, 40, 5), torch.rand(2, 40, 5) < 0.1
    done = terminated | truncated
    next_value[:-1] = next_value[:-1].where(done[:-1], value[1:])
    model = PPO(VECTORS, normalize_rewards=False, discount=0.9, gae_lambda=0.8)
    ours = model.prepare(rollout(reward, value, next_value, terminated, truncated), None)["target"]
    columns = (column.T[..., None] for column in (value, next_value, reward, done, terminated))
    torch.testing.assert_close(ours, generalized_advantage_estimate(0.9, 0.8, *columns)[1][..., 0].T)


@pytest.mark.parametrize("pieces", [1, 3])
def test_reward_normaliser_on_worked_numbers(pieces):
    model, rewards, sums = PPO(VECTORS, discount=0), T([[1.0, 0], [0, 2], [1, 1]]), T([[1, 0], [0.99, 2], [1.9801, 1]])
    scaled = []
    for reward, reward_sum in zip(rewards.chunk(pieces), sums.chunk(pieces), strict=True):
        steps = rollout(reward, 0 * reward, 0 * reward, reward < 0, reward < 0) | {"reward_sum": reward_sum}
        scaled.append(model.prepare(steps, None)["target"])
    np.testing.assert_allclose(torch.cat(scaled), [[1.9998, 0], [0, 2.8283], [1.4628, 1.4628]], atol=1e-4)
    assert model.reward_moments.variance.item() == pytest.approx(0.467339, abs=1e-6)
    assert model.scale_rewards(T([100.0, -100])).tolist() == [10, -10]


def test_moments_match_numpy():
    moments, values = Moments(2), torch.randn(6, 500, 2, dtype=torch.float64) * T([1, 30]) + 5
    for part in values.split([1, 5]):
        moments.update(part)
    np.testing.assert_allclose(moments.mean, values.numpy().mean((0, 1)), rtol=1e-5)
    np.testing.assert_allclose(moments.variance, values.numpy().var((0, 1)), rtol=1e-5)


def test_impala_is_channels_last_and_the_same_in_pieces(monkeypatch):
    encoder, images = convolutions.Impala((3, 20, 17), 8), torch.randint(256, (7, 3, 20, 17), dtype=torch.uint8)
    layouts = []
    encoder.convolutions[-2].register_forward_hook(lambda _, __, maps: layouts.append((len(maps), maps.stride(1))))
    whole = torch.autograd.grad(encoder(images).sum(), list(encoder.parameters()))
    monkeypatch.setattr(convolutions, "_CPU_FRAMES", 3)
    torch.testing.assert_close(torch.autograd.grad(encoder(images).sum(), list(encoder.parameters())), whole)
    assert layouts[:4] == [(7, 1), (3, 1), (3, 1), (1, 1)]


def test_the_fused_optimiser_steps_channels_last_weights_as_plain_adam_does():
    model = PPO(PROCGEN, encoder="conv", width=4)
    model.value(torch.randint(256, (2, 3, 64, 64), dtype=torch.uint8)).sum().backward()
    weight = model.network.encoder.get_submodule("0").convolutions[2].weight
    expected = weight - 5e-4 * weight.grad / (weight.grad.abs() + 1e-5)
    model.optimizations()["policy"].optimizer.step()
    torch.testing.assert_close(weight, expected)


@pytest.mark.parametrize(
    "overrides",
    [
        ["env.id=toy_envs:Lamp-v0", "model.encoder=impala"],
        ["env.id=toy_envs:Lamp-v0", "data.storage=disk"],
        ["env.id=toy_envs:Counting-v0", "+env.kwargs.observations=dict"],
        ["env.id=toy_envs:Counting-v0", "+env.kwargs.observations=discrete", "+env.kwargs.actions=discrete"],
    ],
)
def test_takes_any_space_and_its_checkpoint_acts_alone(overrides):
    measured = ["callbacks.values.stiffness_states=4", "trainer.max_steps=8"]
    folder = train("run", "experiment=ddcpg", "model.normalize_observations=true", *measured, *overrides)
    config = EnvConfig(**torch.load(folder / "checkpoints" / "last.ckpt")["run"]["env"])
    with make_envs(config, 2) as envs:
        played = evaluate(voltrl.load_policy(folder / "checkpoints" / "last.ckpt"), envs, 2)
    assert [episode.episode_return for episode in played] == result(folder)["returns"]
    assert float(metrics(folder)[-1]["value/stiffness"]) == result(folder)["value"]["stiffness"]


def test_stiffness_is_the_mean_cosine_between_different_states():
    model = PPO(VECTORS, width=4)
    model.value = lambda observation: observation @ next(model.network.critic_encoder.parameters())[0]
    steps = TensorDict(observation=T([[1.0, 0, 0], [3, 3, 0], [0, 2, 0]]), target=T([99.0, 99, -99]), batch_size=[3])
    assert stiffness(model, steps[:2]) == pytest.approx(0.5**0.5)
    assert stiffness(model, steps) == pytest.approx(0, abs=1e-6)  # the third error has the other sign


def fit(method, env, model_settings, **settings):
    phasic = {"aux_every": 2, "aux_epochs": 2} if method is not PPO else {}
    data = RolloutDataModule(env, **{"num_envs": 32, "length": 6, "epochs": 1, "batch_size": 48, **phasic, **settings})
    model = method(data.spec, **{"width": 16, "lr": 1e-2, "greedy": True, **model_settings})
    quiet_trainer().fit(model, data)
    return model


@pytest.mark.parametrize(
    ("method", "discrete"), [*((method, True) for method in METHODS), (PPO, False), (DDCPG, False)]
)
def test_learns_a_reward_that_depends_on_the_last_action(method, discrete):
    env = EnvConfig("toy_envs:Signs-v0", {"recall": False, "discrete": discrete})
    model = fit(method, env, {"discount": 0.5}, env_steps=192 * 12)
    with make_envs(env, 10) as envs:
        rewards = np.concatenate([episode.rewards for episode in evaluate(model.policy(), envs, 10)])
    np.testing.assert_allclose(rewards, np.where(rewards > 0, 3, -1), atol=0.2)


@pytest.mark.parametrize("method", [PPO, DAAC, PPG, DCPG])
def test_the_critic_bootstraps_at_a_time_limit_and_not_at_a_termination(method):
    """The pole cannot fall in two steps, and a step pays 1. The bandit ends at once, and pays 1 at best."""
    settings = {"discount": 0.5, "normalize_rewards": False, "lr_decay": True}
    model = fit(method, EnvConfig("CartPole-v1", max_episode_steps=2), settings, env_steps=192 * 16)
    assert model.value(torch.zeros(1, 4)).item() == pytest.approx(2, abs=0.05)
    if method is PPO:
        model = fit(PPO, "toy_envs:Bandit-v0", {**settings, "lr": 0.03}, env_steps=192 * 30)
        assert model.policy().act([1.0]).item() == pytest.approx(3, abs=0.2)
        assert 0.8 < model.value(torch.ones(1, 1)).item() < 1.05


def test_dcpg_s_policy_phase_never_sees_the_value_s_target():
    model, batch = worked(DCPG)
    assert model.policy_loss(batch.exclude("target")).isfinite()


@pytest.mark.parametrize("settings", [{"encoder": "resnet"}, {"clip": 0}, {"gae_lambda": 1.5}, {"dynamics_weight": -1}])
def test_bad_settings_are_named(settings):
    with pytest.raises(UserError, match=next(iter(settings))):
        DDCPG(VECTORS, **settings)
