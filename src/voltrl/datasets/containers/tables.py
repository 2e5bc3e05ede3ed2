"""This module opens a CSV or Parquet file as its columns. The file is read whole."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from voltrl.datasets.containers.parquet import as_numbers, import_pyarrow, open_parquet
from voltrl.errors import UserError, require
from voltrl.system.memory import require_memory

SUFFIXES = (".csv", ".tsv", ".parquet")


class Table:
    """Columns by their names in lower case. Each is converted only when asked for, so the others may hold anything."""

    def __init__(self, path: Path) -> None:
        require_memory(2 * path.stat().st_size, f"{path} is a table, which is read whole. It", "Split it into files.")
        if path.suffix.lower() == ".parquet":
            with open_parquet(path) as file:
                table = file.read()
        else:
            table = _read_csv(path)
        names = [name.strip().lower() for name in table.column_names]
        twice = {name for name in names if name and names.count(name) > 1}
        require(not twice, f"{path} has more than one column {', '.join(twice)}. Rename them.")
        require(len(table), f"{path} holds no steps. Give a dataset with at least one episode.")
        self._path, self._columns = path, dict(zip(names, table.columns, strict=True))
        self.names = list(filter(None, names))

    def is_text(self, name: str) -> bool:
        return "string" in str(self._columns[name].type)

    def texts(self, name: str) -> np.ndarray:
        return np.array([str(cell or "") for cell in self._columns[name].to_pylist()], str)

    def numbers(self, name: str) -> np.ndarray:
        """Return `[rows]`, or `[rows, ...]` for a column of lists."""
        column, where = self._columns[name].combine_chunks(), f"{self._path}: {name}"
        if self.is_text(name) or column.null_count:
            cells = column.to_pylist()
            row = next((row for row, cell in enumerate(cells) if not _is_number(cell)), 0)
            found = "nothing" if cells[row] in (None, "") else repr(cells[row])[:60]
            raise UserError(f"{where} has {found} in row {row}, counted from 0. Each cell must hold one plain number.")
        return as_numbers(column, np.shape(column[0].as_py()) if len(column) else (), where)


def _is_number(cell: Any) -> bool:
    if isinstance(cell, str):
        return re.fullmatch(r"[-+]?\d*[.,]?\d+(e[-+]?\d+)?|true|false", cell, re.IGNORECASE) is not None
    return cell is not None


def _read_csv(path: Path) -> Any:
    """The header's separator is the file's. Spreadsheets that separate by semicolons write decimal commas."""
    pyarrow = import_pyarrow(path)
    with path.open("rb") as file:
        header, rows = file.readline(1 << 20), file.read(1 << 20)
    separator = max(",;\t", key=lambda mark: header.count(mark.encode()))
    decimal = "," if separator == ";" and re.search(rb"\d,\d", rows) else "."
    parsing = pyarrow.csv.ParseOptions(delimiter=separator, newlines_in_values=True)
    parsing.invalid_row_handler = lambda row: "error" if row.text.strip() else "skip"
    converting = pyarrow.csv.ConvertOptions(decimal_point=decimal, strings_can_be_null=True)
    converting.true_values += [f" {word}" for word in converting.true_values]  # a space may follow the separator
    converting.false_values += [f" {word}" for word in converting.false_values]
    try:
        table = pyarrow.csv.read_csv(path, parse_options=parsing, convert_options=converting)
        is_blank = np.all([column.is_null().to_numpy() for column in table.columns], 0)
    except (pyarrow.ArrowException, UnicodeError) as error:
        cause = "".join(filter(str.isprintable, str(error)))[:200]
        raise UserError(
            f"{path} cannot be read ({cause}).\nSave it as UTF-8 CSV, with its names in the first line."
        ) from None
    return table.filter(~is_blank)
