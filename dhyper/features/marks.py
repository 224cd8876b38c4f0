"""The leak guard's marks, for estimates that are made from whole runs."""

from dataclasses import replace

import numpy as np

from dhyper.engine.cohort import Cohort
from dhyper.engine.graph import Graph, call
from dhyper.engine.samples import pick, picked
from dhyper.guard.identity import carried
from dhyper.guard.outputs import first_features, recall_marks

_FIRST_COLUMNS = 256


def without_near_rows(cohort: Cohort) -> Cohort:
    """The cohort less the rows that share noise with an earlier fit's.

    Where those are most of a run, they stay, and are marked as fitted.
    """
    fitted, near = _marks(cohort) & cohort.has_time
    if not (fitted | near).any():
        return cohort
    has_time, run = cohort.has_time.copy(), cohort.coords["run"].values
    for index in np.flatnonzero(near.any(axis=1)):
        for number in np.unique(run[near[index]]):
            rows = cohort.has_time[index] & (run == number)
            if fitted[index, rows].any() or near[index, rows].mean() > 0.5:
                fitted[index, rows] |= near[index, rows]
            else:
                has_time[index, rows] = ~near[index, rows]
    coords = cohort.coords.assign_coords(fitted=(("subject", "time"), fitted))
    return replace(cohort, coords=coords).with_rows(has_time)


def _marks(cohort: Cohort) -> np.ndarray:
    """`fitted` and `near_fitted`. Plain arrays have lost them, and are known by their values."""
    if cohort.numbered or "fitted" in cohort.coords:
        return np.array([carried(cohort, name) for name in ("fitted", "near_fitted")])
    graph, rows, tasks = Graph(), np.ones(cohort.has_time.shape[1], bool), []
    for source in cohort.data:
        columns = np.arange(min(source.n_voxels, _FIRST_COLUMNS))
        tasks.append(graph.add(first_features, call(pick, picked(graph, source, columns), rows, columns)))
    return recall_marks(graph.compute(tasks, "Checking for leaks"))
