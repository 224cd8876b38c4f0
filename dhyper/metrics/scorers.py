"""The metrics as cross-validation sees them: what each needs of a fold, and its scores as a table."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from dhyper.errors import InputError, check_count
from dhyper.metrics import public as metrics
from dhyper.metrics.correlation import mean_correlations
from dhyper.metrics.decoding import Trials, as_classifier, decode
from dhyper.metrics.panel import Panel, find_follows
from dhyper.metrics.scores import Windows
from dhyper.metrics.segments import match_segments


class Scorer:
    name: str
    needs: str  # of a fold's test rows, for messages
    timed = True  # whether row t must be the same moment for everyone

    def can_score(self, test: xr.Dataset) -> bool:
        """From the coordinates alone."""
        raise NotImplementedError

    def score(self, data: xr.DataArray, parts: Sequence[slice] = ()) -> list[pd.DataFrame]:
        """For each of Panel's parts, by subject: `score`, `chance`, and `n`, its weight among the folds."""
        raise NotImplementedError


class Matching(Scorer):
    name = "segment_matching"

    def __init__(self, window: int) -> None:
        check_count("window", window)
        self.window = int(window)
        self.needs = f"two separate windows of {window} rows in common"

    def can_score(self, test: xr.Dataset) -> bool:
        present, follows = test["has_time"].values, find_follows(test["bold"])
        n_present = present.sum(axis=0)
        return self.window <= follows.size and any(
            Windows.of(self.window, follows, own, n_present > own).scored.any() for own in present
        )

    def score(self, data: xr.DataArray, parts: Sequence[slice] = ()) -> list[pd.DataFrame]:
        found = match_segments(Panel(data, parts=parts), self.window)
        return [_table(each, each["chance"].values, each["n_windows"].values) for each in found]


class Correlation(Scorer):
    name, needs = "isc", "three rows in common"

    def can_score(self, test: xr.Dataset) -> bool:
        return bool((test["has_time"].values.sum(axis=0) > 1).sum() > 2)

    def score(self, data: xr.DataArray, parts: Sequence[slice] = ()) -> list[pd.DataFrame]:
        return [
            _table(each, 0.0, each["n_rows"].values) for each in mean_correlations(Panel(data, parts=parts))
        ]


class Decoding(Scorer):
    name, needs, timed = "decoding", "labelled rows of two classes", False

    def can_score(self, test: xr.Dataset) -> bool:
        labels = np.where(test["has_time"].values, test["label"].values, "")
        return sum(len(set(own.tolist()) - {""}) > 1 for own in labels) > 1

    def score(self, data: xr.DataArray, parts: Sequence[slice] = ()) -> list[pd.DataFrame]:
        found = decode(Trials(data, parts=parts), as_classifier(None))
        return [_table(each, each["chance"].values, each["n_rows"].values) for each in found]


class Custom(Scorer):
    """A user's function from (subject, time, feature) to a score for each subject."""

    needs, timed = "rows", False

    def __init__(self, function: Callable[[xr.DataArray], Any]) -> None:
        self._function = function
        self.name = getattr(getattr(function, "func", function), "__name__", "score")

    def can_score(self, test: xr.Dataset) -> bool:
        return bool(test["has_time"].values.any(axis=1).sum() > 1)

    def score(self, data: xr.DataArray, parts: Sequence[slice] = ()) -> list[pd.DataFrame]:
        return [self._score(data.isel(time=part)) for part in parts or [slice(None)]]

    def _score(self, data: xr.DataArray) -> pd.DataFrame:
        data = data.isel(subject=data["has_time"].values.any(axis=1))
        present, subjects = data["has_time"].values, data["subject"].values
        found = self._function(data if present.all() else data.copy(data=data.where(data["has_time"]).data))
        if np.shape(found) != subjects.shape:
            raise InputError(
                f"The metric must give one score for each of the {subjects.size} subjects, and gives the "
                f"shape {np.shape(found)}."
            )
        if isinstance(found, pd.Series) and set(found.index) == set(subjects):
            found = found.loc[subjects]
        if not isinstance(found, xr.DataArray) or "subject" not in found.indexes:
            found = xr.DataArray(np.asarray(found, float), {"subject": subjects})
        found = found.sel(subject=subjects)
        counts = (found[name].values for name in ("n_windows", "n_rows") if name in found.coords)
        chance = found["chance"].values if "chance" in found.coords else np.nan
        return _table(found, chance, next(counts, present.sum(axis=1)))


def _table(scores: xr.DataArray, chance: Any, n: np.ndarray) -> pd.DataFrame:
    subjects = pd.Index([str(subject) for subject in scores["subject"].values], dtype=object, name="subject")
    return pd.DataFrame({"score": scores.values, "chance": chance, "n": n}, subjects)


def as_scorer(metric: Any, window: int) -> Scorer:
    for scorer, function in (
        (Matching(window), metrics.segment_matching),
        (Correlation(), metrics.isc),
        (Decoding(), metrics.decode_between_subjects),
    ):
        if _unwrapped(metric) is function or (
            isinstance(metric, str) and metric in (scorer.name, function.__name__)
        ):
            return scorer
    if not callable(metric):
        raise InputError(
            f"metric must be 'segment_matching', 'isc', 'decoding' or a function, not {metric!r}."
        )
    return Custom(metric)


def _unwrapped(metric: Any) -> Any:
    """`isc` has no option that a comparison could use, so a `partial` of it is the metric itself."""
    return metrics.isc if getattr(metric, "func", None) is metrics.isc else metric


def labels_differ(study: xr.Dataset) -> bool:
    """Whether some row has different labels for two subjects, so that rows are not common moments."""
    labels = study["label"].values
    labelled = study["has_time"].values & (labels != "")
    return bool((labelled & (labels != labels[labelled.argmax(axis=0), np.arange(labels.shape[1])])).any())
