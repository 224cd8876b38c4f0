"""Bringing subjects' rows onto chosen voxels of one standard grid, a few whole regions at a time."""

import itertools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
from dask import delayed
from dask.delayed import Delayed
from nibabel.affines import apply_affine
from scipy import sparse

from dhyper.core.arrays import to_host
from dhyper.core.blocks import Block
from dhyper.core.memory import check_task_memory
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.tasks import compute, lazy_array, share
from dhyper.errors import InputError, listing
from dhyper.store.study import block_width

_BYTES_PER_CELL = 24
_LEAST_SHARE = 0.5  # of a standard voxel's interpolation weights that must fall on present voxels


class Placement(NamedTuple):
    """How a subject's grid lies in the standard one."""

    geometry: str
    standard: str
    transform: np.ndarray | None  # from the subject's millimetres to the standard ones; None on the same grid

    def neighbours(self, cells: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each corner around these standard cells: the subject's cell, or -1, and its trilinear weight."""
        if self.transform is None:
            yield cells, np.ones(len(cells))
            return
        own, standard = json.loads(self.geometry), json.loads(self.standard)
        to_own = np.linalg.solve(self.transform @ own["affine"], standard["affine"])
        # Rounded, so that a centre that falls on a centre takes nothing from its neighbours.
        points = apply_affine(to_own, np.column_stack(np.unravel_index(cells, standard["shape"]))).round(4)
        for offset in itertools.product((0, 1), repeat=3):
            corner = np.floor(points).astype(int) + offset
            inside = ((corner >= 0) & (corner < own["shape"])).all(axis=1)
            cell = np.ravel_multi_index(tuple(corner.T), own["shape"], mode="clip")
            yield np.where(inside, cell, -1), np.prod(1 - np.abs(points - corner), axis=1)


class _Source(NamedTuple):
    placement: Placement
    ids: np.ndarray
    present: np.ndarray

    def matrix(self, cells: np.ndarray) -> sparse.csr_array:
        """(cell, column): the interpolation from present voxels. A cell that they do not cover has no entry."""
        column_of = np.full(np.prod(json.loads(self.placement.geometry)["shape"]) + 1, -1, np.int32)
        column_of[self.ids[self.present]] = np.flatnonzero(self.present)
        corners, weights = map(np.array, zip(*self.placement.neighbours(cells), strict=True))
        columns = column_of[corners]
        weights[columns < 0] = 0
        shares = weights.sum(axis=0)
        corner, cell = np.nonzero(weights * (shares >= _LEAST_SHARE))
        entries = (weights[corner, cell] / shares[cell]).astype(np.float32), (cell, columns[corner, cell])
        return sparse.csr_array(entries, (len(cells), len(self.ids)))


class Resampled(NamedTuple):
    """What a task receives."""

    values: np.ndarray  # (present row, cell), 0 where a cell is not covered
    covered: np.ndarray


class Resampling:
    """Subjects on some standard cells, which are sorted by region. Making it reads the voxel ids and no data."""

    def __init__(
        self, subjects: Subjects, placements: list[Placement], cells: np.ndarray, region: np.ndarray
    ) -> None:
        n_rows = subjects.has_time.shape[1]
        self.pieces = _whole_regions(region, block_width(n_rows, 2**30))
        widest = max(piece.stop - piece.start for piece in self.pieces)
        job = f"A region of {n_rows:,} rows by {widest:,} voxels"
        check_task_memory(
            _BYTES_PER_CELL * (n_rows + 32) * widest, job, "Use fewer rows or smaller regions. "
        )
        self._subjects, self._placements, self._cells = subjects, placements, cells
        parts = self.share(cells)
        tasks = [
            delayed(_needed_blocks)(self._source(index), parts, np.array(source.edges))
            for index, source in enumerate(subjects.data)
        ]
        self._blocks = compute(tasks, "Matching voxels")
        if outside := [name for name, own in zip(subjects.ids, self._blocks, strict=True) if not any(own)]:
            raise InputError(
                f"Subject {listing(outside)} has no voxel in any of the regions. Check that the atlas and the "
                "transforms belong to these data."
            )

    def share(self, values: np.ndarray) -> list[Delayed]:
        """Each piece's part of an array that lies along the cells."""
        return [share(values[..., piece]) for piece in self.pieces]

    def rows(self) -> Callable[[int, int], Delayed]:
        """Gives, for a subject and a piece, a task argument that arrives as Resampled."""
        subjects, cells = self._subjects, self.share(self._cells)

        def argument(index: int, number: int) -> Delayed:
            blocks = [subjects.data[index].blocks(range(i, i + 1))[0] for i in self._blocks[index][number]]
            empty = subjects.reader(index, slice(0, 0))
            return delayed(_resample)(empty, blocks, self._source(index), cells[number])

        return argument

    def covered(self) -> da.Array:
        """Lazily, the (subject, cell) mask of what each subject has."""
        n = len(self._placements)
        cells, blocks = self.share(self._cells), np.empty((n, 1), object)
        for index in range(n):
            blocks[index, 0] = delayed(_covered)(self._source(index), cells)
        return lazy_array("has_voxel", blocks, ((1,) * n, (len(self._cells),)), bool)

    def _source(self, index: int) -> Delayed:
        vectors = (each[index].whole() for each in (self._subjects.voxel_id, self._subjects.has_voxel))
        return delayed(_Source)(share(self._placements[index]), *vectors)


def _whole_regions(region: np.ndarray, width: int) -> list[slice]:
    """Stretches of at most `width` cells, but for a region that is wider."""
    ends, cuts = [*(np.flatnonzero(np.diff(region)) + 1).tolist(), len(region)], [0]
    for end, following in itertools.pairwise(ends):
        if following - cuts[-1] > width:
            cuts.append(end)
    return [slice(*pair) for pair in itertools.pairwise([*cuts, len(region)])]


def _needed_blocks(source: _Source, pieces: list[np.ndarray], edges: np.ndarray) -> list[list[int]]:
    ids = source.ids[source.present]
    if np.unique(ids).size < ids.size:
        raise InputError("A voxel of a subject stands twice, so voxels cannot be matched by id.")
    return [
        (np.unique(np.searchsorted(edges, source.matrix(each).indices, "right")) - 1).tolist()
        for each in pieces
    ]


def _covered(source: _Source, pieces: list[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.diff(source.matrix(each).indptr) > 0 for each in pieces])[None]


def _resample(reader: BlockReader, blocks: list[Block], source: _Source, cells: np.ndarray) -> Resampled:
    matrix = source.matrix(cells)
    used = np.bincount(matrix.indices, minlength=matrix.shape[1]) > 0
    total: Any = np.zeros((len(cells), reader.rows.sum()), np.float32)
    if total.size:
        for columns, x, _ in replace(reader, blocks=blocks, stop=len(used), voxels=used).cells():
            total += matrix[:, columns] @ to_host(x).T
    return Resampled(total.T, np.diff(matrix.indptr) > 0)
