"""Cluster ensembles: the weighted consensus of several partitions of one table, or of one for each region.

Each member is a spectral clustering, weighted by its modularity. Their votes add up to a co-association matrix,
which average linkage cuts into the final clusters.
"""

from collections.abc import Sequence
from itertools import chain
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from array_api_compat import device
from dask import delayed
from dask.utils import format_bytes
from numpy.typing import ArrayLike
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform
from sklearn.base import ClusterMixin

from dhyper.core.arrays import Array, Place, cast, double, like, namespace, single, to_host
from dhyper.core.linalg import centred, checked
from dhyper.core.memory import check_task_memory, client_budget, task_needs
from dhyper.core.plan import METADATA_BYTES, Cost, Step
from dhyper.core.tasks import compute, share, tree
from dhyper.ensemble.regions import FeatureRegions, for_each_region, labelled_weights, planned_step
from dhyper.ensemble.samples import Samples, Seed, TableEstimator, TableLike
from dhyper.ensemble.spectral import (
    GraphOptions,
    check_clusters,
    checked_table,
    cluster,
    cut_tree,
    graph_modularity,
    numbered,
    varies,
)
from dhyper.errors import InputError, TooLargeError, check_choice, listing, warn

MOST_SAMPLES = 20_000
_BYTES_PER_PAIR = 20  # four float32 matrices and their sum; the linkage needs less
_MEMBERS_PER_TASK = 256
_INDICATORS = 512  # columns in one product
_ADVICE = "Cluster betas or snapshots instead of frames, or fewer subjects at a time. "


class Consensus(ClusterMixin, TableEstimator):
    """An estimator whose `labels_` are the weighted consensus of several partitions."""

    def __init__(
        self,
        n_clusters: int = 8,
        *,
        weighting: str = "excess",
        n_neighbors: int = 10,
        scale: float | None = None,
        random_state: Seed = 0,
    ) -> None:
        self.n_clusters = n_clusters
        self.weighting = weighting
        self.n_neighbors = n_neighbors
        self.scale = scale
        self.random_state = random_state

    def _graph_options(self) -> GraphOptions:
        check_choice("weighting", self.weighting, *_NULLS, "modularity", "uniform")
        return GraphOptions(self.n_neighbors, self.scale).checked()

    @property
    def coassociation_(self) -> np.ndarray:
        """(sample, sample): the weighted share of members that join a pair. It is made anew on each use."""
        state = self._fitted.state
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

    def fit(self, X: TableLike, y: object = None) -> Self:
        """Cluster the rows of a (sample, feature) array. `y` is ignored."""
        options, seed = self._graph_options(), self._seed()
        if shape := getattr(X, "shape", ()):  # before a lazy array is read
            check_samples(shape[0], in_tasks=False)
        x = checked_table(self, X)
        check_samples(x.shape[0], in_tasks=False)
        k = check_clusters(self.n_clusters, x.shape[0])
        found = members(x, seed, range(2, min(k + 2, x.shape[0]) + 1), options, self.weighting)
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

    def fit(
        self, X: TableLike, y: object = None, *, region: ArrayLike | None = None, groups: object = None
    ) -> Self:
        """Cluster the rows of what `to_samples` returns, or of a (sample, feature) NumPy or Dask array.

        `region` has each feature's region, by default X's coordinate; 0 and "" are in none, and left out.
        `y` and `groups` are ignored.
        """
        options, seed, samples = self._graph_options(), self._seed(), Samples.of(X)
        n, n_features = samples.values.shape
        k = check_clusters(self.n_clusters, n)
        check_samples(n, in_tasks=True)
        regions = FeatureRegions.of(samples, region)
        rows, jobs = np.ones(n, bool), regions.seeded_jobs(seed)
        tasks = for_each_region(_cluster_region, samples.values, rows, jobs, k, options, self.weighting)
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
            labels=("sample", _consensus_in_tasks(labels, weights, k, places[0])),
            member_labels=(("region", "sample"), labels),
            modularity=("region", modularity),
            null_modularity=("region", nulls),
            weight=("region", weights),
        )
        return self._keep(state, seed, n_features)

    def _cost(self, X: TableLike, y: object, region: ArrayLike | None) -> Cost:
        """What `fit` will take, for `plan`."""
        self._graph_options()
        values, n = (samples := Samples.of(X)).values, samples.values.shape[0]
        check_clusters(self.n_clusters, n)
        with task_needs() as needed:
            check_samples(n, in_tasks=True)
        jobs = FeatureRegions.of(samples, region).seeded_jobs(self._seed())
        # Each graph takes the distances between samples, a search for neighbours, and a clustering.
        flops = sum(n**2 * (2.0 * len(job.columns) + 2000) + 10**9 for job in jobs)
        steps = [
            planned_step("Clustering regions", values, n, jobs, flops * (1 + (self.weighting in _NULLS))),
            Step("Accumulating evidence", needed[0], 1, flops=n**2 * (len(jobs) * self.n_clusters + 2000.0)),
        ]
        return Cost(steps, METADATA_BYTES + 4 * (len(jobs) + 1) * (n + 16))

    def _unpack(self, state: xr.Dataset) -> None:
        self.labels_ = state["labels"].values
        self.region_labels_ = state["member_labels"].rename("region_labels")
        self.region_weights_ = labelled_weights(state, "modularity", "null_modularity")


class Member(NamedTuple):
    """One partition of an ensemble."""

    labels: np.ndarray
    modularity: float  # normalized
    null_modularity: float  # NaN unless the weight needs it
    weight: float


def members(
    x: Array, seed: int, counts: Sequence[int], options: GraphOptions, weighting: str
) -> list[Member]:
    """A weighted partition of the rows for each number of clusters."""
    rng = np.random.default_rng(seed)
    graph, found = cluster(x, counts, options, rng)
    scores = np.array([graph_modularity(graph, labels) for labels in found])
    weights = np.ones(len(found)) if weighting == "uniform" else scores
    nulls = np.full(len(found), np.nan)
    if null := _NULLS.get(weighting):
        graph, by_chance = cluster(null(x, rng), counts, options, rng)
        nulls = np.array([graph_modularity(graph, labels) for labels in by_chance])
        weights = 2 * np.maximum(scores - nulls, 0)
    return [Member(*each) for each in zip(found, scores, nulls, weights, strict=True)]


def _cluster_region(
    x: Array, seed: int, k: int, options: GraphOptions, weighting: str
) -> tuple[Member, Place]:
    if not varies(x):
        return Member(np.zeros(x.shape[0], "int32"), np.nan, np.nan, 0.0), Place.of(x)
    return members(x, seed, [k], options, weighting)[0], Place.of(x)


def shuffled_columns(x: Array, rng: np.random.Generator) -> Array:
    """Each column in an order of its own."""
    order = rng.permuted(np.broadcast_to(np.arange(x.shape[0]), x.shape[::-1]), axis=1)
    return namespace(x).take_along_axis(x, like(np.ascontiguousarray(order.T), x, cast=False), axis=0)


def matched_noise(x: Array, rng: np.random.Generator) -> Array:
    """Gaussian rows with exactly the variances of x's principal axes, and so no structure beyond covariance."""
    xp, (n, width) = namespace(x), x.shape
    own = centred(double(x))
    unit = float(xp.max(xp.abs(own)))  # so that no square overflows
    own /= unit
    rank = min(n - 1, width)
    with checked(x):
        squares = xp.flip(xp.linalg.eigvalsh(own.T @ own if width < n else own @ own.T))[:rank]
        # Orthonormal, since x's variances are spread by sampling already.
        axes, _ = xp.linalg.qr(centred(like(rng.standard_normal((n, rank)), own)))
    return cast(axes * (unit * xp.sqrt(xp.abs(squares))), x)


_NULLS = {"excess": matched_noise, "shuffled": shuffled_columns}


def check_samples(n: int, *, in_tasks: bool) -> None:
    """Refuse more samples than a samples-by-samples matrix allows."""
    job, needed = f"The co-association matrix of {n:,} samples", _BYTES_PER_PAIR * n**2
    if n > MOST_SAMPLES:
        raise TooLargeError(f"{job} is past the limit of {MOST_SAMPLES:,} samples. {_ADVICE}".strip())
    if in_tasks:
        check_task_memory(needed, job, _ADVICE)
    elif needed > (budget := client_budget()):
        raise TooLargeError(
            f"{job} needs about {format_bytes(needed)}, and {format_bytes(budget)} are allowed. "
            f"{_ADVICE}Or raise the setting dhyper.client-memory."
        )


def shares(weights: np.ndarray, usable: np.ndarray | bool = True) -> np.ndarray:
    """Weights that add up to 1. If all are 0, the `usable` members count equally."""
    weights = weights if weights.any() else np.ones(len(weights)) * usable
    return weights / weights.sum()


def whole_votes(weights: np.ndarray) -> np.ndarray:
    """Weights as whole numbers whose every sum is exact in float32, in any order and on any device."""
    return np.round(weights / weights.sum() * 2**23)


def accumulate_evidence(labels: ArrayLike, *, weights: ArrayLike | None = None) -> np.ndarray:
    """The co-association matrix: for each pair of samples, the weighted share of partitions that join them.

    `labels` is (partition, sample). `weights` has one number from 0 for each partition; by default, or if all
    are 0, they count equally.
    """
    labels = np.asarray(labels)
    if labels.ndim != 2 or not labels.size or pd.isna(labels).any():
        raise InputError("labels must be a (partition, sample) table without gaps.")
    weights = np.ones(len(labels)) if weights is None else np.asarray(weights, float)
    if weights.shape != labels.shape[:1] or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(f"weights must be {len(labels)} finite numbers from 0, one for each partition.")
    check_samples(labels.shape[1], in_tasks=False)
    votes = whole_votes(shares(weights))
    total = evidence(np.array([numbered(row) for row in labels]), votes)
    total /= votes.sum()
    return total


def evidence(labels: Array, votes: np.ndarray) -> Array:
    """For each pair of samples, the votes of the members that join them. `labels` is (member, sample), from 0."""
    xp, (n_members, n) = namespace(labels), labels.shape
    k = int(xp.max(labels)) + 1
    clusters = xp.arange(k, dtype=labels.dtype, device=device(labels))[:, None]
    total = xp.zeros((n, n), dtype=xp.float32, device=device(labels))
    step = max(_INDICATORS // k, 1)
    for start in range(0, n_members, step):
        some = slice(start, min(start + step, n_members))
        inside = single(xp.reshape(labels[some, None, :] == clusters, (-1, n)))
        total += (inside.T * like(np.repeat(votes[some], k), inside)) @ inside
    return total


def consensus(total: Array, n_clusters: int) -> np.ndarray:
    """Average linkage on what the members' votes lack of unanimity."""
    total = to_host(total)
    distances = squareform(total, checks=False).astype(float)
    np.subtract(total[0, 0], distances, out=distances)
    return numbered(cut_tree(linkage(distances, "average"), n_clusters))


def _consensus_in_tasks(labels: np.ndarray, weights: np.ndarray, n_clusters: int, place: Place) -> np.ndarray:
    """The same from (member, sample) labels. The matrices are made, added and linked on the workers."""
    votes = whole_votes(weights)
    voters = np.flatnonzero(votes)
    parts = [
        delayed(_evidence_on)(place, share(labels[some]), votes[some])
        for some in np.array_split(voters, -(-len(voters) // _MEMBERS_PER_TASK))
    ]
    result = delayed(consensus)(tree(add_up, parts), n_clusters)
    return compute([result], "Accumulating evidence")[0]


def _evidence_on(place: Place, labels: np.ndarray, votes: np.ndarray) -> Array:
    return evidence(place.put(labels), votes)


def add_up(parts: list[Array]) -> Array:
    """The sum of two or more large arrays, with one new array."""
    total = parts[0] + parts[1]
    for part in parts[2:]:
        total += part
    return total
