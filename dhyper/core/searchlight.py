"""Orthogonal maps of overlapping neighbourhoods, in batches of one size. Series are (voxel, time) here."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dhyper.core.arrays import Array, double, like, namespace, single, take, to_host
from dhyper.core.procrustes import polar_stack

_BATCH_CELLS = 2**18
# Where the data leave a rotation free, as with fewer rows than voxels, this picks the one nearest the identity.
_NUDGE = 1e-8


class Tile(NamedTuple):
    """Searchlights that lie together, by rising size. Their maps are kept end to end, each in C order."""

    voxels: np.ndarray  # all that they touch, as sorted positions in the template
    sizes: np.ndarray
    members: np.ndarray  # of one searchlight after another, as positions in `voxels`
    weights: np.ndarray  # of each member; a voxel's add up to 1 over all tiles

    @property
    def n_entries(self) -> int:
        return int((self.sizes.astype(int) ** 2).sum())

    @property
    def shares(self) -> np.ndarray:
        """How much of each voxel's weight is in this tile."""
        return np.bincount(self.members, self.weights, self.voxels.size).astype(np.float32)

    def batches(self, n_rows: int) -> Iterator[tuple[np.ndarray, np.ndarray, slice]]:
        """Members and weights as (searchlight, member), and where those searchlights' maps are kept."""
        member = entry = 0
        for size, count in np.transpose(np.unique(self.sizes, return_counts=True)).tolist():
            most = max(_BATCH_CELLS // (size * max(size, n_rows)), 1)
            for done in range(0, count, most):
                n = min(most, count - done) * size
                members, weights = (each[member : member + n] for each in (self.members, self.weights))
                yield members.reshape(-1, size), weights.reshape(-1, size), slice(entry, entry + n * size)
                member, entry = member + n, entry + n * size


def batch_bytes(size: int, n_rows: int) -> int:
    """A task's memory for one batch of searchlights."""
    return 8 * 10 * max(_BATCH_CELLS, size * max(size, n_rows))


def rotations(x: Array, target: Array, used: np.ndarray) -> Array:
    """polar(X'G) for a stack of searchlights. Voxels that are not `used` are zero in both, and stay in place."""
    xp = namespace(x)
    size = x.shape[1]
    products = double(x) @ double(target).mT
    norms = to_host(xp.linalg.matrix_norm(products))
    diagonals = np.where(norms > 0, norms, 1)[:, None] * np.where(used, _NUDGE, 1)
    products = products + like(diagonals[:, None, :], products) * like(np.eye(size), products)
    return polar_stack(products)


class Rotated(NamedTuple):
    """What one tile adds to its voxels. Host arrays."""

    maps: np.ndarray
    total: np.ndarray  # the weighted sum of the rotated series
    energy: np.ndarray  # the weighted sum of their sums of squares


def fit_tile(tile: Tile, x: Array, target: Array, used: np.ndarray) -> Rotated:
    """Rotate each searchlight of centred `x` onto the same voxels of the centred `target`."""
    xp = namespace(x)
    result = Rotated(np.empty(tile.n_entries, np.float32), np.zeros(x.shape, np.float32), np.zeros(used.size))
    for members, weights, entries in tile.batches(x.shape[1]):
        local = _stacked(x, members)
        maps = single(rotations(local, _stacked(target, members), used[members]))
        rotated = maps.mT @ local
        result.maps[entries] = to_host(maps).ravel()
        np.add.at(result.energy, members, weights * to_host(xp.vecdot(rotated, rotated)))
        _add(result.total, members, weights, rotated)
    return result


def apply_tile(tile: Tile, x: Array, maps: np.ndarray, *, inverse: bool) -> np.ndarray:
    """The weighted sum of each searchlight's series under its map, or under the transpose."""
    total = np.zeros(x.shape, np.float32)
    for members, weights, entries in tile.batches(x.shape[1]):
        local = like(maps[entries].reshape(*members.shape, -1), x)
        _add(total, members, weights, (local if inverse else local.mT) @ _stacked(x, members))
    return total


def _stacked(x: Array, members: np.ndarray) -> Array:
    return namespace(x).reshape(take(x, members.ravel(), 0), (*members.shape, x.shape[1]))


def _add(total: np.ndarray, members: np.ndarray, weights: np.ndarray, series: Array) -> None:
    weighted = to_host(series * like(weights[:, :, None], series))
    for voxels, values in zip(members, weighted, strict=True):
        total[voxels] += values
