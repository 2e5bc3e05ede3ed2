"""`ReplayableEnv` plays one Gymnasium environment, and keeps what it takes to play the latest episode again."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from voltrl.envs.generators import OwnGenerators
from voltrl.envs.infos import EpisodeInfo
from voltrl.envs.masks import mask_method
from voltrl.envs.state.hidden import attributes_of
from voltrl.envs.state.layers import StatefulLayers
from voltrl.system.console import say_once


@dataclass(slots=True)
class Episode:
    """The seed, the actions and the layers' state before the reset should determine an episode."""

    seed: int | None = None
    task: int | None = None
    state_before: dict[str, Any] = field(default_factory=dict)
    actions: list[np.ndarray] = field(default_factory=list)
    is_open: bool = False
    is_terminated: bool = False
    total_reward: float = 0.0
    info: EpisodeInfo = field(default_factory=EpisodeInfo)

    def saved(self) -> dict[str, Any]:
        actions = torch.from_numpy(np.array(self.actions))
        return {"seed": self.seed, "task": self.task, "actions": actions, "return": self.total_reward}


class ReplayableEnv:
    """`make` builds the environment, and `seed` decides what it draws from the global generators as it does so."""

    def __init__(
        self, name: str, make: Callable[[], Any], seed: int, *, can_resume: bool, generators: OwnGenerators
    ) -> None:
        self._name, self._generators, self._can_resume = name, generators, can_resume
        self.env, drew = generators.build(seed, make)
        self.layers, self.episode = StatefulLayers(self.env), Episode()
        self.layers.mark_start()
        method = mask_method(self.env)
        self.action_masks = None if method is None else partial(generators.call, method)
        if drew and attributes_of(self.env):
            say_once(
                f"Warning: {name} draws random numbers when it is built, so each copy may be another task, and those "
                "of the evaluation may differ from those of training. Draw in reset(), or use a fixed seed."
            )

    def reset(self, seed: int, task: int | None) -> tuple[Any, dict[str, Any]]:
        is_saved = self.layers and self._can_resume
        before = self.layers.state_dict(before_any_reset=self.episode.seed is None) if is_saved else {}
        self.episode = Episode(seed, task, before, is_open=True)
        options = {} if task is None else {"options": {"task": task}}
        return self._generators.reset(seed, partial(self.env.reset, seed=seed, **options))

    def first_info(self) -> dict[str, Any]:
        """Return the info of a reset, without rendering anything."""
        from voltrl.envs.wrappers import Pixels

        env = self.env.env if isinstance(self.env, Pixels) else self.env
        return self._generators.call(partial(env.reset, seed=0))[1]

    def step(self, action: Any, in_our_units: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, reward, terminated, truncated, info = self._generators.step(self.env.step, action)
        episode, reward = self.episode, float(reward)
        if episode.is_open:  # Gymnasium lets a script step on after the end
            episode.total_reward += reward
            episode.is_open, episode.is_terminated = not (terminated or truncated), terminated
            if self._can_resume:
                episode.actions.append(in_our_units)
            if info:
                episode.info.add(info)
        return observation, reward, bool(terminated), bool(truncated), info

    def state_dict(self) -> dict[str, Any]:
        """Return what lasts beyond an episode. An ended episode is kept if replaying it can show hidden state."""
        state: dict[str, Any] = {"draws": self._generators.has_drawn}
        if self.episode.seed is None:
            return state
        attributes = attributes_of(self.env)
        state |= {"before": self.episode.state_before, "now": self.layers.state_dict(), "attributes": attributes}
        return state | ({"ended_episode": self.episode.saved()} if attributes and not self.episode.is_open else {})

    def prepare_replay(self, saved: dict[str, Any]) -> None:
        self._generators.has_drawn |= saved.get("draws", False)
        if self.layers.needs_reset(saved.get("before", saved.get("now", {}))):
            self._generators.call(partial(self.env.reset, seed=0))
        self.layers.load_state_dict(saved.get("before", {}))

    def finish_replay(self, saved: dict[str, Any], goes_on: bool) -> None:
        """Restore the state as it was at the save."""
        self.layers.load_state_dict(saved.get("now", {}))
        self.episode.is_open = goes_on
        if "now" in saved and self.episode.seed is None:  # a save before the next reset must still hold the state
            self.episode.seed = 0
