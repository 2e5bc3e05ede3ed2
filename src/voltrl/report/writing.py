"""Putting a report together."""

import io
import json
import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from voltrl.errors import require
from voltrl.paths import user_path
from voltrl.report import tables as tabulating
from voltrl.report.comparisons import Comparison, compare
from voltrl.report.groups import Group, group_runs
from voltrl.report.page import page
from voltrl.report.published import Curves, read_published
from voltrl.report.runs import Run, read_runs
from voltrl.report.tables import Table
from voltrl.system.files import write_file

FORMAT_VERSION = 1

_MANIFEST = "report.json"
_FEW_SEEDS = 5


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
) -> Report:
    """Write `index.html`, `figures/` and `tables/` to `out`, in place of an earlier report's.

    Args:
        runs: Folders that are runs, or have runs anywhere under them.
        weights: Whether the statistics take each run's final evaluation, or its best.
        published: CSV files of curves to overlay, or folders of them.
        ignore: Settings, such as `env_steps` or `data.*`, whose differences do not make another method.
    """
    require(weights in ("final", "best"), f"weights is final or best, not {weights}.")
    out = user_path(out)
    found, notes = read_runs(_paths(runs))
    groups, more = group_runs(found, ignore)
    comparisons, yet_more = compare(groups, weights)
    notes += [*_cautions(found, groups, weights), *more, *yet_more]
    curves = read_published(_paths(published), sorted({group.task for group in groups}))
    tables = {
        "results": tabulating.results_table(groups),
        "baselines": tabulating.baselines_table(groups),
        "aggregates": tabulating.aggregates_table(comparisons, weights),
        "improvement": tabulating.improvement_table(comparisons, weights),
        "runs": tabulating.runs_table(groups),
    }
    figures, files = _draw(groups, comparisons, curves)
    for name, table in tables.items():
        texts = {"md": f"{table.caption}\n\n{table.markdown()}", "tex": table.latex(), "csv": table.csv()}
        files |= {f"tables/{name}.{suffix}": text.encode() for suffix, text in texts.items()}
    summary = (
        f"{len(found)} runs of {len({g.method for g in groups})} methods on {len({g.task for g in groups})} tasks. "
    )
    summary += f"The statistics are of the {weights} weights, and follow Agarwal et al., 2021."
    files["index.html"] = page(re.sub(r"\b(1 \w+)s\b", r"\1", summary), notes, _sections(tables, files)).encode()
    _replace(out, files)
    return Report(tables, figures, notes)


def _paths(given: Any) -> list[Path]:
    return [user_path(path) for path in ([given] if isinstance(given, Path | str) else given or [])]


def _cautions(runs: list[Run], groups: list[Group], weights: str) -> list[str]:
    left_out = {
        status: [run.name for run in runs if run.status == status]
        for status in ("unfinished", "not finite", "not evaluated")
    }
    fewest = min((len(group.counted) for group in groups if group.counted), default=_FEW_SEEDS)
    beaten = [
        f"{group.method} on {group.task}"
        for group in groups
        if any(group.final <= value for name, value in group.anchors.items() if name != "data")
    ]
    cautions = {
        f"No better than random or constant actions: {'; '.join(beaten)}.": beaten,
        **{
            f"{why.capitalize()}, and left out of the statistics: {', '.join(names)}.": names
            for why, names in left_out.items()
        },
        "Each run's best evaluation was picked after the fact, so it overstates the method.": weights == "best",
        f"A method has only {fewest} finished seed{'s' * (fewest > 1)} on a task. With so few, a bootstrap interval is "
        "too narrow, and one seed has none.": fewest < _FEW_SEEDS,
        "Some runs have no times.csv, so their time is spread evenly over their updates.": not all(
            r.is_timed for r in runs
        ),
    }
    return [text for text, applies in cautions.items() if applies]


def _draw(
    groups: list[Group], comparisons: list[Comparison], curves: Curves
) -> tuple[dict[str, Any], dict[str, bytes]]:
    import matplotlib

    from voltrl.report import figures as drawing

    colors = drawing.colors_for(
        [*sorted({g.method for g in groups}), *sorted({n for task in curves.values() for n in task})]
    )
    kinds = {"iqm": drawing.interquartile_means, "profile": drawing.profiles, "improvement": drawing.improvements}
    with matplotlib.rc_context(drawing.STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figures = {
            "curves_steps": drawing.learning_curves(groups, curves, colors, against_time=False),
            "curves_time": drawing.learning_curves(groups, curves, colors, against_time=True),
        }
        for index, comparison in enumerate(comparisons, 1):
            suffix = f"_{index}_{re.sub(r'[^A-Za-z0-9]+', '-', comparison.title)[:40]}" * (len(comparisons) > 1)
            figures |= {f"{kind}{suffix}": draw(comparison, colors) for kind, draw in kinds.items()}
        drawn, files = {name: figure for name, figure in figures.items() if figure is not None}, {}
        for name, figure in drawn.items():
            for kind in ("png", "pdf"):
                figure.savefig(content := io.BytesIO(), format=kind)
                files[f"figures/{name}.{kind}"] = content.getvalue()
    return drawn, files


def _sections(tables: dict[str, Table], files: dict[str, bytes]) -> dict[str, list[str | Table | bytes]]:
    def images(kind: str) -> list[bytes]:
        return [content for name, content in files.items() if re.fullmatch(f"figures/{kind}.*png", name)]

    band = "The mean over seeds, with its 95% bootstrap interval. Evaluations are joined by lines, and not smoothed."
    sections: dict[str, list[str | Table | bytes]] = {
        "Results": [tables["results"], *[tables["baselines"]] * bool(tables["baselines"].rows)],
        "Learning curves": [band, *images("curves")],
        "Interquartile mean": [tables["aggregates"], *images("iqm")],
        "Performance profiles": ["The share of runs above each threshold, with its 95% interval.", *images("profile")],
        "Probability of improvement": [tables["improvement"], *images("improvement")],
        "Runs": [tables["runs"]],
    }
    return {title: parts for title, parts in sections.items() if len(parts) > 1 or title in ("Results", "Runs")}


def _replace(out: Path, files: dict[str, bytes]) -> None:
    """Only files that an earlier report lists as its own are written over or removed."""
    earlier: set[str] = set()
    with suppress(OSError, ValueError, KeyError, TypeError):
        listed = json.loads((out / _MANIFEST).read_text(encoding="utf-8"))["voltrl_report"]["files"]
        earlier = {
            _MANIFEST,
            *(name for name in listed if re.fullmatch(r"index\.html|(figures|tables)/\w[\w.-]*", name)),
        }
    foreign = [name for name in (_MANIFEST, *files) if (out / name).exists() and name not in earlier]
    require(not foreign, f"{out} has {', '.join(foreign[:3])}, which no report wrote. Give another out=.")
    for name in earlier - {_MANIFEST, *files}:
        (out / name).unlink(missing_ok=True)
    manifest = json.dumps({"voltrl_report": {"format": FORMAT_VERSION, "files": sorted(files)}}, indent=2)
    for name, content in {_MANIFEST: manifest.encode(), **files}.items():
        write_file(out / name, content)
