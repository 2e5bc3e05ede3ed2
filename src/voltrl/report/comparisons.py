"""Which methods can be compared on which tasks, and in what units."""

import itertools
from dataclasses import dataclass, replace

import numpy as np

from voltrl.report import statistics
from voltrl.report.groups import Group, methods_of
from voltrl.report.statistics import Estimate, Scores


@dataclass(frozen=True)
class Comparison:
    tasks: list[str]
    unit: str
    scores: dict[str, Scores]
    sign: int = 1
    """This is −1 if lower scores are better."""

    @property
    def title(self) -> str:
        return self.tasks[0] if len(self.tasks) == 1 else f"{len(self.tasks)} tasks"

    def interquartile_means(self) -> dict[str, Estimate]:
        return {name: statistics.bootstrap(statistics.interquartile_mean, each) for name, each in self.scores.items()}

    def improvements(self) -> dict[tuple[str, str], Estimate]:
        """For each pair, with the one that has the better interquartile mean first."""
        signed = {name: [self.sign * task for task in each] for name, each in self.scores.items()}
        ranked = sorted(signed, key=lambda name: -statistics.interquartile_mean(signed[name]))
        return {
            (first, second): statistics.bootstrap(statistics.probability_of_improvement, signed[first], signed[second])
            for first, second in itertools.combinations(ranked, 2)
        }

    def profiles(self) -> tuple[np.ndarray, dict[str, Estimate]]:
        every = np.concatenate([task for scores in self.scores.values() for task in scores])
        margin = 0.05 * (np.ptp(every) or 1)
        thresholds = np.linspace(every.min() - margin, every.max() + margin, 201)
        return thresholds, {
            name: statistics.bootstrap(lambda scores: statistics.profile(scores, thresholds), each)
            for name, each in self.scores.items()
        }


def compare(groups: list[Group], weights: str) -> tuple[list[Comparison], list[str]]:
    """Fine-tuned methods are compared only with each other."""
    tuned = [replace(group, title=f"{group.title}, fine-tuned") for group in groups if group.is_fine_tuning]
    kinds = [_compare(kind, weights) for kind in ([g for g in groups if not g.is_fine_tuning], tuned) if kind]
    return [each for comparisons, _ in kinds for each in comparisons], [note for _, notes in kinds for note in notes]


def _compare(groups: list[Group], weights: str) -> tuple[list[Comparison], list[str]]:
    """One comparison over the tasks that every method has finished, and one for each other task."""
    cells, metric = {(group.method, group.title): group for group in groups if group.counted}, groups[0].runs[0].metric
    methods, tasks = methods_of(list(cells.values())), list(dict.fromkeys(task for _, task in cells))
    returns = {cell: np.array([run.outcome(weights) for run in group.counted]) for cell, group in cells.items()}
    shared = [task for task in tasks if all((method, task) in cells for method in methods)]
    comparisons, notes = [], []
    if len(shared) > 1 and not metric.is_return:
        pooled: dict[str, Scores] = {method: [returns[method, task] for task in shared] for method in methods}
        comparisons.append(Comparison(shared, metric.name, pooled, metric.sign))
    elif len(shared) > 1:
        ranges = {task: reference_returns([cells[method, task] for method in methods]) for task in shared}
        for task in [task for task in shared if ranges[task] is None]:
            every = np.concatenate([returns[method, task] for method in methods])
            ranges[task] = (every.min(), every.max() if np.ptp(every) else every.min() + 1)
            notes.append(
                f"{task} has no reference returns, so its lowest and highest run here score 0 and 100: "
                f"{every.min():.4g} and {every.max():.4g}. env.reference_returns sets them."
            )
        scores = {method: [_scaled(returns[method, task], ranges[task]) for task in shared] for method in methods}
        comparisons.append(Comparison(shared, "normalised score", dict(scores), metric.sign))
    for task in [task for task in tasks if len(shared) < 2 or task not in shared]:
        alone: dict[str, Scores] = {method: [returns[method, task]] for method in methods if (method, task) in cells}
        comparisons.append(Comparison([task], metric.name, alone, metric.sign))
    return comparisons, notes


def reference_returns(groups: list[Group]) -> tuple[float, float] | None:
    """Those of the task's runs, if all that have some agree."""
    found = {tuple((run.result or {}).get("reference_returns") or ()) for group in groups for run in group.counted}
    return found.pop() if len(found := found - {()}) == 1 else None


def _scaled(returns: np.ndarray, ends: tuple[float, float] | None) -> np.ndarray:
    assert ends is not None
    return 100 * (returns - ends[0]) / (ends[1] - ends[0])
