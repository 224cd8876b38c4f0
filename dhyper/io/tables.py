"""Reading small tables as people save them, and keeping them as text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeAlias

import numpy as np
import pandas as pd

from dhyper.errors import InputError, listing
from dhyper.io.formats.base import FilePath

MISSING = "n/a"
_NO_NUMBER = ("", MISSING, "nan", "na", "#n/a")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e-\d+|e\+?0*\d{1,2})?", re.IGNORECASE)

TableSource: TypeAlias = FilePath | pd.DataFrame


class Table(NamedTuple):
    """Cells as text, in rows as long as the header."""

    name: str
    header: list[str]
    rows: list[list[str]]
    places: list[str]  # of the rows, for messages
    decimal_comma: bool = False

    def find(self, *names: str) -> int | None:
        """The first of these columns that the table has, whatever its case."""
        header = [column.lower().replace(" ", "_") for column in self.header]
        for name in names:
            if header.count(name) > 1:
                raise InputError(f"{self.name} has two columns called {name!r}. Remove or rename one.")
            if name in header:
                return header.index(name)
        return None

    def require(self, *names: str) -> int:
        if (column := self.find(*names)) is None:
            raise InputError(
                f"{self.name} has no column {names[0]!r}. Its first row must name the columns, "
                f"and holds {listing(self.header)}."
            )
        return column

    def texts(self, column: int) -> list[str]:
        """A column's cells. If all are numbers, they are spelled as a data frame's: 0.5 for 0,5 and 1 for 1.0."""
        cells = [row[column] for row in self.rows]
        plain = [cell.replace(",", ".") if self.decimal_comma else cell for cell in cells]
        if not all(cell.lower() in _NO_NUMBER or _NUMBER.fullmatch(cell) for cell in plain):
            return cells
        return [cell.removesuffix(".0") or cell for cell in plain]

    def numbers(self, column: int) -> np.ndarray:
        """A column as finite numbers, and NaN where a cell is empty or n/a."""
        values = np.full(len(self.rows), np.nan)
        for index, row in enumerate(self.rows):
            cell = row[column].replace("\N{MINUS SIGN}", "-")
            if cell.lower() in _NO_NUMBER:
                continue
            if not _NUMBER.fullmatch(cell) or ("," in cell and not self.decimal_comma):
                raise InputError(
                    f"{self.name} has {cell!r} in column {self.header[column]!r}, {self.places[index]}. "
                    "Write a plain number such as 1234.5, or n/a."
                )
            values[index] = float(cell.replace(",", "."))
        return values


def read_lines(path: str) -> tuple[dict[int, list[str]], str]:
    """The cells of each line that is not blank, by line number, and what separates them."""
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path} is not UTF-8 text. Save it as TSV or CSV in UTF-8.")
    first = next((line for line in text.splitlines() if line.strip()), "")
    separator = next((mark for mark in "\t;," if mark in first), " ")
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=True)
    lines: dict[int, list[str]] = {}
    try:
        for row in reader:
            width = len(next(iter(lines.values()), row))
            if any("\n" in cell and cell.count(separator) >= width - 1 for cell in row):
                raise csv.Error("it joins whole rows into one cell")
            if any(cells := [cell.replace("\N{NO-BREAK SPACE}", " ").strip() for cell in row]):
                lines[reader.line_num] = cells
    except csv.Error as error:
        raise InputError(
            f"{path} has a stray quote by line {reader.line_num} ({error}). Remove it."
        ) from None
    if not lines:
        raise InputError(f"{path} is empty, and a table is needed.")
    return lines, separator


def read_table(source: str | pd.DataFrame, what: str) -> Table:
    """A table from a file or a data frame. Where a file starts with a number, its columns are numbered."""
    if isinstance(source, pd.DataFrame):
        rows = [[as_text(cell) for cell in row] for row in source.itertuples(index=False)]
        return Table(what, list(map(str, source.columns)), rows, [f"row {n}" for n in range(len(rows))])
    lines, separator = read_lines(source)
    first = next(iter(lines))
    header = lines[first]
    if _NUMBER.fullmatch(next(filter(None, header))) or header[0].lower() in _NO_NUMBER[1:]:
        header = _numbered(source, list(lines.values()), separator)
    else:
        del lines[first]
        header[0] = header[0].removeprefix("#").strip()  # NumPy writes a header as a comment
        if not header[0] and separator == " " and len(header) > 1:
            del header[0]
    # A column without a name is a spreadsheet's margin, or the row numbers of pandas or R.
    if not (named := [column for column, name in enumerate(header) if name]):
        raise InputError(f"{source} names no column in line {first}. Remove that line.")
    for number, cells in lines.items():
        if any(cells[named[-1] + 1 :]):
            raise InputError(
                f"{source} has more cells in line {number} than in line {first}, which names the columns. "
                "Remove any title, and quote cells that hold the separator."
            )
    rows = [[cells[column] if column < len(cells) else "" for column in named] for cells in lines.values()]
    places = [f"line {number}" for number in lines]
    return Table(source, [header[column] for column in named], rows, places, separator == ";")


def _numbered(source: str, rows: list[list[str]], separator: str) -> list[str]:
    """The header of a table that has none. A column that is empty throughout gets no name."""
    split = separator == "," and all(
        re.fullmatch(r"-?\d+(,\d+(e-\d+)?)?", ",".join(row), re.I) for row in rows
    )
    if split and any(len(row[-1]) > 1 for row in rows):
        raise InputError(
            f"{source} is either two columns, or one with decimal commas. Add a header, or use decimal points."
        )
    filled = {column for row in rows for column, cell in enumerate(row) if cell}
    return [str(column) if column in filled else "" for column in range(len(rows[0]))]


def to_text(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """Tab-separated text with a header, as BIDS writes it."""
    text = io.StringIO()
    table = csv.writer(text, delimiter="\t", lineterminator="\n")
    table.writerow(header)
    table.writerows([as_text(cell) or MISSING for cell in row] for row in rows)
    return text.getvalue()


def as_text(value: object) -> str:
    """A value as text, so that 1 and 1.0 are the same. What is missing is empty."""
    if pd.isna(value):
        return ""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    return value.decode() if isinstance(value, bytes) else str(value)
