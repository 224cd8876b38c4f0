"""What the summaries tell of the data: each subject's rank, and faults worth a warning."""

from typing import NamedTuple

import numpy as np
from dask import delayed

from dhyper.core.shelf import Shelf
from dhyper.core.summary import Summary
from dhyper.core.tasks import compute, share
from dhyper.core.timing import Baselines, Peak, baselines, lags, peaks, signature, trends
from dhyper.errors import listing, warn

_REFERENCE_SUBJECTS = 16


class _Finding(NamedTuple):
    rank: int
    baselines: Baselines
    peaks: list[tuple[Peak, Peak] | None]  # for each of `_stretches`


def inspect(
    shelf: Shelf, run: np.ndarray, most_rank: int, *, timed: bool, reference: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray | None, Baselines]:
    """Warn of faults. Gives the ranks up to `most_rank`, the group's signature in time, and anyone's baselines.

    If rows are `timed`, each subject is compared with a `reference` signature, or else with the others.
    """
    subjects = list(shelf.entries)
    sample = subjects[:: -(-len(subjects) // _REFERENCE_SUBJECTS)] if timed and reference is None else []
    own = {subject: delayed(trends)(shelf.get(subject)) for subject in sample}
    common = delayed(signature)(list(own.values())) if sample else share(reference)
    runs, results = share(run), []
    for subject in subjects:
        others = delayed(signature)([own[s] for s in sample if s != subject]) if subject in own else common
        results.append(delayed(_inspect)(shelf.get(subject), runs, most_rank, own.get(subject), others))
    *findings, reference = compute([*results, common], "Checking the subjects")
    if stepped := [s for s, found in zip(subjects, findings, strict=True) if found.baselines.dwarfing]:
        warn(
            f"In subject {listing(stepped)}, most of the variance is in the baselines of runs, which say nothing "
            "of alignment and stay in the mapped data. Standardize each run, as from_arrays(..., run=...) does."
        )
    if timed:
        table = np.array([lags(list(own)) for own in zip(*(found.peaks for found in findings), strict=True)])
        for subject, own_lags in zip(subjects, table.T, strict=True):
            _warn_of_lag(subject, own_lags, np.unique(run))
    anyone = Baselines(*np.any([found.baselines for found in findings], axis=0).tolist())
    return np.array([found.rank for found in findings]), reference, anyone


def _warn_of_lag(subject: str, shifts: np.ndarray, runs: np.ndarray) -> None:
    """`shifts` has the lag over all rows, and then that in each run, if there are several."""
    if not shifts.any():
        return
    whole, by_run = shifts[0], shifts[1:]
    shift, where = whole, ""
    if by_run.any() and (by_run != whole).any():
        shift = by_run[np.abs(by_run).argmax()]
        where = f" in run {listing(runs[by_run == shift])}"
        if (rest := (by_run != 0) & (by_run != shift)).any():
            where += f", and at another in run {listing(runs[rest])}"
    warn(
        f"Subject {subject!r} fits the others best at a lag of {shift:+d} rows{where}: its data come "
        f"{'later' if shift > 0 else 'earlier'} than theirs. Check where its scans start (start=)."
    )


def _stretches(run: np.ndarray) -> list[np.ndarray]:
    """Masks of all rows, and of each run if there are several: every scan can start late on its own."""
    numbers = np.unique(run)
    return [np.ones(run.size, bool), *(run == number for number in numbers if numbers.size > 1)]


def _inspect(
    summary: Summary, run: np.ndarray, most_rank: int, own: np.ndarray | None, others: np.ndarray | None
) -> _Finding:
    found = []
    if others is not None:
        own = trends(summary) if own is None else own
        found = [peaks(own[rows], others[rows]) for rows in _stretches(run)]
    return _Finding(summary.rank(most_rank), baselines(summary, run, timed=others is not None), found)
