"""Putting a report together."""

import hashlib
import io
import json
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from voltrl.checkpoint.migrations import files_of_report
from voltrl.errors import UserError, require
from voltrl.paths import user_path
from voltrl.report import tables as tabulating
from voltrl.report.comparisons import Comparison, compare
from voltrl.report.groups import Group, group_runs, methods_of, named_and_ordered
from voltrl.report.page import page
from voltrl.report.published import Curves, PublishedScores, read_published
from voltrl.report.runs import RETURN, Run, read_runs
from voltrl.report.scores import scores_table
from voltrl.report.tables import Table
from voltrl.system.console import plural
from voltrl.system.files import write_file

FORMAT_VERSION = 2

_MANIFEST = "report.json"
_FEW_SEEDS = 5
_MOST_INCHES = 40


@dataclass(frozen=True)
class Report:
    """`figures` are matplotlib's, under the names of their files."""

    tables: dict[str, Table]
    figures: dict[str, Any]
    notes: list[str]


def write_report(
    runs: Path | str | list[Path | str],
    out: Path | str,
    *,
    weights: Literal["final", "best"] = "final",
    published: Path | str | list[Path | str] | None = None,
    ignore: Sequence[str] = (),
    metric: str | None = None,
    lower_is_better: bool = False,
    labels: dict[str, str] | None = None,
    order: Sequence[str] = (),
    figsize: tuple[float, float] | None = None,
) -> Report:
    """Write `index.html`, `figures/` and `tables/` to `out`, in place of an earlier report's.

    Args:
        runs: Folders that are runs, or have runs anywhere under them.
        weights: Whether the statistics take each run's final evaluation, or its best.
        published: Files of curves to overlay or of scores to add to that table, or folders of such files.
        ignore: Settings, such as `env_steps` or `data.*`, whose differences do not make another method.
        metric: The column of `metrics.csv` to plot and rank, such as `eval/success`. By default it is the return, but
            success if all runs are on OGBench.
        lower_is_better: Whether that column is a cost.
        labels: New names for methods, experiments and tasks.
        order: Methods and tasks, in the order in which they are shown. The others follow.
        figsize: The width and height of each figure, in inches. By default, they follow from what it shows.
    """
    require(weights in ("final", "best"), f"weights is final or best, not {weights}.")
    out = user_path(out)
    require(
        figsize is None or all(1 <= side <= _MOST_INCHES for side in figsize),
        f"figsize is a width and a height of 1 to {_MOST_INCHES} inches, such as [6.5,3], not {figsize}.",
    )
    found, notes = read_runs(_paths(runs), metric or RETURN, lower_is_better)
    if metric is None and all(str(run.settings.get("env.id")).startswith("ogbench/") for run in found):
        with suppress(UserError):  # no run has been evaluated yet
            found, notes = read_runs(_paths(runs), "eval/success", lower_is_better)
    unnamed, on_groups = group_runs(found, ignore)
    groups = named_and_ordered(unnamed, labels or {}, order)
    comparisons, on_comparisons = compare(groups, weights)
    curves, theirs, on_published = _published(_paths(published), unnamed, groups)
    scores, on_scores = scores_table(groups, weights, theirs)
    notes += [*_cautions(found, groups, weights), *on_groups, *on_comparisons, *on_published, *on_scores]
    if published and any(str(run.settings.get("data.dataset")).endswith("-local") for run in found):
        notes.append("A -local dataset was generated here, and is not the data that the published figures come from.")
    tables = {
        "scores": scores,
        "results": tabulating.results_table(groups),
        "baselines": tabulating.baselines_table(groups),
        "aggregates": tabulating.aggregates_table(comparisons, weights),
        "improvement": tabulating.improvement_table(comparisons, weights),
        "runs": tabulating.runs_table(groups),
    }
    figures, files, on_figures = _draw(groups, comparisons, curves, figsize)
    notes = [*map(tabulating.one_line, notes + on_figures)]
    for name, table in tables.items():
        texts = {"md": table.markdown(with_caption=True), "tex": table.latex(), "csv": table.csv()}
        files |= {f"tables/{name}.{suffix}": text.encode() for suffix, text in texts.items()}
    methods, tasks = {group.method for group in groups}, {group.task for group in groups}
    summary = (
        f"{plural(len(found), 'run')} of {plural(len(methods), 'method')} on {plural(len(tasks), 'task')}. "
        f"The statistics are of the {weights} weights, and follow Agarwal et al., 2021."
    )
    files["index.html"] = page(summary, notes, tables, files).encode()
    _replace(out, files)
    return Report(tables, figures, notes)


def _paths(given: Any) -> list[Path]:
    return [user_path(path) for path in ([given] if isinstance(given, Path | str) else given or [])]


def _published(
    paths: list[Path], unnamed: list[Group], groups: list[Group]
) -> tuple[Curves, PublishedScores, list[str]]:
    """A file may use a task's title from before or after `labels`."""
    envs = {group.task: group.title for group in groups}
    titles = {group.title: envs[group.task] for group in [*groups, *unnamed]}
    return read_published(paths, titles, envs, groups[0].runs[0].metric)


def _cautions(runs: list[Run], groups: list[Group], weights: str) -> Iterator[str]:
    beaten = [
        f"{group.method} on {group.task}"
        for group in groups
        if any(group.final <= value for name, value in group.anchors.items() if name != "data")
    ]
    if beaten:
        yield f"No better than random or constant actions: {'; '.join(beaten)}."
    for status in ("unfinished", "not finite", "not evaluated"):
        if names := [run.name for run in runs if run.status == status]:
            yield f"{status.capitalize()}, and left out of the statistics: {', '.join(names)}."
    if weights == "best":
        yield "Each run's best evaluation was picked after the fact, so it overstates the method."
    if (fewest := min((len(group.counted) for group in groups if group.counted), default=_FEW_SEEDS)) < _FEW_SEEDS:
        yield (
            f"A method has only {plural(fewest, 'finished seed')} on a task. With so few, a bootstrap interval is too "
            "narrow, and one seed has none."
        )
    if not all(run.is_timed for run in runs):
        yield "Some runs have no times.csv, so their time is spread evenly over their updates."


def _draw(
    groups: list[Group], comparisons: list[Comparison], curves: Curves, size: tuple[float, float] | None
) -> tuple[dict[str, Any], dict[str, bytes], list[str]]:
    """Return the figures, their files, and notes on them."""
    import matplotlib

    from voltrl.report import figures as drawing

    looks = drawing.looks_for([*methods_of(groups), *sorted({name for task in curves.values() for name in task})])
    names = [*looks, *(group.title for group in groups), groups[0].runs[0].metric.name]
    fonts, notes = drawing.fonts_for("".join(names))
    kinds = {"iqm": drawing.interquartile_means, "profile": drawing.profiles, "improvement": drawing.improvements}
    with matplotlib.rc_context(drawing.STYLE | {"font.family": fonts}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # the note on fonts says which
        figures = {
            "curves_steps": drawing.learning_curves(groups, curves, looks, against_time=False),
            "curves_time": drawing.learning_curves(groups, curves, looks, against_time=True),
        }
        for index, comparison in enumerate(comparisons, 1):
            suffix = f"_{index}_{re.sub(r'[^A-Za-z0-9]+', '-', comparison.title)[:40]}" if comparisons[1:] else ""
            figures |= {f"{kind}{suffix}": draw(comparison, looks) for kind, draw in kinds.items()}
        drawn, files = {name: figure for name, figure in figures.items() if figure is not None}, {}
        for name, figure in drawn.items():
            if size is not None:
                drawing.resize(figure, size)
            for kind in ("png", "pdf"):
                figure.savefig(content := io.BytesIO(), format=kind)
                files[f"figures/{name}.{kind}"] = content.getvalue()
    return drawn, files, notes


def _replace(out: Path, files: dict[str, bytes]) -> None:
    """Only files that an earlier report wrote, and that nobody has edited since, are replaced or removed."""
    earlier = _earlier_files(out)
    foreign = [name for name in (_MANIFEST, *files) if (out / name).exists() and name not in earlier]
    require(
        not foreign,
        f"{out} has {', '.join(foreign[:3])}, which no report wrote or which somebody has edited. Move that away, or "
        "give another out=.",
    )
    for name in earlier - {_MANIFEST}:  # first, so that the manifest is true wherever a kill falls
        (out / name).unlink()
    digests = {name: hashlib.sha256(content).hexdigest() for name, content in sorted(files.items())}
    manifest = json.dumps({"voltrl_report": {"format": FORMAT_VERSION, "files": digests}}, indent=2)
    for name, content in {_MANIFEST: manifest.encode(), **files}.items():
        write_file(out / name, content)


def _earlier_files(out: Path) -> set[str]:
    with suppress(OSError, ValueError, KeyError, TypeError):
        return {_MANIFEST} | {
            name
            for name, digest in files_of_report(json.loads((out / _MANIFEST).read_bytes())["voltrl_report"]).items()
            if re.fullmatch(r"index\.html|(figures|tables)/\w[\w.-]*", name) and (out / name).is_file()
            if digest in (None, hashlib.sha256((out / name).read_bytes()).hexdigest())
        }
    return set()
