"""The report's figures. A method has one colour and one marker throughout."""

import math
import textwrap
from typing import Any

import matplotlib
import numpy as np
from matplotlib import font_manager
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
_WIDE_FONTS = ("Noto Sans", "Symbola", "Arial Unicode", "Microsoft YaHei")  # for the scripts that the usual font lacks
_ANCHORS = {
    "random": ("random policy", (0, (1, 3))),
    "constant": ("best constant action", "-."),
    "data": ("mean of the data", (0, (8, 3))),
}

# These are Okabe and Ito's colours, which colour-blind readers can tell apart. Their yellow is too pale for a line.
_COLORS = ("#0072B2", "#E69F00", "#009E73", "#D55E00", "#56B4E9", "#CC79A7", "#000000")
_MARKERS = "os^DvP*X<>ph"
_MOST_MARKERS = 12  # on one line

Looks = dict[str, dict[str, Any]]


def looks_for(methods: list[str]) -> Looks:
    """The colours repeat after 7 methods, with hollow markers. A colour and a marker together repeat after 84."""
    return {
        name: {"color": _COLORS[index % len(_COLORS)], "marker": _MARKERS[index % len(_MARKERS)]}
        | ({"markerfacecolor": "white"} if index // len(_COLORS) % 2 else {})
        for index, name in enumerate(methods)
    }


def learning_curves(groups: list[Group], published: Curves, looks: Looks, *, against_time: bool) -> Figure | None:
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
        evaluated = [run for group in ours for run in group.runs if len(run.evaluations["steps"])]
        online = [not run.is_offline and run.evaluations["steps"].any() for run in evaluated]
        x = "minutes" if against_time else "steps" if all(online) else "updates"
        for group in ours:
            legend |= _draw_group(axes, group, x, looks[group.method])
        legend |= _draw_anchors(axes, ours)
        reach = axes.get_xlim()[1]
        theirs = {} if against_time or any(online) != all(online) else published.get(ours[0].title, {})
        for name, curves in theirs.items():
            legend[name] = _draw(axes, *mean_curve(curves), **looks[name], linestyle="--")
            reach = max(reach, *(steps[min(1, len(steps) - 1)] for steps, _ in curves))  # at least two of its points
        axes.set(title=_wrapped(ours[0].title), xlabel=_AXES[x], ylabel=ours[0].runs[0].metric.name, xlim=(0, reach))
        if not against_time:
            axes.xaxis.set_major_formatter(EngFormatter(sep=""))
    return _with_legend(figure, {name: legend[name] for name in looks if name in legend} | legend)


def interquartile_means(comparison: Comparison, looks: Looks) -> Figure:
    estimates = comparison.interquartile_means()
    figure, axes = _intervals(list(estimates), list(estimates.values()), [looks[name] for name in estimates])
    axes.set(title=_wrapped(comparison.title), xlabel=f"interquartile mean of the {comparison.unit}")
    return figure


def improvements(comparison: Comparison, looks: Looks) -> Figure | None:
    """Of many pairs, those of the leading methods. The table has them all."""
    pairs = dict(list(comparison.improvements().items())[:_MOST_PAIRS])
    if not pairs:
        return None
    labels = [f"X: {first}\nY: {second}" for first, second in pairs]
    figure, axes = _intervals(labels, list(pairs.values()), [looks[first] for first, _ in pairs])
    axes.axvline(0.5, color="0.4", linewidth=0.8)
    axes.set(title=_wrapped(comparison.title), xlabel="probability that X beats Y", xlim=(-0.02, 1.02))
    return figure


def profiles(comparison: Comparison, looks: Looks) -> Figure:
    figure, (thresholds, shares) = Figure((6.4, 3), layout="constrained"), comparison.profiles()
    axes = figure.subplots()
    legend = {name: _draw(axes, thresholds, share, **looks[name]) for name, share in shares.items()}
    axes.set(title=_wrapped(comparison.title), xlabel=f"{comparison.unit} τ", ylabel="share of runs above τ")
    return _with_legend(figure, legend)


def _draw_group(axes: Any, group: Group, x: str, look: dict[str, Any]) -> dict[str, Any]:
    evaluated = [run for run in group.runs if len(run.evaluations["returns"])]
    starts = [run.start.get(x, 0) for run in evaluated if run.start]
    start = float(np.mean(starts)) if starts else 0  # fine-tuning is drawn on from where its weights were saved
    curves = {run.name: (start + run.evaluations[x], run.evaluations["returns"]) for run in evaluated}
    if start:
        axes.axvline(start, color=look["color"], linewidth=0.8, alpha=0.5)
    legend = {}
    if finished := [curves[run.name] for run in evaluated if run.counts]:
        grid, mean = mean_curve(finished)
        for part in [(grid, mean)] if len(grid) else [(steps, Estimate(returns)) for steps, returns in finished]:
            legend[group.method] = _draw(axes, *part, **look)
    for run in [run for run in evaluated if not run.counts]:
        axes.plot(*curves[run.name], color=look["color"], linestyle=":", linewidth=1, marker="x", markevery=[-1])
        legend.setdefault(group.method, Line2D([], [], **look))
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
    return axes.plot(x, estimate.value, markersize=4.5, markevery=math.ceil(len(x) / _MOST_MARKERS), **style)[0]


def _intervals(labels: list[str], estimates: list[Estimate], looks: list[dict[str, Any]]) -> tuple[Figure, Any]:
    labels = ["\n".join(map(_wrapped, label.splitlines())) for label in labels]
    lines = max(label.count("\n") + 1 for label in labels)
    figure = Figure((6.4, 1 + len(labels) * (0.14 + 0.15 * lines)), layout="constrained")
    axes: Any = figure.subplots()
    for row, (estimate, look) in enumerate(zip(estimates, looks, strict=True)):
        color = look["color"]
        if estimate.low is not None:
            axes.plot(
                [estimate.low, estimate.high], [row, row], color=color, linewidth=9, alpha=0.45, solid_capstyle="butt"
            )
        axes.plot(estimate.value, row, **look, markeredgecolor="black", markersize=5)
    axes.locator_params("x", nbins=5)
    axes.set(yticks=range(len(labels)), yticklabels=labels, ylim=(len(labels) - 0.5, -0.5))
    return figure, axes


def resize(figure: Figure, size: tuple[float, float]) -> None:
    """Give the figure this size, its legend included. The legend's columns are dealt out again for the new width."""
    figure.set_size_inches(size)
    if figure.legends:
        old = figure.legends.pop()
        _add_legend(figure, old.legend_handles, [text.get_text() for text in old.get_texts()])


def _with_legend(figure: Figure, legend: dict[str, Any]) -> Figure:
    labels = [f" {_wrapped(name, 80)}" for name in legend]  # matplotlib hides a label that starts with _
    columns = _add_legend(figure, list(legend.values()), labels)
    lines = math.ceil(sum(label.count("\n") + 1 for label in labels) / columns)
    figure.set_figheight(figure.get_figheight() + 0.2 * lines)
    return figure


def _add_legend(figure: Figure, handles: list[Any], labels: list[str]) -> int:
    """Return its number of columns."""
    longest = max(len(line) for label in labels for line in label.splitlines())
    columns = max(1, min(len(labels), int(figure.get_figwidth() * 13 / (longest + 8))))
    figure.legend(handles, labels, loc="outside lower center", ncols=columns, frameon=False)
    return columns


def _wrapped(text: str, width: int = 44) -> str:
    return textwrap.fill(text, width, break_on_hyphens=False)


def fonts_for(text: str) -> tuple[list[str], list[str]]:
    """Return the families that draw the text, and a note if some of its characters have none."""
    others = [name for name in font_manager.get_font_names() if name.startswith(_WIDE_FONTS)]
    families, missing = list[str](), set(filter(str.isprintable, text))
    for family in [*matplotlib.rcParams["font.family"], *sorted(others)]:
        font = font_manager.get_font(font_manager.findfont(font_manager.FontProperties(family=[family])))
        drawn = {character for character in missing if font.get_char_index(ord(character))}
        if drawn or not families:
            families, missing = [*families, family], missing - drawn
    note = (
        f"No font has {' '.join(sorted(missing)[:12])}, so the figures show boxes there. Install the Noto Sans fonts "
        f"(on Debian, fonts-noto) and delete {matplotlib.get_cachedir()}, or choose other labels=."
    )
    return families, [note] if missing else []
