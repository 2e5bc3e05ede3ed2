"""The report's tables, for files and for the terminal. Whatever a run or a setting is called, it stays text in each."""

import csv
import html
import io
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import rich.box
import rich.table
from rich.text import Text

from voltrl.report import statistics
from voltrl.report.comparisons import Comparison
from voltrl.report.groups import Group
from voltrl.report.statistics import Estimate


class Score(NamedTuple):
    mean: float
    deviation: float | None = None
    decimals: int = 1
    is_best: bool = False


Cell = str | float | Estimate | Score | None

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
    has_summary_row: bool = False

    def markdown(self, *, with_caption: bool = False) -> str:
        header, *rows = self._texts(_in_markdown, "**{}**")
        rule = ["--:" if is_number else "---" for is_number in self._are_numbers()]
        table = "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
        return f"{_in_markdown(one_line(self.caption))}\n\n{table}" if with_caption else table

    def __rich__(self) -> rich.table.Table:
        """This is how `rich` shows the table in a terminal. A cell that is too wide wraps, and loses no character."""
        header, *rows = ([*map(Text, row)] for row in self._texts(str, "{}"))
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for name, is_number in zip(header, self._are_numbers(), strict=True):
            table.add_column(name, justify="right" if is_number else "left", overflow="fold")
        for row in rows:
            table.add_row(*row)
        return table

    def latex(self) -> str:
        """A `tabular` with booktabs' rules."""
        texts = self._texts(lambda text: text.translate(str.maketrans(_LATEX)), r"\mathbf{{{}}}", "$")
        header, *rows = (" & ".join(row) + r" \\" for row in texts)
        if self.has_summary_row:
            rows.insert(-1, r"\midrule")
        alignment = "".join("r" if is_number else "l" for is_number in self._are_numbers())
        body = [r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        begin, end = rf"\begin{{tabular}}{{{alignment}}}", r"\end{tabular}"
        return "\n".join([f"% {one_line(self.caption)}", begin, *body, end, ""])

    def html(self) -> str:
        classes = [' class="number"' if is_number else "" for is_number in self._are_numbers()]
        rows = [
            "".join(f"<{tag}{kind}>{text}</{tag}>" for kind, text in zip(classes, row, strict=True))
            for index, row in enumerate(self._texts(html.escape, "<b>{}</b>"))
            for tag in ["td" if index else "th"]
        ]
        return (
            f"<p>{html.escape(self.caption)}</p><div class=table><table><tr>{'</tr><tr>'.join(rows)}</tr></table></div>"
        )

    def csv(self) -> str:
        """It has every digit, and columns for intervals and deviations. A quote keeps a name from being a formula."""
        header: list[str] = []
        rows: list[list[Any]] = [[] for _ in self.rows]
        for index, name in enumerate(self.columns):
            kinds = {type(row[index]) for row in self.rows}
            endings = ["", " low", " high"] if Estimate in kinds else ["", " std"] if Score in kinds else [""]
            header += [name + ending for ending in endings]
            for written, row in zip(rows, self.rows, strict=True):
                cell = row[index]
                written += [*(cell if isinstance(cell, tuple) else [cell]), None, None][: len(endings)]
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(map(_inert, row) for row in [header, *rows])
        return text.getvalue()

    def _are_numbers(self) -> list[bool]:
        return [not any(isinstance(row[index], str) for row in self.rows) for index in range(len(self.columns))]

    def _texts(self, escape: Callable[[str], str], bold: str, around_numbers: str = "") -> list[list[str]]:
        def show(cell: Cell) -> str:
            if cell is None or isinstance(cell, str):
                return escape(one_line(cell or ""))
            if isinstance(cell, Score):
                numbers = [f"{number:.{cell.decimals}f}" for number in cell[:2] if number is not None]
                text = (r" \pm " if around_numbers else " ± ").join(numbers)
                return f"{around_numbers}{bold.format(text) if cell.is_best else text}{around_numbers}"
            text = _number(cell.value if isinstance(cell, Estimate) else cell)
            if isinstance(cell, Estimate) and cell.low is not None:
                space = r"\ " if around_numbers else " "
                text += f"{space}({_number(cell.low)}, {_number(cell.high)})"
            return f"{around_numbers}{text}{around_numbers}"

        return [[*map(show, self.columns)], *([*map(show, row)] for row in self.rows)]


def one_line(text: str) -> str:
    """Replace line breaks and control characters, which a terminal would obey, by spaces."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", text)


def _in_markdown(text: str) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$!#])", r"\\\1", text)


def _inert(cell: Any) -> Any:
    return f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell


def _number(value: Any) -> str:
    return str(value) if isinstance(value, int) else f"{float(value):.{decimals_for(abs(value))}f}"


def decimals_for(size: float) -> int:
    return 1 if size >= 10 else 4 if 0 < size < 0.1 else 2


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
        f"The mean {groups[0].runs[0].metric.name} over seeds, with its 95% bootstrap interval. Final is that of the "
        "last weights. Best is each run's best evaluation, which flatters it. Episodes are those of one evaluation."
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
    outcomes = groups[0].runs[0].metric.name.capitalize()
    return Table(caption, ["Run", "Task", "Method", "Seed", "Status", "Updates", "Minutes", outcomes], rows)
