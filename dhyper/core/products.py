"""The products that touch every voxel. They are float32, which is twice as fast; their sums are float64."""

from collections.abc import Iterable

import numpy as np

from dhyper.core.arrays import Array, double, like, single, to_host
from dhyper.core.linalg import centred, norm


def column_means(x: Array) -> Array:
    """Not finite for a column with a NaN or an infinity, so this is the check for those too."""
    with np.errstate(invalid="ignore", over="ignore"):
        return like(np.full(x.shape[0], 1 / x.shape[0]), x) @ x


def levelled(x: Array, means: Array) -> tuple[Array, Array | None]:
    """A block as float32, less its means if they would cost the products precision; and what was taken off.

    Whatever mean remains is removed from the products, which spares standardized data a copy.
    """
    sample = x[:: max(x.shape[0] // 16, 1), :] - means
    if norm(means) * sample.shape[0] ** 0.5 <= 0.5 * norm(sample):
        return single(x), None
    return single(x - means), means


def inner_products(blocks: Iterable[Array]) -> Array:
    """The sum of x x' over blocks."""
    total = None
    for x in blocks:
        with np.errstate(over="ignore", invalid="ignore"):
            product = x @ x.T  # NumPy sees the transpose, and computes half of it
            if total is None:
                total = double(product)
            else:
                total += product
    return total


def sketch(blocks: Iterable[Array], probe: np.ndarray) -> tuple[Array, float]:
    """K probe and the trace of K, without forming K."""
    image, energy, near = 0.0, 0.0, None
    for block in blocks:
        x = centred(block)
        near = like(probe, x) if near is None else near
        image = image + double(x @ (x.T @ near))
        energy += norm(x) ** 2
    return image, energy


def less_means(x: Array, means: np.ndarray) -> Array:
    """Rows less the voxels' float64 means, as float32. A large mean is taken off in two parts, to lose no digits."""
    rounded = like(means, x)
    with np.errstate(invalid="ignore", over="ignore"):
        rest = single(x - rounded)
        rest -= like(means - to_host(rounded), rest)
    return rest
