"""Published learning curves, from CSV files such as those in nicklashansen/tdmpc2's `results/`."""

import csv
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from voltrl.errors import UserError, require

Curves = dict[str, dict[str, list[tuple[np.ndarray, np.ndarray]]]]
"""By task and then by method, each seed's steps and returns."""

_COLUMNS = {"step": ("step", "env_steps", "steps"), "return": ("return", "reward", "return_mean")}


def read_published(paths: Sequence[Path], tasks: Sequence[str]) -> Curves:
    """A row has `step` and `return` or `reward`, and may have `seed`, `task` and `method`. A folder gives its files.

    Without those columns, the task is the file's name, or the report's only task, and the method is its folder's name.
    """
    curves: Curves = defaultdict(lambda: defaultdict(list))
    for path in paths:
        require(path.exists(), f"There is no file {path}. Check published=.")
        points: dict[tuple[str, str, str], list[tuple[float, float]]] = defaultdict(list)
        for file in sorted(path.rglob("*.csv")) if path.is_dir() else [path]:
            named = _task_named(file.stem, tasks)
            unnamed = tasks[0] if named is None and len(tasks) == 1 and not path.is_dir() else None
            for row, point in _rows(file):
                if task := _task_named(row["task"], tasks) if row.get("task") else named or unnamed:
                    method = row.get("method") or (file.absolute().parent.name if named else file.stem)
                    points[task, method, row.get("seed", "")].append(point)
        require(
            points, f"{path} has no curve for {', '.join(tasks)}. Name the task in a column, or in the file's name."
        )
        for (task, method, _), seed in points.items():
            steps, returns = np.array(sorted(seed)).T
            curves[task][f"{method} (published)"].append((steps, returns))
    return curves


def _rows(file: Path) -> list[tuple[dict[str, str], tuple[float, float]]]:
    try:
        with file.open(encoding="utf-8-sig", newline="") as lines:
            reader = csv.DictReader(lines, skipinitialspace=True)
            found = [next((n for n in names if n in (reader.fieldnames or ())), None) for names in _COLUMNS.values()]
            require(all(found), f"{file} needs the columns step and return. It has {reader.fieldnames}.")
            return [(row, (float(row[found[0]]), float(row[found[1]]))) for row in reader]
    except (ValueError, TypeError, csv.Error) as error:
        raise UserError(f"{file} is not a CSV file with a number for each step and return: {error}") from None


def _task_named(name: str, tasks: Sequence[str]) -> str | None:
    def plain(text: str) -> str:
        text = re.sub(r"^(dmc|metaworld|mw|procgen)[/_-]|-v\d+$", "", text.lower())
        return re.sub(r"[\W_]", "", text.replace("ball_in_", ""))

    return name if name in tasks else next((task for task in tasks if plain(task) == plain(name)), None)
