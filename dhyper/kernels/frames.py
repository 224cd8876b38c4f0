"""Finding the frames of a run that cannot be measurements, from a sample of its voxels.

One such frame outweighs all the others. Where subjects share it, even noise correlates near 1.
"""

import numpy as np

SAMPLED_VOXELS = 256
LEAST_SAMPLED = 16  # that vary; with fewer, the sample has missed the data

GOOD, BLANK, PARTLY_BLANK, FAR_OFF, NOT_STEADY = range(5)
FAULTS = {
    BLANK: "blank (one value in every voxel)",
    PARTLY_BLANK: "partly blank (0 in voxels that are otherwise bright)",
    FAR_OFF: "far outside the range of the other frames in most voxels",
    NOT_STEADY: "brighter than the rest, as before the steady state",
}

_FAR = 5  # times the usual departure, which makes 8 deviations of Gaussian noise
_FAR_OFF = 10  # for whole frames; the worst in public film data reach 4
_LEAST_VOXELS = 8  # to judge a frame by what its voxels have in common
_LEADING_FRAMES = 10  # within which the signal has settled


def evenly(n_voxels: int) -> np.ndarray:
    """The columns to sample. Rows are hashed over these too, so they can never change."""
    return np.unique(np.linspace(0, n_voxels - 1, SAMPLED_VOXELS).astype(int))


def frame_faults(sample: np.ndarray) -> np.ndarray:
    """For each row of one run's (time, voxel) sample, GOOD or a key of FAULTS. A row of NaN is GOOD."""
    faults = np.zeros(len(sample), np.int8)
    rows = np.flatnonzero(~np.isnan(sample).all(axis=1))
    x = sample[rows].astype(float)
    x = x[:, np.isfinite(x).all(axis=0)]
    x = x[:, (x != x[:1]).any(axis=0)]
    if x.size:
        blank = _blank(x)
        faults[rows[blank]] = BLANK
        faults[rows[~blank]] = _outlying(x[~blank])
    return faults


def _usual(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each column's median, and the departure from it that nine frames in ten stay within."""
    centre = np.median(x, axis=0)
    return centre, np.quantile(np.abs(x - centre), 0.9, axis=0, method="higher")


def _blank(x: np.ndarray) -> np.ndarray:
    n_rows, n_voxels = x.shape
    flat = (x == (x[:, :1] if n_voxels > 1 else 0)).all(axis=1)
    others = x[~flat]
    if not flat.any() or not others.size:
        return np.zeros(n_rows, bool)
    if n_voxels < _LEAST_VOXELS:  # a few values can be equal by chance, but not far from all the others
        centre, usual = _usual(others)
        return flat & (np.abs(x - centre) > _FAR * usual).all(axis=1) & (usual > 0).all()
    # In counts or sparse data, a value can be so common that it fills a row by chance.
    ordered = np.sort(others, axis=None)
    share = (np.searchsorted(ordered, x[:, 0], "right") - np.searchsorted(ordered, x[:, 0])) / others.size
    return flat & (n_rows * share**n_voxels < 1e-3)


def _outlying(x: np.ndarray) -> np.ndarray:
    """The faults among frames that are not blank. Whatever a tenth of the frames do counts as usual."""
    faults = np.zeros(len(x), np.int8)
    centre, usual = _usual(x)
    x, centre, usual = x[:, usual > 0], centre[usual > 0], usual[usual > 0]
    if x.shape[1] >= _LEAST_VOXELS:
        faults[(np.abs(x - centre) > _FAR_OFF * usual).mean(axis=1) > 0.5] = FAR_OFF
    settled, spread = _usual(x[_LEADING_FRAMES:]) if len(x) >= 2 * _LEADING_FRAMES else (centre, usual)
    if (bright := settled > _FAR * spread).any():  # raw values, whose baseline is far above their noise
        if bright.sum() >= _LEAST_VOXELS and len(x) >= 2 * _LEADING_FRAMES:
            faults[: _n_unsteady(x[:, bright])] = NOT_STEADY
        faults[(x[:, bright] == 0).mean(axis=1) >= 0.05] = PARTLY_BLANK
    return faults


def _n_unsteady(x: np.ndarray) -> int:
    """How many frames at the start stand out by their mean. Before the steady state, that is by several %."""
    level = x.mean(axis=1)
    settled, usual = _usual(level[_LEADING_FRAMES:])
    if level[0] < 1.01 * settled:
        return 0
    return int(np.argmin(level[: _LEADING_FRAMES + 1] - settled > _FAR * usual))
