"""A sheet is a file of published figures, read as rows of text. Scores and curves both come through here."""

import csv
import gzip
import json
import re
import zlib
from dataclasses import dataclass
from pathlib import Path

from voltrl.errors import UserError, require

SUFFIXES = (".csv", ".tsv", ".json.gz")
STEP = ("step", "env_steps", "steps")
TASK = ("dataset", "task")
NUMBER = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"

_NO_FIGURE = ("", "-", "–", "—", "n/a", "na", "nan")


@dataclass(frozen=True)
class Sheet:
    """Each row has a cell for each column, and is kept under its line's number. A cell with no figure is empty."""

    path: Path
    columns: list[str]
    rows: dict[int, dict[str, str]]

    def column(self, *names: str) -> str | None:
        """Return the first of these columns that the sheet has, as the sheet spells it."""
        spellings = {_plain(column): column for column in self.columns}
        return next((spellings[name] for name in map(_plain, names) if name in spellings), None)


def read_sheet(path: Path) -> Sheet:
    try:
        if path.name.endswith(".json.gz"):
            return _dreamer_sheet(path)
        return _csv_sheet(path, path.read_text(encoding="utf-8-sig").splitlines(keepends=True))
    except UnicodeDecodeError:
        raise UserError(f"{path} is not a CSV file in UTF-8. Save it with that encoding.") from None
    except (csv.Error, OSError) as error:
        raise UserError(f"Cannot read {path}: {error}") from None


def _csv_sheet(path: Path, lines: list[str]) -> Sheet:
    start, delimiter = _header(path, lines)
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    header, rows = [" ".join(cell.split()) for cell in next(reader)], {}
    columns = [name for name in header if name]
    require(len(set(map(_plain, columns))) == len(columns), f"{path} has a column twice: {', '.join(columns)}.")
    for line in reader:
        cells, number = [" ".join(cell.split()).replace("−", "-") for cell in line], start + reader.line_num
        require(not any(cells[len(header) :]), f"{path}, line {number} has more cells than there are columns.")
        if any(cells) and cells != header:
            row = {name: cell for name, cell in zip(header, cells, strict=False) if cell.lower() not in _NO_FIGURE}
            rows[number] = {name: row.get(name, "") for name in columns}
    return Sheet(path, columns, rows)


def _header(path: Path, lines: list[str]) -> tuple[int, str]:
    """Return the index and the delimiter of the first line that names the steps or the tasks. A title may be above."""
    for index, line in enumerate(lines):
        for delimiter in ",;\t":
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if len(names) > 1 and {*map(_plain, names)} & {*STEP, *TASK}:
                return index, delimiter
    raise UserError(f"{path} needs a line of column names, with step for curves, or dataset or task for scores.")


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


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())
