"""Reading a `metrics.csv`, as voltrl wrote it or as a spreadsheet saved it again."""

import csv
import io
import re
from contextlib import suppress
from pathlib import Path

from voltrl.errors import UserError

_COUNTS = ("step", "env_steps")


class UnreadableMetricsError(UserError):
    pass


def read_metrics(path: Path) -> list[dict[str, str]]:
    """The rows without their empty cells, and without a last line that a kill cut off. Numbers have decimal points."""
    try:
        text = path.read_text(encoding="utf-8-sig") if path.exists() else ""
    except UnicodeDecodeError:
        raise UnreadableMetricsError(f"{path} is not in UTF-8. Save it with that encoding.") from None
    if not text.strip():
        return []
    if not (header := re.search(r'^(?:.*([,;\t]))? *"?step"? *(?:([,;\t])|$)', text, re.MULTILINE)):
        raise UnreadableMetricsError(f"{path} has no line of column names, of which one must be step.")
    delimiter, skipped = header[1] or header[2] or ",", text.count("\n", 0, header.start())
    try:
        names, *lines = csv.reader(io.StringIO(text[header.start() :]), delimiter=delimiter, skipinitialspace=True)
    except csv.Error as error:
        raise UnreadableMetricsError(f"{path} is not a table: {error}.") from None
    has_decimal_commas = delimiter != "," and any("," in cell for line in lines for cell in line)
    unended = [] if text.endswith("\n") or not lines else lines.pop()  # a kill cut it off, or the file just ends so
    rows = [_row(names, line, has_decimal_commas, f"{path}, line {n}") for n, line in enumerate(lines, skipped + 2)]
    if len(unended) == len(names):
        with suppress(UnreadableMetricsError):
            rows.append(_row(names, unended, has_decimal_commas, ""))
    return [row for row in rows if row]


def _row(names: list[str], line: list[str], has_decimal_commas: bool, where: str) -> dict[str, str]:
    cells = {name.strip(): cell.strip() for name, cell in zip(names, line, strict=False) if cell.strip()}
    if any(cell.strip() for cell in line[len(names) :]) or (cells and "step" not in cells):
        raise UnreadableMetricsError(f"{where} has no step, or more cells than there are columns.")
    return {name: _plain(name, cell, has_decimal_commas, where) for name, cell in cells.items()}


def _plain(name: str, cell: str, has_decimal_commas: bool, where: str) -> str:
    """A separator of thousands is refused: 1,000 and 1.000 can each be read in two ways."""
    number = cell.replace(",", ".") if has_decimal_commas else cell
    is_grouped = (has_decimal_commas and "." in cell) or (name in _COUNTS and re.fullmatch(r"\d+\.\d{3}", number))
    try:
        value = float(number)
        if not is_grouped and (name not in _COUNTS or value.is_integer()):
            return str(int(value)) if name in _COUNTS else number
    except ValueError:
        if "/" not in name and name not in (*_COUNTS, "wall_seconds"):  # a column of the user's remarks
            return cell
    raise UnreadableMetricsError(f"{where}: {name} is {cell!r}, which is not a plain number.")
