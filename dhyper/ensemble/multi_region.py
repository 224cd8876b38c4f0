"""The consensus of one clustering per region."""

from itertools import chain
from typing import Any, Self

import numpy as np
import xarray as xr

from dhyper.core.arrays import Array, Place
from dhyper.core.tasks import compute
from dhyper.ensemble.base import check_clusters
from dhyper.ensemble.evidence import check_samples, consensus_in_tasks, shares
from dhyper.ensemble.regions import (
    Regions,
    Samples,
    Work,
    columns_by_region,
    for_each_region,
    labelled_weights,
)
from dhyper.ensemble.spectral import Member, Recipe, members, varies
from dhyper.ensemble.table import Consensus
from dhyper.errors import InputError, listing, warn


class MultiRegionEnsemble(Consensus):
    """Cluster the samples in each region, in parallel, and take the weighted consensus of the regions.

    weighting
        A region's weight. "excess": its modularity less that of Gaussian noise with its covariance, from 0.
        "shuffled": less that of its shuffled columns, which rewards any correlation between voxels.
        "modularity": its normalized modularity. "uniform": all alike.
    n_neighbors, scale
        As in `TwoKernelSpectralClustering`.

    Fitted: `labels_`, `coassociation_`, `region_labels_` (region, sample), and `region_weights_`, which add up
    to 1. Beside them are each region's `modularity` and the `null_modularity` that was taken from it.
    At most 20,000 samples.
    """

    def fit(self, X: Any, y: Any = None, *, region: Any = None, groups: Any = None) -> Self:
        """Cluster the rows of what `to_samples` returns, or of a (sample, feature) NumPy or Dask array.

        `region` has each feature's region, by default X's coordinate; 0 and "" are in none, and left out.
        `y` and `groups` are ignored.
        """
        recipe, seed, samples = self._recipe(), self._seed(), Samples.of(X)
        n, n_features = samples.values.shape
        k = check_clusters(self.n_clusters, n)
        check_samples(n, in_tasks=True)
        regions = Regions.of(samples, region)
        work = list(map(Work, columns_by_region(regions.of_feature, len(regions.ids)), regions.seeds(seed)))
        tasks = for_each_region(_cluster_region, samples.values, np.ones(n, bool), work, [k, recipe])
        found, places = zip(*chain(*compute(tasks, "Clustering regions")), strict=True)
        labels, modularity, nulls, weights = map(np.array, zip(*found, strict=True))

        if not (usable := np.isfinite(modularity)).any():
            raise InputError("All samples are the same in every region, so there is nothing to cluster.")
        if not usable.all():
            constant = listing(regions.table["region"].values[~usable])
            warn(f"All samples are the same in region {constant}, which gets no weight.")
        if not weights.any():
            warn("No region has more structure than its null, so all count equally.")
        weights = shares(weights, usable)
        state = regions.table.assign(
            labels=("sample", consensus_in_tasks(labels, weights, k, places[0])),
            member_labels=(("region", "sample"), labels),
            modularity=("region", modularity),
            null_modularity=("region", nulls),
            weight=("region", weights),
        )
        return self._keep(state, seed, n_features)

    def _unpack(self, state: xr.Dataset) -> None:
        self.labels_ = state["labels"].values
        self.region_labels_ = state["member_labels"].rename("region_labels")
        self.region_weights_ = labelled_weights(state, "modularity", "null_modularity")


def _cluster_region(x: Array, seed: int, common: list[Any]) -> tuple[Member, Place]:
    k: int = common[0]
    recipe: Recipe = common[1]
    if not varies(x):
        return Member(np.zeros(x.shape[0], "int32"), np.nan, np.nan, 0.0), Place.of(x)
    return members(x, [k], recipe, np.random.default_rng(seed))[0], Place.of(x)
