"""The report's tables, in four notations. Whatever a run or a setting is called, it stays text in each of them."""

import csv
import html
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from voltrl.report import statistics
from voltrl.report.comparisons import Comparison
from voltrl.report.groups import Group
from voltrl.report.statistics import Estimate

Cell = str | float | Estimate | None

_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # or they would be arguments of the line break before
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
}


@dataclass(frozen=True)
class Table:
    caption: str
    columns: list[str]
    rows: list[list[Cell]]

    def markdown(self) -> str:
        header, *rows = self._texts(lambda text: re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", text))
        rule = ["--:" if is_number else "---" for is_number in self._are_numbers()]
        return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))

    def latex(self) -> str:
        """A `tabular` with booktabs' rules."""
        header, *rows = (
            " & ".join(row) + r" \\" for row in self._texts(lambda text: text.translate(str.maketrans(_LATEX)), "$")
        )
        alignment = "".join("r" if is_number else "l" for is_number in self._are_numbers())
        lines = [
            f"\\begin{{tabular}}{{{alignment}}}",
            r"\toprule",
            header,
            r"\midrule",
            *rows,
            r"\bottomrule",
            r"\end{tabular}",
        ]
        return "\n".join([f"% {self.caption}", *lines, ""])

    def html(self) -> str:
        classes = [' class="number"' * is_number for is_number in self._are_numbers()]
        rows = [
            "".join(f"<{tag}{kind}>{text}</{tag}>" for kind, text in zip(classes, row, strict=True))
            for index, row in enumerate(self._texts(html.escape))
            for tag in ["td" if index else "th"]
        ]
        return (
            f"<p>{html.escape(self.caption)}</p><div class=table><table><tr>{'</tr><tr>'.join(rows)}</tr></table></div>"
        )

    def csv(self) -> str:
        """With every digit, and an interval in columns of its own. A quote keeps a spreadsheet from running a name."""
        wide = [any(isinstance(row[index], Estimate) for row in self.rows) for index in range(len(self.columns))]
        header = [[name, f"{name} low", f"{name} high"] for name in self.columns]
        rows = [[[*cell] if isinstance(cell, Estimate) else [cell, None, None] for cell in row] for row in self.rows]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            [_inert(part) for parts, is_wide in zip(row, wide, strict=True) for part in parts[: 3 if is_wide else 1]]
            for row in cast(list[list[list[Any]]], [header, *rows])
        )
        return text.getvalue()

    def _are_numbers(self) -> list[bool]:
        return [not any(isinstance(row[index], str) for row in self.rows) for index in range(len(self.columns))]

    def _texts(self, escape: Callable[[str], str], around_numbers: str = "") -> list[list[str]]:
        def show(cell: Cell) -> str:
            if cell is None or isinstance(cell, str):
                return escape(" ".join((cell or "").splitlines()))
            text = _number(cell.value if isinstance(cell, Estimate) else cell)
            if isinstance(cell, Estimate) and cell.low is not None:
                text += f"{chr(92) * bool(around_numbers)} ({_number(cell.low)}, {_number(cell.high)})"
            return f"{around_numbers}{text}{around_numbers}"

        return [[*map(show, self.columns)], *([*map(show, row)] for row in self.rows)]


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def _number(value: Any) -> str:
    decimals = 0 if isinstance(value, int) else 1 if abs(value) >= 10 else 4 if 0 < abs(value) < 0.1 else 2
    return f"{float(value):.{decimals}f}"


def results_table(groups: list[Group]) -> Table:
    def row(group: Group) -> list[Cell]:
        runs = group.counted
        means = [
            statistics.bootstrap(statistics.mean, [np.array([run.outcome(weights) for run in runs])]) if runs else None
            for weights in ("final", "best")
        ]
        episodes = "/".join(map(str, sorted({run.result["episodes"] for run in runs if run.result})))
        unfinished = sum(run.result is None for run in group.runs)
        return [group.task, group.method, len(runs), episodes, unfinished, *means]

    caption = (
        "The mean return over seeds, with its 95% bootstrap interval. Final is the evaluation of the last weights. "
        "Best is each run's highest evaluation, which is biased upwards. Episodes are those of one evaluation."
    )
    return Table(caption, ["Task", "Method", "Seeds", "Episodes", "Unfinished", "Final", "Best"], [*map(row, groups)])


def baselines_table(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = [
        [group.task, group.method, group.final, *map(group.anchors.get, ("random", "constant", "data"))]
        for group in groups
        if group.anchors
    ]
    caption = (
        "The final weights' mean return, beside those of a random policy, of the best constant action that was found, "
        "and of the dataset's episodes."
    )
    return Table(caption, ["Task", "Method", "Final", "Random", "Constant", "Data"], rows)


def aggregates_table(comparisons: list[Comparison], weights: str) -> Table:
    rows: list[list[Cell]] = [
        [
            each.title,
            each.unit,
            method,
            sum(map(len, each.scores[method])),
            iqm,
            statistics.bootstrap(statistics.mean, each.scores[method]),
        ]
        for each in comparisons
        for method, iqm in each.interquartile_means().items()
    ]
    caption = f"The interquartile mean and the mean of the {weights} weights, with 95% stratified bootstrap intervals."
    return Table(caption, ["Tasks", "Unit", "Method", "Runs", "IQM", "Mean"], rows)


def improvement_table(comparisons: list[Comparison], weights: str) -> Table:
    rows: list[list[Cell]] = [
        [each.title, *pair, chance] for each in comparisons for pair, chance in each.improvements().items()
    ]
    caption = f"The probability that a run of X beats a run of Y, by their {weights} weights, with its 95% interval."
    return Table(caption, ["Tasks", "X", "Y", "Probability"], rows)


def runs_table(groups: list[Group]) -> Table:
    rows: list[list[Cell]] = []
    for group in groups:
        for run in group.runs:
            latest = {key: values[-1] if len(values) else None for key, values in run.evaluations.items()}
            updates = run.result["updates"] if run.result else latest["updates"] and int(latest["updates"])
            minutes = run.result["wall_seconds"] / 60 if run.result else None
            outcome = run.outcome("final") if run.counts else latest["returns"]
            rows.append(
                [run.name, group.task, group.method, run.settings["seed"], run.status, updates, minutes, outcome]
            )
    caption = "Every run. One that is unfinished shows its latest evaluation, and enters no statistic."
    return Table(caption, ["Run", "Task", "Method", "Seed", "Status", "Updates", "Minutes", "Return"], rows)
