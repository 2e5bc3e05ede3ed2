"""This file sums played episodes up as the figures of a result."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from voltrl.core.env_config import EnvConfig
from voltrl.envs.scores import normalized_score
from voltrl.envs.suites.procgen_levels import unseen_levels
from voltrl.envs.task_sets import task_names, tasks_of
from voltrl.evaluation.playing import EpisodeResult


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
        **({"reward_is_shaped": True} if any(result.is_shaped for result in ordered) else {}),
    }
    if names := dict.fromkeys(name for result in ordered for name in result.info):
        summary["info"] = {
            name: float(np.mean([result.info[name] for result in ordered if name in result.info])) for name in names
        }
    if tasks:
        by_task = ([result for result in ordered if result.number % len(tasks) == n] for n in range(len(tasks)))
        summary["tasks"] = dict(zip(task_names(tasks), map(summarize, by_task, tasks), strict=True))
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
