import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule
from torchrl.modules import ProbabilisticActor, TanhNormal
from torchrl.objectives import SACLoss

from voltrl.algorithms.sac import SAC, SACDataModule
from voltrl.algorithms.sac.module import Actor
from voltrl.core import Box, Spec
from voltrl.core.record import step_record
from voltrl.functional.distributions import squashed_normal
from voltrl.nn import Target

from support import quiet_trainer


def spec(state_size, action_size):
    return Spec(Box((state_size,)), Box((action_size,), low=(-1,) * action_size, high=(1,) * action_size))


@pytest.mark.parametrize(
    ("state_size", "action_size", "actor", "critics"),
    [(15, 4, 1_074_184, 2_142_210), (17, 6, 1_080_332, 2_150_402), (78, 12, 1_155_096, 2_287_618)],
)
def test_parameter_counts(state_size, action_size, actor, critics):
    model = SAC(spec(state_size, action_size), width=1024)
    assert [sum(p.numel() for p in part.parameters()) for part in (model.actor, model.critic)] == [actor, critics]


def test_actor_worked_values():
    mean, log_std = Actor(2, 1, 8, 2)(torch.zeros(1, 2))  # biases start at zero
    action, log_prob = squashed_normal(mean, log_std, 0.5 / log_std.exp())
    assert (log_std.item(), action.item(), log_prob.item()) == pytest.approx((-1.5, 0.46212, -1.68940), abs=1e-5)


def test_losses_match_torchrl():
    torch.manual_seed(0)
    model = SAC(spec(3, 2), width=16, discount=0.9, initial_temperature=0.3)
    batch = step_record(
        observation=torch.randn(64, 3),
        next_observation=torch.randn(64, 3),
        action=torch.rand(64, 2) * 2 - 1,
        step_count=torch.zeros(64, dtype=torch.long),
        reward=torch.randn(64),
        terminated=torch.arange(64) % 3 == 0,
        truncated=torch.arange(64) % 3 == 1,
    )

    class Moments(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.actor = model.actor

        def forward(self, observation):
            mean, log_std = self.actor(observation)
            return mean, log_std.exp()

    class Value(torch.nn.Module):
        def __init__(self, member):
            super().__init__()
            self.member = member

        def forward(self, observation, action):
            return self.member(torch.cat([observation, action], -1))

    moments = TensorDictModule(Moments(), ["observation"], ["loc", "scale"])
    oracle = SACLoss(
        ProbabilisticActor(moments, ["loc", "scale"], distribution_class=TanhNormal),
        [TensorDictModule(Value(m), ["observation", "action"], ["state_action_value"]) for m in model.critic.members],
        loss_function="l2",
        alpha_init=0.3,
        target_entropy=-2,
    )
    oracle.make_value_estimator(gamma=0.9)
    for ours, theirs in (
        (model.critic_loss, oracle.qvalue_v2_loss),
        (lambda b: model.actor_loss(b)[0], oracle.actor_loss),
    ):
        torch.manual_seed(1)
        expected = theirs(batch.clone())[0].mean()
        torch.manual_seed(1)
        torch.testing.assert_close(ours(batch), expected, atol=1e-4, rtol=1e-4)


def test_large_values_keep_their_detail_in_bf16():
    critic = SAC(spec(3, 2), width=16).critic
    for member in critic.members:
        torch.nn.init.constant_(member[-1].bias, 300)
    inputs = torch.randn(64, 3), torch.rand(64, 2)
    with torch.autocast("cpu", torch.bfloat16):
        mixed = critic(*inputs)
    torch.testing.assert_close(mixed, critic(*inputs), atol=0.05, rtol=0)


def test_temperature_moves_towards_the_target_entropy():
    model = SAC(spec(3, 2), initial_temperature=0.1)
    (gradient,) = torch.autograd.grad(model.temperature_loss(torch.tensor([[-1.0], [0.0]])), model.log_temperature)
    assert gradient.item() == pytest.approx(0.1 * (0.5 + 2))


def test_target_follows_at_its_rate_without_dropout():
    network = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False), torch.nn.Dropout(0.99))
    torch.nn.init.ones_(network[0].weight)
    target = Target(network, 0.25).train()
    torch.nn.init.constant_(network[0].weight, 5)
    target.track(network)
    assert target(torch.ones(4, 1)).tolist() == [[2.0]] * 4


def test_finds_the_best_arm_and_its_value():
    torch.manual_seed(0)
    data = SACDataModule("toy_envs:Bandit-v0", env_steps=700, warmup_steps=100, batch_size=64)
    model = SAC(data.spec, width=32, lr=1e-2)
    quiet_trainer().fit(model, data)
    assert model.policy().act(np.ones(1)) == pytest.approx([3], abs=0.2)
    assert model.critic(torch.ones(1, 1), torch.tensor([[0.5]])).flatten().tolist() == pytest.approx([1, 1], abs=0.15)
