"""The statistics of Agarwal et al., 2021. `Scores` has an array of runs for each task, and their lengths may differ."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

Scores = Sequence[np.ndarray]
"""Runs are on the last axis. Any axes before it are resamples, and the results keep them."""

RESAMPLES = 2000
_AT_ONCE = 100


class Estimate(NamedTuple):
    """With its 95% interval, unless there was only one run to resample."""

    value: np.ndarray
    low: np.ndarray | None = None
    high: np.ndarray | None = None


def mean(scores: Scores) -> np.ndarray:
    return np.mean([task.mean(-1) for task in scores], 0)


def interquartile_mean(scores: Scores) -> np.ndarray:
    """Of all runs together, without the lowest and the highest quarter, each rounded down.

    Where tasks have unequal numbers of runs, the quarters are of their weights, so that each task still counts alike.
    """
    every, counts = np.concatenate(scores, -1), np.array([task.shape[-1] for task in scores])
    ordered, cut = np.sort(every), counts.sum() // 4
    if not np.ptp(counts):
        return ordered[..., cut : counts.sum() - cut].mean(-1)
    ends = np.repeat(1 / (counts * len(counts)), counts)[every.argsort()].cumsum(-1).clip(0.25, 0.75)
    return 2 * (ordered * np.diff(ends, prepend=0.25)).sum(-1)


def profile(scores: Scores, thresholds: np.ndarray) -> np.ndarray:
    """For each threshold, the share of runs above it, averaged over tasks."""
    return np.mean([(task[..., None] > thresholds).mean(-2) for task in scores], 0)


def probability_of_improvement(first: Scores, second: Scores) -> np.ndarray:
    """That a run of the first beats one of the second on a random task. A tie counts half."""
    leads = [_wins(ours, theirs) - _wins(theirs, ours) for ours, theirs in zip(first, second, strict=True)]
    return (1 + np.mean(leads, 0)) / 2


def _wins(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
    """The share of pairs in which ours is higher. A stable sort puts only their lower runs before each of ours."""
    is_theirs = np.concatenate([ours, theirs], -1).argsort(kind="stable") >= ours.shape[-1]
    return is_theirs.cumsum(-1).sum(-1, where=~is_theirs) / (ours.shape[-1] * theirs.shape[-1])


def bootstrap(statistic: Callable[..., np.ndarray], *methods: Scores) -> Estimate:
    """Stratified: each task's runs are resampled apart from the others', and each method's apart too."""
    if any(all(len(task) == 1 for task in scores) for scores in methods):
        return Estimate(statistic(*methods))
    generator = np.random.default_rng(0)
    resampled = [[generator.choice(task, (RESAMPLES, len(task))) for task in scores] for scores in methods]
    values = [
        statistic(*([task[start : start + _AT_ONCE] for task in scores] for scores in resampled))
        for start in range(0, RESAMPLES, _AT_ONCE)
    ]
    return Estimate(statistic(*methods), *np.percentile(np.concatenate(values), [2.5, 97.5], 0))


def mean_curve(curves: Sequence[tuple[np.ndarray, np.ndarray]], most: int = 200) -> tuple[np.ndarray, Estimate]:
    """Over seeds, where all of them have been evaluated. Each is interpolated, and none is extended or smoothed."""
    first, last = max(x[0] for x, _ in curves), min(x[-1] for x, _ in curves)
    grid = np.unique(np.concatenate([x[(x >= first) & (x <= last)] for x, _ in curves]))
    if len(grid) > most:
        grid = np.linspace(first, last, most)
    values = np.stack([np.interp(grid, x, y) for x, y in curves])
    return grid, bootstrap(lambda chosen: values[chosen[0]].mean(-2), [np.arange(len(curves))])
