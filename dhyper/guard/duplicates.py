"""Refusing one person's data under two ids, which would match itself."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dhyper.engine.cohort import Cohort
from dhyper.errors import LeakError
from dhyper.guard.fingerprints import fingerprints, shared_stretches
from dhyper.guard.identity import frame_ids
from dhyper.store.schema import NO_SCAN

_COMPARED = 16  # subjects


def check_distinct_scans(cohort: Cohort) -> None:
    """Refuse two subjects who have the same frame of the same scan. No data is read."""
    scan, frame = (cohort.coords[name].values for name in ("scan_id", "frame"))
    known, owners = cohort.has_time & (scan != NO_SCAN), np.nonzero(cohort.has_time & (scan != NO_SCAN))[0]
    _, first, place = np.unique(frame_ids(scan, frame)[known], return_index=True, return_inverse=True)
    other = np.flatnonzero(owners[first][place] != owners)[:1]
    refuse_duplicates(cohort.subjects, [(owners[first[place[row]]], owners[row]) for row in other])


def check_distinct_series(subjects: Sequence[str], series: Sequence[np.ndarray]) -> None:
    """Refuse two subjects whose (time, feature) values are the same, unless everyone's are, as without noise."""
    if pairs := shared_stretches(list(map(fingerprints, series))):
        first = pd.DataFrame(np.transpose([each[:, 0] for each in series[:_COMPARED]]))
        if not np.median(np.nan_to_num(first.corr().to_numpy()[np.triu_indices(first.shape[1], 1)])) > 0.99:
            refuse_duplicates(subjects, pairs)


def refuse_duplicates(subjects: Sequence[str], pairs: Sequence[tuple[int, int]]) -> None:
    if pairs:
        first, second = (subjects[index] for index in pairs[0])
        raise LeakError(
            f"Subjects {first!r} and {second!r} have the same data, in some rows or all, apart from scale and "
            "offset. One person under two ids would match themselves. Keep one of them, or repair the input."
        )
