"""The graph of between-subject decoding."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask import delayed
from sklearn.base import clone, is_classifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from dhyper.core.arrays import Array, keep, to_host
from dhyper.core.blocks import fetch
from dhyper.core.memory import check_task_memory
from dhyper.core.subjects import label_table, lengthened
from dhyper.core.survey import plain_arrays
from dhyper.core.tasks import compute, share
from dhyper.errors import InputError
from dhyper.metrics.features import GridError
from dhyper.metrics.panel import Panel, packed

_BYTES_PER_CELL = 32  # of a part: its rows, the training rows as float64, and a classifier's two copies
_COUNTS = ("n_classes", "n_rows", "n_features")


class Trials(Panel):
    """A Panel in which only labelled rows are present. `labels` is (subject, time)."""

    def __init__(self, data: Any, y: Any = None, **options: Any) -> None:
        self._y = y
        self._lengths: list[int] | None = None
        super().__init__(data, **options)

    def _plain(self, data: Any) -> dict[str, Array]:
        arrays = plain_arrays(data, ragged=True)
        self._lengths = lengths = [array.shape[0] for array in arrays.values()]
        return {subject: lengthened(array, max(lengths)) for subject, array in arrays.items()}

    def _admit(self) -> None:
        self.labels = self._labels()
        self.present &= self.labels != ""
        if len(classes := sorted(set(self.labels[self.present].tolist()))) < 2:
            found = (
                f"only {classes[0]!r}" if classes else "no label. Pass y, or ingest with label= or events="
            )
            raise InputError(f"Decoding needs at least 2 classes, and there is {found}.")
        n_rows = max(int(self.present[:, part].sum()) for part in self.parts)
        n_features = sum(len(span.ids) for span in self.spans)
        check_task_memory(
            (_BYTES_PER_CELL * n_rows + 4 * int(self.present.sum())) * n_features,
            f"Training a classifier on {n_rows:,} rows of {n_features:,} features",
            "Align first, or select fewer regions or rows. ",
        )

    def _labels(self) -> np.ndarray:
        y, data = self._y, self.labelled
        if y is None:
            y = data["label"] if data is not None and "label" in data.coords else [""] * self.n_rows
        if isinstance(y, xr.DataArray):
            timed = data is not None and "time" in y.indexes and "time" in data.indexes
            if timed and data is not None and not y.indexes["time"].equals(data.indexes["time"]):
                raise InputError("y is of other time points than the data. Select the same rows of both.")
            return label_table(y.copy(deep=False, data=fetch(y.data)), self.subjects, self.n_rows)
        if isinstance(y, list | tuple) and len(y) == len(self.subjects) and np.ndim(y[0]) == 1:
            y = dict(zip(self.subjects, y, strict=True))
        if not isinstance(y, Mapping):
            return label_table(y, self.subjects, self.n_rows)
        # A short subject's labels may end with its rows.
        sizes = {str(subject): np.size(row) for subject, row in y.items()}
        ends = self._lengths or self.n_rows - self.present[:, ::-1].argmax(axis=1)
        table = np.full(self.present.shape, "", object)
        for row, subject, end in zip(table, self.subjects, ends, strict=True):
            n = int(end) if sizes.get(subject) == end else self.n_rows
            row[:n] = label_table(y, [subject], n)[0]
        return table


def as_classifier(classifier: Any) -> Any:
    if classifier is None:
        return make_pipeline(StandardScaler(), LogisticRegression(max_iter=1000))
    if isinstance(classifier, type) or not hasattr(classifier, "get_params") or not is_classifier(classifier):
        raise InputError(f"classifier must be a scikit-learn classifier, such as SVC(), not {classifier!r}.")
    return clone(classifier)


class _Samples(NamedTuple):
    values: np.ndarray  # (sample, feature)
    labels: np.ndarray
    owners: np.ndarray


def decode(trials: Trials, classifier: Any) -> list[xr.DataArray]:
    """For each part of the rows, each subject's accuracy; NaN where there is nothing to score."""
    n = len(trials.subjects)
    readers, model = [trials.reader(span) for span in trials.spans], share(classifier)
    own = [
        delayed(np.hstack)(
            [delayed(_present)(reader.values(s), packed(trials.present[s])) for reader in readers]
        )
        for s in range(n)
    ]
    owners, rows = np.nonzero(trials.present)
    labels, results = trials.labels[trials.present].astype(str), []
    for part in trials.parts:
        chosen = (rows >= part.start) & (rows < part.stop)
        samples = delayed(_pooled)(own, share((chosen, labels, owners)))
        results += [delayed(_left_out)(model, samples, subject) for subject in range(n)]
    found = np.array(compute(results, "Decoding")).reshape(len(trials.parts), n, -1)
    return [_labelled(each, trials.subjects) for each in found]


def _present(x: Array, rows: np.ndarray) -> np.ndarray:
    return to_host(keep(x, rows, 0))


def _pooled(own: list[np.ndarray], rows: tuple[np.ndarray, np.ndarray, np.ndarray]) -> _Samples:
    chosen, labels, owners = rows
    values = np.concatenate([x[chosen[owners == subject]] for subject, x in enumerate(own)])
    common = ~np.isnan(values).any(axis=0)
    if not common.any():
        raise GridError("No feature is present in every subject, so they can be decoded only once aligned.")
    return _Samples(values[:, common], labels[chosen], owners[chosen])


def _left_out(classifier: Any, samples: _Samples, subject: int) -> tuple[float, ...]:
    values, labels, owners = samples
    test = owners == subject
    if not test.any() or np.unique(labels[~test]).size < 2:
        return np.nan, np.nan, np.nan, 0, 0, 0
    fitted = clone(classifier).fit(values[~test].astype(float), labels[~test])
    hits = fitted.predict(values[test].astype(float)) == labels[test]
    _, codes, counts = np.unique(labels[test], return_inverse=True, return_counts=True)
    balanced = float(np.mean(np.bincount(codes, hits) / counts))
    return hits.mean(), counts.max() / hits.size, balanced, counts.size, hits.size, values.shape[1]


def _labelled(found: np.ndarray, subjects: list[str]) -> xr.DataArray:
    accuracy, chance, balanced, *counts = found.T
    coordinates = {"subject": np.array(subjects, object), "chance": chance, "balanced_accuracy": balanced}
    coordinates |= {name: each.astype(int) for name, each in zip(_COUNTS, counts, strict=True)}
    return xr.DataArray(
        accuracy, {n: ("subject", each) for n, each in coordinates.items()}, "subject", "decoding"
    )
