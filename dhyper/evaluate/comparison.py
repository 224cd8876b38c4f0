"""Several aligners on the same held-out rows, beside no alignment and a null."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dhyper.align.crossfit import Result, check_fits, cross_transform
from dhyper.engine.cohort import as_cohort, with_subject_axis
from dhyper.errors import InputError, TooLargeError, check_choice, check_count, listing, warn
from dhyper.evaluate.features import GridError
from dhyper.evaluate.folds import Fold, by_cv, plan_folds, pool, score_aligned, score_unaligned
from dhyper.evaluate.null import null_folds
from dhyper.evaluate.scorers import Scorer, as_scorer
from dhyper.store.location import Location
from dhyper.store.schema import FIELDS

UNALIGNED = "no alignment"
SUMMARY = ["mean", "sd", "min", "max", "null", "chance", "n_subjects"]
DETAILS = ["method", "fold", "subject", "score", "null", "chance", "n", "n_components"]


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
    window
        For segment matching.
    null
        Also fit and score each method on a study whose subjects' rows no longer correspond.
    return_scores
        Return a second DataFrame, with a row for each method, fold and subject.

    Returns a DataFrame with a row for each method and one for "no alignment". Its columns are the `mean`, `sd`,
    `min` and `max` over subjects, the mean `null` and `chance`, and `n_subjects`.
    """
    check_choice("return_scores", return_scores, False, True)
    comparison = Comparison.plan(estimators, study, cv, metric, window, null)
    scores = comparison.run()
    table = summarise(scores)
    return (table, scores) if return_scores else table


class Comparison(NamedTuple):
    """A comparison whose input has been checked. Planning it reads no fMRI."""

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
        given = None if metric is None else as_scorer(metric, window)
        folds, scorer = plan_folds(study, by_cv(study, cv, window), given, window)
        check_fits(estimators, [fold.split for fold in folds])
        return cls(estimators, study, scorer, window, folds, null_folds(study, folds, scorer) if null else [])

    def run(
        self, scratch: Location | None = None, watch: Callable[[Fold, Result], None] | None = None
    ) -> pd.DataFrame:
        """The scores of each method, fold and subject. `watch` is shown each fit but those of the null."""
        tally = Tally(self.scorer, self.estimators, self.null_folds)
        tally.add_unaligned(self.study, self.folds)  # first, since it shows whether a user's metric works
        folds = self.folds + self.null_folds
        for result in cross_transform(self.estimators, self.study, [f.split for f in folds], scratch):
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


class Tally:
    """One metric's scores of several methods, as they come in fold by fold."""

    def __init__(self, scorer: Scorer, methods: Iterable[str], null_folds: Sequence[Fold] = ()) -> None:
        self.scorer, self._null_folds = scorer, null_folds
        self.no_baseline: InputError | None = None  # why there is no score without alignment
        self._scores: dict[str, list[pd.DataFrame]] = {name: [] for name in (*methods, UNALIGNED)}
        self._nulls: list[pd.DataFrame] = []

    def add(self, fold: Fold, result: Result) -> None:
        table = score_aligned(self.scorer, result.shared, fold)
        if fold.split.order is None:
            self._scores[result.name].append(table.assign(n_components=result.shared.shape[-1]))
        else:
            self._nulls.append(table.assign(method=result.name))

    def add_unaligned(self, study: xr.Dataset, folds: list[Fold]) -> None:
        try:
            self._scores[UNALIGNED] = score_unaligned(self.scorer, study, folds)
        except (GridError, TooLargeError) as error:
            self.no_baseline = error

    def table(self) -> pd.DataFrame:
        """A row for each method, fold and subject. The columns bear the metric's name."""
        tables = [table.assign(method=name) for name, own in self._scores.items() for table in own]
        found, keys = pd.concat(tables).reset_index(), DETAILS[:3]
        if self._nulls:
            nulls = pd.concat(self._nulls).reset_index().set_index(keys)
            found = found.join(nulls["score"].rename("null"), keys)
        return found.reindex(columns=pd.Index(DETAILS, name=self.scorer.name)).astype(
            {"n_components": "Int64"}
        )


def by_subject(scores: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """For each method, the subjects that have a score, with their folds pooled."""
    return {
        name: pool(scores[scores["method"] == name].set_index("subject")).dropna(subset="score")
        for name in dict.fromkeys([*scores["method"], UNALIGNED])
    }


def summarise(scores: pd.DataFrame) -> pd.DataFrame:
    """The table of `compare`, from its scores. Each subject counts once, whatever its number of rows."""
    rows = {
        name: [*own["score"].agg(["mean", "std", "min", "max"]), *own[["null", "chance"]].mean(), len(own)]
        for name, own in by_subject(scores).items()
    }
    columns = pd.Index(SUMMARY, name=scores.columns.name)
    return pd.DataFrame(rows.values(), pd.Index(list(rows), name="method"), columns)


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
    study = xr.Dataset({"bold": bold.variable}, as_cohort(study).coords.coords)
    return study if study.indexes["time"].is_unique else study.assign_coords(time=np.arange(bold.shape[1]))
