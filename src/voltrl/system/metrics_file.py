"""This file reads `metrics.csv` and other tables, as a program wrote them or as a spreadsheet saved them again."""

import csv
import re
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

from voltrl.errors import UserError, require

_COUNTS = ("step", "env_steps")


class UnreadableTableError(UserError):
    pass


class Sheet(NamedTuple):
    """Each row is kept under its line's number. It has the cells that its line has, and those may be empty."""

    path: Path
    columns: list[str]
    rows: dict[int, dict[str, str]]
    delimiter: str = ","

    def column(self, *names: str) -> str | None:
        """Return the first of these columns that the sheet has, as the sheet spells it."""
        for name in names:
            if found := [column for column in self.columns if _plain(column) == _plain(name)]:
                require(len(found) == 1, f"{self.path} has a column twice: {', '.join(found)}.")
                return found[0]
        return None


def read_sheet(path: Path, keys: Collection[str]) -> Sheet:
    """Read a CSV file from the first line that has one of the `keys` as a column. A title may be above that."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            lines = file.readlines()
        start, delimiter = _find_header(path, lines, keys)
        reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
        (_, header), *body = [(start + reader.line_num, [cell.strip() for cell in line]) for line in reader]
    except UnicodeDecodeError:
        raise UnreadableTableError(f"{path} is not in UTF-8. Save it with that encoding.") from None
    except (csv.Error, OSError) as error:
        raise UnreadableTableError(f"Cannot read {path}: {error}") from None
    columns, rows = [name for name in header if name], {}
    for number, line in body:
        if any(line[len(header) :]):
            raise UnreadableTableError(f"{path}, line {number} has more cells than there are columns.")
        if any(line) and line != header:
            rows[number] = {name: cell for name, cell in zip(header, line, strict=False) if name}
    return Sheet(path, columns, rows, delimiter)


def _find_header(path: Path, lines: list[str], keys: Collection[str]) -> tuple[int, str]:
    for index, line in enumerate(lines):
        for delimiter in ",;\t":
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if names == ["step"] or (len(names) > 1 and not set(map(_plain, names)).isdisjoint(keys)):
                return index, delimiter
    raise UnreadableTableError(f"{path} has no line of column names, of which one must be {' or '.join(keys)}.")


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.strip().lower())


def read_metrics(path: Path) -> list[dict[str, str]]:
    """The rows without their empty cells, and without a last line that a kill cut off. Numbers have decimal points."""
    if not (content := path.read_bytes() if path.exists() else b"").strip():
        return []
    sheet, rows = read_sheet(path, ["step"]), []
    if "step" not in sheet.columns:
        raise UnreadableTableError(f"{path} has no column step. It has {', '.join(sheet.columns)}.")
    has_decimal_commas = sheet.delimiter != "," and any("," in "".join(row.values()) for row in sheet.rows.values())
    unended = None if content.endswith(b"\n") else max(sheet.rows, default=None)
    for number, row in sheet.rows.items():
        try:
            if number != unended or len(row) == len(sheet.columns):
                cells = {"step": ""} | {name: cell for name, cell in row.items() if cell}
                rows.append({name: _number(name, cell, has_decimal_commas) for name, cell in cells.items()})
        except ValueError as error:
            if number != unended:
                raise UnreadableTableError(f"{path}, line {number}: {error}, which is not a plain number.") from None
    return rows


def _number(name: str, cell: str, has_decimal_commas: bool) -> str:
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
    raise ValueError(f"{name} is {cell!r}")
