"""Procrustes alignment of a few voxels, for all subjects at once and on the voxel side.

It solves the problem of `orthogonal.py` where everyone's rows are in memory and outnumber their voxels. At a
hundred voxels a matrix product takes a fortieth of the time of an SVD, so it leans on products.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from dhyper.core.arrays import Array, cast, double, like, namespace, single, to_host
from dhyper.core.linalg import checked, eigen, polar
from dhyper.core.orthogonal import principal_axes

# The least eigenvalue of X'X, as a share of its norm, at which products of this precision will do.
_SINGLE_FLOOR, _DOUBLE_FLOOR = 1e-5, 1e-9
_NEWTON_ABOVE = 120  # a spread of singular values that one inverse closes faster than products would
_MOST_NEWTON_STEPS = 4
_ORTHOGONAL = 3e-7


class Solution(NamedTuple):
    """Host arrays. Those over voxels have one subject's after another's."""

    template: np.ndarray  # (time, width)
    principal: np.ndarray  # the group's principal time courses, from which it started
    maps: np.ndarray  # (voxel, component)
    patterns: np.ndarray
    offsets: np.ndarray  # (subject, component)


def solve(series: Array, sizes: Sequence[int], rows: np.ndarray, k: int, n_iter: int) -> Solution | None:
    """Align (voxel, time) `series`, of which each subject has `sizes` voxels and the `rows` of a mask.

    They are centred, and zero in absent rows. None if a subject may lack full rank.
    """
    xp, width = namespace(series), min(sizes)
    spans = [slice(*ends) for ends in pairwise(np.cumsum([0, *sizes]).tolist())]
    squares = [x @ x.T for x in (double(series[span, :]) for span in spans)]
    if all(_above(square, _SINGLE_FLOOR) for square in squares):
        series = single(series)
    elif all(_above(square, _DOUBLE_FLOOR) for square in squares):
        series = double(series)
    else:
        return None
    variances = np.array([float(xp.linalg.trace(square)) for square in squares]) / sizes
    if not 1e-12 < variances.min() <= variances.max() < 1e12:
        return None
    counts = rows.sum(axis=0)
    shares, averaging = np.where(counts, 1 / np.maximum(counts, 1), 0), rows / rows.sum(axis=1, keepdims=True)
    template = principal = _principal(series, np.repeat(variances**-0.5, sizes), shares**0.5, width)
    for _ in range(n_iter):
        total = to_host(series.T @ _rotations(series @ like(template, series), spans))
        template = (total + rows.T @ (averaging @ template)) * shares[:, None]
    template = principal_axes(template, counts > 0)
    products, kept = series @ like(template, series), template[:, :k]
    maps, patterns = to_host(_rotations(products, spans))[:, :k], to_host(products[:, :k]).astype(float)
    for span, own in zip(spans, rows, strict=True):  # each voxel's regression on the template
        if own.sum() == np.count_nonzero(counts):  # then the components are uncorrelated
            patterns[span] /= (kept**2).sum(axis=0)
        else:
            target = kept[own] - kept[own].mean(axis=0)
            patterns[span] = np.linalg.solve(target.T @ target, patterns[span].T).T
    return Solution(template, principal, maps, patterns, averaging @ kept)


def _above(square: Array, floor: float) -> bool:
    """Whether all eigenvalues are above this share of the norm."""
    xp = namespace(square)
    shift = like(np.eye(square.shape[0]), square) * (floor * xp.linalg.matrix_norm(square))
    try:
        with checked(square):
            xp.linalg.cholesky(square - shift)
    except np.linalg.LinAlgError:
        return False
    return True


def _principal(series: Array, scales: np.ndarray, shares: np.ndarray, width: int) -> np.ndarray:
    """A basis of the leading time courses, with voxels and rows weighted, from the smaller Gram matrix."""
    x = series * like(scales[:, None], series)
    x *= like(shares, series)
    if x.shape[1] <= x.shape[0]:
        vectors = eigen(x.T @ x, most=width)[1]
    else:
        values, vectors = eigen(x @ x.T, most=width)
        vectors = double(x.T @ cast(vectors / values**0.5, x))
    return to_host(vectors) * shares[:, None] * np.mean(shares[shares > 0] ** -2) ** 0.5


def _rotations(products: Array, spans: Sequence[slice]) -> Array:
    """The polar factor of each subject's stretch of the (voxel, width) products."""
    xp, width = namespace(products), products.shape[1]
    own = [products[span, :] for span in spans]
    square = [each for each in own if each.shape[0] == width]
    stack = polar_stack(xp.stack(square))
    found = (stack[n, ...] for n in range(len(square)))
    return xp.concat([cast(next(found) if x.shape[0] == width else polar(double(x)), x) for x in own])


def polar_stack(stack: Array) -> Array:
    """The polar factors of square matrices, to float32 precision.

    Scaled Newton steps (Higham, 1986) bring every singular value between 1 and a known bound. From there,
    scaled Newton-Schulz steps need only products, and the bound says how many.
    """
    xp, x = namespace(stack), double(stack)
    for _ in range(_MOST_NEWTON_STEPS):
        try:
            with checked(x):
                inverse = xp.linalg.inv(x).mT
        except np.linalg.LinAlgError:
            break
        scale = ((_squares(inverse) / _squares(x)) ** 0.25)[:, None, None]
        x = x * (scale / 2) + inverse * (0.5 / scale)
        if float(xp.max(_squares(x))) - x.shape[1] + 1 <= _NEWTON_ABOVE**2:
            return _by_products(single(x))
    return polar(double(stack))


def _squares(stack: Array) -> Array:
    flat = namespace(stack).reshape(stack, (stack.shape[0], -1))
    return namespace(stack).vecdot(flat, flat)


def _by_products(x: Array) -> Array:
    """The polar factors of matrices whose singular values are 1 or more."""
    xp, eye = namespace(x), like(np.eye(x.shape[1]), x)
    gram = x.mT @ x
    most = (1 + float(xp.max(_squares(gram - eye))) ** 0.5) ** 0.5 * 1.001
    low, scale = 1 / most, 1 / most
    while True:  # singular values of scale * x lie between low and 1
        stretch = (3 / (1 + low + low**2)) ** 0.5
        gram *= -0.5 * (stretch * scale) ** 3
        gram += eye * (1.5 * stretch * scale)
        x, scale, low = x @ gram, 1.0, stretch * low * (3 - (stretch * low) ** 2) / 2
        if 1 - low < _ORTHOGONAL:
            return x
        gram = x.mT @ x
