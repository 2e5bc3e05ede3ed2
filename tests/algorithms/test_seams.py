"""A subclass changes one network or one term, with public names alone."""

import runpy

import pytest
import torch
from torch import nn

from voltrl.algorithms.dreamer import DreamerDataModule, DreamerV1, DreamerV3
from voltrl.algorithms.fql import FQL
from voltrl.algorithms.iql import IQL
from voltrl.algorithms.sac import SAC
from voltrl.algorithms.td3bc import TD3BC
from voltrl.algorithms.tdmpc2 import TDMPC2, TDMPC2DataModule, TDMPC2Policy, WorldModel
from voltrl.core import Box, Spec

from support import ROOT, quiet_trainer

SMALL = {"state_size": 16, "width": 8, "latents": 4, "horizon": 3}


def dream(kind, updates, **settings):
    data = DreamerDataModule("Pendulum-v1", num_envs=1, batch_size=4, length=6, train_ratio=24, eval_every=100)
    torch.manual_seed(0)
    model = kind(data.spec, **SMALL, **settings)
    (trainer := quiet_trainer(max_steps=updates)).fit(model, data)
    return model, trainer.callback_metrics


@pytest.mark.parametrize("kind", [SAC, IQL, TD3BC, FQL])
def test_a_subclass_s_critic_is_the_one_that_trains_and_is_tracked(kind):
    class Other(kind):
        def build_critic(self, state_size, action_size):
            return nn.Linear(state_size + action_size, 7)

    model = Other(Spec(Box((3,)), Box.unit(2)), width=8)
    assert [weight.shape for weight in model.optimizations()["critic"].parameters] == [(7, 5), (7,)]
    assert model.target_critic.network.weight.shape == (7, 5)


@pytest.mark.parametrize(("kind", "settings"), [(DreamerV1, {}), (DreamerV3, {"size": "1m"})])
def test_dreamer_learns_from_the_imagined_reward_alone(kind, settings):
    class Rich(kind):
        def imagined_reward(self, features, actions):
            assert len(features) == len(actions) + 1
            return super().imagined_reward(features, actions) + 1000

    assert abs(dream(kind, 1, **settings)[1]["train/imagined_return"]) < 20
    assert dream(Rich, 1, **settings)[1]["train/imagined_return"] > 500


def test_plan2explore_s_ensemble_agrees_where_it_has_been():
    kind = runpy.run_path(str(ROOT / "examples/plan2explore.py"))["Plan2Explore"]
    (_, first), (_, later) = (dream(kind, updates, size="1m", lr=3e-3, lr_warmup=0) for updates in (1, 40))
    assert 0 < later["train/disagreement"] < first["train/disagreement"] / 2
    assert first["train/imagined_return"] > 50 * first["train/disagreement"]  # the task's rewards are negative


class Remembering(TDMPC2Policy):
    def outputs(self, plan):
        return super().outputs(plan) | {"plan_mean": plan.mean[:, 0], "plan_std": plan.std[:, 0]}


class Shallow(WorldModel):
    def build_reward(self, inputs):
        return nn.Linear(inputs, 101)


class Constrained(TDMPC2):
    """Its prior stays near what the planner chose."""

    def build_model(self, sizes, discounts, **options):
        return Shallow(self.spec, sizes, discounts, encoding=self.encoding, **options)

    def policy(self):
        return Remembering(self.spec, self.model, self.planner)

    def prior_objective(self, batch, sample, value):
        self.record(plan_std=batch["plan_std"], prior_std=sample.std)
        distance = (sample.mean.tanh()[:, :-1] - batch["plan_mean"]).square().sum(-1, keepdim=True)
        return super().prior_objective(batch, sample, value) - nn.functional.pad(distance, (0, 0, 0, 1))


def test_td_mpc2_s_prior_can_be_held_to_its_plans():
    data = TDMPC2DataModule("Pendulum-v1", warmup_steps=8, warmup_updates=0, batch_size=8)
    sizes = {"width": 8, "encoder_width": 8, "latent_size": 8, "num_q": 2}
    model = Constrained(data.spec, **sizes, samples=8, elites=4, prior_samples=2, iterations=1)
    (trainer := quiet_trainer(max_steps=20)).fit(model, data)
    assert isinstance(model.model.reward, nn.Linear)
    assert 0 < trainer.callback_metrics["train/plan_std"] <= 2
    assert trainer.callback_metrics["train/prior_std"] > 0
