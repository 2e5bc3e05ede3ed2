"""Measuring a policy."""

import math
from collections.abc import Callable, Iterable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from voltrl.core.policy import Policy
from voltrl.core.seeding import episode_seed, seed_generators
from voltrl.core.spec import EnvConfig
from voltrl.core.tree import Tree, map_tree
from voltrl.envs.procgen import unseen_levels
from voltrl.envs.rollout import play
from voltrl.envs.scores import normalized_score
from voltrl.envs.tasks import task_names, tasks_of
from voltrl.envs.vector import VectorEnv

MAX_LENGTH = 27_000
"""The actions after which an episode is cut if its environment has no time limit. It is Atari's half hour."""


class _Episode(NamedTuple):
    number: int
    episode_return: float
    length: int


class EpisodeResult(_Episode):
    """`success` is the environment's flag at the last step, if it has one. The steps are kept on request."""

    success: float | None = None
    is_cut = False
    """Whether the evaluation left it before it had ended."""
    first_observation: Tree = None
    rewards: Sequence[float] = ()
    observations: Tree = None
    actions: np.ndarray | None = None


def evaluate(
    policy: Policy,
    envs: VectorEnv,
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
    """
    count = envs.spec.task_count
    numbers = range(episodes * count) if isinstance(episodes, int) else episodes
    seed_generators(seed, "evaluation", numbers.start)
    seeds = [episode_seed(seed, "evaluation", number) for number in numbers]
    returns, lengths, successes = np.zeros(len(numbers)), np.zeros(len(numbers), int), np.zeros(len(numbers))
    starts: dict[int, Tree] = {}
    rewards: list[list[float]] = [[] for _ in numbers]
    steps: list[list[Tree]] = [[] for _ in numbers]
    ended, tasks = np.zeros(len(numbers), bool), [number % count for number in numbers]
    max_length = max_length or (None if envs.max_episode_steps else MAX_LENGTH)
    for tick in play(policy, envs, seeds, explore=False, tasks=tasks, max_length=max_length, before_step=before_step):
        for row, (episode, reward) in enumerate(zip(tick.episodes.tolist(), tick.outcome.reward.tolist(), strict=True)):
            if not rewards[episode]:
                starts[episode] = map_tree(itemgetter(row), tick.observation)
            rewards[episode].append(reward)
            if keep_steps:
                steps[episode].append(
                    map_tree(itemgetter(row), {"observations": tick.observation, "actions": tick.action})
                )
        returns[tick.episodes] += tick.outcome.reward
        lengths[tick.episodes] += 1
        ended[tick.episodes] = tick.outcome.terminated | tick.outcome.truncated
        successes[tick.episodes] = envs.success[tick.episodes % len(envs)]
    results = [EpisodeResult(*row) for row in zip(numbers, returns.tolist(), lengths.tolist(), strict=True)]
    for episode, (result, success) in enumerate(zip(results, successes.tolist(), strict=True)):
        result.success, result.is_cut = success if math.isfinite(success) else None, not ended[episode]
        result.first_observation, result.rewards = starts[episode], rewards[episode]
        if keep_steps:
            result.observations, result.actions = map_tree(lambda *rows: np.stack(rows), *steps[episode]).values()
    return results


def summarize(results: Iterable[EpisodeResult], env: EnvConfig) -> dict[str, Any]:
    """A task set's score is the mean of its tasks' scores, and `tasks` has a summary of each."""
    ordered, tasks = sorted(results), tasks_of(env)
    _, returns, lengths = zip(*ordered, strict=True)
    flags = [result.success for result in ordered if result.success is not None]
    mean, success = float(np.mean(returns)), float(np.mean(flags)) if flags else None
    by_success = env.id.startswith("metaworld/") and env.reference_returns is None and success is not None
    summary: dict[str, Any] = {
        "return_mean": mean,
        "return_median": float(np.median(returns)),
        "return_std": float(np.std(returns)),
        "length_mean": float(np.mean(lengths)),
        "length_median": float(np.median(lengths)),
        "length_std": float(np.std(lengths)),
        "score": 100 * (success or 0) if by_success else normalized_score(mean, env),
        "episodes": len(returns),
        "episodes_cut": sum(result.is_cut for result in ordered),
        "returns": list(returns),
        **({} if success is None else {"success": success}),
    }
    if tasks:
        shares = ([result for result in ordered if result.number % len(tasks) == n] for n in range(len(tasks)))
        summary["tasks"] = dict(zip(task_names(tasks), map(summarize, shares, tasks), strict=True))
        scores = [task["score"] for task in summary["tasks"].values()]
        summary["score"] = None if None in scores else float(np.mean(scores))
    return summary


def splits_of(env: EnvConfig) -> list[EnvConfig]:
    """What an evaluation plays. The first gives the result, and the last is the task of training."""
    unseen = unseen_levels(env)
    return [env] if unseen == env else [unseen, env]


def summarize_splits(results: Sequence[Iterable[EpisodeResult]], env: EnvConfig) -> dict[str, Any]:
    """From the results in each of `splits_of(env)`."""
    summary, *others = (summarize(split, env) for split in results)
    for training in others:
        summary |= {"training_levels": training, "generalization_gap": training["return_mean"] - summary["return_mean"]}
    return summary
