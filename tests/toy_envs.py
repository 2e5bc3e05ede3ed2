"""Environments whose right answers are known. Use them as `toy_envs:Counting-v0`."""

import os
import time
from pathlib import Path

import gymnasium as gym
import numpy as np
from gymnasium import spaces


class Counting(gym.Env):
    """Observes (a tag that is unique to the episode, steps taken), and pays the number of the step.

    An episode with an even tag terminates after `2 + tag % 5` steps. The others run into the time limit of 8.
    """

    def __init__(self, observations="box", actions="box"):
        self.kind = observations
        pair, count = spaces.Box(0, 1e6, (2,), np.float64), spaces.Discrete(50, start=3)
        nested = {"pair": pair, "more": spaces.Dict({"count": count, "image": spaces.Box(0, 255, (2, 2), np.uint8)})}
        self.observation_space = {
            "box": pair,
            "discrete": count,
            "dict": spaces.Dict(nested),
            "tuple": spaces.Tuple([pair]),
        }[observations]
        self.action_space = {
            "box": spaces.Box(np.float32([0, -4]), np.float32([10, 4])),
            "discrete": spaces.Discrete(3, start=5),
            "unbounded": spaces.Box(-np.inf, np.inf, (1,)),
        }[actions]
        self._pair = np.zeros(2)  # reused from step to step, as some simulators do

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.tag, self.count = int(self.np_random.integers(1, 1_000_000)), 0
        return self._observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.count += 1
        return self._observe(), float(self.count), self.tag % 2 == 0 and self.count == 2 + self.tag % 5, False, {}

    def _observe(self):
        self._pair[:] = self.tag, self.count
        more = {"count": 3 + self.count, "image": np.full((2, 2), self.count, np.uint8)}
        return {"box": self._pair, "discrete": more["count"], "dict": {"pair": self._pair, "more": more}}[self.kind]


class Point(gym.Env):
    """Moves a point on a line, and pays for being near 0.5. Uneven episodes, and very quick."""

    observation_space = spaces.Box(-np.inf, np.inf, (2,))
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, unrepeatable=None, reward_scale=1.0):
        self.unrepeatable, self.reward_scale = unrepeatable, reward_scale

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.noise = {self.unrepeatable: int.from_bytes(os.urandom(4)) / 2**32} if self.unrepeatable else {}
        self.position, self.left = self.np_random.integers(-8, 8) / 8, self.np_random.integers(8, 20)
        return np.float32([self.position, self.left / 16]), {}

    def step(self, action):
        self.position, self.left = self.position + float(action[0]) / 4, self.left - 1
        reward = -abs(self.position - 0.5) * self.reward_scale + self.noise.get("reward", 0)
        return (
            np.float32([self.position, self.left / 16 + self.noise.get("observation", 0)]),
            reward,
            self.left == 0,
            False,
            {},
        )


class Bandit(gym.Env):
    """One step, which pays 1 − (action − 3)² for an action in [0, 4]."""

    observation_space = spaces.Box(0, 1, (1,))
    action_space = spaces.Box(0, 4, (1,))

    def reset(self, *, seed=None, options=None):
        return np.ones(1, np.float32), {}

    def step(self, action):
        return np.ones(1, np.float32), 1 - float(action[0] - 3) ** 2, True, False, {}


class Signs(gym.Env):
    """Observes (a sign or 0, steps taken), and pays the sign times 1 for the lowest action, up to 3 for the highest.

    With `recall`, the sign stays, and only the first observation shows it. Otherwise each observation has a new sign,
    for the action taken from it. The best policy gets only 3 and −1. One with no memory, or one that is a step off,
    gets 1 and −3 as often.
    """

    observation_space = spaces.Box(-4, 4, (2,))

    def __init__(self, recall, discrete):
        self.recall, self.discrete = recall, discrete
        self.action_space = spaces.Discrete(2) if discrete else spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.count, self.sign = 0, self.np_random.choice([-1, 1])
        return np.float32([3 * self.sign, 0]), {}

    def step(self, action):
        self.count += 1
        reward = self.sign * float(2 * action + 1 if self.discrete else action[0] + 2)
        self.sign = self.sign if self.recall else self.np_random.choice([-1, 1])
        return np.float32([0 if self.recall else 3 * self.sign, self.count]), reward, self.count == 3, False, {}


class Lamp(gym.Env):
    """Observes its own height-width-channel image, whose every pixel is ten times the steps taken, and those steps."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012
    action_space = spaces.Box(-1, 1, (1,))

    def __init__(self, side=16, render_mode=None):
        self.shape, self.render_mode = (side, side, 3), render_mode
        self.observation_space = spaces.Dict(image=spaces.Box(0, 255, self.shape, np.uint8), count=spaces.Discrete(25))

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return {"image": self.render(), "count": 0}, {}

    def step(self, action):
        self.count += 1
        return {"image": self.render(), "count": self.count}, float(action[0]), False, False, {}

    def render(self):
        return np.full(self.shape, 10 * self.count, np.uint8)


class Spoilt(Point):
    """Gives `value` as its `part`, a reward or an observation, at the third step of an episode."""

    def __init__(self, part, value):
        super().__init__()
        self.part, self.value = part, float(value)

    def reset(self, *, seed=None, options=None):
        self.count = 0
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        self.count += 1
        if self.count != 3:
            return observation, reward, *rest
        return (observation, self.value, *rest) if self.part == "reward" else (np.full(2, self.value), reward, *rest)


class Endless(Point):
    """Pays 1 a step, for ever."""

    def step(self, action):
        return np.float32([action[0], 0]), 1.0, False, False, {}


class Stalling(Point):
    """While there is a file named `stalling`, its episodes crawl on for ever."""

    metadata = {"render_modes": ["rgb_array"]}  # noqa: RUF012

    def __init__(self, render_mode=None):
        super().__init__()
        self.render_mode = render_mode

    def step(self, action):
        if Path("stalling").exists():
            time.sleep(0.01)
            return np.float32([0, 0]), 0.0, False, False, {}
        return super().step(action)

    def render(self):
        return np.zeros((8, 8, 3), np.uint8)


gym.register("Spoilt-v0", Spoilt, max_episode_steps=15)
gym.register("Endless-v0", Endless)
gym.register("Stalling-v0", Stalling)
gym.register("Signs-v0", Signs, max_episode_steps=3)
gym.register("Lamp-v0", Lamp, max_episode_steps=20)
gym.register("Counting-v0", Counting, max_episode_steps=8)
gym.register("Point-v0", Point, max_episode_steps=15)
gym.register("Bandit-v0", Bandit, max_episode_steps=1)
