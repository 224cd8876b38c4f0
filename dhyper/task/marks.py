"""The leak guard's marks, for estimates that are made from whole runs."""

from dataclasses import replace

import numpy as np
from dask import delayed

from dhyper.core.samples import pick, picked
from dhyper.core.subjects import Subjects
from dhyper.core.tasks import compute
from dhyper.guard.identity import carried
from dhyper.guard.outputs import first_features, recall_marks

_FIRST_COLUMNS = 256


def without_near_rows(subjects: Subjects) -> Subjects:
    """The subjects less the rows that share noise with an earlier fit's.

    Where those are most of a run, they stay, and are marked as fitted.
    """
    fitted, near = _marks(subjects) & subjects.has_time
    if not (fitted | near).any():
        return subjects
    has_time, run = subjects.has_time.copy(), subjects.coords["run"].values
    for index in np.flatnonzero(near.any(axis=1)):
        for number in np.unique(run[near[index]]):
            rows = subjects.has_time[index] & (run == number)
            if fitted[index, rows].any() or near[index, rows].mean() > 0.5:
                fitted[index, rows] |= near[index, rows]
            else:
                has_time[index, rows] = ~near[index, rows]
    coords = subjects.coords.assign_coords(fitted=(("subject", "time"), fitted))
    return replace(subjects, coords=coords).with_rows(has_time)


def _marks(subjects: Subjects) -> np.ndarray:
    """`fitted` and `near_fitted`. Plain arrays have lost them, and are known by their values."""
    if subjects.numbered or "fitted" in subjects.coords:
        return np.array([carried(subjects, name) for name in ("fitted", "near_fitted")])
    rows, tasks = np.ones(subjects.has_time.shape[1], bool), []
    for source in subjects.data:
        columns = np.arange(min(source.n_voxels, _FIRST_COLUMNS))
        tasks.append(delayed(first_features)(delayed(pick)(picked(source, columns), rows, columns)))
    return recall_marks(compute(tasks, "Checking for leaks"))
