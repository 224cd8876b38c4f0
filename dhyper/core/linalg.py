"""Small dense factorisations, from what NumPy and CuPy both have."""

import sys
from contextlib import AbstractContextManager, nullcontext

import numpy as np
from array_api_compat import is_cupy_array

from dhyper.core.arrays import Array, double, like, namespace, to_host


def checked(x: Array) -> AbstractContextManager[object]:
    """CuPy ignores a failed factorisation unless it is told not to."""
    return sys.modules["cupyx"].errstate(linalg="raise") if is_cupy_array(x) else nullcontext()


def centred(x: Array) -> Array:
    return x - namespace(x).mean(x, axis=0)


def doubly_centred(square: Array) -> Array:
    """The Gram matrix of centred rows, from that of the rows."""
    xp = namespace(square)
    means = xp.mean(square, axis=0)
    result = square - means
    result -= (means - xp.mean(means))[:, None]
    return result


def eigen(symmetric: Array, *, most: int | None = None, above: float = -np.inf) -> tuple[Array, Array]:
    """Eigenvalues, falling, and their vectors, in float64: at `most` so many, all `above` a floor."""
    xp = namespace(symmetric)
    with checked(symmetric):
        values, vectors = xp.linalg.eigh(double(symmetric))
    n = min(int(xp.count_nonzero(values > above)), most or values.shape[0])
    first = values.shape[0] - n
    if n == 0:
        return values[:0], vectors[:, :0]
    return xp.flip(values[first:]), xp.asarray(xp.flip(vectors[:, first:], axis=1), copy=True)


def norm(x: Array) -> float:
    """The Frobenius norm."""
    return float(namespace(x).linalg.vector_norm(double(x)))


def left_singular(tall: Array, *, most: int | None = None, precision: float = 1e-12) -> tuple[Array, Array]:
    """Squared singular values and left singular vectors, from the smaller of the two Gram matrices."""
    x = double(tall)
    wide = x.shape[0] <= x.shape[1]
    gram = x @ x.T if wide else x.T @ x
    values, vectors = eigen(gram, most=most, above=precision * norm(gram))
    return values, vectors if wide else x @ (vectors / namespace(x).sqrt(values))


def polar(matrix: Array) -> Array:
    """The nearest matrix with orthonormal columns, or rows if it is wide."""
    with checked(matrix):
        left, _, right = namespace(matrix).linalg.svd(matrix, full_matrices=False)
    return left @ right


def power(symmetric: Array, exponent: float, *, precision: float = 1e-13) -> Array:
    """A power of a positive semi-definite matrix, on its range."""
    values, vectors = eigen(symmetric, above=precision * norm(symmetric))
    return (vectors * values**exponent) @ vectors.T


def with_fixed_signs(columns: Array) -> Array:
    """Each column with its largest entry positive; the first of them, where round-off would decide."""
    values = to_host(columns)
    sizes = np.abs(values)
    largest = (sizes >= (1 - 1e-4) * sizes.max(axis=0)).argmax(axis=0)
    return columns * like(np.where(values[largest, np.arange(values.shape[1])] < 0, -1, 1), columns)
