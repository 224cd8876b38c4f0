"""From a subject's blocks of columns to spatial tiles, and from overlapping tiles back to blocks.

Columns may be in any order, as when they are sorted by region, so a tile takes its voxels from whichever
blocks hold them. Each tile adds to its halo too, so no searchlight is computed twice.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from dask import delayed
from dask.delayed import Delayed

from dhyper.core.arrays import Place, to_host
from dhyper.core.blocks import Block, fetch_rows, streams
from dhyper.core.searchlight import Tile
from dhyper.core.searchlights import Searchlights
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.tasks import share
from dhyper.errors import InputError
from dhyper.store.study import block_width


def even_edges(n_rows: int, n_voxels: int) -> list[int]:
    return [*range(0, n_voxels, block_width(n_rows, n_voxels)), n_voxels]


def find_columns(wanted: np.ndarray, ids: np.ndarray, present: np.ndarray) -> np.ndarray:
    """The column of each of the sorted `wanted` voxel ids, or -1."""
    own = np.flatnonzero(present)
    at = np.minimum(np.searchsorted(wanted, ids[own]), wanted.size - 1)
    found = wanted[at] == ids[own]
    columns = np.full(wanted.size, -1, np.int32)
    columns[at[found]] = own[found]
    return columns


def blocks_by_tile(lights: Searchlights, columns: np.ndarray, edges: Sequence[int]) -> list[list[int]]:
    block = np.searchsorted(edges, columns, "right") - 1
    return [np.setdiff1d(block[tile.voxels], [-1]).tolist() for tile in lights.tiles]


class Layout:
    """Where subjects keep the template's voxels, from a study's or a model's coordinates."""

    def __init__(self, lights: Searchlights, coords: Mapping[Any, Any]) -> None:
        self._lights = lights
        self._subjects = coords["subject"].values
        self._arrays = [coords[name].data for name in ("voxel_id", "has_voxel")]
        self._streams = [streams(array) for array in self._arrays]

    def each(self) -> Iterator[np.ndarray]:
        """Each subject's column of every position, on the client."""
        for subject, ids, present in zip(self._subjects, *map(fetch_rows, self._arrays), strict=True):
            if np.unique(ids[present]).size < present.sum():
                raise InputError(f"Subject {str(subject)!r} has some voxel twice. Select each voxel once.")
            yield find_columns(self._lights.voxel_id, ids, present)

    def add(self, tiling: "Tiling", index: int) -> Delayed:
        """The same for one subject, in a task."""
        vectors = [each[index].whole() for each in self._streams]
        return delayed(find_columns)(tiling.voxel_id, *vectors)


class Tiling:
    """The tiles, within one graph."""

    def __init__(self, lights: Searchlights) -> None:
        self.voxel_id = share(lights.voxel_id)
        self.tiles = [share(tile) for tile in lights.tiles]

    def add_up(
        self, parts: list[Delayed], columns: Delayed | None, touched: list[list[int]], edges: Sequence[int]
    ) -> list[Delayed]:
        """Each block's (column, time) sum of the tiles' `parts`, as a call; None if no tile touches it.

        `columns` says where each position goes; without it, positions are columns.
        """
        pieces: list[list[Delayed]] = [[] for _ in edges[1:]]
        for part, tile, blocks in zip(parts, self.tiles, touched, strict=True):
            for block in blocks:
                pieces[block].append(delayed(_cut)(part, tile, columns, *edges[block : block + 2]))
        return [delayed(_add_pieces)(own, int(n)) for own, n in zip(pieces, np.diff(edges), strict=True)]


def _cut(
    part: np.ndarray, tile: Tile, columns: np.ndarray | None, start: int, stop: int
) -> tuple[np.ndarray, np.ndarray]:
    own = tile.voxels if columns is None else columns[tile.voxels]
    inside = (own >= start) & (own < stop)
    return own[inside] - start, part[inside]


def _add_pieces(pieces: list[tuple[np.ndarray, np.ndarray]], width: int) -> np.ndarray | None:
    if not pieces:
        return None
    total = np.zeros((width, pieces[0][1].shape[1]), np.float32)
    for columns, values in pieces:
        total[columns] += values
    return total


class Series(NamedTuple):
    """One subject's present rows in one tile."""

    values: np.ndarray  # (voxel, time), on the host; zero where not `present`
    present: np.ndarray
    rows: np.ndarray
    place: Place  # of the blocks


class Reader:
    """A subjects' data, a tile at a time."""

    def __init__(self, subjects: Subjects, lights: Searchlights) -> None:
        self.subjects, self.layout = subjects, Layout(lights, subjects.coords)
        self._times = subjects.coords["time"].values
        self.touched = [
            blocks_by_tile(lights, columns, source.edges)
            for columns, source in zip(self.layout.each(), subjects.data, strict=True)
        ]

    def series(self, tiling: Tiling, index: int, columns: Delayed) -> list[Delayed]:
        """For each tile, a task argument that arrives as Series. `columns` is from `layout.add`."""
        source = self.subjects.data[index]
        about = share((self.subjects.ids[index], self.subjects.has_time[index], self._times))
        return [
            delayed(_read)([source.blocks(range(b, b + 1))[0] for b in blocks], tile, columns, about)
            for tile, blocks in zip(tiling.tiles, self.touched[index], strict=True)
        ]


def _read(
    blocks: list[Block], tile: Tile, columns: np.ndarray, about: tuple[str, np.ndarray, np.ndarray]
) -> Series:
    subject, rows, times = about
    own, stop = columns[tile.voxels], blocks[-1].stop if blocks else 0
    position = np.full(stop, -1, np.int32)
    position[own[own >= 0]] = np.flatnonzero(own >= 0)
    values, place = np.zeros((own.size, rows.sum()), np.float32), Place("numpy")
    for found, x, _ in BlockReader(subject, blocks, 0, stop, rows, position >= 0, times).cells():
        place, host = Place.of(x), to_host(x)
        values = values.astype(np.result_type(values, host), copy=False)
        values[position[found]] = host.T
        del x, host  # before the next block is read
    return Series(values, own >= 0, rows, place)
