"""Simulators in the shapes that robot RL uses, written in torch. Only one of them may exist at a time.

Each copy observes (a tag that is unique to the episode, steps taken) as `policy`, and is paid the number of the step. A
tag that divides by 3 terminates after 4 steps, and any other runs out of time after 6.
"""

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDict


class Scene:
    built, is_open, actions = [], False, []
    max_episode_length = 6

    def __init__(self, num_envs=512, device="cpu", gives_final=True, fails_at=None):
        assert not Scene.is_open, "The simulation context already exists."
        Scene.is_open = True
        Scene.built.append(num_envs)
        self.num_envs, self.device, self.gives_final, self.fails_at = num_envs, device, gives_final, fails_at
        self.tag, self.episode_length_buf = torch.ones(num_envs, device=device), torch.zeros(num_envs, device=device)

    def observe(self):
        return {"policy": torch.stack([self.tag, self.episode_length_buf], 1)}

    def restart(self, chosen):
        self.tag = torch.randint(1, 10**6, [self.num_envs], device=self.device).float().where(chosen, self.tag)
        self.episode_length_buf = self.episode_length_buf * ~chosen

    def note(self, actions):
        Scene.actions[:] = [actions]

    def advance(self, actions):
        self.note(actions)
        count = self.episode_length_buf = self.episode_length_buf + 1
        terminated, truncated = (self.tag % 3 == 0) & (count == 4), count >= self.max_episode_length
        extras = {"time_outs": truncated, "log": {"/Metrics/seven": 7 + 0 * count, "level": 2}, "count": count}
        extras |= {"final_obs": self.observe()} if self.gives_final else {}
        self.restart(terminated | truncated)
        return count if self.fails_at is None else count / (count - self.fails_at), terminated, truncated, extras

    def close(self):
        Scene.is_open = False


class IsaacLike(Scene, gym.Env):
    is_vector_env, metadata = True, {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    single_observation_space = spaces.Dict(policy=spaces.Box(-np.inf, np.inf, (2,)))
    single_action_space = spaces.Box(-np.inf, np.inf, (2,))
    observation_space, action_space = single_observation_space, single_action_space

    def reset(self, *, seed=None, options=None):
        torch.manual_seed(seed)
        self.restart(self.tag > 0)
        return self.observe(), {}

    def step(self, actions):
        results = self.advance(actions)
        return self.observe(), *results


class PureLike(IsaacLike):
    metadata = {**IsaacLike.metadata, "is_pure_torch": True}  # noqa: RUF012

    def note(self, actions):
        pass


class RslLike(Scene):
    """It has nothing beyond rsl_rl's `VecEnv`, not even a reset."""

    num_actions = 2

    def get_observations(self):
        return TensorDict(self.observe(), [self.num_envs])

    def step(self, actions):
        reward, terminated, truncated, extras = self.advance(actions)
        extras |= {"final_obs": TensorDict(extras["final_obs"], [self.num_envs])} if self.gives_final else {}
        return self.get_observations(), reward, (terminated | truncated).long(), extras


gym.register("Isaac-v0", IsaacLike, kwargs={"num_envs": 4096})
gym.register("Pure-v0", PureLike)
gym.register("IsaacVector-v0", vector_entry_point=IsaacLike)
gym.register("Rsl-v0", lambda num_envs, **kwargs: RslLike(num_envs, **kwargs))
gym.register("Hidden-v0", lambda: IsaacLike(4))
