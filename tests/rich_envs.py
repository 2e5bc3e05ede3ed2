"""Tasks with cameras, text, actions of several parts and masks."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from torch import nn


class Cameras(gym.Env):
    """Its images and its grid of bytes were read in another way by the first release."""

    observation_space = spaces.Dict(
        camera=spaces.Box(0, 255, (16, 16, 3), np.uint8),
        depth=spaces.Box(0, 5, (1, 16, 16), np.float32),
        grid=spaces.Box(0, 1, (3, 3), np.uint8),
    )
    action_space = spaces.Box(-1, 1, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        return self.observe(), float(action[0]), False, False, {}

    def observe(self):
        parts = self.observation_space.items()
        return {key: self.np_random.integers(part.high.astype(int) + 1).astype(part.dtype) for key, part in parts}


class Gripper(gym.Env):
    """A sign says which tool pays, and where the arm should go. Each step forbids one tool, and refuses its use."""

    observation_space = spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([2, 3]), spaces.Text(16)])
    action_space = spaces.Dict(
        arm=spaces.Box(0, 4, (1,)), lamps=spaces.MultiBinary(2), tool=spaces.Discrete(3, start=1)
    )

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return self.observe(), {}

    def step(self, action):
        assert self.action_space.contains(action), action
        assert action["tool"] != self.broken, "a masked action was taken"
        reward = (action["tool"] == 1 + self.sign) + (action["lamps"][0] == self.sign)
        reward = reward - abs(action["arm"][0] - (1 + 2 * self.sign)) / 2
        return self.observe(), float(reward), False, False, {}

    def action_masks(self):
        return np.concatenate([np.ones(4, bool), np.arange(1, 4) != self.broken])

    def observe(self):
        self.sign = int(self.np_random.integers(2))
        self.broken = self.np_random.choice([2 - self.sign, 3])
        return 0, self.np_random.integers([2, 3]), ("go left", "go right")[self.sign]


class Pooled(nn.Module):
    """A user's encoder. It holds voltrl to the contract."""

    def __init__(self, shape):
        super().__init__()
        self.shape = shape
        self.layers = nn.Sequential(nn.Conv2d(shape[0], 5, 3), nn.BatchNorm2d(5), nn.AdaptiveAvgPool2d(1))

    def forward(self, images):
        assert images.shape[1:] == self.shape
        assert images.is_floating_point()
        assert 0 <= images.min() <= images.max() <= 1
        return self.layers(images).view(len(images), -1)


class Unpooled(nn.Conv2d):
    def __init__(self, shape):
        super().__init__(shape[0], 5, 3)


gym.register("Cameras-v0", Cameras, max_episode_steps=5)
gym.register("Gripper-v0", Gripper, max_episode_steps=5)
