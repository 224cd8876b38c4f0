"""Knowing a stretch of a time series again, whatever its scale and offset.

A fingerprint is a hash of WINDOW consecutive values of one column, after they are brought to the range 0 to 1
and rounded. Another measurement of the same signal has other noise, and so has other fingerprints.
"""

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


def shared_stretches(subjects: list[np.ndarray]) -> list[tuple[int, int]]:
    """The pairs of subjects that have a stretch of data in common, from their fingerprints."""
    own = [np.unique(each[each != NONE]) for each in subjects]
    hashes, owner = np.concatenate(own), np.repeat(np.arange(len(own)), list(map(len, own)))
    order = np.argsort(hashes, kind="stable")
    twice = np.flatnonzero(np.diff(hashes[order]) == 0)
    pairs, counts = np.unique([owner[order[twice]], owner[order[twice + 1]]], axis=1, return_counts=True)
    least = np.maximum(np.bincount(owner, minlength=len(own))[pairs].min(axis=0) / 50, WINDOW)
    return [(int(first), int(second)) for first, second in pairs.T[counts >= least]]
