"""Knowing a stretch of a time series again, whatever its scale and offset.

A fingerprint is a hash of WINDOW consecutive values of one column, after they are brought to the range 0 to 1
and rounded. Another measurement of the same signal has other noise, and so has other fingerprints.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

WINDOW = 8
NONE = 0  # of a window that is incomplete, or too plain to tell anything

# Into how many levels the range is cut. Neither is whole, so that whole numbers avoid the edges. Stored models
# hold fingerprints, so COARSE and the multiplier cannot change.
COARSE = 1000.618  # allows for the round-off of float32 values on a large baseline
FINE = 60000.618  # for centred values, which may have had nearly all their noise averaged out
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def fingerprints(series: np.ndarray, n_levels: float = COARSE) -> np.ndarray:
    """(time, column) positive int64: the fingerprint of the window that starts at each row, or NONE."""
    result = np.full(series.shape, NONE, np.int64)
    n = len(series) - WINDOW + 1
    if n < 1:
        return result
    shifted = np.array([series[lag : lag + n] for lag in range(WINDOW)], float)
    with np.errstate(invalid="ignore", divide="ignore"):
        low = shifted.min(axis=0)
        levels = np.nan_to_num((shifted - low) * (n_levels / (shifted.max(axis=0) - low)) + 0.5, posinf=0)
    levels = levels.astype(np.int32)
    # Frozen frames, counts, regular waves and straight lines look alike in all data.
    distinct = 1 + np.count_nonzero(np.diff(np.sort(levels, axis=0), axis=0), axis=0)
    telling = (distinct >= WINDOW - 1) & (np.abs(np.diff(levels, 2, axis=0)).max(axis=0) > 50)
    hashes = np.zeros(telling.shape, np.uint64)
    for level in levels:
        hashes = (hashes + level.astype(np.uint64)) * _MULTIPLIER
    result[:n] = np.where(telling, hashes >> np.uint64(1), NONE)
    return result


def covered(starts: np.ndarray) -> np.ndarray:
    """The rows that lie in any of the windows which start where `starts` is True. Time is the first axis."""
    rows = starts.copy()
    for lag in range(1, WINDOW):
        rows[lag:] |= starts[:-lag]
    return rows


def shared_stretches(subjects: Sequence[np.ndarray], names: Sequence[np.ndarray]) -> list[tuple[int, int]]:
    """The pairs of subjects that have a stretch of data in common, in half of their columns or more.

    `subjects` are their fingerprints, and `names` a number for each column, such as its voxel id.
    """
    by_name: dict[int, dict[int, np.ndarray]] = defaultdict(dict)
    for index, (own, own_names) in enumerate(zip(subjects, names, strict=True)):
        for column, name in zip(own.T, own_names.tolist(), strict=False):
            if column.any():
                by_name[name][index] = np.unique(column[column != NONE])
    shared = Counter(pair for columns in by_name.values() for pair in _shared_in_column(columns))
    n_columns = Counter(index for columns in by_name.values() for index in columns)
    return sorted(pair for pair, n in shared.items() if 2 * n >= min(n_columns[each] for each in pair))


def _shared_in_column(columns: dict[int, np.ndarray]) -> list[tuple[int, int]]:
    """A few fingerprints may be the same by chance, so it takes a window's worth, and one in fifty."""
    hashes = np.concatenate(list(columns.values()))
    owner = np.repeat(list(columns), [own.size for own in columns.values()])
    order = np.argsort(hashes, kind="stable")
    twice = np.flatnonzero(np.diff(hashes[order]) == 0)
    pairs = Counter(zip(owner[order[twice]].tolist(), owner[order[twice + 1]].tolist(), strict=True))
    return [
        pair for pair, n in pairs.items() if n >= max(WINDOW, min(columns[each].size for each in pair) / 50)
    ]
