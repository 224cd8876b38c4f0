"""Where in the brain subjects agree on a fold's held-out rows, with a model and without.

Where subjects' labels differ, their rows are not the same moments, and the classes' means stand in for them.
"""

from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from dhyper.align.crossfit import Split
from dhyper.core.blocks import fetch
from dhyper.errors import InputError, held_warnings
from dhyper.metrics.drift import held_out_stretches, without_drift
from dhyper.metrics.prediction import is_in_voxels, on_host, predict_voxels
from dhyper.metrics.public import isc
from dhyper.metrics.scorers import labels_differ
from dhyper.store.geometry import same_grid
from dhyper.store.schema import PADDING

MOST_SUBJECTS = 16


class Agreement:
    """Correlations over (subject, voxel), for evenly spaced subjects of a split, who stand in for all."""

    def __init__(self, split: Split) -> None:
        subjects = split.test["subject"].values
        self.subjects = subjects[:: -(-subjects.size // MOST_SUBJECTS)].tolist()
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

    def aligned(self, model: Any, shared: xr.DataArray) -> xr.DataArray:
        """Each voxel with what the others' mean in the shared space predicts for it.

        The result is lazy if it needs only the model's template, so that several can share a pass over the data.
        """
        shared = shared.sel(subject=self.subjects)
        predicted: Any
        if is_in_voxels(shared, self._test):
            present = self._test["has_time"].variable
            back = predict_voxels(model, shared.assign_coords(has_time=present))
            predicted = on_host(self._moments(self._test.copy(data=back)))
            return self._correlated(predicted, self._present & (self._present.sum(axis=0) > 1)).compute()
        moments = self._moments(shared)
        own, count = moments.fillna(0), moments.notnull()
        others = (own.sum("subject") - own) / (count.sum("subject") - count).where(lambda n: n > 0)
        others = others.transpose(*shared.dims)
        rows = (others.notnull() & count).any("component").values
        by_region = "component_region" in shared.coords or "region" in model.template_.dims
        if by_region:
            predicted = on_host(model.inverse_transform(others.fillna(0)))
        else:
            targets = others.fillna(0).values
            predicted = [self._regressed(model.template_, n, target) for n, target in enumerate(targets)]
        found = self._correlated(predicted, rows)
        return found.compute() if by_region else found

    def _correlated(self, predicted: Any, rows: np.ndarray) -> xr.DataArray:
        actual = on_host(self._moments(self._test))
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
        data = data.copy(data=on_host(data)).assign_coords(has_time=present).where(present)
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
        return da.dot(target, da.dot(np.linalg.pinv(own - own.mean(axis=0)), on_host(train)[rows]))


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
