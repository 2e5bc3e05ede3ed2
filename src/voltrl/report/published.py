"""Other authors' curves and scores, matched to the tasks of a report."""

import gzip
import json
import re
import zlib
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import cache
from pathlib import Path

import numpy as np

from voltrl.errors import UserError, require
from voltrl.report.runs import Metric
from voltrl.report.tables import Score
from voltrl.system.metrics_file import Sheet, read_sheet

Curves = dict[str, dict[str, list[tuple[np.ndarray, np.ndarray]]]]
"""By a task's title and then by method, each seed's steps and values."""
PublishedScores = dict[str, dict[str, Score]]
"""By method, and then by a task's title."""

RAW = " (raw return)"

_SUFFIXES = (".csv", ".tsv", ".json.gz")
_STEP = ("step", "env_steps", "steps")
_TASK = ("dataset", "task")
_NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
_NO_FIGURE = ("", "-", "–", "—", "n/a", "na", "nan")


def read_published(
    paths: Sequence[Path], titles: Mapping[str, str], envs: Mapping[str, str], metric: Metric
) -> tuple[Curves, PublishedScores, list[str]]:
    """Return the curves, the scores and notes on them. A sheet with steps has curves, and any other has scores.

    Args:
        titles: Maps each name that a task may have to its title in the report.
        envs: Maps environments to titles. Only a curve may name the environment of a dataset.
    """
    points: dict[tuple[str, str, str], dict[float, float]] = defaultdict(dict)
    scores: PublishedScores = defaultdict(dict)
    tasks, notes = {**envs, **titles}, list[str]()
    for path in paths:
        require(path.exists(), f"There is no file {path}. Check published=.")
        before, on_path = _size(points) + _size(scores), []
        for sheet in _sheets(path, tasks):
            if sheet.column(*_STEP):
                on_path += _add_points(points, sheet, tasks, metric, is_alone=path.is_file())
            else:
                on_path += _add_scores(scores, sheet, titles)
        missing = f"{path} has nothing for {', '.join(dict.fromkeys(titles.values()))}."
        why = on_path[:3] or ["Name the task in a column, or in the file's name."]
        require(_size(points) + _size(scores) > before, "\n".join([missing, *why]))
        notes += on_path
    curves: Curves = defaultdict(lambda: defaultdict(list))
    for (title, method, _), seed in points.items():
        steps, values = np.array(sorted(seed.items())).T
        curves[title][f"{method} (published)"].append((steps, values))
    return curves, dict(scores), notes


def _size(nested: Mapping) -> int:
    return sum(map(len, nested.values()))


def _sheets(path: Path, tasks: Mapping[str, str]) -> Iterator[Sheet]:
    """A folder may hold other files too. One that cannot be read matters only if it is named after one of our tasks."""
    if path.is_file():
        yield _read(path)
    for file in sorted(path.rglob("*")):
        if file.is_file() and file.name.lower().endswith(_SUFFIXES):
            with nullcontext() if _title(file.stem, tasks) else suppress(UserError):
                yield _read(file)


def _read(path: Path) -> Sheet:
    """Each row gets a cell for each column. A cell with no figure is empty."""
    sheet = _dreamer_sheet(path) if path.name.endswith(".json.gz") else read_sheet(path, (*_STEP, *_TASK))
    for row in sheet.rows.values():
        for name in sheet.columns:
            cell = " ".join(row.get(name, "").split()).replace("−", "-")
            row[name] = "" if cell.lower() in _NO_FIGURE else cell
    return sheet


def _dreamer_sheet(path: Path) -> Sheet:
    """The files in `scores/` of danijar/dreamerv3 list runs, each with its steps as `xs` and its returns as `ys`."""
    columns = ["task", "method", "seed", "step", "return"]
    try:
        points = [
            (run["task"], run["method"], run["seed"], step, value)
            for run in json.loads(gzip.decompress(path.read_bytes()))
            for step, value in zip(run["xs"], run["ys"], strict=True)
            if value is not None and str(value) != "nan"
        ]
    except (ValueError, KeyError, TypeError, EOFError, zlib.error):
        raise UserError(f"{path} is not a list of runs, each with task, method, seed, xs and ys.") from None
    return Sheet(path, columns, {n: dict(zip(columns, map(str, row), strict=True)) for n, row in enumerate(points, 1)})


def _add_points(points: dict, sheet: Sheet, tasks: Mapping[str, str], metric: Metric, *, is_alone: bool) -> list[str]:
    """Without a column for them, the task is the file's name and the method is its folder's.

    If a file is given alone and the report has one task, the file's name may be the method instead.
    """
    step, task, method, seed = (sheet.column(*names) for names in (_STEP, _TASK, ["method"], ["seed"]))
    value = sheet.column(*metric.spellings)
    title, name = _title(sheet.path.stem, tasks), sheet.path.absolute().parent.name
    if title is None:
        only = {*tasks.values()}
        title, name = only.pop() if is_alone and len(only) == 1 else None, sheet.path.stem
    for number, row in sheet.rows.items():
        where = f"{sheet.path}, line {number}"
        require(not task or row[task], f"{where} names no task.")
        if (ours := _title(row[task], tasks) if task else title) is None:
            continue
        if step is None or value is None:
            return [f"{sheet.path} is not drawn, as it has no column {metric.name}. It has {', '.join(sheet.columns)}."]
        if row[value]:
            require(not method or row[method], f"{where} names no method.")
            curve = points[ours, row[method] if method else name, row[seed] if seed else ""]
            x, y = _number(row[step], where), _number(row[value], where)
            require(curve.setdefault(x, y) == y, f"{where} repeats step {row[step]}. Tell curves apart by seed.")
    return []


def _add_scores(scores: PublishedScores, sheet: Sheet, titles: Mapping[str, str]) -> list[str]:
    """A sheet has a column for each method, or else the columns `method`, `score` and perhaps `std`."""
    task, method, score = sheet.column(*_TASK), sheet.column("method"), sheet.column("score")
    for name in sheet.columns:
        sheet.column(name)  # refuses one that is there twice
    deviations = {name: sheet.column("std" if method else f"{name} std") for name in sheet.columns}
    columns = [score] if method and score else [name for name in sheet.columns if name != task]
    unknown = []
    for number, row in sheet.rows.items():
        name = row[str(task)].removesuffix(RAW)
        if (title := _title(name, titles)) is None:
            unknown.append(name or f"line {number}")
            continue
        for column in columns:
            if row[column] and column not in deviations.values():
                theirs = row[method] if method and score else column
                require(theirs, f"{sheet.path}, line {number} names no method.")
                require(title not in scores[theirs], f"{sheet.path} has {theirs} on {title} twice.")
                text = " ± ".join(filter(None, [row[column], row.get(deviations[column] or "")]))
                scores[theirs][title] = _score(text, f"{sheet.path}: {theirs} on {name}")
    unknown = [name for name in dict.fromkeys(unknown) if not name.lower().startswith("average")]
    if not unknown:
        return []
    return [f"No run is on {', '.join(unknown)}, so those rows of {sheet.path.name} are left out."]


def _number(text: str, where: str) -> float:
    require(re.fullmatch(_NUMBER, text), f"{where} has {text!r}. Write a number as 1500 or as 53.5.")
    return float(text)


def _score(text: str, where: str) -> Score:
    match = re.fullmatch(rf"({_NUMBER})(?:\s*(?:±|\+/?-)\s*({_NUMBER}))?", text)
    if match is None:
        raise UserError(f"{where} is {text!r}. Write a score as 53.5 or as 53.5 ± 1.8.")
    return Score(float(match[1]), float(match[2]) if match[2] else None)


def _title(name: str, titles: Mapping[str, str]) -> str | None:
    """Papers leave out the suite and the version, as in `hopper-medium`. A name with a version needs the right one."""
    if name in titles:
        return titles[name]
    stem, version = _parts(name)
    found = {titles[ours] for ours in titles if _parts(ours)[0] == stem and version in (None, _parts(ours)[1])}
    require(len(found) < 2, f"The published {name} could be {' or '.join(sorted(found))}. Write its whole name.")
    return next(iter(found), None)


@cache
def _parts(name: str) -> tuple[str, str | None]:
    """Return a task's name without its suite and its punctuation, and its version."""
    name = re.sub(r"(?<=task\d)-local$", "", name.lower())  # OGBench's task is the same, whoever generated its data
    version = re.search(r"-v\d+$", name)
    stem = re.sub(r"^(dmc|metaworld|mw|procgen|atari|ale|ogbench)[/_-]|ball.in.(?=cup)|singletask|-v\d+$", "", name)
    return re.sub(r"[\W_]", "", stem), version[0] if version else None
