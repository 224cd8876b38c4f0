"""Scoring the folds of several methods alike, beside no alignment and the null."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dhyper.align.crossfit import Result
from dhyper.core.blocks import fetch
from dhyper.core.memory import client_budget
from dhyper.core.tasks import batches
from dhyper.errors import InputError, TooLargeError, held_warnings
from dhyper.metrics.drift import Stretch, held_out_stretches, without_drift
from dhyper.metrics.features import GridError
from dhyper.metrics.folds import Fold, score_aligned, score_unaligned
from dhyper.metrics.null import (
    LEAST_DRAWS,
    MOST_FEATURES,
    draws_per_fold,
    few_features,
    in_order,
    null_orders,
)
from dhyper.metrics.prediction import Predictions
from dhyper.metrics.scorers import Correlation, Custom, Matching, Scorer
from dhyper.metrics.tables import UNALIGNED, details

_SMALL_BYTES = 2**26  # of data that are read once and kept, for their score and the draws of its null
_LONG_FOLD = 500  # rows. Matching costs their square, and the null of so many windows hardly varies
_BATCH_CELLS = 2**22


class _Entry(NamedTuple):
    method: str
    is_refit: bool
    n_components: int | None
    tables: Callable[[], list[pd.DataFrame]]  # of the held-out rows as they are, and then of each draw


class Tally:
    """One metric's scores of several methods, as they come in fold by fold.

    Without `null_folds` there is no null. Call `add_unaligned` at any time before `table`.
    """

    def __init__(self, scorer: Scorer, methods: Iterable[str], null_folds: Sequence[Fold] = ()) -> None:
        self.scorer = scorer
        self.no_baseline: InputError | None = None  # why there is no score without alignment
        self._methods = [*methods, UNALIGNED]
        self._n_draws = draws_per_fold(len(null_folds)) if null_folds else 0
        self._entries: list[_Entry] = []
        self._predictions = Predictions()
        self._regions: np.ndarray | None = None  # to which the methods so far have kept

    def add(self, fold: Fold, result: Result) -> None:
        shared, is_refit = result.shared.transpose("subject", "time", ...), fold.split.order is not None
        self._regions = regions_used(shared, self._regions)
        n_draws = 0 if is_refit else self._n_draws
        if isinstance(self.scorer, Correlation):
            is_wide = shared.shape[-1] > MOST_FEATURES and "component_region" not in shared.coords
            costly = is_wide or "voxel" in shared.dims
            orders = null_orders(fold, self.scorer, min(n_draws, LEAST_DRAWS) if costly else n_draws)
            tables = self._predictions.add(fold, result, list(orders)).tables
        else:
            shared = _cleaned(_kept_if_small(shared) if n_draws else shared, fold)
            tables = [score_aligned(self.scorer, shared, fold), *self._draws(shared, fold, n_draws)].copy
        self._entries.append(_Entry(result.name, is_refit, shared.shape[-1], tables))

    def add_unaligned(self, study: xr.Dataset, folds: list[Fold]) -> None:
        """Score the voxels as they are, in the regions that the methods so far have used."""
        self._study, study = study, within(study, self._regions)
        # Only the chance of segment matching depends on the data, by their autocorrelation.
        n_draws = self._n_draws if isinstance(self.scorer, Matching) else 0
        if n_draws:
            study = study.assign(bold=_kept_if_small(study["bold"]).variable)
        try:
            scores = score_unaligned(_WithoutDrift(self.scorer, folds), study, folds)
            sample = few_features(study["bold"]) if n_draws else None
            for fold, score in zip(folds, scores, strict=True):
                tables = [score]
                if sample is not None:
                    test = sample.sel(subject=fold.split.test["subject"].values).isel(time=fold.rows.test)
                    tables += self._draws(_cleaned(test, fold), fold, n_draws)
                self._entries.append(_Entry(UNALIGNED, False, None, tables.copy))
        except (GridError, TooLargeError) as error:
            self.no_baseline = error

    def _draws(self, data: xr.DataArray, fold: Fold, n_draws: int) -> list[pd.DataFrame]:
        if isinstance(self.scorer, Custom):  # whose cost and needs are unknown
            n_draws = min(n_draws, LEAST_DRAWS)
        elif n_draws:
            data = few_features(data)
        if isinstance(self.scorer, Matching) and data.shape[1] > _LONG_FOLD:
            n_draws = min(n_draws, 2 * LEAST_DRAWS)
        n_rows, tables = data.shape[1], []
        # Draws are laid end to end, so that several share one graph.
        for orders in batches(list(null_orders(fold, self.scorer, n_draws)), _BATCH_CELLS // data.size + 1):
            moved = data.isel(time=np.tile(np.arange(n_rows), len(orders)))
            moved = moved.copy(deep=False, data=in_order(data.data, np.hstack(orders)))
            with held_warnings():  # the score itself has given them
                tables += self.scorer.score(
                    moved, [slice(n * n_rows, (n + 1) * n_rows) for n in range(len(orders))]
                )
        return tables

    def table(self) -> pd.DataFrame:
        """A row for each method, fold and subject. The columns bear the metric's name."""
        self._predictions.finish(self._study)
        scores, refits = list[pd.DataFrame](), list[pd.DataFrame]()
        for entry in sorted(self._entries, key=lambda each: self._methods.index(each.method)):
            score, *draws = entry.tables()
            names = [f"null_{number + 1}" for number in range(len(draws))]
            drawn = pd.DataFrame(
                {name: draw["score"] for name, draw in zip(names, draws, strict=True)}, score.index
            )
            table = score.assign(method=entry.method, n_components=entry.n_components or np.nan).join(drawn)
            (refits if entry.is_refit else scores).append(table)
        return details(scores, refits, self.scorer.name)


class _WithoutDrift(Scorer):
    """Scores the folds' held-out rows, laid end to end, after taking out of each what a method's lose."""

    def __init__(self, scorer: Scorer, folds: Sequence[Fold]) -> None:
        self._scorer, self._folds = scorer, folds

    def score(self, data: xr.DataArray, parts: Sequence[slice] = ()) -> list[pd.DataFrame]:
        stretches = [
            stretch._replace(rows=stretch.rows + part.start)
            for fold, part in zip(self._folds, parts, strict=True)
            for stretch in self._stretches(fold)
        ]
        return self._scorer.score(without_drift(data, stretches), parts)

    def _stretches(self, fold: Fold) -> list[Stretch]:
        joins_runs = isinstance(self._scorer, Correlation) and np.unique(fold.split.test["run"]).size > 1
        return held_out_stretches(fold.split, whole_runs=joins_runs)


def _cleaned(data: xr.DataArray, fold: Fold) -> xr.DataArray:
    present = fold.split.test["has_time"].variable
    return without_drift(data.assign_coords(has_time=present), held_out_stretches(fold.split))


def _kept_if_small(data: xr.DataArray) -> xr.DataArray:
    return data.compute() if 4 * data.size <= min(_SMALL_BYTES, client_budget() // 8) else data


def regions_used(shared: xr.DataArray, earlier: np.ndarray | None = None) -> np.ndarray | None:
    """The regions that a transform is made of, among the `earlier` ones. None stands for the whole brain."""
    if "component_region" not in shared.coords:
        return earlier
    regions = np.unique(shared["component_region"].values)
    return regions if earlier is None else np.intersect1d(earlier, regions)


def within(study: xr.Dataset, regions: np.ndarray | None) -> xr.Dataset:
    """The study's voxels in these regions. It is the study itself if that leaves none out."""
    if regions is None or (inside := np.isin(fetch(study["voxel_region"].data), regions)).all():
        return study
    if not inside.any():
        raise InputError("The methods use no region in common, so they cannot be scored on the same voxels.")
    return study.isel(voxel=inside)
