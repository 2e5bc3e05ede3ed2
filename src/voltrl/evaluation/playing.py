"""`evaluate` plays numbered episodes, which are the same each time."""

import math
from collections.abc import Callable, Mapping, Sequence
from operator import itemgetter
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from voltrl.core.policy import Policy
from voltrl.core.seeding import episode_seed, seed_generators
from voltrl.data.collector import Collector
from voltrl.envs import BatchedEnv, env_for_spec, make_envs
from voltrl.envs.infos import IS_SHAPED
from voltrl.system.tree import Tree, map_tree

MAX_LENGTH = 27_000
"""The actions after which an episode is cut if its environment has no time limit. It is Atari's half hour."""


class _Episode(NamedTuple):
    number: int
    episode_return: float
    length: int


class EpisodeResult(_Episode):
    """`success` is the environment's flag at the last step, if it has one. The steps are kept on request."""

    success: float | None = None
    info: Mapping[str, float] = MappingProxyType({})
    """The numbers in the environment's info, as `envs/infos.py` sums them up."""
    is_cut = False
    """Whether the evaluation left it before it had ended."""
    is_shaped = False
    """Whether wrappers would have given other rewards than these, which are the simulator's own."""
    first_observation: Tree = None
    rewards: Sequence[float] = ()
    observations: Tree = None
    actions: np.ndarray | None = None


def fresh_seed(seed: int) -> int:
    """Return a seed for episodes that the run with this `seed` has never played, so that they chose no checkpoint."""
    return episode_seed(seed, "test")


def evaluate(
    policy: Policy,
    envs: BatchedEnv,
    episodes: int | range,
    seed: int = 0,
    *,
    keep_steps: bool = False,
    max_length: int | None = None,
    before_step: Callable[[], None] | None = None,
) -> list[EpisodeResult]:
    """Play the numbered episodes without exploration. An episode's start depends only on `seed` and its number.

    In a set of K tasks, episode n plays task n mod K, and a count of `episodes` is for each task.
    This reseeds the global generators, so that a policy that samples gives the same result each time.
    An episode is cut after `max_length` actions. By default that is its time limit, or without one `MAX_LENGTH`.
    A policy that was trained without action masks plays in a new batch that has none.
    """
    if envs.spec.has_mask and (config := env_for_spec(envs.config, policy.spec)) != envs.config:
        with make_envs(config, len(envs), **envs.made_with) as unmasked:
            options: dict[str, Any] = {"keep_steps": keep_steps, "max_length": max_length, "before_step": before_step}
            return evaluate(policy, unmasked, episodes, seed, **options)
    envs.rewind()
    count = envs.spec.task_count
    numbers = range(episodes * count) if isinstance(episodes, int) else episodes
    seed_generators(seed, "evaluation", numbers.start)
    seeds = [episode_seed(seed, "evaluation", number) for number in numbers]
    returns, lengths, successes = np.zeros(len(numbers)), np.zeros(len(numbers), int), np.zeros(len(numbers))
    starts: dict[int, Tree] = {}
    infos: dict[int, dict[str, float]] = {}
    rewards: list[list[float]] = [[] for _ in numbers]
    steps: list[list[Tree]] = [[] for _ in numbers]
    ended, tasks = np.zeros(len(numbers), bool), [number % count for number in numbers]
    max_length = max_length or (None if envs.spec.episode_length else MAX_LENGTH)
    for running, step in Collector(policy, envs, explore=False).play(seeds, tasks, max_length, before_step):
        for row, (episode, reward) in enumerate(zip(running.tolist(), step.reward.tolist(), strict=True)):
            if not rewards[episode]:
                starts[episode] = map_tree(itemgetter(row), step.observation)
            rewards[episode].append(reward)
            if keep_steps:
                steps[episode].append(
                    map_tree(itemgetter(row), {"observation": step.observation, "action": step.action})
                )
        returns[running] += step.reward
        lengths[running] += 1
        ended[running] = step.terminated | step.truncated
        successes[running] = math.nan if step.success is None else step.success
        if len(rows := np.flatnonzero(ended[running] | (lengths[running] == max_length))):
            infos.update(zip(running[rows].tolist(), envs.episode_infos(step.indices[rows].tolist()), strict=True))
    results = [EpisodeResult(*row) for row in zip(numbers, returns.tolist(), lengths.tolist(), strict=True)]
    for episode, (result, success) in enumerate(zip(results, successes.tolist(), strict=True)):
        result.success, result.is_cut = success if math.isfinite(success) else None, not ended[episode]
        result.first_observation, result.rewards = starts[episode], rewards[episode]
        result.info = {name: value for name, value in infos[episode].items() if not name.startswith(IS_SHAPED)}
        result.is_shaped = IS_SHAPED in infos[episode]
        if keep_steps:
            result.observations, result.actions = map_tree(lambda *rows: np.stack(rows), *steps[episode]).values()
    return results
