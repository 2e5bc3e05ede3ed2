"""The report's figures. A method has one colour throughout."""

import math
import textwrap
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from voltrl.report.comparisons import Comparison
from voltrl.report.groups import Group
from voltrl.report.published import Curves
from voltrl.report.statistics import Estimate, mean_curve

STYLE: Any = {
    "text.parse_math": False,  # a $ in a name is a $
    "pdf.fonttype": 42,  # journals refuse Type 3
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "grid.alpha": 0.25,
    "savefig.dpi": 150,
}
_AXES = {"steps": "environment steps", "updates": "updates", "minutes": "minutes"}
_MOST_PAIRS = 30
_ANCHORS = {
    "random": ("random policy", (0, (1, 3))),
    "constant": ("best constant action", "-."),
    "data": ("mean of the data", (0, (8, 3))),
}

Colors = dict[str, Any]


def colors_for(methods: list[str]) -> Colors:
    palette = colormaps["tab10" if len(methods) <= 10 else "turbo"]
    return {name: palette(index if len(methods) <= 10 else index / len(methods)) for index, name in enumerate(methods)}


def learning_curves(groups: list[Group], published: Curves, colors: Colors, *, against_time: bool) -> Figure | None:
    """A panel for each task. Where a task has a run that learns offline, its steps are updates.

    With both kinds of run, the unit of a published curve is not known, and it is left out.
    """
    tasks = list(dict.fromkeys(g.task for g in groups if any(len(run.evaluations["returns"]) for run in g.runs)))
    if not tasks:
        return None
    columns, legend = min(3, len(tasks)), dict[str, Any]()
    rows = math.ceil(len(tasks) / columns)
    figure = Figure((max(6.4, 3.4 * columns), (3.4 if columns == 1 else 2.7) * rows), layout="constrained")
    for index, task in enumerate(tasks):
        axes, ours = figure.add_subplot(rows, columns, index + 1), [group for group in groups if group.task == task]
        online = [
            run.evaluations["steps"].all() for group in ours for run in group.runs if len(run.evaluations["steps"])
        ]
        x = "minutes" if against_time else "steps" if all(online) else "updates"
        for group in ours:
            legend |= _draw_group(axes, group, x, colors[group.method])
        legend |= _draw_anchors(axes, ours)
        reach = axes.get_xlim()[1]
        for name, curves in {} if against_time or any(online) != all(online) else published.get(task, {}).items():
            legend[name] = _draw(axes, *mean_curve(curves), color=colors[name], linestyle="--")
            reach = max(reach, *(steps[min(1, len(steps) - 1)] for steps, _ in curves))  # at least two of its points
        axes.set(title=_wrapped(task), xlabel=_AXES[x], ylabel="return", xlim=(0, reach))
        if not against_time:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _with_legend(figure, legend)


def interquartile_means(comparison: Comparison, colors: Colors) -> Figure:
    estimates = comparison.interquartile_means()
    figure, axes = _intervals(list(estimates), list(estimates.values()), [colors[name] for name in estimates])
    axes.set(title=_wrapped(comparison.title), xlabel=f"interquartile mean of the {comparison.unit}")
    return figure


def improvements(comparison: Comparison, colors: Colors) -> Figure | None:
    """Of many pairs, those of the leading methods. The table has them all."""
    pairs = dict(list(comparison.improvements().items())[:_MOST_PAIRS])
    if not pairs:
        return None
    labels = [f"X: {first}\nY: {second}" for first, second in pairs]
    figure, axes = _intervals(labels, list(pairs.values()), [colors[first] for first, _ in pairs])
    axes.axvline(0.5, color="0.4", linewidth=0.8)
    axes.set(title=_wrapped(comparison.title), xlabel="probability that X beats Y", xlim=(-0.02, 1.02))
    return figure


def profiles(comparison: Comparison, colors: Colors) -> Figure:
    figure, (thresholds, shares) = Figure((6.4, 3), layout="constrained"), comparison.profiles()
    axes = figure.subplots()
    legend = {name: _draw(axes, thresholds, share, color=colors[name]) for name, share in shares.items()}
    axes.set(title=_wrapped(comparison.title), xlabel=f"{comparison.unit} τ", ylabel="share of runs above τ")
    return _with_legend(figure, legend)


def _draw_group(axes: Any, group: Group, x: str, color: Any) -> dict[str, Any]:
    evaluated = [run for run in group.runs if len(run.evaluations["returns"])]
    curves = {run.name: (run.evaluations[x], run.evaluations["returns"]) for run in evaluated}
    legend = {}
    if finished := [curves[run.name] for run in evaluated if run.counts]:
        grid, mean = mean_curve(finished)
        for part in [(grid, mean)] if len(grid) else [(steps, Estimate(returns)) for steps, returns in finished]:
            legend[group.method] = _draw(axes, *part, color=color, marker="o" if len(grid) < 15 else "", markersize=3)
    for run in [run for run in evaluated if not run.counts]:
        axes.plot(*curves[run.name], color=color, linestyle=":", linewidth=1, marker="x", markevery=[-1])
        legend.setdefault(group.method, Line2D([], [], color=color))
        legend["an unfinished run"] = Line2D([], [], color="0.3", linestyle=":", marker="x")
    return legend


def _draw_anchors(axes: Any, groups: list[Group]) -> dict[str, Any]:
    """Each dataset has a line of its own. Runs may have measured the others on more or fewer episodes."""
    legend = {}
    for name, (label, dashes) in _ANCHORS.items():
        values = sorted({group.anchors[name] for group in groups if name in group.anchors})
        for value in values if name == "data" or not values else [np.mean(values)]:
            legend[label] = axes.axhline(value, color="0.45", linewidth=0.9, linestyle=dashes, zorder=1)
    return legend


def _draw(axes: Any, x: np.ndarray, estimate: Estimate, **style: Any) -> Line2D:
    if estimate.low is not None:
        axes.fill_between(x, estimate.low, estimate.high, color=style["color"], alpha=0.18, linewidth=0)
    return axes.plot(x, estimate.value, **style)[0]


def _intervals(labels: list[str], estimates: list[Estimate], colors: list[Any]) -> tuple[Figure, Any]:
    labels = ["\n".join(map(_wrapped, label.splitlines())) for label in labels]
    lines = max(label.count("\n") + 1 for label in labels)
    figure = Figure((6.4, 1 + len(labels) * (0.14 + 0.15 * lines)), layout="constrained")
    axes: Any = figure.subplots()
    for row, (estimate, color) in enumerate(zip(estimates, colors, strict=True)):
        if estimate.low is not None:
            axes.plot(
                [estimate.low, estimate.high], [row, row], color=color, linewidth=9, alpha=0.45, solid_capstyle="butt"
            )
        axes.plot(estimate.value, row, "o", color=color, markeredgecolor="black", markersize=5)
    axes.locator_params("x", nbins=5)
    axes.set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.5, -0.5))
    return figure, axes


def _with_legend(figure: Figure, legend: dict[str, Any]) -> Figure:
    labels = [f" {_wrapped(name, 80)}" for name in legend]  # matplotlib hides a label that starts with _
    longest = max(len(line) for label in labels for line in label.splitlines())
    columns = max(1, min(len(labels), int(figure.get_figwidth() * 13 / (longest + 8))))
    figure.set_figheight(
        figure.get_figheight() + 0.2 * math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    )
    figure.legend(legend.values(), labels, loc="outside lower center", ncols=columns, frameon=False)
    return figure


def _wrapped(text: str, width: int = 44) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False)
