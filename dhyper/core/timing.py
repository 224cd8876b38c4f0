"""What a subject's summary shows of time: its autocorrelation, a shift against the others, steps in the baseline."""

from typing import NamedTuple

import numpy as np

from dhyper.core.arrays import double, spread, to_host
from dhyper.core.linalg import left_singular, norm
from dhyper.core.summary import FACTOR_NOISE, GRAM_NOISE, Gram, Spectrum, Summary, beside
from dhyper.errors import InputError

_TRENDS = 10
_LEAST_ROWS = 64
_LONGEST_LAG = 100
_NEAR_LAG = 10
_FORGOTTEN = 0.5  # what `memory` must fall below


def memory(summary: Summary, longest: int) -> np.ndarray:
    """For each lag from 1 to `longest`, the mean product of two rows that far apart, over its deviation.

    It is the autocorrelation, in units of what differs from one pair of rows to the next. The more voxels,
    the less differs, and the smaller the autocorrelation that a fit can exploit.
    """
    band, times = summary.band(longest + 1)[:, 1:], np.flatnonzero(summary.rows)
    later = np.arange(times.size)[:, None] + np.arange(1, longest + 1)
    apart = times[np.minimum(later, times.size - 1)] - times[:, None]  # absent rows count as time
    pairs = (later < times.size) & (apart <= longest)
    n, total, squares = (np.bincount(apart[pairs] - 1, band[pairs] ** p, longest) for p in range(3))
    mean = total / np.maximum(n, 1)
    # Centring lowers every product by the variance of the mean row, which the first, positive lags add to.
    excess = (
        mean + (summary.energy / times.size + 2 * mean[np.cumprod(mean > 0, dtype=bool)].sum()) / times.size
    )
    deviation = np.sqrt(np.maximum(squares / np.maximum(n, 1) - mean**2, 0))
    return np.divide(excess, deviation, out=np.zeros(longest), where=(n > 2) & (deviation > 0))


def gap(memories: np.ndarray) -> int:
    """How many rows must part held-out rows from fitted ones, from the subjects' (subject, lag) `memory`."""
    usual = memories.mean(axis=0)
    if usual[0] < _FORGOTTEN:  # as with betas
        return 0
    # A filter makes the autocorrelation swing through zero, so the last lag that matters is not the first zero.
    return int(np.flatnonzero(np.abs(usual) >= _FORGOTTEN)[-1]) + 1


def is_circular(summary: Summary) -> bool:
    """Whether the last row resembles the first as neighbours do, which a Fourier filter brings about."""
    first = np.eye(int(summary.rows.sum()), 1)
    ends = to_host(summary.times(beside(first, summary)))[-1, 0]
    return bool(ends > 0.5 * summary.band(2)[:-1, 1].mean())


def trends(summary: Summary) -> np.ndarray:
    """Roughly, the subject's first principal time courses. They need no alignment to be compared."""
    n = int(summary.rows.sum())
    basis = np.random.default_rng(0).standard_normal((n, 2 * _TRENDS))
    for _ in range(3):
        basis = left_singular(to_host(summary.times(beside(basis, summary))), precision=1e-10)[1]
    return spread(basis[:, :_TRENDS], summary.rows, 0)


def signature(subjects: list[np.ndarray]) -> np.ndarray:
    """What some subjects' trends have in common, as (time, trend)."""
    values, vectors = left_singular(np.hstack(subjects), most=_TRENDS)
    return vectors * values**0.5


class Peak(NamedTuple):
    """The shift in time at which a subject's trends match the others' best."""

    lag: float  # in rows, interpolated; positive if the subject comes later
    height: float  # of the match there, in deviations of the match at wrong shifts
    unshifted: float  # the match with no shift, in the same units
    margin: float  # a height that noise does not reach at any shift


def peaks(own: np.ndarray, others: np.ndarray) -> tuple[Peak, Peak] | None:
    """The peak of the trends, and that of their steps from row to row; None if the rows are too few.

    Slow signals match almost as well a row or two apart. Their steps do not, but are noisier.
    """
    if (own.any(axis=1) & others.any(axis=1)).sum() < _LEAST_ROWS:
        return None
    return _peak(_centred(own), _centred(others)), _peak(_steps(own), _steps(others))


def _centred(series: np.ndarray) -> np.ndarray:
    """Absent rows are zero, and stay so."""
    present = (series != 0).any(axis=1)[:, None]
    return (series - series.sum(axis=0) / present.sum()) * present


def _steps(series: np.ndarray) -> np.ndarray:
    """An orthonormal basis of the differences between neighbouring rows that are both present."""
    present = (series != 0).any(axis=1)[:, None]
    return left_singular(np.diff(series, axis=0) * (present[1:] & present[:-1]))[1]


def _peak(own: np.ndarray, others: np.ndarray) -> Peak:
    n, n_pairs = len(own), max(own.shape[1] * others.shape[1], 1)
    spectra = np.fft.rfft(own, axis=0)[:, :, None] * np.fft.rfft(others, axis=0).conj()[:, None, :]
    match = (np.fft.irfft(spectra, n, axis=0) ** 2).sum(axis=(1, 2))
    usual = np.median(match)
    match -= usual
    # The deviation over lags, nearly all of which are wrong; at least that of white noise.
    match /= max(1.4826 * np.median(np.abs(match)), usual * (2 / n_pairs) ** 0.5) or 1
    reach = min(n // 4, _LONGEST_LAG)
    best = int(match[np.arange(-reach, reach + 1)].argmax()) - reach
    before, height, after = match[[best - 1, best, best + 1]]
    bend = 2 * height - before - after
    vertex = np.clip((after - before) / (2 * bend), -0.49, 0.49) if bend > 0 else 0
    return Peak(best + vertex, height, match[0], 8 + 40 / n_pairs)  # few trends give a long tail


def lags(subjects: list[tuple[Peak, Peak] | None]) -> list[int]:
    """By how many rows each subject trails the others; 0 unless the evidence is plain.

    Blood flow answers up to a second sooner in one person than in another. So a lag of one row counts only if
    it costs much of the match, or if the other subjects keep much closer time.
    """
    found = np.array([pair or [Peak(0, 0, 0, np.inf)] * 2 for pair in subjects])  # (subject, kind, field)
    lag, height, unshifted, margin = (found[..., field] for field in range(len(Peak._fields)))
    rows, near = np.rint(lag).astype(int), np.abs(lag) < _NEAR_LAG
    likely = near & (height > margin / 2)
    # Where most subjects have a peak near no shift there is a shared signal, and a lower peak is believed.
    shared = (likely.sum(axis=0) >= 4) & (likely.mean(axis=0) > 0.5)
    real = (height > margin) | (shared & (likely | (height > 0.7 * margin)))
    in_time = likely & (np.abs(lag) < 1.5)
    own, n_others = np.where(in_time, lag, 0), in_time.sum(axis=0) - in_time
    mean, square = ((x.sum(axis=0) - x) / np.maximum(n_others, 1) for x in (own, own**2))
    spread = np.sqrt(np.maximum(square - mean**2, 0))
    least = np.select([n_others >= 4, n_others >= 2], [0.7, 1.5], np.inf)
    outlier = np.abs(lag) > np.maximum(least, 6 * spread)
    loss = height - unshifted
    costly = np.where(
        np.abs(rows) > 1, loss > np.maximum(1, 0.1 * height), loss > np.maximum(4, 0.4 * height)
    )
    late = real & (outlier | costly)
    # The steps place a peak more exactly, so they decide wherever noise has not drowned them.
    by_steps = real[:, 1] & (height[:, 1] > np.minimum(margin[:, 1], height[:, 0] / 2))
    return np.where(by_steps, rows[:, 1] * late[:, 1], rows[:, 0] * late[:, 0]).tolist()


class Baselines(NamedTuple):
    """Whether a subject's runs differ in their means. Everyone's runs start together, so a fit would align that."""

    dwarfing: bool  # most of the variance lies between runs, or between sudden steps where runs are not known
    between_runs: bool  # far more lies between the known runs than chance puts there


def baselines(summary: Summary, run: np.ndarray, *, timed: bool) -> Baselines:
    """Only if rows are `timed` does a sudden step start a run."""
    stepped, known = _runs(summary, run, timed=timed), _runs(summary, run, timed=False)
    chance = (known.shape[1] - 1) / len(known)
    return Baselines(_share(summary, stepped) > 0.5, _share(summary, known) > max(3 * chance, 0.005))


def _share(summary: Summary, members: np.ndarray) -> float:
    if members.shape[1] < 2:
        return 0.0
    return float((members * to_host(summary.times(beside(members, summary)))).sum() / summary.energy)


def without_baselines(summary: Summary, run: np.ndarray, stepped: bool) -> Spectrum:
    """The summary of the data less each run's mean. Its energy stays, so that a ridge gives the same eps."""
    spectrum, members = summary.spectrum(), beside(_runs(summary, run, timed=stepped), summary)
    factor = double(spectrum.basis) * spectrum.values**0.5
    values, basis = left_singular(factor - members @ (members.T @ factor))
    noise = GRAM_NOISE if isinstance(summary, Gram) else FACTOR_NOISE
    rank = int((to_host(values) > noise * norm(spectrum.values)).sum())
    if rank == 0:
        raise InputError(
            "A subject's data hold nothing but the baselines of runs, to within round-off. Standardize each run, "
            "as from_arrays(..., run=...) does."
        )
    return spectrum._replace(basis=basis, values=values).truncated(rank)


def _runs(summary: Summary, run: np.ndarray, *, timed: bool) -> np.ndarray:
    """(row, run) unit vectors, for the runs of ten rows or more."""
    band = summary.band(2)
    steps = band[:-1, 0] + band[1:, 0] - 2 * band[:-1, 1]
    starts = (np.diff(run[summary.rows]) != 0) | (timed & (steps > 5 * np.median(steps)))
    stretch = np.concatenate([[0], np.cumsum(starts)])
    sizes = np.bincount(stretch)
    long = np.flatnonzero(sizes >= 10)
    return (stretch[:, None] == long) / np.sqrt(sizes[long])
