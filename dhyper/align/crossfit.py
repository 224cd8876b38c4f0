"""Fitting several aligners on several folds of one study. They share one pass over the data where they can."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask import delayed
from sklearn.base import clone

from dhyper.align.base import label_shared
from dhyper.align.summarised import SummarisedAligner
from dhyper.core.arrays import spread, take
from dhyper.core.decompose import LONGEST_EXACT, choose_routes, decompose
from dhyper.core.shelf import Shelf, Shelves
from dhyper.core.subjects import Subjects, as_subjects
from dhyper.core.summary import Fold, Gram, Summary
from dhyper.core.tasks import compute, share
from dhyper.errors import InputError, TooLargeError, held_warnings, warn
from dhyper.guard.identity import seen_ids
from dhyper.guard.marks import mark_rows
from dhyper.store.location import Location
from dhyper.store.model import Model


class Split(NamedTuple):
    """Selections of a study's subjects and rows. They keep its order in time, and may mark more rows absent.

    With `order`, they are selections of the study after each subject's present rows have changed places:
    `order[subject][t]` is the row that has come to stand at t. Such a fit is meant to fail, and does not warn.
    """

    train: xr.Dataset
    test: xr.Dataset
    order: Mapping[str, np.ndarray] | None = None


class Result(NamedTuple):
    split: int
    name: str
    shared: xr.DataArray  # what a fit on the training rows makes of the test rows
    model: Any  # that fit. If it shared the pass, it has its template and its choices, and no maps


def check_fits(estimators: Mapping[str, Any], splits: Sequence[Split]) -> None:
    """Raise what a fit would refuse from its parameters and the coordinates, without reading any data."""
    for split in splits:
        train = as_subjects(split.train)
        for name, estimator in estimators.items():
            if _shares(estimator):
                with _speaking_for(name, len(estimators), quiet=True):
                    estimator._admit(train)


def cross_transform(
    estimators: Mapping[str, Any], study: xr.Dataset, splits: Sequence[Split], scratch: Location | None = None
) -> Iterator[Result]:
    """Each estimator's result on each split. Use one before taking the next.

    An aligner that needs a fit of its own keeps it in the store `scratch`, if that is given.
    """
    sharing = [name for name, each in estimators.items() if _shares(each) and study.indexes["time"].is_unique]
    with Shelves() as shelves:
        whole = _summarise(study, shelves) if sharing else None
        for number, split in enumerate(splits):
            with Shelves() as own_shelves:
                fold = whole and _SharedFold(*whole, split, own_shelves)
                for name, estimator in estimators.items():
                    model = clone(estimator)
                    with _speaking_for(name, len(estimators), quiet=split.order is not None):
                        if fold and name in sharing:
                            shared = fold.fit_transform(model)
                        else:
                            shared = _separately(model, split, scratch)
                    yield Result(number, name, shared, model)
                    if scratch:
                        scratch.remove()


@contextmanager
def _speaking_for(name: str, among: int, *, quiet: bool) -> Iterator[None]:
    """Say which of several estimators a refusal comes from, and that a warning is of a fold's fit."""
    with held_warnings() as messages:
        try:
            yield
        except InputError as error:
            error.args = (f"{name}: {error}",) if among > 1 else error.args
            raise
    for message in [] if quiet else messages:
        warn(f"In a fold of {name}: {message}")


def _separately(estimator: Any, split: Split, scratch: Location | None) -> xr.DataArray:
    estimator.fit(split.train, **({"store": scratch.url} if scratch else {}))
    checks = {"check_scale": False, "check_people": False}  # both sides are of one study
    shared = estimator.transform(
        split.test, **(checks if type(estimator).__module__.startswith("dhyper") else {})
    )
    if not isinstance(shared, xr.DataArray) or not all(
        dim in shared.indexes and shared.indexes[dim].equals(split.test.indexes[dim])
        for dim in ("subject", "time")
    ):
        raise InputError("transform must give a DataArray with the subjects and time points of its input.")
    return shared


def _shares(estimator: Any) -> bool:
    """Whether it learns from summaries of the voxels themselves, and in the usual steps."""

    def is_usual(method: str) -> bool:
        return getattr(type(estimator), method, None) is getattr(SummarisedAligner, method)

    if getattr(estimator, "solver", None) == "randomized":
        return False
    steps = ("fit", "transform", "_subjects", "_source", "_part")
    return all(map(is_usual, steps)) and (is_usual("_to_shared") or not is_usual("_predictor"))


def _summarise(study: xr.Dataset, shelves: Shelves) -> tuple[Subjects, Shelf] | None:
    """Everyone's summary of all rows; None if those are too large, though a fold's may not be."""
    subjects = as_subjects(study.isel(subject=study["has_time"].values.sum(axis=1) > 1))
    if subjects.has_time.sum(axis=1).max() > LONGEST_EXACT:  # a fold's own fit may not be exact then
        return None
    try:
        routes = choose_routes(subjects, None, exact=True)
    except TooLargeError:
        return None
    return subjects, decompose(subjects, routes, shelves)


class _SharedFold:
    def __init__(self, whole: Subjects, shelf: Shelf, split: Split, shelves: Shelves) -> None:
        train, test, self._order = as_subjects(split.train), as_subjects(split.test), split.order or {}
        self._shelf, self._train, self._test, self._shelves = shelf, train, test, shelves
        times = whole.coords["time"].values
        self._in_train, self._in_test = (np.isin(times, each.coords["time"].values) for each in (train, test))
        self._held = dict(zip(test.ids, test.has_time, strict=True))
        self._splits: dict[bytes, Shelf] = {}

    def fit_transform(self, estimator: SummarisedAligner) -> xr.DataArray:
        subjects, _, needs = estimator._admit(self._train)
        folds = self._split(subjects)
        summaries, routes = (
            replace(folds, view=attrgetter("train")),
            choose_routes(subjects, None, exact=True),
        )
        group, signature = estimator._group(subjects, summaries, self._shelves, routes, needs)
        learned = estimator._learn(group)
        state = estimator._state(subjects, learned, signature) | dict(learned.arrays)
        estimator._model = Model({"facts": learned.facts}, xr.Dataset(state), [])
        labels = dict(zip(subjects.ids, subjects.coords["label"].values, strict=True))
        template = share(learned.template)
        results = [
            delayed(_map_test)(estimator._predictor(learned, s, labels[s]), folds.get(s), template)
            for s in self._test.ids
        ]
        values = np.array(compute(results, "Mapping held-out rows"))
        marks = mark_rows(self._test, [xr.Dataset(seen_ids(subjects))])
        return label_shared(self._test, values, np.ones(len(values)), marks)

    def _split(self, subjects: Subjects) -> Shelf:
        """The subjects' Folds. Aligners that fit on the same rows share them."""

        def maker(subject: str, rows: np.ndarray) -> Any:
            held = self._held.get(subject, np.zeros(self._in_test.sum(), bool))
            masks = (self._in_train, rows, self._in_test, held)
            order = self._order.get(subject)
            return lambda: delayed(_split)(delayed(_reordered)(self._shelf.get(subject), order), *masks)

        if (key := subjects.has_time.tobytes()) not in self._splits:
            makers = {
                subject: maker(subject, rows)
                for subject, rows in zip(subjects.ids, subjects.has_time, strict=True)
            }
            self._splits[key] = self._shelves.fill(makers, self._shelf.item_bytes, "Splitting the summaries")
        return self._splits[key]


def _reordered(summary: Summary, order: np.ndarray | None) -> Summary:
    if order is None:
        return summary
    among_present = (np.cumsum(summary.rows) - 1)[order[summary.rows]]
    if isinstance(summary, Gram):
        return summary._replace(matrix=take(take(summary.matrix, among_present, 0), among_present, 1))
    return summary._replace(basis=take(summary.basis, among_present, 0))


def _split(
    summary: Summary, in_train: np.ndarray, rows: np.ndarray, in_test: np.ndarray, held: np.ndarray
) -> Fold:
    """The Fold, with its two sides on time axes of their own."""
    train, test = in_train.copy(), in_test.copy()
    train[in_train], test[in_test] = rows, held
    fold = summary.split(train, test)
    return fold._replace(train=fold.train._replace(rows=rows), held=held)


def _map_test(predictor: Any, fold: Fold, template: np.ndarray) -> np.ndarray:
    return spread(predictor(fold, template).astype(np.float32), fold.held, 0, np.nan)
