"""ISC as `compare` measures it: each subject's held-out voxels against their prediction from the other subjects.

Without alignment the prediction is the others' mean in the same voxel. With it, their mean in the shared space is
brought back to the subject's voxels. So every method is scored on the same voxels, whatever its components are.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask import delayed
from sklearn.base import BaseEstimator

from dhyper.align.base import Aligner
from dhyper.align.crossfit import Result, Split
from dhyper.core.arrays import to_host
from dhyper.core.blocks import Block, fetch, fetch_rows, streams
from dhyper.core.memory import client_budget, task_budget
from dhyper.core.regions import batch_regions, columns_by_region
from dhyper.core.tasks import compute, share
from dhyper.errors import InputError, held_warnings
from dhyper.guard.sample import positions
from dhyper.metrics.correlation import isc
from dhyper.metrics.features import count_voxels, voxel_ids
from dhyper.metrics.folds import (
    Fold,
    Stretch,
    drift_basis,
    held_out_stretches,
    labels_differ,
    residuals,
    without_drift,
)
from dhyper.store.geometry import same_grid
from dhyper.store.schema import PADDING

_STEP = "Predicting each subject from the others"
_VOXELS_PER_TASK = 65536
_WHOLE_BRAIN = -1  # in place of a region's id
_MOST_SUBJECTS = 16  # in a brain map


@dataclass
class Correlations:
    """One fit's sums over voxels. The first draw has the held-out rows as they are."""

    fold: Fold
    sums: np.ndarray  # (subject, draw)
    n_voxels: np.ndarray  # (subject,)

    def tables(self) -> list[pd.DataFrame]:
        """The subjects' scores in each draw, as a Scorer gives them."""
        subjects = pd.Index(list(map(str, self.fold.split.test["subject"].values)), object, name="subject")
        rest = {"chance": 0.0, "n": _paired(self.fold).sum(axis=1), "fold": self.fold.number}
        means = self.sums / np.where(self.n_voxels, self.n_voxels, np.nan)[:, None]
        return [pd.DataFrame({"score": each} | rest, subjects) for each in means.T]


class _Components(NamedTuple):
    """A fit's shared space, or some regions of it, in memory."""

    result: Correlations
    held_out: np.ndarray  # (subject, held-out row, component)
    trained: np.ndarray  # (subject or 1, training row, component), on which the voxels are regressed
    regions: np.ndarray  # of each component
    orders: np.ndarray  # (draw, subject, held-out row)


class _Subject(NamedTuple):
    """What a task needs to predict one subject in one fit. Rows are positions in the data that it reads."""

    train: np.ndarray
    test: np.ndarray  # every held-out row
    scored: np.ndarray  # which of them count
    trained: np.ndarray  # (training row, component)
    own: np.ndarray  # (held-out row, component)
    orders: np.ndarray  # (draw, held-out row)


class _GroupSums(NamedTuple):
    """The sums over subjects in one fit, from which each subject is then taken out."""

    totals: np.ndarray  # (draw, held-out row, component)
    counts: np.ndarray  # (held-out row, component)
    regions: np.ndarray
    stretches: list[Stretch]


class Predictions:
    """Takes fits with `add`. Whole-brain ones wait for `finish`, and then share one pass over the study."""

    def __init__(self) -> None:
        self._waiting: list[_Components] = []

    def add(self, fold: Fold, result: Result, orders: Sequence[np.ndarray]) -> Correlations:
        """Each of `orders` is a further draw: for each subject, the held-out row to stand in each place."""
        shared = result.shared.transpose("subject", "time", ...)
        n_subjects, n_rows = shared.shape[:2]
        draws = np.array([np.tile(np.arange(n_rows), (n_subjects, 1)), *orders], np.int32)
        found = Correlations(fold, np.zeros((n_subjects, len(draws))), np.zeros(n_subjects, int))
        if _is_in_voxels(shared, fold.split.test["bold"]):
            _correlate_voxels(found, result.model, shared, draws)
            return found
        trained = _training_components(result.model, fold)
        if "component_region" not in shared.coords:
            regions = np.full(shared.shape[2], _WHOLE_BRAIN)
            self._waiting.append(_Components(found, _values(shared), _values(trained), regions, draws))
            return found
        regions, bold = shared["component_region"].values, _both_sides(fold)
        rows = np.split(np.tile(np.arange(bold.shape[1]), (n_subjects, 1)), [trained.shape[1]], axis=1)
        most = min(client_budget() // n_subjects, task_budget() // len(draws)) // (32 * bold.shape[1])
        for batch in batch_regions({r: own.size for r, own in columns_by_region(regions).items()}, most):
            chosen = np.isin(regions, batch)
            part = _Components(
                found, _values(shared[..., chosen]), _values(trained[..., chosen]), regions[chosen], draws
            )
            _correlate(bold.isel(voxel=np.isin(bold["voxel_region"], batch)), [part], [rows])
        return found

    def finish(self, study: xr.Dataset) -> None:
        if self._waiting:
            rows = [_rows_in(study, each.result.fold) for each in self._waiting]
            _correlate(study["bold"], self._waiting, rows)
        self._waiting = []


def _is_in_voxels(shared: xr.DataArray, bold: xr.DataArray) -> bool:
    """Whether the shared space is the study's own voxels, as that of searchlights is."""
    return "voxel_id" in shared.coords and shared.sizes.get("voxel") == bold.sizes["voxel"]


def _predict_voxels(model: BaseEstimator, shared: xr.DataArray, order: np.ndarray | None = None) -> da.Array:
    """Lazy (subject, time, voxel): the others' mean in a shared space of voxels, brought back to each subject.

    With `order`, the mean is taken after each subject's rows have changed places.
    """
    order = np.tile(np.arange(shared.shape[1]), (len(shared), 1)) if order is None else order
    ids = np.broadcast_to(fetch(shared["voxel_id"].data), (len(shared), shared.shape[2]))
    all_ids, present = np.unique(ids), shared["has_time"].values
    placed = []
    for values, own_ids, rows, own_order in zip(_on_host(shared), ids, present, order, strict=True):
        columns = positions(own_ids, all_ids)
        known = rows[:, None] & (columns >= 0)
        placed.append(da.where(known, _taken(_taken(values, own_order, 0), columns, 1), np.nan))
    stack = da.stack(placed).astype(float)
    has = da.isfinite(stack)
    stack = da.where(has, stack, 0)
    means = (stack.sum(axis=0) - stack) / da.maximum(has.sum(axis=0) - has, 1)
    others = da.stack(
        [
            _taken(_taken(mean, np.argsort(own_order), 0), np.searchsorted(all_ids, own_ids), 1)
            for mean, own_ids, own_order in zip(means, ids, order, strict=True)
        ]
    )
    if not hasattr(model, "inverse_transform"):
        return others
    return _on_host(model.inverse_transform(shared.copy(deep=False, data=others)))


def _on_host(data: xr.DataArray) -> da.Array:
    return da.map_blocks(to_host, da.asarray(data.data), meta=np.empty((0,) * data.ndim, data.dtype))


def _taken(values: da.Array, index: np.ndarray, axis: int) -> da.Array:
    if np.array_equal(index, np.arange(values.shape[axis])):
        return values
    return da.take(values, index, axis)


def _values(data: xr.DataArray) -> np.ndarray:
    return _on_host(data).compute() if data.chunks else to_host(data.data)


def _paired(fold: Fold) -> np.ndarray:
    """(subject, held-out row): the rows that a subject has, and another has too."""
    present = fold.split.test["has_time"].values
    return present & (present.sum(axis=0) > 1)


def _training_components(model: BaseEstimator, fold: Fold) -> xr.DataArray:
    """The training rows in the shared space: the template, as for `inverse_transform`, or else each subject's own."""
    train = fold.split.train.sel(subject=fold.split.test["subject"].values)
    template = getattr(model, "template_", None) if isinstance(model, Aligner) else None
    if template is not None and "time" in template.dims:
        return template.expand_dims("subject")
    if template is not None and "class" in template.dims:
        labels = train["label"].values
        rows = np.array([template.reindex({"class": own}).values for own in labels])
        return xr.DataArray(rows, dims=("subject", "time", "component"))
    return model.transform(train).transpose("subject", "time", ...)


def _both_sides(fold: Fold) -> xr.DataArray:
    """The scored subjects' training rows, and then their held-out rows."""
    test = fold.split.test["bold"]
    train = fold.split.train["bold"].sel(subject=test["subject"].values)
    coords = {name: each.variable for name, each in test.coords.items() if "time" not in each.dims}
    return xr.DataArray(da.concatenate([_on_host(train), _on_host(test)], axis=1), coords, test.dims)


def _rows_in(study: xr.Dataset, fold: Fold) -> list[np.ndarray]:
    """(subject, row) for each side of a fold: where its rows are in the study."""
    order, unmoved = fold.split.order or {}, np.arange(study.sizes["time"])
    rows = np.array([order.get(subject, unmoved) for subject in fold.split.test["subject"].values])
    return [rows[:, fold.rows.train], rows[:, fold.rows.test]]


def _scored_voxels(bold: xr.DataArray) -> Iterator[np.ndarray]:
    """Each subject's voxels that have a score without alignment, or all of its own if no voxel has one."""
    ids, grids = voxel_ids(bold), bold["geometry"].values.ravel()
    n_subjects, _ = count_voxels(ids)
    correspond = n_subjects.max() > 1 and all(same_grid(grid, grids[0]) for grid in grids)
    return ((own != PADDING) & (n_subjects[own] > correspond) for own in fetch_rows(ids))


def _correlate(bold: xr.DataArray, fits: list[_Components], rows: list[list[np.ndarray]]) -> None:
    """Add to each fit's sums, in one pass over `bold`. `rows` says where in it each fit's two sides are."""
    results, targets = [], []
    everyone = [share(_group_sums(fit)) for fit in fits]
    subjects = [_subjects(fit, *sides) for fit, sides in zip(fits, rows, strict=True)]
    regions = share(fetch(bold["voxel_region"].data))
    for name, source, voxels in zip(
        bold["subject"].values, streams(bold.data), _scored_voxels(bold), strict=True
    ):
        chosen = [(number, *each[name]) for number, each in enumerate(subjects) if name in each]
        pairs, scored = [(everyone[number], share(own)) for number, _, own in chosen], share(voxels)
        for span in source.spans(_VOXELS_PER_TASK) if chosen else []:
            results.append(delayed(_sums)(source.blocks(span), pairs, regions, scored))
            targets.append([(fits[number].result, position) for number, position, _ in chosen])
    for found, own_targets in zip(compute(results, _STEP), targets, strict=True):
        for (sums, n_voxels), (result, position) in zip(found, own_targets, strict=True):
            result.sums[position] += sums
            result.n_voxels[position] += n_voxels


def _group_sums(fit: _Components) -> _GroupSums:
    split = fit.result.fold.split
    has = np.isfinite(fit.held_out) & split.test["has_time"].values[..., None]
    values, subjects = np.where(has, fit.held_out, 0), np.arange(len(has))[:, None]
    totals = np.array([values[subjects, order].sum(axis=0, dtype=float) for order in fit.orders])
    return _GroupSums(totals, has.sum(axis=0), fit.regions, held_out_stretches(split, whole_runs=True))


def _subjects(fit: _Components, train: np.ndarray, test: np.ndarray) -> dict[str, tuple[int, _Subject]]:
    fold = fit.result.fold
    names, paired = fold.split.test["subject"].values, _paired(fold)
    fitted = fold.split.train["has_time"].sel(subject=names).values
    trained = np.broadcast_to(fit.trained, (len(names), *fit.trained.shape[1:]))
    subjects = {}
    for n in np.flatnonzero(paired.sum(axis=1) > 2).tolist():
        rows = train[n, fitted[n]], test[n], paired[n]
        subjects[names[n]] = n, _Subject(*rows, trained[n, fitted[n]], fit.held_out[n], fit.orders[:, n])
    return subjects


def _sums(
    blocks: list[Block], fits: list[tuple[_GroupSums, _Subject]], regions: np.ndarray, voxels: np.ndarray
) -> list[tuple[np.ndarray, int]]:
    """For each fit, the sum of one subject's correlations in each draw, and the number of voxels."""
    sums, counts = [np.zeros(len(own.orders)) for _, own in fits], [0] * len(fits)
    for block in blocks:
        values = to_host(block.load())
        for number, (everyone, own) in enumerate(fits):
            for region in np.unique(everyone.regions):
                inside = voxels[block.columns] & (
                    (regions[block.columns] == region) | (region == _WHOLE_BRAIN)
                )
                if inside.any():
                    x = values if inside.all() else values[:, inside]
                    found = _in_region(x, everyone, own, everyone.regions == region)
                    sums[number] += np.nansum(found, axis=1)
                    counts[number] += int(np.isfinite(found[0]).sum())
    return list(zip(sums, counts, strict=True))


def _in_region(x: np.ndarray, everyone: _GroupSums, own: _Subject, components: np.ndarray) -> np.ndarray:
    """(draw, voxel). Each voxel is regressed on the components over the training rows."""
    trained = own.trained[:, components].astype(float)
    known = np.isfinite(trained).any(axis=1)
    patterns = np.zeros((trained.shape[1], x.shape[1]))
    if known.any():
        trained, fitted = np.nan_to_num(trained[known]), x[own.train[known]]
        patterns = np.linalg.pinv(trained - trained.mean(axis=0)) @ (
            fitted - fitted.mean(axis=0, dtype=float)
        )
    values = own.own[own.scored][:, components]
    has = np.isfinite(values)
    n_others = np.maximum(everyone.counts[own.scored][:, components] - has, 1)
    others = (
        (total[np.argsort(order)[own.scored]][:, components] - np.where(has, values, 0)) / n_others
        for total, order in zip(everyone.totals, own.orders, strict=True)
    )
    drift = drift_basis(everyone.stretches, own.scored)[own.scored]
    return _predicted_correlations(x[own.test[own.scored]], others, patterns, drift)


def _correlate_voxels(
    result: Correlations, model: BaseEstimator, shared: xr.DataArray, orders: np.ndarray
) -> None:
    split, paired = result.fold.split, _paired(result.fold)
    bold, stretches = split.test["bold"], held_out_stretches(split, whole_runs=True)
    shared = shared.assign_coords(has_time=bold["has_time"].variable)
    actual = _on_host(bold)
    for draw, order in enumerate(orders):
        results, owners = [], []
        predicted = _predict_voxels(model, shared, order).rechunk({2: actual.chunks[2]})
        sources = zip(streams(actual), streams(predicted), _scored_voxels(bold), paired, strict=True)
        for subject, (own, others, voxels, rows) in enumerate(sources):
            given = share((voxels, rows, drift_basis(stretches, rows)[rows]))
            for pair in zip(own.blocks(), others.blocks(), strict=True) if rows.sum() > 2 else []:
                results.append(delayed(_voxel_sum)(*pair, given))
                owners.append(subject)
        for subject, (total, n_voxels) in zip(owners, compute(results, _STEP), strict=True):
            result.sums[subject, draw] += total
            result.n_voxels[subject] += 0 if draw else n_voxels


def _voxel_sum(own: Block, predicted: Block, given: tuple[np.ndarray, ...]) -> tuple[float, int]:
    voxels, rows, drift = given
    x, y = (block.load()[rows][:, voxels[own.columns]] for block in (own, predicted))
    [found] = _predicted_correlations(x, [np.nan_to_num(y)], None, drift)
    return float(np.nansum(found)), int(np.isfinite(found).sum())


def _predicted_correlations(
    x: np.ndarray, sources: Iterable[np.ndarray], patterns: np.ndarray | None, drift: np.ndarray
) -> np.ndarray:
    """(source, feature): each feature's correlation with `source @ patterns`, or with the source's own feature.

    The orthonormal columns of `drift`, which span the mean, are taken out of both sides. A constant feature is
    NaN. A constant prediction scores 0, so that no method gains by leaving a feature out.
    """
    x, found = residuals(x, drift), []
    norms = np.linalg.norm(x, axis=0)
    for source in (residuals(each, drift) for each in sources):
        if patterns is None:
            products, squares = (source * x).sum(axis=0), (source * source).sum(axis=0)
        else:
            products = (source.T @ x * patterns).sum(axis=0)
            squares = (source.T @ source @ patterns * patterns).sum(axis=0)
        scale = norms * np.sqrt(np.maximum(squares, 0))
        found.append(np.divide(products, scale, out=np.zeros_like(scale), where=scale > 0))
    return np.where(norms > 0, np.clip(found, -1, 1), np.nan)


class Agreement:
    """For a brain map: correlations over (subject, voxel), for evenly spaced subjects who stand in for all.

    Where subjects' labels differ, their rows are not the same moments, and the classes' means stand in for them.
    """

    def __init__(self, split: Split) -> None:
        subjects = split.test["subject"].values
        self.subjects = subjects[:: -(-subjects.size // _MOST_SUBJECTS)].tolist()
        self._train, self._test = (side["bold"].sel(subject=self.subjects) for side in split[:2])
        self._present, self._labels = self._test["has_time"].values, self._test["label"].values
        self._stretches = held_out_stretches(split, whole_runs=True)
        classes = np.unique(self._labels[self._present & (self._labels != "")])
        self.classes = classes if labels_differ(split.test) else None
        if self.classes is not None and self.classes.size < 3:
            raise InputError("A correlation over the means of classes takes 3 or more of them.")

    def unaligned(self) -> xr.DataArray:
        """Each voxel with the same voxel of the others' mean."""
        with held_warnings():  # the scores have said who is left out
            return isc(self._moments(self._test), per_feature=True)

    def aligned(self, model: BaseEstimator, shared: xr.DataArray) -> xr.DataArray:
        """Each voxel with what the others' mean in the shared space predicts for it.

        The result is lazy if it needs only the model's template, so that several can share a pass over the data.
        """
        shared = shared.sel(subject=self.subjects)
        predicted: da.Array | list[da.Array]
        if _is_in_voxels(shared, self._test):
            present = self._test["has_time"].variable
            back = _predict_voxels(model, shared.assign_coords(has_time=present))
            predicted = _on_host(self._moments(self._test.copy(data=back)))
            return self._correlated(predicted, self._present & (self._present.sum(axis=0) > 1)).compute()
        moments = self._moments(shared)
        own, count = moments.fillna(0), moments.notnull()
        others = (own.sum("subject") - own) / (count.sum("subject") - count).where(lambda n: n > 0)
        others = others.transpose(*shared.dims)
        rows = (others.notnull() & count).any("component").values
        by_region = "component_region" in shared.coords or "region" in model.template_.dims
        if by_region:
            predicted = _on_host(model.inverse_transform(others.fillna(0)))
        else:
            targets = others.fillna(0).values
            predicted = [self._regressed(model.template_, n, target) for n, target in enumerate(targets)]
        found = self._correlated(predicted, rows)
        return found.compute() if by_region else found

    def _correlated(self, predicted: da.Array | list[da.Array], rows: np.ndarray) -> xr.DataArray:
        actual = _on_host(self._moments(self._test))
        found = da.stack(
            [
                da.blockwise(_correlations, "v", x[used], "tv", y[used], "tv", concatenate=True, dtype="f4")
                for x, y, used in zip(actual, predicted, rows, strict=True)
            ]
        )
        kept = {name: each.variable for name, each in self._test.coords.items() if "time" not in each.dims}
        return xr.DataArray(found, kept, ("subject", "voxel"))

    def _moments(self, data: xr.DataArray) -> xr.DataArray:
        """The rows that may be scored, or their classes' means; NaN where there is none."""
        present = xr.Variable(("subject", "time"), self._present)
        data = data.copy(data=_on_host(data)).assign_coords(has_time=present).where(present)
        data = without_drift(data, self._stretches)
        if self.classes is None:
            return data
        member = (self._labels[:, None] == self.classes[:, None]) & self._present[:, None]
        counts = member.sum(axis=2, keepdims=True)
        weights = xr.DataArray(member / np.where(counts, counts, np.nan), dims=("subject", "class", "time"))
        return xr.dot(weights, data.where(present, 0), dim="time").rename({"class": "time"})

    def _regressed(self, template: xr.DataArray, subject: int, target: np.ndarray) -> da.Array:
        """What `inverse_transform` would make of `target`: the training voxels, regressed on the template."""
        train = self._train.isel(subject=subject)
        if "class" in template.dims:
            template = template.reindex({"class": train["label"].values})
        rows = np.flatnonzero(train["has_time"].values & ~np.isnan(template.values[:, 0]))
        own = template.values[rows]
        return da.dot(target, da.dot(np.linalg.pinv(own - own.mean(axis=0)), _on_host(train)[rows]))


def _correlations(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Of each column; NaN for one that is absent or constant."""
    if len(x) < 3:
        return np.full(x.shape[1], np.nan, np.float32)
    x, y = (each - each.mean(axis=0, dtype=float) for each in (x, y))
    scale = np.linalg.norm(x, axis=0) * np.linalg.norm(y, axis=0)
    return (np.vecdot(x.T, y.T) / np.where(scale > 0, scale, np.nan)).astype(np.float32)


def group_mean(found: xr.DataArray) -> xr.DataArray:
    """The mean over the subjects who are on the first one's grid, by `voxel_id`. `n_subjects` counts them."""
    grids = np.broadcast_to(found["geometry"].values, len(found))
    found = found.isel(subject=[same_grid(grid, grids[0]) for grid in grids])
    values = found.values
    ids = np.broadcast_to(fetch(found["voxel_id"].data), values.shape)
    used = (ids != PADDING) & ~np.isnan(values)
    ids, places = np.unique(ids[used], return_inverse=True)
    coords = {"voxel_id": ("voxel", ids), "geometry": grids[0], "subject": found["subject"].values[0]}
    means = np.bincount(places, values[used]) / np.bincount(places)
    return xr.DataArray(means, coords | {"n_subjects": len(found)}, "voxel", "Correlation")
