"""An evaluation's return is the simulator's own, over its whole episode, whatever shapes either for training."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv
from gymnasium.wrappers import vector
from torchrl import envs as torchrl

from voltrl.core import EnvConfig
from voltrl.core.policy import RandomPolicy
from voltrl.data.collector import Collector
from voltrl.envs import make_envs
from voltrl.errors import UserError
from voltrl.evaluation import evaluate

from batched_envs import CountingBatch, CountingTorchRL
from support import metrics, result, train


class Pays(gym.Env):
    """Each of its 10 steps pays 50. It loses a life at every fourth."""

    observation_space = action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.steps += 1
        return np.full(1, self.steps / 10, np.float32), 50.0, self.steps == 10, False, {"lives": 3 - self.steps // 4}


class Bonus(gym.Wrapper):
    def step(self, action):
        observation, reward, *others = self.env.step(action)
        return observation, reward + self.env.steps, *others  # it reaches into its simulator


class Lives(gym.Wrapper):
    """Ends an episode with each life. Its reset starts a new game only after the last one."""

    is_over = True

    def reset(self, **arguments):
        if self.is_over:
            self.latest = self.env.reset(**arguments)
        return self.latest

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        self.latest, self.is_over = (observation, info), terminated or truncated
        return observation, reward, terminated or self.unwrapped.steps % 4 == 0, truncated, info


class Stops(gym.Wrapper):
    def step(self, action):
        observation, reward, _, *others = self.env.step(action)
        return observation, reward, self.unwrapped.steps == 3, *others


class Swapping(gym.Wrapper):
    def reset(self, **arguments):
        self.env = clipped()
        return self.env.reset(**arguments)


class TwoObjectives(Pays):
    def step(self, action):
        observation, _, *others = super().step(action)
        return observation, np.array([20.0, 30.0]), *others


class Summed(gym.RewardWrapper):
    reward = staticmethod(sum)


gym.register("Pays-v0", Pays)


def clipped():
    return wrappers.ClipReward(wrappers.NormalizeReward(Pays()), -1, 1)


def clipping(env):
    return torchrl.TransformedEnv(env, torchrl.RewardClipping(-1, 1))


def in_torchrl():
    return clipping(torchrl.GymWrapper(Pays()))


def played(env, **options):
    with make_envs(env, 2, **options) as envs:
        return evaluate(RandomPolicy(envs.spec), envs, 3)


SHAPED = {
    "normalised and clipped": clipped,
    "a user's wrapper": lambda: Bonus(Pays()),
    "skipped frames": lambda: wrappers.MaxAndSkipObservation(clipped(), 3),
    "a swapped simulator": lambda: Swapping(Pays()),
    "two objectives": lambda: wrappers.ClipReward(Summed(TwoObjectives()), -1, 1),
    "lives": lambda: Lives(clipped()),
    "a plain vector": lambda: SyncVectorEnv([clipped] * 2),
    "around a vector": lambda: vector.ClipReward(SyncVectorEnv([Pays] * 2), -1, 1),
    "inside and around": lambda: vector.NormalizeReward(SyncVectorEnv([lambda: Lives(clipped())] * 2)),
    "in processes": lambda: AsyncVectorEnv([clipped] * 2, context="fork", autoreset_mode="SameStep"),
    "a transform": in_torchrl,
    "transforms": lambda: in_torchrl().append_transform(torchrl.FrameSkipTransform(2)),
    "inside TorchRL": lambda: torchrl.GymWrapper(Lives(clipped())),
    "in a SerialEnv": lambda: torchrl.TransformedEnv(torchrl.SerialEnv(2, in_torchrl), torchrl.SignTransform()),
    "in a ParallelEnv": lambda: torchrl.ParallelEnv(2, in_torchrl, mp_start_method="fork"),
}


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.slow] * ("Parallel" in n)) for n in SHAPED])
def test_evaluation_has_the_task_s_return_and_training_the_shaped_one(name):
    assert [episode.episode_return for episode in played(SHAPED[name])] == [500] * 3
    assert all(episode.episode_return != 500 for episode in played(SHAPED[name], is_training=True))


@pytest.mark.parametrize(
    "make",
    [
        lambda: vector.TransformReward(CountingBatch(2, "NEXT_STEP"), lambda rewards: rewards.__imul__(0)),
        lambda: torchrl.TransformedEnv(CountingTorchRL(2), torchrl.RewardScaling(0, 0.1)),
    ],
)
def test_a_batched_simulator_s_own_return(make):
    for episode in played(make):
        assert (episode.episode_return, episode.is_shaped) == (episode.length * (episode.length + 1) / 2, True)


def test_a_wrapper_that_starts_the_simulator_anew_ends_the_episode_on_its_true_observation():
    with make_envs(lambda: Stops(Pays())) as envs:
        *_, (_, last) = Collector(RandomPolicy(envs.spec), envs, explore=False).play([0])
    assert (last.terminated.item(), last.next_observation.item()) == (True, pytest.approx(0.3))


def test_a_time_limit_counts_across_lives():
    assert played(lambda: wrappers.TimeLimit(Lives(Pays()), 6))[0].length == 6


def test_the_result_names_the_wrappers_and_compares_no_critic_with_another_return():
    clip = "{entry_point:'gymnasium.wrappers:ClipReward',kwargs:{min_reward:-10,max_reward:10}}"
    settings = ("experiment=ppo", f"env.id={__name__}:Pays-v0", "env.max_episode_steps=10", "trainer.max_steps=1")
    shaped, plain = result(train("run", *settings, f"env.wrappers=[{clip}]")), result(train("plain", *settings))
    assert shaped["return_mean"] == plain["return_mean"] == float(metrics("run")[-1]["eval/return_mean"]) == 500
    assert shaped["env_settings"]["wrappers"] == [
        {"entry_point": "gymnasium.wrappers:ClipReward", "kwargs": {"min_reward": -10, "max_reward": 10}}
    ]
    assert (shaped["reward_is_shaped"], "bias" in shaped["value"]) == (True, False)
    assert ("reward_is_shaped" in plain, "bias" in plain["value"]) == (False, True)


@pytest.mark.slow
def test_envpool_plays_whole_games_for_their_score():
    """Asterix pays 50 at a time, and has three lives."""
    config = EnvConfig("envpool/Asterix-v5", {"reward_clip": True, "episodic_life": True}, max_episode_steps=2000)
    for episode in played(config):
        assert (min(filter(None, episode.rewards)), episode.info["lives"]) == (50, 0)
    assert {(max(each.rewards) <= 1, each.info["lives"]) for each in played(config, is_training=True)} == {(True, 2)}


def test_envpool_starts_each_life_for_an_agent_that_never_had_to():
    with make_envs(EnvConfig("envpool/Breakout-v5", {"episodic_life": True}, max_episode_steps=2000)) as envs:
        envs.reset(torch.tensor([True]), [0])
        while not ((outcome := envs.step(torch.tensor([0]))).terminated or outcome.truncated):
            pass
        assert (outcome.terminated.item(), envs.episode_infos(np.array([0]))["lives"]) == (True, 0)


def test_gymnasium_s_atari_wrapper_plays_whole_games():
    import ale_py  # noqa: F401 (it registers the games)

    def make():
        return wrappers.AtariPreprocessing(gym.make("ALE/Breakout-v5", frameskip=1), terminal_on_life_loss=True)

    with make_envs(make) as envs:
        assert evaluate(RandomPolicy(envs.spec), envs, 1)[0].info["lives"] == 0


def test_a_vector_environment_that_hides_the_score_is_refused():
    import ale_py  # noqa: F401

    with pytest.raises(UserError, match="cannot see the game's score"):
        make_envs(partial(gym.make_vec, "ALE/Pong-v5"))
