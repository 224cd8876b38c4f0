"""What makes a voxel usable, and what identifies a row."""

from typing import NamedTuple

import numpy as np
import xxhash

from dhyper.core.arrays import Array, double, floating, like, namespace, to_host

NO_ROW_ID = 0
_FLOAT32_STEP = float(np.finfo(np.float32).eps)


class Moments(NamedTuple):
    """Each column's finite values: how many, their mean and their deviation (ddof 0). Host arrays."""

    n: np.ndarray
    mean: np.ndarray
    std: np.ndarray


def moments(block: Array) -> Moments:
    """The moments of each column of a (time, voxel) block, leaving out what is not finite."""
    x = floating(block)
    xp = namespace(x)
    ones = like(np.ones(x.shape[0]), x)
    with np.errstate(invalid="ignore", over="ignore"):
        total = ones @ x
    finite = None
    count = np.full(x.shape[1], x.shape[0])
    if not xp.all(xp.isfinite(total)):
        finite = xp.isfinite(x)
        count = to_host(xp.count_nonzero(finite, axis=0))
        x = xp.where(finite, x, like(0, x))
        total = ones @ x
    n = like(np.maximum(count, 1), x)
    # Two passes, so that a baseline does not cancel the variance away.
    rough = total / n
    rest = x - rough
    if finite is not None:
        rest = xp.where(finite, rest, like(0, x))
    correction = double(ones @ rest / n)
    rest *= rest
    variance = to_host(double(ones @ rest / n) - correction**2)
    return Moments(count, to_host(double(rough) + correction), np.sqrt(np.maximum(variance, 0)))


def varies(mean: np.ndarray, std: np.ndarray) -> np.ndarray:
    """Which voxels vary by more than round-off, of their own mean and of the livelier voxels."""
    alive = std > 2 * _FLOAT32_STEP * np.abs(mean)
    if alive.any():
        alive &= std > 1e-6 * np.quantile(std[alive], 0.99, method="higher")
    return alive


def row_ids(rows: np.ndarray) -> np.ndarray:
    """A positive 63-bit hash of each row's values as float32; NO_ROW_ID for a row that is all one value."""
    values = np.ascontiguousarray(rows, dtype="<f4")
    telling = np.fmax.reduce(values, axis=1) > np.fmin.reduce(values, axis=1)
    hashes = [digest(row) if keep else NO_ROW_ID for row, keep in zip(values, telling, strict=True)]
    return np.array(hashes, np.int64)


def digest(values: np.ndarray) -> int:
    """A positive 63-bit hash of an array's bytes. Stored models hold these, so it can never change."""
    return xxhash.xxh3_64_intdigest(np.ascontiguousarray(values).data) >> 1 or 1


def frozen_stretches(ids: np.ndarray, least: int = 5) -> list[tuple[int, int]]:
    """The first and last row of each stretch where one row stands at least `least` times running."""
    repeats = (ids[1:] == ids[:-1]) & (ids[1:] != NO_ROW_ID)
    edges = np.flatnonzero(np.diff(np.concatenate([[False], repeats, [False]]))).reshape(-1, 2)
    return [(int(first), int(last)) for first, last in edges if last - first + 1 >= least]
