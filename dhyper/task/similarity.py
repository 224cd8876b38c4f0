"""Patterns of conditions, and the distances between them. Small float64 arrays on the host."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

_RANK_PRECISION = 1e-9  # of a design's eigenvalues
_MOST_STEPS, _STEP_PRECISION = 20_000, 1e-10
RIDGE_FACTOR = 10  # the squared penalty's weight, over the absolute one's


def elastic_net(
    gram: np.ndarray, moment: np.ndarray, alpha: float, start: np.ndarray | None = None
) -> np.ndarray:
    """The B that minimises |Y - DB|^2 / n + alpha |B|_1 + 10 alpha |B|^2, from D'D / n and D'Y / n.

    By proximal steps, with the constant momentum that suits a strongly convex problem.
    """
    curvature = 2 * (gram + RIDGE_FACTOR * alpha * np.eye(len(gram)))
    least, most = np.linalg.eigvalsh(curvature)[[0, -1]]
    root = max(least / most, 0) ** 0.5
    betas = ahead = np.zeros_like(moment) if start is None else start
    for _ in range(_MOST_STEPS):
        moved = ahead - (curvature @ ahead - 2 * moment) / most
        shrunk = moved - moved.clip(-alpha / most, alpha / most)
        if np.abs(shrunk - ahead).max() <= _STEP_PRECISION * np.abs(shrunk).max():
            break
        betas, ahead = shrunk, shrunk + (1 - root) / (1 + root) * (shrunk - betas)
    return shrunk


def inverse(gram: np.ndarray) -> np.ndarray:
    """Of D'D, on its range."""
    return np.linalg.pinv(gram, _RANK_PRECISION, hermitian=True)


def pairwise(products: np.ndarray) -> np.ndarray:
    """(a_i - a_j) . (b_i - b_j) for all pairs, from each a_i . b_j."""
    own = products.diagonal()
    return (own[:, None] + own) - (products + products.T)


def estimable(effects: np.ndarray) -> np.ndarray:
    """Which differences between two conditions a (row, condition) design determines."""
    gram = effects.T @ effects
    return pairwise(np.eye(len(gram)) - inverse(gram) @ gram) < 1e-5


class Patterns(NamedTuple):
    """One fold's estimates, each as (condition, row) weights: a pattern over the voxels is weights @ X."""

    train: np.ndarray
    held: np.ndarray


def linear_patterns(effects: np.ndarray, held: np.ndarray) -> Patterns:
    """Least squares on the other rows, and on the `held` ones."""
    sides = (effects * side[:, None] for side in (~held, held))
    return Patterns(*(inverse(design.T @ design) @ design.T for design in sides))


def compare_patterns(
    effects: np.ndarray,
    folds: Iterable[tuple[np.ndarray, Patterns]],
    times: Callable[[np.ndarray], np.ndarray],
) -> tuple[np.ndarray, np.ndarray]:
    """Cross-validated cosines and squared distances; NaN if unknown.

    Both multiply a fold's patterns by those of the other rows, since the errors of two patterns from the same
    rows are correlated. A cosine is that product over the lengths of the pooled held-out patterns.
    A fold is its held rows and its patterns. `times` multiplies by XX'.
    """
    n_conditions = effects.shape[1]
    total, crossed, count, gram = np.zeros((4, n_conditions, n_conditions))
    pooled = np.zeros(effects.T.shape)
    for held, patterns in folds:
        known = estimable(effects[held]) & estimable(effects[~held])
        products = patterns.train @ times(patterns.held.T)
        total += known * pairwise(products)
        crossed += known * (products + products.T) / 2
        count += known
        precision = effects[held].T @ effects[held]
        gram += precision
        pooled += precision @ patterns.held
    pooled = inverse(gram) @ pooled
    lengths = (pooled * times(pooled.T).T).sum(axis=1)
    lengths = np.sqrt(np.where((lengths > 0) & (gram.diagonal() > 0), lengths, np.nan))
    count[count == 0] = np.nan
    cosines = (crossed / count / np.outer(lengths, lengths)).clip(-1, 1)
    np.fill_diagonal(cosines, 1)
    return cosines, total / count
