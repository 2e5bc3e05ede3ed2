"""Measuring a policy."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from voltrl.core.policy import Policy
from voltrl.core.seeding import episode_seed, seed_generators
from voltrl.core.spec import EnvConfig
from voltrl.envs.rollout import play
from voltrl.envs.scores import normalized_score
from voltrl.envs.vector import VectorEnv


class EpisodeResult(NamedTuple):
    number: int
    episode_return: float
    length: int


def evaluate(policy: Policy, envs: VectorEnv, episodes: int | range, seed: int = 0) -> list[EpisodeResult]:
    """Play the numbered episodes without exploration. An episode's start depends only on `seed` and its number.

    This reseeds the global generators, so that a policy that samples gives the same result each time.
    """
    numbers = range(episodes) if isinstance(episodes, int) else episodes
    seed_generators(seed, "evaluation", numbers.start)
    returns, lengths = np.zeros(len(numbers)), np.zeros(len(numbers), int)
    for tick in play(policy, envs, [episode_seed(seed, "evaluation", number) for number in numbers], explore=False):
        returns[tick.episodes] += tick.outcome.reward
        lengths[tick.episodes] += 1
    return [EpisodeResult(*row) for row in zip(numbers, returns.tolist(), lengths.tolist(), strict=True)]


def summarize(results: Iterable[EpisodeResult], env: EnvConfig) -> dict[str, Any]:
    _, returns, lengths = zip(*sorted(results), strict=True)
    mean = float(np.mean(returns))
    return {
        "return_mean": mean,
        "return_std": float(np.std(returns)),
        "length_mean": float(np.mean(lengths)),
        "score": normalized_score(mean, env),
        "episodes": len(returns),
        "returns": list(returns),
    }
