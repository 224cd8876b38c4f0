"""The folds in which a classifier's regions are cross-validated."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from dhyper.ensemble.regions import Samples
from dhyper.errors import InputError, listing, warn
from dhyper.guard.identity import GAP_SECONDS


class Fold(NamedTuple):
    """Two masks over the labelled samples."""

    train: np.ndarray
    test: np.ndarray


def make_folds(samples: Samples, rows: np.ndarray, y: np.ndarray, groups: Any, most: int) -> list[Fold]:
    """Folds of the samples that `rows` marks, whose classes are `y`. Each trains on every class.

    None trains on a sample within GAP_SECONDS of a test sample of the same scan.
    """
    classes = np.unique(y)
    if len(classes) < 2:
        raise InputError(f"Classifying takes two or more classes, and there is only {listing(classes)}.")
    scan, seconds = (
        np.full(len(y), np.nan) if (values := samples.known(0, name)) is None else values[rows]
        for name in ("scan_id", "frame_time")
    )
    codes = _groups(samples, groups, rows)
    if codes is None and "run" in samples.coords:
        parts = _parts(y, np.argsort(seconds, kind="stable"))
        codes = parts * min(most, n := parts.max() + 1) // n  # consecutive, so that the gaps cost few samples
        if n == 1 and np.isnan(seconds).all():  # rows that are sorted by class, and may be no time series
            codes = None
            warn(
                "The samples are of one run and sorted by class, so they are taken to be independent. If they "
                "are frames, ingest them with t_r; if they come in groups, give groups."
            )
    fold, folds = _deal(y, codes, most), []
    for number in np.unique(fold):
        test = fold == number
        folds.append(Fold(~test & ~_near(scan, seconds, test), test))
        if (lacking := np.setdiff1d(classes, y[folds[-1].train])).size:
            raise InputError(
                f"All samples of class {listing(lacking)} lie within {GAP_SECONDS} s of one fold's, and share "
                "their noise, so they cannot be cross-validated. Train on two or more runs."
            )
    return folds


def _groups(samples: Samples, groups: Any, rows: np.ndarray) -> np.ndarray | None:
    if groups is not None:
        codes = pd.factorize(samples.along(0, "groups", groups)[rows])[0]
        if codes.min() < 0 or codes.max() < 1:
            raise InputError("groups must name two or more groups, and one for every labelled sample.")
        return codes
    for name in ("subject", "run"):
        if (values := samples.known(0, name)) is not None and (codes := pd.factorize(values[rows])[0]).any():
            return codes
    return None


def _parts(y: np.ndarray, order: np.ndarray) -> np.ndarray:
    """Cut one run, where the label changes, into parts that each hold every class. `order` is that of time."""
    codes, number, n_classes = np.empty(len(y), int), 0, len(np.unique(y))
    met: set[object] = set()
    for before, sample in zip(np.roll(order, 1), order, strict=True):
        if len(met) == n_classes and y[sample] != y[before]:
            number, met = number + 1, set()
        met.add(y[sample])
        codes[sample] = number
    return codes if len(met) == n_classes else np.minimum(codes, max(number - 1, 0))


def _deal(y: np.ndarray, groups: np.ndarray | None, most: int) -> np.ndarray:
    """Each sample's fold. Whichever is left out, every class remains."""
    classes, counts = np.unique(y, return_counts=True)
    fold = np.zeros(len(y), int)
    n = min(most, counts.min(), len(y) if groups is None else groups.max() + 1)
    if n > 1:
        splitter = StratifiedKFold(n) if groups is None else StratifiedGroupKFold(n)
        for number, (_, test) in enumerate(splitter.split(y, y, groups)):
            fold[test] = number
    rare = (
        classes[counts < 2] if counts.min() < 2 else [each for each in classes if not np.ptp(fold[y == each])]
    )
    if len(rare):
        raise InputError(
            f"Class {listing(rare)} falls in one fold only, so it cannot be cross-validated. Each class needs "
            "samples in two or more groups, or in two stretches of a lone run: give other groups, or leave the "
            "class out."
        )
    return fold


def _near(scan: np.ndarray, seconds: np.ndarray, test: np.ndarray) -> np.ndarray:
    near = np.zeros(len(test), bool)
    for each in np.intersect1d(scan[test], scan[~test]):
        own = (scan == each) & np.isfinite(seconds)
        taken = np.sort(seconds[own & test])
        after = np.searchsorted(taken, seconds[own] + GAP_SECONDS, "right")
        near[own] = after > np.searchsorted(taken, seconds[own] - GAP_SECONDS)
    return near
