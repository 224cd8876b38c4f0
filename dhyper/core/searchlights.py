"""Placing searchlights over the voxels, and grouping them into tiles that one task can hold."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np
import xarray as xr

from dhyper.core.decompose import block_bytes
from dhyper.core.memory import check_task_memory, client_budget
from dhyper.core.neighbours import Structure
from dhyper.core.searchlight import Tile, batch_bytes
from dhyper.errors import InputError, TooLargeError

PAGE = 1024  # a subject's maps are stored as (page, entry), with the same number of pages for each tile

_SLACK = 1e-4  # on a grid, voxels lie at exactly the radius, and headers round their affines
_TILE_ENTRIES = 2**21
_TILE_CELLS = 2**21  # of a tile's series, before its halo
_BYTES_PER_MEMBER = 64  # while they are being placed


@dataclass(frozen=True)
class Searchlights:
    """All searchlights, tile after tile. A voxel's position is its place in `voxel_id`."""

    voxel_id: np.ndarray  # sorted
    centre: np.ndarray  # the `voxel_id` of each
    size: np.ndarray
    member: np.ndarray  # positions, of one searchlight after another
    weight: np.ndarray
    tile_size: np.ndarray  # in searchlights

    def arrays(self) -> dict[str, tuple[str, np.ndarray]]:
        """For a model's state."""
        dims = ("template_voxel", "searchlight", "searchlight", "member", "member", "tile")
        return {
            f"searchlight_{field.name}": (dim, getattr(self, field.name))
            for field, dim in zip(fields(self), dims, strict=True)
        }

    @classmethod
    def of(cls, state: xr.Dataset) -> "Searchlights":
        return cls(*(state[f"searchlight_{field.name}"].values for field in fields(cls)))

    @cached_property
    def tiles(self) -> list[Tile]:
        cuts = np.cumsum(self.tile_size)[:-1]
        members, weights = (np.split(x, np.cumsum(self.size)[cuts - 1]) for x in (self.member, self.weight))
        tiles = []
        for sizes, member, weight in zip(np.split(self.size, cuts), members, weights, strict=True):
            voxels, local = np.unique(member, return_inverse=True)
            tiles.append(Tile(voxels, sizes, local.astype(np.int32), weight))
        return tiles

    @cached_property
    def tile_pages(self) -> int:
        return -(-max(tile.n_entries for tile in self.tiles) // PAGE)

    def pages(self, tile: int) -> slice:
        return slice(tile * self.tile_pages, (tile + 1) * self.tile_pages)

    def count(self, marked: np.ndarray) -> np.ndarray:
        """How many of each searchlight's voxels a mask over the positions marks."""
        return np.add.reduceat(marked[self.member], np.cumsum(self.size) - self.size, dtype=np.int32)

    def check_memory(self, n_rows: int, advice: str) -> None:
        largest, widest = int(self.size.max()), max(tile.voxels.size for tile in self.tiles)
        reading = min(block_bytes(n_rows), 12 * n_rows * self.voxel_id.size)
        needed = 24 * widest * n_rows + 12 * PAGE * self.tile_pages + batch_bytes(largest, n_rows) + reading
        check_task_memory(needed, f"A tile of searchlights of up to {largest:,} voxels", advice)


def place(
    voxel_id: np.ndarray, structures: list[Structure], radius: float, spacing: float, n_rows: int
) -> Searchlights:
    """Searchlights over the voxels of these structures, which follow each other in `voxel_id`."""
    centres, members, weights = [], [], []
    room = client_budget() // _BYTES_PER_MEMBER
    for centre, near, distances in _cover(structures, radius, spacing):
        centres.append(centre)
        members.append(near.astype(np.int32))
        weights.append(np.maximum(1 - distances / radius, 0))
        if (room := room - near.size) < 0:
            raise TooLargeError(
                f"Searchlights of {radius:g} mm, {spacing:g} mm apart, overlap too much to be kept in memory. "
                "Use a smaller radius or a wider spacing."
            )
    size = np.array([near.size for near in members])
    if size.max() == 1:
        raise InputError(
            f"No voxel has a neighbour within {radius:g} mm. The radius is in mm, not in voxels."
        )

    points = np.concatenate([structure.points for structure in structures])[centres]
    n_tiles = max(-(-(size**2).sum() // _TILE_ENTRIES), -(-voxel_id.size * n_rows // _TILE_CELLS))
    tiles = [
        tile[np.argsort(size[tile], kind="stable")]
        for tile in _bisect(np.arange(size.size), points, size**2, min(n_tiles, size.size))
    ]
    order = np.concatenate(tiles)
    member, weight = (np.concatenate([each[i] for i in order]) for each in (members, weights))
    weight = (weight / np.bincount(member, weight)[member]).astype(np.float32)
    tile_size = np.array([tile.size for tile in tiles])
    return Searchlights(voxel_id, voxel_id[centres][order], size[order], member, weight, tile_size)


def _cover(
    structures: list[Structure], radius: float, spacing: float
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """A voxel becomes a centre unless an earlier centre is nearer than `spacing`. So each gets some weight."""
    start = 0
    for points, ball in structures:
        covered = np.zeros(len(points), bool)
        for voxel in range(len(points)):
            if not covered[voxel]:
                near, distances = ball(voxel, radius * (1 + _SLACK))
                covered[near[distances < spacing * (1 - _SLACK)]] = True
                yield start + voxel, start + near, distances
        start += len(points)


def _bisect(chosen: np.ndarray, points: np.ndarray, cost: np.ndarray, n: int) -> list[np.ndarray]:
    """n compact groups of about equal cost, by cutting across the longest side again and again."""
    if n == 1:
        return [chosen]
    chosen = chosen[np.argsort(points[chosen, np.ptp(points[chosen], axis=0).argmax()], kind="stable")]
    running, half = np.cumsum(cost[chosen]), n // 2
    cut = np.clip(np.searchsorted(running, running[-1] * half / n, "right"), half, chosen.size - (n - half))
    return _bisect(chosen[:cut], points, cost, half) + _bisect(chosen[cut:], points, cost, n - half)
