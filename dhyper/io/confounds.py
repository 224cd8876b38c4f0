"""A run's confounds."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dhyper.errors import InputError, listing
from dhyper.io.scan import Scan
from dhyper.io.tables import Table, read_table, to_text

OLD_NAMES = {"x": "trans_x", "y": "trans_y", "z": "trans_z"}  # fMRIPrep's, before its version 1.2
EXPANSIONS = ("_power2", "_derivative1", "_derivative1_power2")  # which it writes since 1.4


class Columns(NamedTuple):
    """Some columns of a table of confounds."""

    path: str
    names: tuple[str, ...]
    as_nilearn: bool = False  # which fills a gap in the first row from the second


def read_confounds(source: Any, what: str, scan: Scan, start: int) -> tuple[np.ndarray, str]:
    """The confounds of every frame of the scan, as (frame, confound) numbers and as text."""
    if isinstance(source, Columns):
        table, header = read_table(source.path, what), list(source.names)
    else:
        table = read_table(source if isinstance(source, str) else pd.DataFrame(source), what)
        header = table.header
    if len(table.rows) != scan.n_frames or not header:
        raise wrong_length(table.name, f"{len(table.rows)} rows of {len(header)} confounds", scan)
    if isinstance(source, Columns):
        values = read_columns(table, header, start)
        if source.as_nilearn and len(values) > 1:
            values[0] = np.where(np.isnan(values[0]), values[1], values[0])
    else:
        values = _checked(table, header, [table.numbers(column) for column in range(len(header))], start)
    values = np.where(np.isnan(values), np.nanmean(values[start:], axis=0), values)
    return values, to_text(header, values.tolist())


def wrong_length(table: str, held: str, scan: Scan) -> InputError:
    return InputError(
        f"{table} has {held}, and {scan.source} has {scan.length}. "
        "Give a row for every frame, also for those that start skips."
    )


def read_columns(table: Table, names: Sequence[str], start: int = 0) -> np.ndarray:
    """These columns of an fMRIPrep table. Only the first row, and those before `start`, may hold NaN."""
    return _checked(table, names, [_column(table, name) for name in names], start)


def _checked(table: Table, names: Sequence[str], columns: list[np.ndarray], start: int) -> np.ndarray:
    values = np.column_stack(columns)
    gaps = np.isnan(values)
    needed = max(start, 1)  # a difference between frames has no value at the first
    if gaps.size and (gaps[needed:].any() or gaps.all(axis=0).any()):
        row, column = np.argwhere(gaps)[-1]
        raise InputError(
            f"{table.name} has no value in column {names[column]!r}, {table.places[row]}. "
            "Only the first frame may lack one: fill it in, or leave the column out."
        )
    return values


def _column(table: Table, name: str) -> np.ndarray:
    """The column of this name in fMRIPrep's present or earlier spelling, or else as it would compute it."""
    if name in table.header:
        return table.numbers(table.header.index(name))
    wanted, *header = (
        OLD_NAMES.get(each.lower(), each.lower()).replace("_", "") for each in (name, *table.header)
    )
    if wanted in header:
        return table.numbers(header.index(wanted))
    if name.endswith("_power2"):
        return _column(table, name.removesuffix("_power2")) ** 2
    if name.endswith("_derivative1"):
        return np.diff(_column(table, name.removesuffix("_derivative1")), prepend=np.nan)
    raise InputError(f"{table.name} has no column {name!r}. It has {listing(table.header, 30)}.")


def confound_basis(values: np.ndarray) -> np.ndarray:
    """An orthonormal basis of the centred confounds, whatever their scales and however they repeat."""
    centred = values - values.mean(axis=0)
    size = np.linalg.norm(centred, axis=0)
    varying = size > 1e-12 * np.linalg.norm(values, axis=0)
    basis, strength, _ = np.linalg.svd(centred[:, varying] / size[varying], full_matrices=False)
    return basis[:, strength > 1e-9]


def leaves_data(basis: np.ndarray) -> bool:
    return basis.shape[1] <= max(len(basis) - 3, 0)


def check_leaves_data(basis: np.ndarray, source: str) -> None:
    if not leaves_data(basis):
        raise InputError(
            f"{source} has {basis.shape[1]} confounds for {len(basis)} frames, which leaves no data. "
            "Choose fewer columns."
        )
