"""The table that papers print has a row for each dataset or task, and a column for each method."""

from statistics import fmean

import numpy as np

from voltrl.report.comparisons import reference_returns
from voltrl.report.groups import Group, methods_of
from voltrl.report.published import RAW, PublishedScores
from voltrl.report.tables import Cell, Score, Table, decimals_for
from voltrl.system.console import plural


def scores_table(groups: list[Group], weights: str, published: PublishedScores) -> tuple[Table, list[str]]:
    """Return the table, and notes on it. `published` is by method, and then by the title of a row."""
    metric, methods = groups[0].runs[0].metric, methods_of(groups)
    rows: dict[str, list[Score | None]] = {}
    raw, counts, notes = [], set(), []
    for title in dict.fromkeys(group.title for group in groups):
        ours = [group for group in groups if group.title == title and group.counted]
        values = _normalised(ours, weights) if metric.is_return else None
        if values is None:
            raw.append(title)
            values = {group.method: [run.outcome(weights) for run in group.counted] for group in ours}
        counts |= set(map(len, values.values()))
        rows[title] = [_score(values.get(method)) for method in methods]
        rows[title] += [column.get(title) for column in published.values()]
    is_mixed = 0 < len(raw) < len(rows)
    averaged = [row for title, row in rows.items() if not (is_mixed and title in raw)]
    average = [
        None if None in column else Score(fmean(cell.mean for cell in column)) for column in zip(*averaged, strict=True)
    ]
    if None in average and len(averaged) > 1:
        notes.append("In the table of scores, a method that lacks a row has no average.")
    if unscaled := [title for title in raw if any(title in column for column in published.values())]:
        notes.append(
            f"On {', '.join(unscaled)}, the table has the {metric.name} and no normalised score. Check that the "
            "published figures there are in the same unit."
        )
    mark = RAW if metric.is_return and raw else ""
    named = [(title + mark if title in raw else title, row) for title, row in rows.items()]
    named.append(("Average of the scores" if is_mixed else f"Average{mark}", average))
    fewest, most = min(counts, default=0), max(counts, default=0)
    seeds = plural(most, "seed") if fewest == most else f"{fewest} to {most} seeds"
    caption = (
        f"The {'normalised score' if len(raw) < len(rows) else metric.name} of the {weights} weights: the mean and the "
        f"sample standard deviation over {seeds}. The best mean of a row is bold."
    )
    if is_mixed:
        caption += " A row without reference returns has raw returns, and is left out of the average."
    if published:
        caption += " Published figures come from other authors' runs."
    has_data = any(run.is_offline for group in groups for run in group.runs)
    online = _without_the_dataset(groups)
    tuned = {group.method for group in groups if group.is_fine_tuning}
    kinds = dict.fromkeys(online, " (online)") | dict.fromkeys(tuned, " (fine-tuned)")
    columns = ["Dataset" if has_data else "Task", *(method + kinds.get(method, "") for method in methods)]
    rivals = [method not in tuned for method in methods] + [True] * len(published)
    columns += [f"{name} (published)" for name in published]
    cells: list[list[Cell]] = [[name, *_with_best(row, rivals, metric.sign)] for name, row in named]
    return Table(caption, columns, cells, has_summary_row=True), notes


def _without_the_dataset(groups: list[Group]) -> set[str]:
    """Return the methods that stand in a dataset's row only because they ran in its environment."""
    offline = {group.title for group in groups if group.runs[0].is_offline}
    return {
        group.method for group in groups if group.title in offline and not group.runs[0].settings.get("data.dataset")
    }


def _normalised(groups: list[Group], weights: str) -> dict[str, list[float]] | None:
    """A task set has no reference returns of its own, but its final evaluation has a score."""
    if ends := reference_returns(groups):
        low, span = ends[0], ends[1] - ends[0]
        return {g.method: [100 * (run.outcome(weights) - low) / span for run in g.counted] for g in groups}
    results = {group.method: [run.result or {} for run in group.counted] for group in groups}
    every = [result for each in results.values() for result in each]
    if weights != "final" or any(result.get("score") is None or result.get("reference_returns") for result in every):
        return None
    return {method: [float(result["score"]) for result in each] for method, each in results.items()} or None


def _score(values: list[float] | None) -> Score | None:
    if not values:
        return None
    return Score(fmean(values), float(np.std(values, ddof=1)) if len(values) > 1 else None)


def _with_best(row: list[Score | None], rivals: list[bool], sign: int) -> list[Score | None]:
    """All cells of a row get the same decimals. The `rivals` that then show the best mean are all bold."""
    means = [cell.mean for cell in row if cell is not None]
    decimals = decimals_for(max(map(abs, means), default=0))
    shown = [
        round(sign * cell.mean, decimals) if cell and rival else None for cell, rival in zip(row, rivals, strict=True)
    ]
    best = max((mean for mean in shown if mean is not None), default=np.nan)
    return [
        cell and cell._replace(decimals=decimals, is_best=mean == best) for cell, mean in zip(row, shown, strict=True)
    ]
