"""Two-kernel spectral clustering of one table: its graph, its partitions and their modularity."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.cluster.hierarchy import linkage
from scipy.sparse.csgraph import connected_components

from dhyper.core.arrays import Array, namespace, take, to_host
from dhyper.ensemble.clustering import k_means, matched_noise, nearest_neighbours, shuffled_columns
from dhyper.errors import InputError, check_choice, check_count, check_positive

_WEAKEST = 1e-12  # of edges, so that no outlier is cut off by underflow
_DENSE_SAMPLES = 150
_MOST_ROUNDS = 200
_NULLS = {"excess": matched_noise, "shuffled": shuffled_columns}


class Recipe(NamedTuple):
    """How the members of an ensemble are made and weighed."""

    n_neighbors: int
    scale: float | None
    weighting: str

    def check(self) -> "Recipe":
        check_count("n_neighbors", self.n_neighbors)
        check_positive("scale", self.scale, None)
        check_choice("weighting", self.weighting, *_NULLS, "modularity", "uniform")
        return self


class Member(NamedTuple):
    labels: np.ndarray
    modularity: float  # normalized
    null_modularity: float  # NaN unless the weight needs it
    weight: float


def varies(x: Array) -> bool:
    return bool(namespace(x).any(x != x[:1, :]))


def members(x: Array, counts: Sequence[int], recipe: Recipe, rng: np.random.Generator) -> list[Member]:
    """A weighed partition of the rows for each number of clusters."""
    graph, found = cluster(x, counts, recipe, rng)
    scores = np.array([_modularity(graph, labels) for labels in found])
    weights = np.ones(len(found)) if recipe.weighting == "uniform" else scores
    nulls = np.full(len(found), np.nan)
    if null := _NULLS.get(recipe.weighting):
        graph, by_chance = cluster(null(x, rng), counts, recipe, rng)
        nulls = np.array([_modularity(graph, labels) for labels in by_chance])
        weights = 2 * np.maximum(scores - nulls, 0)
    return [Member(*each) for each in zip(found, scores, nulls, weights, strict=True)]


def cluster(
    x: Array, counts: Sequence[int], recipe: Recipe, rng: np.random.Generator
) -> tuple[sparse.csr_array, list[np.ndarray]]:
    """The modular kernel, and the partitional kernel's labels for each number of clusters."""
    graph = _graph(x, recipe, rng)
    n_pieces, piece = connected_components(graph, connection="strong")
    if max(counts) > n_pieces:
        vectors = _top_eigenvectors(graph, max(counts), rng)
    found = [
        k_means(_unit_rows(vectors[:, :k]), k, rng) if k > n_pieces else _join_pieces(x, piece, k)
        for k in counts
    ]
    return graph, [numbered(labels) for labels in found]


def _graph(x: Array, recipe: Recipe, rng: np.random.Generator) -> sparse.csr_array:
    n = x.shape[0]
    # Samples often come sorted by class, so their order must not settle ties.
    order = rng.permutation(n)
    neighbours, distances = nearest_neighbours(take(x, order, 0), min(recipe.n_neighbors, n - 1))
    scales = distances.mean(axis=1) if recipe.scale is None else np.full(n, float(recipe.scale))
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        exponents = np.where(distances > 0, distances**2 / (2 * scales[:, None] * scales[neighbours]), 0)
    ends = np.repeat(order, neighbours.shape[1]).astype("int32"), order[neighbours].ravel().astype("int32")
    directed = sparse.csr_array((np.maximum(np.exp(-exponents), _WEAKEST).ravel(), ends), (n, n))
    return directed.maximum(directed.T)


def _top_eigenvectors(graph: sparse.csr_array, k: int, rng: np.random.Generator) -> np.ndarray:
    """Of D^-1/2 S D^-1/2, by falling eigenvalue."""
    n, roots = graph.shape[0], np.sqrt(graph.sum(axis=1))
    matrix = graph.copy()
    matrix.data /= np.repeat(roots, np.diff(graph.indptr)) * roots[graph.indices]
    width = k + max(k // 2, 4)
    if n <= max(_DENSE_SAMPLES, 4 * width):
        values, vectors = np.linalg.eigh(matrix.toarray())
    else:
        values, vectors = _filtered(matrix, rng.standard_normal((n, width)), k)
    values, vectors = values[::-1][:k], vectors[:, ::-1][:, :k]
    # An outlier's row is smaller than the solver's error. One more product takes it from its neighbours'.
    return np.where(values > 0.1, matrix @ vectors / np.maximum(values, 0.1), vectors)


def _filtered(matrix: sparse.csr_array, block: np.ndarray, k: int) -> tuple[np.ndarray, np.ndarray]:
    """Subspace iteration with Chebyshev filters, until the top `k` pairs settle. The spectrum is in [-1, 1].

    Distinct clusters make the top eigenvalues all but equal, and Lanczos on one vector then misses some.
    """
    cut, identity = 0.0, sparse.eye_array(matrix.shape[0], format="csr")
    for _ in range(_MOST_ROUNDS):
        # The filter is small below `cut`. Its degree keeps the gain at 1 within what float64 can undo.
        doubled = (4 * matrix + 2 * (1 - cut) * identity) / (1 + cut)
        degree = int(18 / max(np.arccosh((3 - cut) / (1 + cut)), 0.03))
        before, block = block, doubled @ block / 2
        for _ in range(degree - 1):
            before, block = block, doubled @ block - before
        basis = np.linalg.qr(block)[0]
        image = matrix @ basis
        values, rotation = np.linalg.eigh(basis.T @ image)
        block, cut = basis @ rotation, float(np.clip(values[0], -0.9, 1))
        residuals = np.linalg.norm((image @ rotation - block * values)[:, -k:], axis=0)
        if residuals.max() <= 1e-4 * (1 - cut) + 1e-7:
            return values, block
    raise InputError("The graph's eigenvectors do not settle. Raise n_neighbors, or leave scale at None.")


def _unit_rows(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-300)


def _join_pieces(x: Array, piece: np.ndarray, k: int) -> np.ndarray:
    """A graph in `k` pieces or more has no unique top eigenvectors. Join the pieces whose means are nearest."""
    if piece.max() < k:
        return piece
    means = pd.DataFrame(to_host(x)).groupby(piece).mean().to_numpy(float)
    return cut_tree(linkage(means, "average"), k)[piece]


def cut_tree(merges: np.ndarray, k: int) -> np.ndarray:
    """Exactly `k` clusters from a linkage, also where merges tie."""
    n = len(merges) + 1
    top = np.arange(2 * n - 1)
    for step in reversed(range(n - k)):
        top[merges[step, :2].astype(int)] = top[n + step]
    return top[:n]


def numbered(labels: np.ndarray) -> np.ndarray:
    """Clusters numbered from 0 in order of appearance."""
    return pd.factorize(labels)[0].astype("int32")


def normalized_modularity(graph: Any, labels: Any) -> float:
    """(1 + Newman's modularity) / 2 of a partition of a weighted graph. 0.5 means no structure.

    `graph` is a symmetric matrix, sparse or dense, such as a `TwoKernelSpectralClustering`'s `affinity_matrix_`.
    """
    graph, labels = sparse.csr_array(graph, dtype=float), np.asarray(labels)
    if labels.ndim != 1 or graph.shape != 2 * labels.shape or pd.isna(labels).any():
        raise InputError(f"A graph of shape {graph.shape} must be square, with a label for each row.")
    valid = np.isfinite(graph.data).all() and graph.min() >= 0 and graph.max() > 0
    if not valid or abs(graph - graph.T).max() > 1e-6 * graph.max():
        raise InputError("The graph must be symmetric, with finite weights from 0 and at least one edge.")
    return _modularity(graph, numbered(labels))


def _modularity(graph: sparse.csr_array, labels: np.ndarray) -> float:
    own, shares = np.repeat(labels, np.diff(graph.indptr)), graph.data / graph.data.sum()
    newman = shares[own == labels[graph.indices]].sum() - (np.bincount(own, shares) ** 2).sum()
    return float(1 + newman) / 2
