"""The estimators that cluster one table in memory."""

from typing import Any, Self

import numpy as np
import xarray as xr
from array_api_compat import is_array_api_obj, is_dask_array
from scipy import sparse
from sklearn.base import ClusterMixin
from sklearn.utils.validation import validate_data

from dhyper.core.arrays import Array, floating, like, namespace
from dhyper.ensemble.base import Storable, check_clusters
from dhyper.ensemble.clustering import evidence, whole_votes
from dhyper.ensemble.evidence import accumulate_evidence, check_samples, consensus, shares
from dhyper.ensemble.spectral import Recipe, cluster, members, normalized_modularity, varies
from dhyper.errors import InputError


class TwoKernelSpectralClustering(ClusterMixin, Storable):
    """Spectral clustering on a graph of nearest neighbours, scored by its modularity on that graph.

    n_neighbors
        Two samples are joined if either is among the other's `n_neighbors` nearest.
    scale
        The width of the Gaussian on the edges. By default each sample has its own, its mean neighbour distance.

    Fitted: `labels_`; `affinity_matrix_`, the sparse graph; and `modularity_`, normalized so that 0.5 is none.
    """

    def __init__(
        self, n_clusters: int = 8, *, n_neighbors: int = 10, scale: float | None = None, random_state: Any = 0
    ) -> None:
        self.n_clusters = n_clusters
        self.n_neighbors = n_neighbors
        self.scale = scale
        self.random_state = random_state

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the rows of a (sample, feature) array. `y` is ignored."""
        recipe, seed = Recipe(self.n_neighbors, self.scale, "uniform").check(), self._seed()
        x = _checked(self, X)
        k = check_clusters(self.n_clusters, x.shape[0])
        graph, [labels] = cluster(x, [k], recipe, np.random.default_rng(seed))
        edges = graph.tocoo()
        state = {
            "labels": ("sample", labels),
            "edge_ends": (("end", "edge"), np.array(edges.coords)),
            "edge_weight": ("edge", edges.data),
        }
        return self._keep(xr.Dataset(state), seed, x.shape[1])

    def _unpack(self, state: xr.Dataset) -> None:
        self.labels_ = state["labels"].values
        edges = state["edge_weight"].values, tuple(state["edge_ends"].values)
        self.affinity_matrix_ = sparse.csr_array(edges, 2 * self.labels_.shape)
        self.modularity_ = normalized_modularity(self.affinity_matrix_, self.labels_)


class Consensus(ClusterMixin, Storable):
    """An estimator whose `labels_` are the weighted consensus of several partitions."""

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        weighting: str = "excess",
        n_neighbors: int = 10,
        scale: float | None = None,
        random_state: Any = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.weighting = weighting
        self.n_neighbors = n_neighbors
        self.scale = scale
        self.random_state = random_state

    def _recipe(self) -> Recipe:
        return Recipe(self.n_neighbors, self.scale, self.weighting).check()

    @property
    def coassociation_(self) -> np.ndarray:
        """(sample, sample): the weighted share of members that join a pair. It is made anew on each use."""
        state = self._model.state
        return accumulate_evidence(state["member_labels"].values, weights=state["weight"].values)


class WeightedSpectralClusterEnsemble(Consensus):
    """The consensus of two-kernel spectral clusterings of one table, into 2 to `n_clusters` + 2 clusters.

    weighting
        A member's weight. "excess": its modularity less that of Gaussian noise with the table's covariance,
        from 0. "shuffled": less that of the shuffled columns. "modularity": its normalized modularity.
        "uniform": all alike.
    n_neighbors, scale
        As in `TwoKernelSpectralClustering`.

    Fitted: `labels_`, `coassociation_`, `member_labels_` (member, sample) and `member_weights_`, which add up
    to 1. At most 20,000 samples.
    """

    def fit(self, X: Any, y: Any = None) -> Self:
        """Cluster the rows of a (sample, feature) array. `y` is ignored."""
        recipe, seed = self._recipe(), self._seed()
        if shape := getattr(X, "shape", ()):  # before a lazy array is read
            check_samples(shape[0], in_tasks=False)
        x = _checked(self, X)
        check_samples(x.shape[0], in_tasks=False)
        k = check_clusters(self.n_clusters, x.shape[0])
        found = members(x, range(2, min(k + 2, x.shape[0]) + 1), recipe, np.random.default_rng(seed))
        labels, _, _, weights = map(np.array, zip(*found, strict=True))
        weights = shares(weights)
        state = {
            "labels": ("sample", consensus(evidence(like(labels, x, cast=False), whole_votes(weights)), k)),
            "member_labels": (("member", "sample"), labels),
            "weight": ("member", weights),
        }
        return self._keep(xr.Dataset(state), seed, x.shape[1])

    def _unpack(self, state: xr.Dataset) -> None:
        self.labels_ = state["labels"].values
        self.member_labels_ = state["member_labels"].values
        self.member_weights_ = state["weight"].values


def _checked(estimator: Storable, X: Any) -> Array:
    """Finite floats. An array on a device stays there."""
    if isinstance(X, xr.DataArray):
        X = X.transpose("sample", ...).data if "sample" in X.dims else X.data
    X = X.compute() if is_dask_array(X) else X
    if isinstance(X, np.ndarray) or not is_array_api_obj(X):
        x = validate_data(estimator, X, dtype=[np.float64, np.float32], ensure_min_samples=2)
    else:
        x = floating(X)
        if x.ndim != 2 or not namespace(x).all(namespace(x).isfinite(x)):
            raise InputError("X must be a (sample, feature) array without NaN or infinity.")
    if not varies(x):
        raise InputError("All samples are the same, so there is nothing to cluster.")
    return x
