"""What a report needs of the fits, taken while each is at hand."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import dask
import numpy as np
import xarray as xr

from dhyper.align.crossfit import Result
from dhyper.errors import InputError
from dhyper.metrics.folds import Fold
from dhyper.metrics.tables import UNALIGNED
from dhyper.metrics.tally import regions_used, within
from dhyper.metrics.voxels import Agreement, group_mean
from dhyper.report.brains import checked_meshes
from dhyper.report.findings import Gaps
from dhyper.report.fits import Fit


class Evidence:
    """Show it each fit with `watch`, and then call `finish`.

    Brain maps are of the first fold that it sees, and of the voxels that all of them have.
    """

    def __init__(self, study: xr.Dataset, meshes: Any = None) -> None:
        self.study, self.gaps = study, Gaps.of(study)
        geometry = str(study["geometry"].values.ravel()[0])
        self.meshes = checked_meshes(geometry, meshes) or None
        self.has_brain = json.loads(geometry)["kind"] != "columns"
        self.fits: dict[str, list[Fit]] = {}  # of the folds
        self.saved: Fit | None = None  # of the model that is written, if that is not a fold's
        self.maps: dict[str, xr.DataArray] = {}
        self.no_map: dict[str, str] = {}  # why not
        self.agreement: Agreement | None = None
        self.regions: np.ndarray | None = None  # to which the methods kept, if not the whole brain

    def watch(self, fold: Fold, result: Result) -> None:
        self.regions = regions_used(result.shared, self.regions)
        first = result.name not in self.fits
        self.fits.setdefault(result.name, []).append(Fit.of(result.model))
        if first and self.has_brain:
            with self._mapping(result.name):
                self.agreement = self.agreement or Agreement(fold.split)
                self.maps[result.name] = self.agreement.aligned(result.model, result.shared)

    def finish(self, saved: Any = None) -> None:
        self.saved = None if saved is None else Fit.of(saved)
        if (used := within(self.study, self.regions)) is not self.study:
            self.gaps = Gaps.of(used)
        if self.agreement:
            with self._mapping(UNALIGNED):
                self.maps[UNALIGNED] = self.agreement.unaligned()
        values = dask.compute(*(each.data for each in self.maps.values()))
        means = [
            group_mean(each.copy(data=own)) for each, own in zip(self.maps.values(), values, strict=True)
        ]
        maps = {name: mean for name, mean in zip(self.maps, means, strict=True) if mean.size}
        common = reduce(np.intersect1d, [mean["voxel_id"].values for mean in maps.values()] or [np.empty(0)])
        self.maps = {name: mean[np.isin(mean["voxel_id"], common)] for name, mean in maps.items()}

    @contextmanager
    def _mapping(self, name: str) -> Iterator[None]:
        """A map that cannot be made is no reason to lose the results."""
        try:
            yield
        except InputError as error:
            self.no_map[name] = str(error)
