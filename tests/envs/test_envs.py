import gymnasium as gym
import numpy as np
import pytest
import torch

from voltrl.core import EnvConfig, Policy, Spec
from voltrl.core.policy import RandomPolicy
from voltrl.core.seeding import episode_seed
from voltrl.envs import env_spec, make_envs
from voltrl.envs.scores import normalized_score
from voltrl.errors import UserError
from voltrl.evaluation import evaluate

COUNTING = "toy_envs:Counting-v0"


class StepCounter(Policy):
    """Fails unless its own count of steps is the environment's."""

    def initial_state(self, count):
        return super().initial_state(count).set("count", torch.zeros(count))

    def forward(self, step, state, *, explore):
        assert torch.equal(state["count"], step["observation"][:, 1])
        assert torch.equal(step["is_init"][:, 0], state["count"] == 0)
        return {"action": torch.zeros(len(step), 2)}, state.apply(lambda count: count + 1)


@pytest.mark.parametrize("num_envs", [1, 3, 20])
def test_each_episode_is_played_once_and_whole_with_its_own_state(num_envs):
    lengths, env = [], gym.make(COUNTING).unwrapped
    for number in range(11):
        env.reset(seed=episode_seed(5, "evaluation", number))
        lengths.append(8 if env.tag % 2 else 2 + env.tag % 5)
    with make_envs(COUNTING, num_envs) as envs:
        results = evaluate(StepCounter(envs.spec), envs, 11, seed=5)
    assert results == [(number, n * (n + 1) / 2, n) for number, n in enumerate(lengths)]
    assert len(set(lengths)) > 2


def test_evaluation_repeats_itself_and_follows_the_seed():
    with make_envs("Pendulum-v1", 2) as envs:
        first, again, other = (evaluate(RandomPolicy(envs.spec), envs, 2, seed) for seed in (0, 0, 1))
    assert first == again != other


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("task", ["HalfCheetah-v4", "Hopper-v4", "Walker2d-v4", "Ant-v4"])
def test_d4rl_s_tasks_build_in_silence(task, capfd, tmp_path):
    make_envs(task, 2).close()
    assert capfd.readouterr() == ("", "")
    assert list(tmp_path.iterdir()) == []


def test_actions_are_rescaled_at_the_edge():
    space = env_spec(COUNTING).action
    assert space.decode(np.float32([[-1, 1], [0, 0.5], [3, -3]])).tolist() == [[0, 4], [5, 2], [10, -4]]
    assert space.encode([[0, 4], [5, 2]]).tolist() == [[-1, 1], [0, 0.5]]


def test_dict_observations_become_features_in_the_order_of_their_keys():
    with make_envs(EnvConfig(COUNTING, {"observations": "dict", "actions": "discrete"})) as envs:
        envs.reset(torch.tensor([True]), [0])
        observation, spec = envs.step(torch.tensor([2])).observation, envs.spec
    features = spec.features(observation)[0]
    assert features.tolist() == pytest.approx([0, 1, *[0] * 48, *[1 / 255] * 4, observation["pair"][0, 0].item(), 1])
    assert len(features) == spec.feature_size
    assert Spec.from_dict(spec.to_dict()) == spec


@pytest.mark.parametrize(
    ("env", "episode_return", "score"),
    [
        (EnvConfig("Hopper-v4"), 1500, 46.7119),
        (EnvConfig("HalfCheetah-v4"), 5000, 42.5300),
        (EnvConfig("Walker2d-v5"), 3000, 65.3144),
        (EnvConfig("Pendulum-v1", reference_returns=(-1200, -200)), -100, 110),
        (EnvConfig("AntMaze_UMaze-v4"), 1, None),
    ],
)
def test_normalized_score(env, episode_return, score):
    assert normalized_score(episode_return, env) == pytest.approx(score, abs=1e-4)


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (EnvConfig("Hoper-v4"), "Unknown environment Hoper-v4.*Did you mean.*Hopper"),
        (EnvConfig("Hopper-v9"), "Unknown environment Hopper-v9"),
        (EnvConfig("no_such_module:Env-v0"), "no_such_module(.|\n)*PYTHONPATH"),
        (EnvConfig("Pendulum-v1", {"gravty": 3}), "does not take.*gravty"),
        (EnvConfig("atari/pong", {"sticky": 1}), "'sticky'. Did you mean sticky_action_probability"),
    ],
)
def test_environments_that_cannot_be_used_say_why(env, message):
    with pytest.raises(UserError, match=message):
        make_envs(env)
