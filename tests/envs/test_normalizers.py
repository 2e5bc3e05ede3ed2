"""A normaliser is found by what it does. One that evaluation cannot share and freeze is refused."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorWrapper
from torchrl import envs as torchrl

from voltrl.core import EnvConfig
from voltrl.envs import env_spec, make_envs
from voltrl.errors import UserError

from toy_envs import Point
from user_envs import Normalizing


class Unsaved(gym.ObservationWrapper):
    largest = 1e-3

    def observation(self, observation):
        self.largest = np.maximum(self.largest, np.abs(observation))
        return observation / self.largest


class Scaler(Normalizing):
    """Neither its name nor its class says what it does, and only its steps teach it."""

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        return observation - self.total / max(self.count, 1), info


class Noisy(gym.ObservationWrapper):
    """It counts episodes and draws from three generators, but learns nothing from what it sees."""

    def __init__(self, env):
        super().__init__(env)
        self.generator, self.episodes = np.random.default_rng(), 0

    def observation(self, observation):
        self.episodes += 1
        return observation + self.generator.normal() + self.np_random.normal() + np.random.normal() / self.episodes


def normalized():
    return wrappers.NormalizeObservation(Point())


def transformed():
    return torchrl.TransformedEnv(torchrl.GymWrapper(Point()), torchrl.ObservationNorm(0, 1, in_keys=["observation"]))


@pytest.mark.parametrize(("kind", "expected"), [(Scaler, ["Scaler"]), (Noisy, [])])
def test_a_normaliser_is_told_by_its_behaviour(kind, expected):
    with make_envs(lambda: kind(Point())) as envs:
        assert envs.normalizers == expected


@pytest.mark.parametrize(
    ("env", "message"),
    [
        (lambda: Unsaved(Point()), "observations of Unsaved depend on earlier episodes"),
        (lambda: wrappers.TransformObservation(Point(), Unsaved(Point()).observation, None), "TransformObservation"),
        (lambda: VectorWrapper(SyncVectorEnv([normalized])), "NormalizeObservation inside it"),
        (lambda: AsyncVectorEnv([normalized], context="fork"), "NormalizeObservation inside it"),
        (lambda: torchrl.GymWrapper(normalized()), "NormalizeObservation inside it"),
        (lambda: torchrl.SerialEnv(2, transformed), "ObservationNorm inside its copies"),
        (
            EnvConfig("set", tasks=["Pendulum-v1"], wrappers=[{"entry_point": "user_envs:Centered"}]),
            "a task set is learned offline",
        ),
        (EnvConfig("Pendulum-v1", wrappers=[{"entry_point": "user_envs:Centered", "rate": 1}]), "under kwargs"),
    ],
)
def test_refusals(env, message):
    with pytest.raises(UserError, match=message):
        env_spec(env)
