"""The tab-separated tables that commands write."""

import numpy as np
import pandas as pd

from dhyper.store.location import Location

_FORMULA_STARTS = tuple("=+-@'\uff1d\uff0b\uff0d\uff20")  # the last four are their full-width forms


def write_table(table: pd.DataFrame, file: Location, *, index: bool = True) -> None:
    """Write a table as TSV, in which all text stays text."""
    table = table.reset_index() if index else table
    rows = [table.columns, *table.itertuples(index=False, name=None)]
    file.write("".join("\t".join(map(_cell, row)) + "\n" for row in rows).encode(errors="backslashreplace"))


def _cell(value: object) -> str:
    if not isinstance(value, str):
        return (
            "n/a"
            if pd.isna(value)
            else f"{value:.6g}"
            if isinstance(value, float | np.floating)
            else str(value)
        )
    # A spreadsheet runs a cell that starts like a formula, unless an apostrophe marks it as text.
    if value.startswith(_FORMULA_STARTS) or value[:1].isspace() or not value[:1].isprintable():
        value = f"'{value}"
    # The csv module leaves a carriage return unquoted, where readers end the row.
    return value if value.isprintable() and '"' not in value else '"' + value.replace('"', '""') + '"'
