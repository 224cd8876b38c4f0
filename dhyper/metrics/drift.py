"""Taking baselines and slow drift out of held-out rows.

A run's baseline and drift reach across any gap. A fit on one part of the run learns them as if they were shared,
and finds them again in the part that is held out.
"""

from typing import NamedTuple

import dask.array as da
import numpy as np
import xarray as xr

from dhyper.align.crossfit import Split
from dhyper.core.arrays import Array, double, namespace
from dhyper.metrics.scores import residuals

_LEAST_DEGREE = 2
_SECONDS_PER_DEGREE = 60  # which takes out about what a high-pass filter of two minutes does
_LEAST_ROWS_PER_DEGREE = 8
_USUAL_T_R = 2.0  # where it is unknown


class Stretch(NamedTuple):
    """The held-out rows of one run."""

    rows: np.ndarray  # among the held-out rows
    places: np.ndarray  # in the run
    degree: int  # of the polynomial to take out; 0 is the mean

    def polynomials(self, present: np.ndarray) -> np.ndarray:
        """Orthonormal (held-out row, degree + 1) columns, which are zero outside the stretch's present rows."""
        own, basis = present[self.rows], np.zeros((present.size, 0))
        if own.any():
            places = self.places[own] - self.places[own].mean()
            scaled = places / max(np.abs(places).max(), 1)
            columns = np.linalg.qr(np.polynomial.legendre.legvander(scaled, self.degree))[0]
            basis = np.zeros((present.size, columns.shape[1]))
            basis[self.rows[own]] = columns
        return basis


def held_out_stretches(split: Split, *, whole_runs: bool = False) -> list[Stretch]:
    """The held-out part of each run that the fit has rows of. With `whole_runs`, also the others, of degree 0."""
    run, place, t_r = (split.test[name].values for name in ("run", "run_row", "t_r"))
    stretches = []
    for number in np.unique(run):
        rows = np.flatnonzero(run == number)
        if number in split.train["run"].values:
            seconds = rows.size * (t_r[rows[0]] if t_r[rows[0]] > 0 else _USUAL_T_R)
            degree = min(_LEAST_DEGREE + seconds // _SECONDS_PER_DEGREE, rows.size // _LEAST_ROWS_PER_DEGREE)
            stretches.append(Stretch(rows, place[rows], int(degree)))
        elif whole_runs:
            stretches.append(Stretch(rows, place[rows], 0))
    return stretches


def drift_basis(stretches: list[Stretch], present: np.ndarray) -> np.ndarray:
    return np.hstack([each.polynomials(present) for each in stretches])


def without_drift(data: xr.DataArray, stretches: list[Stretch]) -> xr.DataArray:
    """(subject, time, feature) data less each stretch's polynomial, in each subject and feature. Lazy if they are."""
    if not stretches:
        return data
    data = data.transpose("subject", "time", ...)
    present = data["has_time"].transpose("subject", "time").values
    if not isinstance(data.data, da.Array):
        return data.copy(deep=False, data=_residuals(data.data, present[..., None], stretches))
    values, rows = data.data.rechunk({0: 1, 1: -1}), da.from_array(present[..., None], chunks=(1, -1, -1))
    meta = double(values._meta)
    cleaned = da.map_blocks(_residuals, values, rows, stretches=stretches, chunks=values.chunks, meta=meta)
    return data.copy(deep=False, data=cleaned)


def _residuals(block: Array, present: np.ndarray, stretches: list[Stretch]) -> Array:
    cleaned = [
        residuals(block[n, ...], drift_basis(stretches, rows)) for n, rows in enumerate(present[..., 0])
    ]
    return namespace(block).stack(cleaned)
