"""The dense steps of clustering: neighbours, k-means and evidence."""

from math import isqrt

import numpy as np
from array_api_compat import device

from dhyper.core.arrays import Array, cast, double, like, namespace, single, take, to_host
from dhyper.core.linalg import centred, checked

_TILE_CELLS = 2**19  # of distances at a time, which stay in the cache
_FAR = 1e30
_RESTARTS = 10
_MOST_STEPS = 100
_INDICATORS = 512  # columns in one product


def nearest_neighbours(x: Array, n_neighbors: int) -> tuple[np.ndarray, np.ndarray]:
    """Each row's nearest other rows, and their distances, as (row, neighbour) host arrays."""
    xp = namespace(x)
    x = centred(x)
    unit = float(xp.max(xp.abs(x))) or 1.0  # so that no square overflows
    x = x / unit
    found = _nearest(x, n_neighbors + 1)
    # Inner products lose small distances, and their round-off depends on the number of threads.
    gaps = (x - take(x, np.ascontiguousarray(column), 0) for column in found.T)
    squares = np.column_stack([to_host(xp.vecdot(gap, gap)) for gap in gaps]).astype(float)
    squares[found == np.arange(len(found))[:, None]] = np.inf
    order = np.argsort(squares, axis=1, kind="stable")[:, :-1]
    return np.take_along_axis(found, order, 1), unit * np.sqrt(np.take_along_axis(squares, order, 1))


def _nearest(x: Array, count: int) -> np.ndarray:
    """The `count` nearest rows lie in the `count` groups of rows with the least minima, so few are sorted."""
    xp, (n, width) = namespace(x), x.shape
    size = isqrt(n // count)
    n_groups = -(-n // size)
    padding = np.zeros((size * n_groups - n, width + 1))
    padding[:, -1] = _FAR
    # Their product is the squared distance, less a constant in each row.
    left = xp.concat([x, like(np.ones((n, 1)), x)], axis=1)
    right = xp.concat([xp.concat([-2 * x, xp.vecdot(x, x)[:, None]], axis=1), like(padding, x)])
    within = like(np.arange(size) * n_groups, x, cast=False)
    step, found = max(_TILE_CELLS // n, 256), []
    for start in range(0, n, step):
        tile = left[start : min(start + step, n), :] @ right.T
        minima = xp.min(xp.reshape(tile, (-1, size, n_groups)), axis=1)
        groups = xp.argsort(minima, axis=1, stable=False)[:, :count]
        candidates = xp.reshape(groups[:, :, None] + within, (-1, count * size))
        best = xp.argsort(xp.take_along_axis(tile, candidates, axis=1), axis=1, stable=False)[:, :count]
        found.append(to_host(xp.take_along_axis(candidates, best, axis=1)))
    return np.concatenate(found)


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


def k_means(points: np.ndarray, k: int, rng: np.random.Generator) -> np.ndarray:
    """The best of several runs of Lloyd's method from k-means++ seeds, all run at once.

    scikit-learn's sets the process's thread limits and adds up in the order in which its threads finish, so
    it is neither safe nor repeatable beside other tasks.
    """
    n, norms = len(points), np.vecdot(points, points)
    centres = np.empty((_RESTARTS, k, points.shape[1]))
    nearest = np.ones((_RESTARTS, n))
    for index in range(k):
        running = np.cumsum(nearest, axis=1)
        chosen = (running < rng.random((_RESTARTS, 1)) * running[:, -1:]).sum(axis=1)
        centres[:, index] = points[chosen]
        squares = np.maximum(norms + norms[chosen, None] - 2 * points[chosen] @ points.T, 0)
        nearest = np.minimum(nearest, squares) if index else squares

    with_ones = np.column_stack([points, np.ones(n)])
    losses, moving = np.full(_RESTARTS, np.inf), np.arange(_RESTARTS)
    for _ in range(_MOST_STEPS):
        squares = _to_centres(with_ones, centres[moving])
        least = squares.min(axis=1, keepdims=True)
        sums = np.equal(squares, least, out=squares) @ with_ones
        counts = sums[..., -1:]
        centres[moving] = np.where(counts > 0, sums[..., :-1] / np.maximum(counts, 1), centres[moving])
        before, losses[moving] = losses[moving], least.sum(axis=(1, 2)) + norms.sum()
        moving = moving[before - losses[moving] > 1e-4 * losses[moving] + 1e-9]
        if not moving.size:
            break
    return _to_centres(with_ones, centres[losses.argmin()]).argmin(axis=0)


def _to_centres(with_ones: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """(..., centre, point) squared distances, less the points' squared norms."""
    return np.concatenate([-2 * centres, np.vecdot(centres, centres)[..., None]], axis=-1) @ with_ones.T


def whole_votes(weights: np.ndarray) -> np.ndarray:
    """Weights as whole numbers whose every sum is exact in float32, in any order and on any device."""
    return np.round(weights / weights.sum() * 2**23)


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
