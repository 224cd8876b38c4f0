"""The leak guard, for a table of samples."""

from typing import Any

import numpy as np
import xarray as xr
from dask import delayed

from dhyper.core.arrays import to_host
from dhyper.core.samples import read_columns
from dhyper.core.subjects import Subjects
from dhyper.core.tasks import compute
from dhyper.ensemble.regions import Samples
from dhyper.errors import LeakError
from dhyper.guard.fingerprints import NONE, WINDOW, covered, fingerprints
from dhyper.guard.identity import near_in_time, seen_ids, was_seen
from dhyper.guard.marks import Marks
from dhyper.guard.outputs import first_features, recall_marks
from dhyper.store.schema import POOLED_SCANS

_ROW_IDS = ("scan_id", "frame", "row_id")
_SAMPLED = 2 * WINDOW  # the features whose values identify a sample
_FIRST_COLUMNS = 256
_MOST_NEAR = 0.8  # of the samples


def earlier_marks(samples: Samples) -> Marks:
    """Over samples: what an earlier step has marked. A plain array has lost that, and is known by its values."""
    n, width = samples.values.shape
    if "fitted" in samples.coords:
        return Marks(*(np.broadcast_to(samples.coords.get(name, 0), n) == 1 for name in Marks._fields))
    x = _read(samples, np.ones(n, bool), np.arange(min(width, _FIRST_COLUMNS)))
    return Marks(*recall_marks([first_features(x)])[:, 0])


def seen_samples(samples: Samples, rows: np.ndarray, columns: np.ndarray) -> dict[str, Any]:
    """The arrays by which a model knows these rows again. `columns` are those of its features."""
    seen = {
        "fingerprints": ("fingerprint", np.setdiff1d(np.hstack(_fingerprints(samples, rows, columns)), NONE))
    }
    if origins := _origins(samples, rows):
        seen |= {name: ("seen", ids[0]) for name, (_, ids) in seen_ids(origins).items()}
    return seen


def own_marks(samples: Samples, rows: np.ndarray, columns: np.ndarray, state: xr.Dataset) -> Marks:
    """Over samples: those that a model has seen, and their neighbours. An absent feature's column is -1."""
    seen, near = np.zeros((2, len(rows)), bool)
    if "fingerprints" in state and (columns[:_SAMPLED] >= 0).all():
        # Most must match, since in data of a few levels single fingerprints recur by chance.
        down, across = (
            np.isin(each, state["fingerprints"]).mean(axis=1) > 0.5
            for each in _fingerprints(samples, rows, columns)
        )
        seen[rows] = covered(down) | across
    if "seen_scan_id" in state and (origins := _origins(samples, rows)):
        seen |= was_seen(origins, [state])[0]
        near = near_in_time(origins, [state], seen[None], 0)[0]
    return Marks(seen, near & ~seen)


def clean_rows(marks: Marks, rows: np.ndarray, who: str, advice: str) -> np.ndarray:
    """The rows, less those that are near a fitted one. Refuses fitted ones, and too many near ones."""
    if seen := (marks.fitted & rows).sum():
        raise LeakError(
            f"{who} was fitted on {seen:,} of these samples, or on their scans, and there even noise "
            f"scores well. {advice}"
        )
    if (near := marks.near_fitted[rows]).mean() > _MOST_NEAR:
        raise LeakError(
            f"{near.sum():,} of these {near.size:,} samples are close in time to a fitted one and share its "
            "noise, so even noise scores well. Hold out whole runs or long stretches, or pass allow_fitted=True."
        )
    return rows & ~marks.near_fitted


def _fingerprints(samples: Samples, rows: np.ndarray, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row: fingerprints down a few columns, which survive rescaling, and across, which survive shuffling."""
    x = _read(samples, rows, columns[:_SAMPLED])
    return fingerprints(x), fingerprints(x.T)[: max(x.shape[1] - WINDOW + 1, 1)].T


def _read(samples: Samples, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    [x] = read_columns(samples.values, rows, [columns])
    return compute([delayed(to_host)(x)], "Checking for leaks")[0]


def _origins(samples: Samples, rows: np.ndarray) -> Subjects | None:
    """Where the samples came from, if they say, as the rows of one subject."""
    if not set(_ROW_IDS) <= set(samples.coords):
        return None
    found: dict[str, Any] = {"t_r": np.nan, "frame_time": np.nan, **samples.coords, "has_time": rows}
    names = [name for name in (*_ROW_IDS, POOLED_SCANS, "frame_time", "has_time") if name in found]
    coords = {name: (("subject", "time"), np.broadcast_to(found[name], (1, len(rows)))) for name in names}
    t_r = {"t_r": ("time", np.broadcast_to(found["t_r"], len(rows)))}
    return Subjects(xr.Dataset(coords={**coords, **t_r}), [], None, numbered=False)
