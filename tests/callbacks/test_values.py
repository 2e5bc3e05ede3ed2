import numpy as np
import pytest
import torch
from tensordict import TensorDict

import voltrl
from voltrl.algorithms.ppo import PPO
from voltrl.algorithms.sac import SAC
from voltrl.algorithms.tdmpc2 import TDMPC2
from voltrl.callbacks.values import dormancy, value_statistics
from voltrl.core import Box, ChunkPolicy, EnvConfig, Spec
from voltrl.envs import make_envs
from voltrl.errors import UserError
from voltrl.evaluation import EpisodeResult, evaluate

from support import POINT, ROOT, metrics, result, train

SPEC = Spec(Box((3,)), Box.unit(1))
VALUES = "+callbacks.values._target_=voltrl.callbacks.ValueStatistics"
SHORT = ("trainer.max_steps=6", "callbacks.evaluation.max_length=7", "callbacks.evaluation.episodes=1")
ON_PENDULUM = {
    **dict.fromkeys(("sac", "gac", "dreamer_v1", "tdmpc2_multitask", "dqn", "td3"), ()),
    **dict.fromkeys(("iql", "td3bc", "qtransformer"), ("data.dataset=pendulum-random-local",)),
    "qc": ("data.dataset=pendulum-random-local", "model.chunk=3"),
    "qtransformer_ogbench": ("data.dataset=pendulum-random-local", "model.chunk=3"),
    "sac_robot": (),
}


def episode(rewards, terminated, observations=None):
    observations = np.zeros((len(rewards), 3), np.float32) if observations is None else observations
    played = EpisodeResult(0, sum(rewards), len(rewards))
    played.rewards, played.terminated = rewards, terminated
    count = len(observations)
    played.samples = {
        "observation": observations,
        "action": np.zeros((count, 1), np.float32),
        "step_count": np.arange(count),
    }
    return played


def test_the_statistics_on_worked_numbers():
    """The rewards' deviation is 2, and a scaled reward is clipped at 10."""
    model = PPO(SPEC, width=4, discount=0.5)
    model.critic_value = lambda step: torch.ones(len(step))
    model.reward_moments.variance.fill_(4)
    raw = {"return": (10 + 40) / 2, "discounted_return": (4 + 40) / 2}
    scaled = {"scaled_return": (5 + 10) / 2, "scaled_discounted_return": (2 + 10) / 2}
    statistics = value_statistics(model, [episode([2, 0, 8], True), episode([40], True)])
    assert statistics == pytest.approx({"initial_estimate": 1, **raw, **scaled, "bias": -5})


@pytest.mark.parametrize(("value", "bias"), [(10, 0), (12, 2 * (1 - 0.9**4))])
def test_a_right_critic_has_no_bias_at_a_time_limit(value, bias):
    """A reward of 1 for ever is worth 10, of which five steps earn only 4.1."""
    model = SAC(SPEC, width=4, discount=0.9)
    model.critic_value = lambda step: torch.full((len(step),), float(value))
    assert value_statistics(model, [episode([1] * 5, False)])["bias"] == pytest.approx(bias, abs=1e-6)


def test_the_share_of_dormant_units_is_that_of_the_silenced_ones():
    played = [episode([0] * 40, True, np.random.default_rng(0).normal(size=(40, 3)).astype(np.float32))]
    sac = SAC(SPEC, width=8, layers=1)
    planner = TDMPC2(SPEC, width=8, encoder_width=8, latent_size=8, num_q=2, dropout=0)
    with torch.no_grad():
        for member in sac.critic.members:
            member[0].bias.fill_(1)
        sac.critic.members[0][0].bias[:4] = -100
        for bias in (*planner.model.q.ln_bias, planner.model.encoder[0].ln.bias):
            bias.fill_(3)
        planner.model.q.ln_bias[1][0, :6] = -100
        assert dormancy(sac, played) == {"dormant": 4 / 16}
        assert dormancy(planner, played) == {"dormant": pytest.approx(6 / 40)}


class Counting(ChunkPolicy):
    def choose(self, step, state, *, explore):
        return torch.linspace(-1, 1, self.chunk).expand(len(step), -1)[..., None]


@pytest.mark.parametrize(("chunk", "steps"), [(1, [0, 16, 32, 39]), (3, [0, 39]), (2, [0, 32, 38])])
def test_the_samples_are_decisions_and_end_with_the_last(chunk, steps):
    with make_envs(EnvConfig("Pendulum-v1", max_episode_steps=40), 2) as envs:
        played = evaluate(Counting(envs.spec, chunk), envs, 3, keep_steps=True, keep_samples=True)
    for each in played:
        assert each.samples["step_count"].tolist() == steps
        np.testing.assert_array_equal(each.samples["observation"], each.observations[steps])


def test_episodes_that_end_early_keep_their_own_last_step():
    policy = voltrl.load_policy(train("run", "experiment=dqn", *SHORT) / "checkpoints/last.ckpt", eval_epsilon=1.0)
    with make_envs(EnvConfig("CartPole-v1"), 6) as envs:
        played = evaluate(policy, envs, 6, keep_steps=True, keep_samples=True)
    assert len({each.length for each in played}) > 2
    for each in played:
        assert each.terminated
        np.testing.assert_array_equal(each.samples["observation"][[0, -1]], each.observations[[0, -1]])


@pytest.mark.parametrize("name", ON_PENDULUM)
def test_every_critic_is_measured_and_every_run_logs_values_and_gradient_norms(name):
    examples = [f"--config-dir={ROOT / 'examples'}"] * (name == "td3")
    folder = train("run", f"experiment={name}", *examples, *ON_PENDULUM[name], *SHORT, VALUES, "trainer.max_steps=12")
    statistics, columns = result(folder)["value"], {name for row in metrics(folder) for name in row}
    assert float(metrics(folder)[-1]["value/bias"]) == statistics["bias"]
    assert 0 <= statistics["dormant"] < 1
    assert columns & {"train/q", "train/value", "train/logged_q"} or name == "td3"
    assert any(column.endswith("_grad_norm") for column in columns)


def test_changed_rewards_are_what_the_critic_is_held_to():
    statistics = result(train("run", *POINT, *SHORT, VALUES, "data.rewards={scale:3}"))["value"]
    assert statistics["scaled_return"] == pytest.approx(3 * statistics["return"], rel=1e-5)
    assert statistics["return"] != 0


def test_a_critic_that_predicts_a_bonus_is_not_held_to_the_task_s_return():
    statistics = result(train("run", "experiment=plan2explore", f"--config-dir={ROOT / 'examples'}", *SHORT, VALUES))[
        "value"
    ]
    assert statistics.keys() == {"initial_estimate", "return", "discounted_return", "dormant"}


def test_the_on_policy_callback_serves_sac_too():
    assert (
        "bias"
        in result(train("run", *POINT, *SHORT, VALUES.replace("voltrl.callbacks", "voltrl.algorithms.ppo")))["value"]
    )


def test_a_method_without_a_critic_is_refused():
    with pytest.raises(UserError, match="needs a critic, and BC has no method critic_value"):
        train("run", "experiment=bc", "data.dataset=pendulum-random-local", VALUES)


def test_q_transformer_s_value_is_in_the_task_s_units():
    folder = train("run", "experiment=qtransformer", "data.dataset=pendulum-random-local", *SHORT)
    model = voltrl.load_model(folder / "checkpoints/last.ckpt")
    torch.nn.init.zeros_(model.network.head.weight), torch.nn.init.zeros_(model.network.head.bias)
    state = model.policy().initial_state(2).set("step", torch.ones(2, dtype=torch.long))
    value = model.critic_value(TensorDict(action=torch.zeros(2, 1), next={"state": state}, batch_size=[2]))
    torch.testing.assert_close(model.value_scale.returns(value), torch.full((2,), 0.5))
