"""The settings of PPO that locomotion needs."""

from copy import deepcopy

import pytest
import torch
from tensordict import TensorDict

from voltrl.algorithms.ppo import PPO
from voltrl.core import Box, Spec

SPEC = Spec(Box((3,)), Box.unit(2))


def test_depth_activation_and_initial_deviation():
    model = PPO(SPEC, width=8, layers=3, activation="elu", initial_std=0.25)
    assert sum(isinstance(layer, torch.nn.ELU) for layer in model.modules()) == 2 * 3
    assert model.network.actor.policy(torch.zeros(1, 8)).std.tolist() == pytest.approx([0.25, 0.25])


def test_the_steps_equal_those_of_adam_with_the_learning_rate_that_the_kl_asks_for():
    """A log-ratio of x estimates the KL as eˣ − 1 − x: 0.107 for 0.43, 0.0105 for 0.14, and 0.001 for 0.045."""
    torch.manual_seed(0)
    model, observation, action = PPO(SPEC, width=8, lr=1e-3, target_kl=0.01), torch.randn(16, 3), torch.randn(16, 2)
    plain = deepcopy(model)
    plain.lr_factor = None
    optimizers = {each: each.optimizations()["policy"].optimizer for each in (model, plain)}
    for each, optimizer in optimizers.items():
        each.optimize = lambda _, loss, adam=optimizer: (adam.zero_grad(), loss.backward(), adam.step())
    for log_ratio, rate in [(0.045, 1.5e-3), (0.045, 2.25e-3), (0.14, 2.25e-3), (0.43, 1.5e-3)]:
        log_prob = model.network.actor.policy(model.network.features(observation)).log_prob(action).detach()
        columns = {name: torch.randn(16) for name in ("advantage", "value", "target")}
        batch = TensorDict(columns | {"observation": observation, "action": action, "log_prob": log_prob - log_ratio})
        optimizers[plain].param_groups[0]["lr"] = rate
        for each in (model, plain):
            each.training_step(batch.set_non_tensor("phase", "policy"))
        torch.testing.assert_close(list(model.parameters()), list(plain.parameters()))


@pytest.mark.parametrize(("kl", "factor"), [(0.0, 10), (1.0, 0.01)])
def test_the_rate_has_bounds_and_is_saved(kl, factor):
    model = PPO(SPEC, width=8, target_kl=0.01)
    for _ in range(20):
        model.follow_kl(torch.tensor(kl))
    assert model.state_dict()["lr_factor"].item() == pytest.approx(factor)
