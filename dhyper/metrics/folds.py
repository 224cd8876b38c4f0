"""Splitting a study into rows to fit and rows to score, and pooling the scores of the splits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dhyper.align.crossfit import Split, check_fits
from dhyper.core.subjects import as_subjects
from dhyper.errors import InputError, LeakError, check_count, listing, warn
from dhyper.guard.identity import seen_ids
from dhyper.guard.marks import Marks, mark_rows, seen_rows
from dhyper.guard.sample import sampled_study
from dhyper.metrics.scorers import Decoding, Matching, Scorer, labels_differ
from dhyper.store.select import select

_MOST_FOLDS = 5
_GAP_SECONDS = 20  # about the length of the haemodynamic response
_GAP_ROWS = 10  # where the repetition time is unknown
_LEAST_ROWS = 3  # for a subject to take part in a fit


class Rows(NamedTuple):
    """A fold, as masks over a study's time."""

    train: np.ndarray
    test: np.ndarray


class Fold(NamedTuple):
    """Every subject of the split's test side is in its training side."""

    number: int  # from 1, counting the folds that are left out
    rows: Rows
    split: Split
    repeated: dict[str, int]  # by subject, the test rows that are left out because the fit has them too


def hold_out(study: xr.Dataset, runs: Sequence[int]) -> list[Rows]:
    """Fit on the other runs and score on these."""
    test = np.isin(study["run"].values, runs)
    if test.all():
        raise InputError("Every run is held out, which leaves nothing to fit on. Hold out fewer, or none.")
    if (unfit := ~_has_rows(study, ~test)).any():
        raise InputError(
            f"Subject {listing(study['subject'].values[unfit])} has no rows to fit on outside the held-out "
            "runs. Hold out other runs, or none."
        )
    return [Rows(~test, test)]


def by_runs(study: xr.Dataset, window: int, most: int | None = _MOST_FOLDS) -> list[Rows]:
    """Leave out runs in turn, neighbours together if they are over `most`; in a study of one run, stretches."""
    run = study["run"].values
    if len(runs := np.unique(run)) == 1:
        return _stretches(study, int(np.clip(run.size // (4 * window), 2, _MOST_FOLDS)))
    tests = [np.isin(run, group) for group in np.array_split(runs, min(len(runs), most or len(runs)))]
    return [Rows(~test, test) for test in tests]


def _stretches(study: xr.Dataset, n_folds: int) -> list[Rows]:
    """Contiguous folds. Neighbours of the test rows in their run share their noise, and are not fitted."""
    run, place, t_r = (study[name].values for name in ("run", "run_row", "t_r"))
    if n_folds > run.size:
        raise InputError(f"{run.size} rows cannot be cut into {n_folds} folds.")
    gap = np.where(t_r > 0, np.ceil(_GAP_SECONDS / np.where(t_r > 0, t_r, 1)), _GAP_ROWS)
    folds = []
    for part in np.array_split(np.arange(run.size), n_folds):
        test, near = np.isin(np.arange(run.size), part), np.zeros(run.size, bool)
        for number in np.unique(run[test]):
            held = place[test & (run == number)]
            near |= (run == number) & (place >= held.min() - gap) & (place <= held.max() + gap)
        folds.append(Rows(~near, test))
    return folds


def by_cv(study: xr.Dataset, cv: Any, window: int) -> list[Rows]:
    """The folds that `compare`'s argument names."""
    if isinstance(cv, str | Integral) or not np.iterable(cv):
        check_count("cv", cv, "runs", least=2)
        return by_runs(study, window, None) if cv == "runs" else _stretches(study, int(cv))
    pairs = list(cv)
    if not pairs or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
        raise InputError("cv must list (train, test) pairs of run lists, such as [([1, 2], [3])].")
    run = study["run"].values
    folds = [Rows(*(np.isin(run, select(study, runs=side)["run"]) for side in pair)) for pair in pairs]
    for train, test in folds:
        if (both := np.unique(run[train & test])).size:
            raise LeakError(
                f"Run {listing(both)} is on both sides of a fold. Score runs that are not fitted."
            )
    return folds


def _has_rows(study: xr.Dataset, rows: np.ndarray, least: int = _LEAST_ROWS) -> np.ndarray:
    return study["has_time"].values[:, rows].sum(axis=1) >= least


def make_folds(study: xr.Dataset, candidates: Sequence[Rows]) -> list[Fold]:
    """The folds that have two subjects with rows on both sides. No fMRI is read."""
    folds = []
    for number, rows in enumerate(candidates, 1):
        fitted = _has_rows(study, rows.train)
        if (scored := fitted & _has_rows(study, rows.test, 1)).sum() < 2:
            continue
        train, test = study.isel(subject=fitted, time=rows.train), study.isel(subject=scored, time=rows.test)
        marks = mark_rows(as_subjects(test), [xr.Dataset(seen_ids(as_subjects(train)))])
        folds.append(_without(Fold(number, rows, Split(train, test), {}), marks))
    return folds


def _checked_by_content(study: xr.Dataset, folds: list[Fold]) -> list[Fold]:
    """The folds without the test rows that a model's guard would find in the data. A sample of voxels is read."""
    sample, checked = sampled_study(study), []
    for fold in folds:
        train, test = (
            as_subjects(sample.sel(subject=side["subject"].values).isel(time=rows)).with_rows(
                side["has_time"].values
            )
            for side, rows in zip(fold.split[:2], fold.rows, strict=True)
        )
        seen = xr.Dataset(
            seen_rows(train) | {"geometry": train.coords["geometry"].variable}, {"subject": train.ids}
        )
        checked.append(_without(fold, mark_rows(test, [seen])))
    return checked


def _without(fold: Fold, marks: Marks) -> Fold:
    """Make the marked test rows absent, so that no method scores them, nor does the baseline."""
    test, seen = fold.split.test, marks.fitted.sum(axis=1)
    has_time = test["has_time"].variable.copy(
        data=test["has_time"].values & ~marks.fitted & ~marks.near_fitted
    )
    repeated = Counter(fold.repeated) + Counter(dict(zip(test["subject"].values, seen.tolist(), strict=True)))
    return fold._replace(
        split=fold.split._replace(test=test.assign_coords(has_time=has_time)), repeated=repeated
    )


def plan_folds(
    study: xr.Dataset,
    candidates: Sequence[Rows],
    scorer: Scorer | None,
    window: int,
    estimators: Mapping[str, Any],
) -> tuple[list[Fold], Scorer]:
    """The folds that can be scored, and by what: unless it is given, by decoding where there are classes.

    What the `estimators` would refuse is refused first. Then the leak guard reads its sample of the voxels.
    """
    if study.sizes["subject"] < 2:
        raise InputError("Aligning takes two or more subjects, and the study has one.")
    folds = make_folds(study, candidates)
    if labels_differ(study):
        if scorer and scorer.timed:
            raise InputError(
                f"Subjects' labels differ, so their rows are not the same moments, which {scorer.name} needs. "
                "Score by decoding."
            )
        scorer = scorer or Decoding()
    choices = [scorer] if scorer else [Decoding(), Matching(window)]
    if splits := [fold.split for fold in folds if any(each.can_score(fold.split.test) for each in choices)]:
        check_fits(estimators, splits)
        folds = _checked_by_content(study, folds)
    scorable = [[fold for fold in folds if each.can_score(fold.split.test)] for each in choices]
    best = 0 if scorable[0] and len(scorable[0]) >= len(scorable[-1]) else -1
    scorer, usable = choices[best], scorable[best]
    _warn_of_repeats(folds)
    needs = f"two subjects with rows to fit on, and {scorer.needs} to score"
    if not usable:
        advice = "Use more rows or a shorter window" if isinstance(scorer, Matching) else "Use larger folds"
        raise InputError(f"There is too little to score: it takes {needs}. {advice}.")
    if len(usable) < len(candidates):
        warn(
            f"{len(candidates) - len(usable)} of {len(candidates)} folds are left out: a fold takes {needs}."
        )
    return usable, scorer


def _warn_of_repeats(folds: list[Fold]) -> None:
    if subjects := dict.fromkeys(subject for fold in folds for subject in fold.repeated):
        n = sum(sum(fold.repeated.values()) for fold in folds)
        warn(
            f"{n:,} held-out rows of subject {listing(subjects)} are not scored, since the fit has seen them: "
            "they are frozen or copied frames, or are made from the same scan as a fitted row."
        )


def score_aligned(scorer: Scorer, shared: xr.DataArray, fold: Fold) -> pd.DataFrame:
    present = fold.split.test["has_time"].variable
    return scorer.score(shared.assign_coords(has_time=present))[0].assign(fold=fold.number)


def score_unaligned(scorer: Scorer, study: xr.Dataset, folds: Sequence[Fold]) -> list[pd.DataFrame]:
    """The scores of the folds' voxels. They are laid end to end, so that all share the passes over the data."""
    rows = [np.flatnonzero(fold.rows.test) for fold in folds]
    tests = [fold.split.test for fold in folds]
    present = [test["has_time"].reindex(subject=study["subject"], fill_value=False).values for test in tests]
    bold = study["bold"].isel(time=np.concatenate(rows))
    bold = bold.assign_coords(has_time=(("subject", "time"), np.hstack(present)))
    ends = np.cumsum([each.size for each in rows]).tolist()
    tables = scorer.score(bold, [slice(end - each.size, end) for each, end in zip(rows, ends, strict=True)])
    return [
        table[table.index.isin(test["subject"].values)].assign(fold=fold.number)
        for table, test, fold in zip(tables, tests, folds, strict=True)
    ]


def pool(scores: pd.DataFrame) -> pd.DataFrame:
    """One row per subject from its folds' rows, which are weighted by `n`."""
    pooled = {"n": scores["n"].groupby("subject", sort=False).sum()}
    for name in ("score", "null", "chance"):
        weight = scores["n"].where(scores[name].notna(), 0)
        sums, weights = (
            each.groupby("subject", sort=False).sum() for each in (scores[name] * weight, weight)
        )
        pooled[name] = sums / weights
    return pd.DataFrame(pooled)
