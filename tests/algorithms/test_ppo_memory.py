"""Recurrent PPO."""

import pytest
import torch
from torch import nn

from voltrl.algorithms.dcpg import DCPG
from voltrl.algorithms.ppo import PPO
from voltrl.algorithms.ppo.networks import Memory, Past
from voltrl.core import Box, Discrete, Spec
from voltrl.data import RolloutDataModule
from voltrl.errors import UserError

from support import assert_same_run, quiet_trainer, result, train, train_until

CUE = ("experiment=ppo", "env.id=voltrl/Cue-v0", "+env.kwargs.delay=2")


def test_the_memory_is_torch_s_gru_and_starts_again_with_each_episode():
    memory, gru, features = Memory(3, 4, 1), nn.GRU(3, 4), torch.randn(6, 3)
    with torch.no_grad():
        gru.weight_ih_l0.copy_(memory.from_input[0].T)
        gru.weight_hh_l0.copy_(memory.from_state[0].T)
        gru.bias_ih_l0.copy_(memory.bias[0, 0])
        gru.bias_hh_l0.zero_()
    stored = torch.randn(6, 4).index_fill(0, torch.tensor(2), 0)
    _, states = memory([features], Past(stored, torch.tensor([True, False, True, True, True, False]), length=6))
    torch.testing.assert_close(states, torch.cat([gru(features[:2], stored[:1])[0], gru(features[2:])[0]]))


@pytest.mark.parametrize("shared", [False, True])
def test_an_update_sees_the_probabilities_and_values_that_acting_saw(shared):
    class Checked(PPO):
        def policy_loss(self, batch):
            features, value = self.network(batch["observation"], self.past(batch))
            torch.testing.assert_close(self.network.actor.policy(features).log_prob(batch["action"]), batch["log_prob"])
            torch.testing.assert_close(value, batch["value"])
            links.append(batch["continues"].view(-1, 6)[:, :-1].float().mean())
            return 0 * value.sum()

        def prepare(self, rollout, observations):
            if rollouts:  # the value after a rollout's last step is that of the next one's first
                goes_on = ~rollouts[-1]["terminated"][-1]
                torch.testing.assert_close(rollouts[-1]["next_value"][-1, goes_on], rollout["value"][0, goes_on])
            rollouts.append(dict(rollout))
            return super().prepare(rollout, observations)

    links, rollouts = [], []
    data = RolloutDataModule("CartPole-v1", num_envs=4, length=12, batch_size=24, epochs=1)
    model = Checked(data.spec, width=8, recurrent=True, memory_size=4, sequence_length=8, shared_encoder=shared)
    model.network.actor.output.weight.detach().normal_()
    quiet_trainer(max_steps=10).fit(model, data)
    assert (model.sequence_length, len(rollouts)) == (6, 5)
    assert 0.8 < torch.stack(links).mean() < 1  # the sequences are consecutive steps, and some cross an episode's end


def test_it_resumes_exactly_on_two_ranks_with_accumulation():
    settings = (*CUE, "model.recurrent=true", "trainer.devices=2", "trainer.accumulate_grad_batches=2")
    train_until(3, "run", *settings, "trainer.max_steps=8")
    assert_same_run(train("straight", *settings, "trainer.max_steps=8"), train("run", *settings, "trainer.max_steps=8"))


def test_it_recalls_a_cue_which_the_plain_policy_cannot():
    settings = ["data.num_envs=16", "data.length=8", "data.batch_size=64", "model.lr=0.01", "model.greedy=true"]
    settings += ["trainer.max_steps=200", "data.eval_every=200", "callbacks.evaluation.episodes=100"]
    plain, recurrent = (result(train(on, *CUE, *settings, f"model.recurrent={on}")) for on in ("false", "true"))
    assert plain["return_mean"] < 0.4
    assert recurrent["return_mean"] == 1


def test_a_method_with_an_auxiliary_phase_names_ppo():
    with pytest.raises(UserError, match="Use experiment=ppo"):
        DCPG(Spec(Box((1,)), Discrete(2)), recurrent=True)
