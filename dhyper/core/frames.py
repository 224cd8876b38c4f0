"""Finding the frames of a run that cannot be measurements, from a sample of its voxels.

One such frame outweighs all the others. Where subjects share it, even noise correlates near 1.
"""

import numpy as np

SAMPLED_VOXELS = 256
LEAST_SAMPLED = 16  # that vary; with fewer, the sample has missed the data

GOOD, BLANK, PARTLY_BLANK, FAR_OFF, NOT_STEADY = range(5)
KEEP_FRAMES = "ingest with check_frames=False (--no-check-frames)"
FAULTS = {
    BLANK: "blank (one value in every voxel)",
    PARTLY_BLANK: "partly blank (0 in voxels that are otherwise bright)",
    FAR_OFF: "far outside the range of the other frames in many voxels",
    NOT_STEADY: "brighter than the rest, as before the steady state",
}

_FAR = 5  # times the usual departure, which makes 8 deviations of Gaussian noise
_FAR_OFF = 10  # for whole frames; the worst in public film data reach 4
_LEAST_VOXELS = 8  # to judge a frame by what its voxels have in common
_LEAST_VALUES = 8  # in a voxel, to tell its noise from a few exact levels
_LEAST_INTACT = 0.4  # the share of a voxel's frames that is needed to tell what is usual for it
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
    """Each column's median, and the departure from it that nine frames in ten stay within. NaN is left out."""
    centre = (_ranked(x, 0.5) - _ranked(-x, 0.5)) / 2
    return centre, _ranked(np.abs(x - centre), 0.9)


def _ranked(x: np.ndarray, share: float) -> np.ndarray:
    """As `np.nanquantile(x, share, axis=0, method="higher")`, which loops over the columns."""
    rank = np.ceil(share * (np.count_nonzero(~np.isnan(x), axis=0) - 1)).astype(int)
    return np.take_along_axis(np.sort(x, axis=0), np.asarray(rank)[None], axis=0)[0]


def _distinct(x: np.ndarray) -> np.ndarray:
    """Each row once, so that padding cannot pass for what is usual, however much of it there is."""
    return x[list({row.tobytes(): number for number, row in enumerate(x)}.values())]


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
    flat &= n_rows * share**n_voxels < 1e-3
    return flat & np.isin(x[:, 0], [value for value in np.unique(x[flat, 0]) if not _is_rest(value, others)])


def _is_rest(value: float, others: np.ndarray) -> bool:
    """Whether frames of this one value are the baseline of a simulation without noise."""
    if value != 0 and ((others.min(axis=0) <= value) & (value <= others.max(axis=0))).mean() > 0.5:
        return True
    if _FAR * len(_distinct(others)) <= len(others):  # a few patterns that recur exactly
        return True
    distance = np.linalg.norm(others - value, axis=1)
    return bool(distance.min() < 0.02 * np.median(distance))  # responses fade into it


def _outlying(x: np.ndarray) -> np.ndarray:
    """The faults among frames that are not blank."""
    faults = np.zeros(len(x), np.int8)
    if x.shape[1] >= _LEAST_VOXELS:
        faults[_far_off(x) | _dropped(x)] = FAR_OFF
    nonzero = np.where(x == 0, np.nan, x)
    is_long = len(x) >= 2 * _LEADING_FRAMES
    settled, spread = _usual(nonzero[_LEADING_FRAMES:] if is_long else nonzero)
    # Raw values have a baseline far above their noise.
    bright = (settled > _FAR * spread) & (spread > 0) & ((x != 0).mean(axis=0) >= _LEAST_INTACT)
    if bright.any():
        partly_blank = ((x[:, bright] == 0).mean(axis=1) >= 0.05) & x.any(axis=1)
        whole = np.flatnonzero(~partly_blank)
        if bright.sum() >= _LEAST_VOXELS and len(whole) >= 2 * _LEADING_FRAMES:
            faults[whole[: _n_unsteady(x[whole][:, bright])]] = NOT_STEADY
        faults[partly_blank] = PARTLY_BLANK
    return faults


def _far_off(x: np.ndarray) -> np.ndarray:
    """The frames that jump far from the rest. Whatever a tenth of the distinct frames do counts as usual."""
    centre, usual = _usual(_distinct(x))
    if np.count_nonzero(usual) < _LEAST_VOXELS:
        return np.zeros(len(x), bool)
    x = x[:, usual > 0]
    centre = centre[usual > 0]
    usual = usual[usual > 0]
    departure = (x - centre) / usual
    size = np.abs(departure)
    far = ((size > _FAR_OFF).mean(axis=1) > 0.5) | _many(size > 2 * _FAR_OFF, 0.1)
    step = np.linalg.norm(np.diff(departure, axis=0, prepend=0), axis=1)
    bright = centre > _FAR * usual
    frames = np.flatnonzero(far)
    # A response rises and falls over several frames, and may pass its baseline on the way to an undershoot.
    for event in np.split(frames, np.flatnonzero(np.diff(frames) > 3) + 1) if frames.size else []:
        peak = np.linalg.norm(departure[event], axis=1).max()
        darkens = bright.any() and (np.median(x[event][:, bright] / centre[bright], axis=1) < 0.8).any()
        far[event] = darkens or step[event[0] : event[-1] + 2].max() > 0.9 * peak
    return far


def _dropped(x: np.ndarray) -> np.ndarray:
    """The frames where many voxels lie at one value far below all their others, as 0 does once standardized."""
    lowest = x == x.min(axis=0)
    others = np.where(lowest, np.nan, x)
    centre, usual = _usual(others)
    second = _ranked(others, 0)
    noisy = np.count_nonzero(np.diff(np.sort(x, axis=0), axis=0), axis=0) >= _LEAST_VALUES
    apart = second - x.min(axis=0) > np.maximum(_FAR_OFF * usual, _FAR * (centre - second))
    return _many(lowest & apart & noisy & ((~lowest).mean(axis=0) >= _LEAST_INTACT), 0.05)


def _many(found: np.ndarray, share: float) -> np.ndarray:
    """The rows in which this share of the voxels is found, and more than the odd one."""
    return np.asarray(found.sum(axis=1) >= max(share * found.shape[1], _LEAST_VOXELS / 2))


def _n_unsteady(x: np.ndarray) -> int:
    """How many frames at the start stand out by their mean. Before the steady state, that is by several %."""
    level = x.mean(axis=1)
    settled, usual = _usual(level[_LEADING_FRAMES:])
    if level[0] < 1.01 * settled:
        return 0
    excess = level[: _LEADING_FRAMES + 1] - settled
    n = int(np.argmin(excess > _FAR * usual))
    return n if (0.8 * excess[:n] <= excess[0]).all() else 0  # a level that still rises is a response
