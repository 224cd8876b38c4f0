"""Several aligners on the same held-out rows, beside no alignment and a null."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dhyper.align.base import Aligner
from dhyper.align.crossfit import Result, cross_transform
from dhyper.align.piecewise import PiecewiseAlignment
from dhyper.core.blocks import fetch
from dhyper.core.subjects import as_subjects, with_subject_axis
from dhyper.errors import InputError, check_choice, check_count, listing, warn
from dhyper.metrics.folds import Fold, by_cv, plan_folds
from dhyper.metrics.null import null_folds
from dhyper.metrics.scorers import Scorer, as_scorer
from dhyper.metrics.tables import UNALIGNED, summarise
from dhyper.metrics.tally import Tally, regions_used, within
from dhyper.store.location import Location
from dhyper.store.schema import FIELDS


def compare(
    estimators: Mapping[str, Any],
    study: xr.Dataset,
    *,
    cv: Any = "runs",
    metric: Any = None,
    window: int = 9,
    null: bool = True,
    return_scores: bool = False,
) -> Any:
    """Fit each of `{name: estimator}` on each fold of a study, and score it on the rows that were held out.

    cv
        "runs" leaves out each run in turn. Otherwise a number of contiguous folds, or (train, test) pairs of
        run lists.
    metric
        "segment_matching", "isc", "decoding", or a function from a (subject, time, feature) array to a score
        for each subject. By default decoding if the rows have classes, and otherwise segment matching.
        ISC is each held-out voxel's correlation with what the other subjects predict for it.
    window
        For segment matching.
    null
        Also score seeded draws in which the subjects' held-out rows no longer correspond, and fit each method
        once more on such rows, which shows a leak.
    return_scores
        Return a second DataFrame, with a row for each method, fold and subject.

    Returns a DataFrame with a row for each method and one for "no alignment". Its columns are the `mean`, `sd`,
    `min` and `max` over subjects; the mean `null` and `chance`; `n_subjects`; `null_sd`, the standard deviation
    of the mean under the null; and `null_refit`. If a method is piecewise, every row is of the atlas's voxels.
    """
    check_choice("return_scores", return_scores, False, True)
    comparison = Comparison.plan(estimators, study, cv, metric, window, null)
    scores = comparison.run()
    table = summarise(scores)
    return (table, scores) if return_scores else table


class Comparison(NamedTuple):
    """A comparison whose input has been checked. Planning it reads only the leak guard's sample."""

    estimators: dict[str, Any]
    study: xr.Dataset
    scorer: Scorer
    window: int
    folds: list[Fold]
    null_folds: list[Fold]

    @classmethod
    def plan(cls, estimators: Any, study: Any, cv: Any, metric: Any, window: int, null: bool) -> "Comparison":
        check_count("window", window)
        check_choice("null", null, False, True)
        estimators, study = _checked_estimators(estimators), _checked_study(study)
        study = within(study, _atlas_regions(estimators, study))
        given = None if metric is None else as_scorer(metric, window)
        folds, scorer = plan_folds(study, by_cv(study, cv, window), given, window, estimators)
        return cls(estimators, study, scorer, window, folds, null_folds(study, folds, scorer) if null else [])

    def run(
        self, scratch: Location | None = None, watch: Callable[[Fold, Result], None] | None = None
    ) -> pd.DataFrame:
        """The scores of each method, fold and subject. `watch` is shown each fit but those of the null."""
        tally = Tally(self.scorer, self.estimators, self.null_folds)
        tally.add_unaligned(self.study, self.folds)  # first, since it shows whether a user's metric works
        folds = self.folds + self.null_folds
        for result in cross_transform(self.estimators, self.study, [f.split for f in folds], scratch):
            # The regions of a user's own estimator are known only from what it returns.
            regions = None if isinstance(result.model, Aligner) else regions_used(result.shared)
            if within(self.study, regions) is not self.study:
                return self._within(regions).run(scratch, watch)
            tally.add(folds[result.split], result)
            if watch and result.split < len(self.folds):
                watch(folds[result.split], result)
        if tally.no_baseline:
            warn(f"There is no score without alignment. {tally.no_baseline}")
        found = tally.table()
        scored = found[found["method"] != UNALIGNED].dropna(subset="score")["subject"]
        if lacking := sorted(set(self.study["subject"].values) - set(scored)):
            warn(f"Subject {listing(lacking)} has no score in any fold, and is not in the table.")
        return found

    def _within(self, regions: np.ndarray | None) -> "Comparison":
        def narrowed(fold: Fold) -> Fold:
            train, test = (within(side, regions) for side in fold.split[:2])
            return fold._replace(split=fold.split._replace(train=train, test=test))

        return self._replace(
            study=within(self.study, regions),
            folds=list(map(narrowed, self.folds)),
            null_folds=list(map(narrowed, self.null_folds)),
        )


def _atlas_regions(estimators: Mapping[str, Any], study: xr.Dataset) -> np.ndarray | None:
    """The atlas's regions, if an estimator is piecewise or holds one that is."""
    parts = [part for each in estimators.values() for part in (each, *each.get_params().values())]
    if not any(isinstance(part, PiecewiseAlignment) for part in parts):
        return None
    regions = np.setdiff1d(fetch(study["voxel_region"].data), [0])
    return regions if regions.size else None


def _checked_estimators(estimators: Any) -> dict[str, Any]:
    if not isinstance(estimators, Mapping) or not estimators:
        raise InputError("estimators must be {name: estimator}, with at least one entry.")
    for name, estimator in estimators.items():
        if isinstance(estimator, type) or not all(
            hasattr(estimator, m) for m in ("fit", "transform", "get_params")
        ):
            raise InputError(
                f"{name!r} must be an aligner, such as RegularizedHyperalignment(), not {estimator!r}."
            )
    named = {str(name): estimator for name, estimator in estimators.items()}
    if len(named) < len(estimators) or UNALIGNED in named:
        raise InputError(f"The estimators need names that differ from each other, and from {UNALIGNED!r}.")
    return named


def _checked_study(study: Any) -> xr.Dataset:
    """The study with its rows' coordinates in memory, and a `time` that tells the rows apart."""
    bold = study.get("bold") if isinstance(study, xr.Dataset) else study
    needed = {name for name, field in FIELDS.items() if field.required and name != "bold"}
    if not isinstance(bold, xr.DataArray) or not needed <= set(bold.coords):
        raise InputError("compare takes a study with its coordinates. Make one of arrays with from_arrays.")
    bold = with_subject_axis(bold)
    study = xr.Dataset({"bold": bold.variable}, as_subjects(study).coords.coords)
    return study if study.indexes["time"].is_unique else study.assign_coords(time=np.arange(bold.shape[1]))
