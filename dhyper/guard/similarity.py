"""Finding rows that share their noise with a fitted row: its neighbours in time, or itself filtered anew.

Any two frames may correlate highly through a few strong patterns, such as the global signal or the response to
a film. With those patterns damped, what is left is mostly noise, and that correlates only within one scan.
"""

from collections.abc import Sequence

import numpy as np

N_AXES = 64
LONGEST_GAP = 30  # frames. What lasts longer is drift, which no gap removes

_NEGLIGIBLE = 0.05  # an autocorrelation
_SIGN_LOSS = (2 / np.pi) ** 0.5  # the correlation of a Gaussian with its sign
_DEVIATIONS = 7  # by which a similarity must stand out from the others
_LEAST_ALONE, _LEAST_TOGETHER = 0.8, 0.3  # the similarity that counts in one subject, and in their mean
_LEAST_ROWS_ALONE = 50  # with fewer fitted rows, the damping cannot tell a repeated response from noise
_MARGIN = 2.6  # enough for a second viewing whose response has more dimensions than there are rows
_PEAK_ROWS = 10
_TILE_ROWS = 512


def standardized(x: np.ndarray, run: np.ndarray) -> np.ndarray:
    """Each column z-scored within each run. Rows and columns of NaN, and constant columns, become 0."""
    result, present = np.zeros(x.shape, np.float32), ~np.isnan(x).all(axis=1)
    for number in np.unique(run[present]):
        rows = present & (run == number)
        centred = x[rows]
        centred -= centred.mean(axis=0)
        centred[:, np.isnan(centred[0])] = 0
        deviation = np.sqrt(np.einsum("tv,tv->v", centred, centred) / len(centred))
        result[rows] = centred / np.where(deviation > 0, deviation, 1)
    return result


def autocorrelation_gap(z: np.ndarray, run: np.ndarray, frame: np.ndarray) -> int:
    """For how many frames the autocorrelation of standardized rows lasts. Absent rows are 0."""
    power = np.einsum("tv,tv->t", z, z)
    for lag in range(1, LONGEST_GAP + 1):
        paired = (
            (run[lag:] == run[:-lag]) & (frame[lag:] - frame[:-lag] == lag) & (power[lag:] * power[:-lag] > 0)
        )
        if not paired.any():
            return lag - 1
        products = np.einsum("tv,tv->t", z[lag:], z[:-lag])[paired].sum()
        chance = 3 / np.sqrt(paired.sum() * z.shape[1])
        if products < max(_NEGLIGIBLE, chance) * (power[lag:] + power[:-lag])[paired].sum() / 2:
            return lag - 1
    return LONGEST_GAP


def damping_axes(z: np.ndarray) -> np.ndarray:
    """(voxel, N_AXES) A, such that z - z A A' has the strong principal components cut down to one size."""
    variances, vectors = np.linalg.eigh(z.T @ z)
    variances, vectors = np.maximum(variances[::-1], 1e-12), vectors[:, ::-1]
    rank = int(np.count_nonzero(variances > 1e-4 * variances.mean()))
    n = min(N_AXES, rank // 2)
    level = max(variances[n], 1e-3 * variances.mean())
    axes = np.zeros((z.shape[1], N_AXES), np.float32)
    axes[:, :n] = vectors[:, :n] * np.sqrt(1 - np.sqrt(np.minimum(level / variances[:n], 1)))
    return axes


def damped(z: np.ndarray, axes: np.ndarray) -> np.ndarray:
    return z - (z @ axes) @ axes.T


def resembling(new: Sequence[np.ndarray], signs: Sequence[np.ndarray]) -> np.ndarray:
    """(subject, time): which new rows resemble a fitted row more than a second viewing would.

    For each subject, `new` is its damped (time, voxel) rows, and `signs` those of its fitted rows as -1 and 1.
    Absent rows are 0. A weak resemblance counts if it is between the same two rows in all subjects.
    """
    new, signs = [_unit(each) for each in new], [_unit(each) / np.float32(_SIGN_LOSS) for each in signs]
    alone, together = _thresholds(new, signs)
    found = np.zeros((len(new), len(new[0])), bool)
    for start in range(0, found.shape[1], _TILE_ROWS):
        rows, total = slice(start, start + _TILE_ROWS), np.float32(0)
        for index, (own, fitted) in enumerate(zip(new, signs, strict=True)):
            similarity = own[rows] @ fitted.T
            found[index, rows] = similarity.max(axis=1) > alone[index]
            total = total + similarity
        found[:, rows] |= np.max(total, axis=1) > together * len(new)
    return found


def _unit(rows: np.ndarray) -> np.ndarray:
    lengths = np.sqrt(np.einsum("tv,tv->t", rows, rows))[:, None]
    return rows / np.where(lengths > 0, lengths, 1)


def _thresholds(new: list[np.ndarray], signs: list[np.ndarray]) -> tuple[np.ndarray, float]:
    """The similarity that neither chance nor a shared signal explains: for each subject, and for their mean."""
    rows, columns = (_most_present(each) for each in (new, signs))
    usual = np.array([own[rows] @ fitted[columns].T for own, fitted in zip(new, signs, strict=True)])
    # Each row's best match and its neighbours are what is to be judged, so they set no threshold.
    best = columns[usual.mean(axis=0).argmax(axis=1)]
    usual[:, np.abs(columns - best[:, None]) <= min(_PEAK_ROWS, np.ptp(columns) // 6)] = 0
    own, pooled = np.array([_deviation(each) for each in usual]), _deviation(usual.mean(axis=0))
    # A signal that survives the damping makes all similarities agree between subjects, and not only the peaks.
    # If it has the share s of the variance, that agreement is of the order of s squared.
    n, agreement = len(usual), 0.0
    if n > 1 and own.any():
        agreement = max((n * pooled**2 / np.mean(own**2) - 1) / (n - 1), 0)
    repeat = _MARGIN * np.sqrt(agreement)
    enough = np.array([each.any(axis=1).sum() >= _LEAST_ROWS_ALONE for each in signs])
    alone = np.where(enough, np.maximum(_DEVIATIONS * own, max(_LEAST_ALONE, repeat)), np.inf)
    return alone, max(_DEVIATIONS * pooled, _LEAST_TOGETHER, repeat) if n > 1 else np.inf


def _most_present(subjects: list[np.ndarray]) -> np.ndarray:
    """Up to 200 evenly spaced rows that most subjects have."""
    counts = np.sum([each.any(axis=1) for each in subjects], axis=0)
    rows = np.flatnonzero(counts >= counts.max() / 2)
    return rows[:: -(-rows.size // 200)]


def _deviation(values: np.ndarray) -> float:
    """The standard deviation round 0, by the median, which a few peaks do not move. Zeros are absent rows."""
    return 1.4826 * float(np.median(np.abs(values[values != 0]))) if values.any() else 0.0
