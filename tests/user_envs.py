"""Environments with the habits of real ones: slow, failing, stateful, or drawing from the global generators."""

import os
import random
import signal
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces

from toy_envs import Point


class Slow(Point):
    def step(self, action):
        time.sleep(0.01)
        return super().step(action)


class Fragile(Point):
    """Notes its process in the folder `pids`. What the file `trouble` says happens at its next step."""

    def __init__(self, with_server=False):
        super().__init__()
        self.with_server = with_server

    def reset(self, *, seed=None, options=None):
        Path("pids").mkdir(exist_ok=True)
        if self.with_server and not Path(f"pids/{os.getpid()}").exists():
            Path(f"pids/{subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(120)']).pid}").touch()
        Path(f"pids/{os.getpid()}").touch()
        return super().reset(seed=seed)

    def step(self, action):
        trouble = Path("trouble").read_text() if Path("trouble").exists() else None
        if trouble == "raise":
            self.solve_contacts()
        elif trouble == "die":
            os.kill(os.getpid(), signal.SIGKILL)
        elif trouble == "hang":
            Path("hanging").touch()
            time.sleep(120)
        return super().step(action)

    def solve_contacts(self):
        raise FloatingPointError("the solver has blown up")


class Careless(Point):
    """Draws from each global generator, also in its constructor."""

    def __init__(self):
        super().__init__()
        self.wind = np.random.normal()

    def step(self, action):
        self.position += (self.wind + np.random.normal() + random.random() + torch.rand(()).item()) / 50
        return super().step(action)


class Forgetful(Point):
    """A curriculum: the reward grows after the third episode. It does not save its count."""

    def __init__(self):
        super().__init__()
        self.episodes = 0

    def reset(self, *, seed=None, options=None):
        self.episodes += 1
        self.reward_scale = 1.0 + self.episodes // 4
        return super().reset(seed=seed)


class Curriculum(Forgetful):
    def state_dict(self):
        return {"episodes": np.int64(self.episodes)}

    def load_state_dict(self, state):
        self.episodes = state["episodes"]


class Centered(gym.ObservationWrapper):
    """A user's own normaliser, which knows nothing of freezing."""

    def __init__(self, env):
        super().__init__(env)
        self.total, self.count = np.zeros(env.observation_space.shape), 0

    def observation(self, observation):
        self.total += observation
        self.count += 1
        return observation - self.total / self.count

    def state_dict(self):
        return {"total": self.total, "count": self.count}

    def load_state_dict(self, state):
        self.total, self.count = state["total"], state["count"]


class Normalizing(gym.Wrapper):
    """The same, written without `ObservationWrapper`."""

    state_dict, load_state_dict, observation = Centered.state_dict, Centered.load_state_dict, Centered.observation

    def __init__(self, env):
        super().__init__(env)
        self.total, self.count = np.zeros(env.observation_space.shape), 0

    def reset(self, **arguments):
        observation, info = self.env.reset(**arguments)
        return self.observation(observation), info

    def step(self, action):
        observation, *others = self.env.step(action)
        return self.observation(observation), *others


class Late(Curriculum):
    """From its third episode on, it draws from NumPy's global generator."""

    def step(self, action):
        if self.episodes >= 3:
            self.position += np.random.rand() / 10
        return super().step(action)


class Stubborn(Point):
    """Ignores the seed, and saves a generator of its own. Its count of visits is made by the first reset."""

    def __init__(self):
        super().__init__()
        self.generator = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        self.visits = getattr(self, "visits", defaultdict(int))
        self.visits[len(self.visits)] += 1
        self.reward_scale = len(self.visits)
        return super().reset(seed=int(self.generator.integers(1000)))

    def state_dict(self):
        return {"generator": self.generator, "visits": self.visits}

    def load_state_dict(self, state):
        self.generator, self.visits = state["generator"], state["visits"]


class Reporting(gym.Env):
    """Three steps, at distances 3, 2 and 1."""

    observation_space, action_space = spaces.Box(0, 3, (1,)), spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        self.left = 4
        return np.zeros(1), {}

    def step(self, action):
        self.left -= 1
        info = {"distance": np.float32(self.left), "is_success": np.array(self.left == 1), "costs": {"effort": 0.5}}
        info |= {"name": "text", "joints": np.zeros(3), "gap": np.nan, "push": torch.tensor(float(action[0]))}
        return np.zeros(1), 0.0, self.left == 1, False, info | ({"early": 7} if self.left == 3 else {})


class Scripted(gym.Env):
    """Returns whatever it is told to, and checks each action."""

    def __init__(self, observation_space, observation, action_space=None, results=(0.0, False, False, {})):
        self.observation_space, self.action_space = observation_space, action_space or spaces.Discrete(2)
        self.observation, self.results = observation, results

    def reset(self, *, seed=None, options=None):
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action), (action, self.action_space)
        return self.observation, *self.results


class Doors(gym.Env):
    """Of four doors, all are open but the one whose number it observes. That number goes up by one with each step.

    It gives its mask in the `form` of "observation", "info" or "method". After six steps, all doors close for good.
    """

    action_space, metadata = spaces.Discrete(4, start=1), {"render_modes": ["rgb_array"]}

    def __init__(self, form="info", is_strict=True, render_mode=None):
        self.form, self.is_strict, self.render_mode, self.resets = form, is_strict, render_mode, 0
        self.observation_space = spaces.Box(0, 3, (1,))
        if form == "observation":
            self.observation_space = spaces.Dict(observation=self.observation_space, action_mask=spaces.MultiBinary(4))
        if form == "method":
            self.action_masks = self.open_doors

    def open_doors(self):
        return (np.arange(4) != self.closed) & (self.steps < 6)

    def observe(self):
        seen, mask = np.float32([self.closed]), {"action_mask": self.open_doors().astype(np.int8)}
        return {
            "observation": seen,
            **mask,
        } if self.form == "observation" else seen, mask if self.form == "info" else {}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.closed, self.steps, self.resets = int(self.np_random.integers(4)), 0, self.resets + 1
        return self.observe()

    def step(self, action):
        assert self.open_doors()[action - 1] or not self.is_strict
        self.closed, self.steps = (self.closed + 1) % 4, self.steps + 1
        observation, info = self.observe()
        return observation, float(self.resets), self.steps == 6, False, info

    def render(self):
        return np.full((16, 16, 3), self.closed, np.uint8)


class Everything(gym.Env):
    """It observes and takes a part of each kind, and has a mask in its info. An episode lasts five steps."""

    def __init__(self):
        dials = spaces.MultiDiscrete([2, 3], start=[-1, 5])
        order = spaces.Text(8, charset="abü")
        self.observation_space = spaces.Dict(order=order, pair=spaces.Tuple([dials, spaces.MultiBinary(2)]))
        self.action_space = spaces.Dict(arm=spaces.Box(0, 10, (2,)), hand=spaces.Tuple([spaces.Discrete(2), dials]))

    def observe(self):
        self.grip = int(self.np_random.integers(2))
        mask = {"hand": (np.arange(2) == self.grip, None)}
        return self.observation_space.sample(), {"action_mask": mask}

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observe()

    def step(self, action):
        assert self.action_space.contains(action)
        assert action["hand"][0] == self.grip
        self.steps += 1
        observation, info = self.observe()
        return observation, float(action["arm"].sum() + action["hand"][1].sum()), self.steps == 5, False, info


for kind in (Slow, Fragile, Careless, Forgetful, Curriculum, Late, Stubborn, Reporting, Doors, Everything):
    gym.register(f"{kind.__name__}-v0", kind, max_episode_steps=15)
