"""`evaluate` plays numbered episodes, which are the same each time."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from operator import itemgetter
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from voltrl.core.policy import Policy
from voltrl.core.seeding import episode_seed, seed_generators
from voltrl.data.collector import Collector, Transition
from voltrl.envs import BatchedEnv, env_for_spec, make_envs
from voltrl.envs.infos import IS_SHAPED
from voltrl.evaluation.samples import Samples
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
    terminated = False
    is_cut = False
    """Whether the evaluation left it before it had ended."""
    is_shaped = False
    """Whether wrappers would have given other rewards than these, which are the simulator's own."""
    first_observation: Tree = None
    rewards: Sequence[float] = ()
    observations: Tree = None
    actions: np.ndarray | None = None
    samples: Tree = None
    """A few of its steps, with the policy's states. They are kept on request too."""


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
    keep_samples: bool = False,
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
            return evaluate(policy, unmasked, episodes, seed, keep_samples=keep_samples, **options)
    envs.rewind()
    count = envs.spec.task_count
    numbers = range(episodes * count) if isinstance(episodes, int) else episodes
    seed_generators(seed, "evaluation", numbers.start)
    seeds = [episode_seed(seed, "evaluation", number) for number in numbers]
    tasks, results = [number % count for number in numbers], list[EpisodeResult]()
    max_length = max_length or (None if envs.spec.episode_length else MAX_LENGTH)
    collector = Collector(policy, envs, explore=False)
    for first in range(0, len(numbers), len(envs)):
        wave = slice(first, first + len(envs))
        played = collector.play(seeds[wave], tasks[wave], max_length, before_step)
        samples = Samples(collector) if keep_samples else None
        results += _results(numbers[wave], samples.watch(played) if samples else played, envs, keep_steps)
        for result, rows in zip(results[wave], samples.by_episode(), strict=True) if samples else ():
            result.samples = rows
    return results


def _results(
    numbers: range, played: Iterator[tuple[np.ndarray, Transition]], envs: BatchedEnv, keep_steps: bool
) -> Iterator[EpisodeResult]:
    """Sum up episodes that are played side by side."""
    steps, starts = list[dict[str, Tree]](), None
    for episodes, step in played:
        starts = step.observation if starts is None else starts
        columns = {"episode": episodes, "reward": step.reward, "terminated": step.terminated}
        columns["has_ended"] = step.terminated | step.truncated
        columns["success"] = np.full(len(episodes), math.nan) if step.success is None else step.success
        steps.append(columns | ({"observation": step.observation, "action": step.action} if keep_steps else {}))
    whole = map_tree(lambda *parts: np.concatenate(parts), *steps)
    by_episode = np.split(whole["episode"].argsort(kind="stable"), np.bincount(whole["episode"]).cumsum()[:-1])
    infos = {name: column.tolist() for name, column in envs.episode_infos(np.arange(len(numbers))).items()}
    for episode, (number, rows) in enumerate(zip(numbers, by_episode, strict=True)):
        own = map_tree(itemgetter(rows), whole)
        result = EpisodeResult(number, float(own["reward"].cumsum()[-1]), len(rows))
        result.success = float(own["success"][-1]) if math.isfinite(own["success"][-1]) else None
        result.terminated = bool(own["terminated"][-1])
        result.first_observation, result.rewards = map_tree(itemgetter(episode), starts), own["reward"].tolist()
        info = {name: column[episode] for name, column in infos.items() if math.isfinite(column[episode])}
        result.info = {name: value for name, value in info.items() if not name.startswith(IS_SHAPED)}
        result.is_cut, result.is_shaped = not own["has_ended"][-1], IS_SHAPED in info
        result.observations, result.actions = own.get("observation"), own.get("action")
        yield result
