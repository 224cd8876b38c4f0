"""Handing tasks whole regions: many small ones together, from blocks that are each read once."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask import delayed
from dask.delayed import Delayed

from dhyper.core.arrays import Array, keep, like, namespace, spread, take
from dhyper.core.blocks import Block, Stream, fetch, gather, stream
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.errors import InputError

NOBODY = -1  # the batch of a column that no task wants


def columns_by_region(of_voxel: np.ndarray) -> dict[int, np.ndarray]:
    """The rising columns of each region but 0, by rising id."""
    order = np.argsort(of_voxel, kind="stable")
    regions, starts = np.unique(of_voxel[order], return_index=True)
    return {r: own for r, own in zip(regions.tolist(), np.split(order, starts[1:]), strict=True) if r}


def regions_of(subjects: Subjects, method: str) -> dict[int, np.ndarray]:
    of_voxel = subjects.coords["voxel_region"]
    if of_voxel.ndim != 1 or of_voxel.dtype.kind not in "iu":
        raise InputError("voxel_region must be one whole number for each voxel, the same for all subjects.")
    if not (regions := columns_by_region(fetch(of_voxel.data))):
        raise InputError(
            f"{method} needs regions, and these data have none. Make a study with atlas= (--atlas), or with "
            "from_arrays(..., region=...)."
        )
    return regions


def batch_regions(widths: Mapping[int, int], most: float, alone: Iterable[int] = ()) -> list[list[int]]:
    """Runs of regions of at `most` so many voxels in all. A wider one, or one named in `alone`, is its own."""
    runs: list[list[int]] = []
    room, alone = 0.0, set(alone)
    for region, width in widths.items():
        if width > room or region in alone:
            runs.append([])
            room = 0 if region in alone else most
        runs[-1].append(region)
        room -= width
    return runs


def owners(batches: Mapping[int, Sequence[int]], columns: Mapping[int, np.ndarray], n: int) -> np.ndarray:
    """For each of n columns, the number of the batch that wants it."""
    owner = np.full(n, NOBODY, np.int32)
    for number, regions in batches.items():
        for region in regions:
            owner[columns.get(region, [])] = number
    return owner


def wanted_by_block(owner: np.ndarray, edges: Sequence[int]) -> list[tuple[int, ...]]:
    """The batches that want any column of each block."""
    return [tuple(np.setdiff1d(own, [NOBODY]).tolist()) for own in np.split(owner, edges[1:])[:-1]]


class Cut(NamedTuple):
    """Some of a subject's columns, rising. `values` has the present rows, and zeros for absent voxels."""

    columns: np.ndarray
    ids: np.ndarray
    present: np.ndarray
    values: Array

    def of(self, columns: np.ndarray) -> "Cut":
        wanted = np.isin(self.columns, columns)
        return Cut(self.columns[wanted], self.ids[wanted], self.present[wanted], keep(self.values, wanted, 1))


def add_cuts(
    subjects: Subjects, index: int, owner: Any, wanted: Sequence[tuple[int, ...]], *, once: bool
) -> dict[int, list[Any]]:
    """For each batch, task arguments that arrive as the subject's Cuts. `owner` refers to a vector of owners.

    Unless `once`, a block is read within each task that wants it, and is never held between tasks.
    """
    cuts: dict[int, list[Any]] = {}
    edges = subjects.data[index].edges
    for start, stop, numbers in zip(edges, edges[1:], wanted, strict=False):
        reader, ids = subjects.reader(index, slice(start, stop)), subjects.voxel_id[index]
        block = (reader, ids.covering(start, stop), owner)
        read = delayed(_cut)(*block, numbers) if once else None
        for number in numbers:
            cut = (
                delayed(getitem)(read, number)
                if once
                else delayed(getitem)(delayed(_cut)(*block, (number,)), number)
            )
            cuts.setdefault(number, []).append(cut)
    return cuts


def _cut(
    reader: BlockReader, id_blocks: list[Block], owner: np.ndarray, numbers: tuple[int, ...]
) -> dict[int, Cut]:
    columns, cuts = np.arange(reader.start, reader.stop), {}
    ids = gather(id_blocks, columns)
    found, x, _ = next(reader.cells(), (columns[:0], np.zeros((reader.rows.sum(), 0), np.float32), None))
    present = np.isin(columns, found)
    for number in numbers:
        own = owner[columns] == number
        values = spread(keep(x, own[present], 1), present[own], 1)
        # A view would keep the whole block in memory.
        cuts[number] = Cut(columns[own], ids[own], present[own], namespace(x).asarray(values, copy=True))
    return cuts


def joined_cuts(cuts: list[Cut]) -> Cut:
    if len(cuts) == 1:
        return cuts[0]
    *vectors, values = zip(*cuts, strict=True)
    read = next((cut.values for cut in cuts if cut.present.any()), values[0])  # blanks are on the host
    values = tuple(cut.values if cut.present.any() else like(cut.values, read) for cut in cuts)
    columns, ids, present = map(np.concatenate, vectors)
    return Cut(columns, ids, present, namespace(read).concat(values, axis=1))


def without_voxels(subjects: Subjects) -> Subjects:
    """What a task needs to make subjects of its regions."""
    coords = subjects.coords.drop_dims(["voxel", "region"], errors="ignore")
    return Subjects(coords, [], None, subjects.numbered)


def region_subjects(rows: Subjects, subjects: np.ndarray, cuts: Sequence[Cut], region: int) -> Subjects:
    """One region in memory, for the subjects that a mask marks. `cuts` are theirs."""
    coords = rows.coords if subjects.all() else rows.coords.isel(subject=subjects)
    dims = ("subject", "voxel")
    voxels = {
        "has_voxel": xr.Variable(dims, np.array([cut.present for cut in cuts])),
        "voxel_id": xr.Variable(dims, np.array([cut.ids for cut in cuts])),
        "voxel_region": xr.Variable("voxel", np.full(cuts[0].ids.size, region, np.int32)),
    }
    data = [
        stream(spread(cut.values, own, 0)) for cut, own in zip(cuts, rows.has_time[subjects], strict=True)
    ]
    return replace(rows, coords=coords.assign_coords(voxels), data=data)


class _Columns(Stream):
    """Some rising columns of another stream."""

    def __init__(self, source: Stream, columns: np.ndarray) -> None:
        by_block = np.split(columns, np.searchsorted(columns, source.edges[1:-1]))
        self._source, self._columns = source, [(n, own) for n, own in enumerate(by_block) if own.size]
        widths = tuple(own.size for _, own in self._columns)
        super().__init__(self._block, widths, source.n_rows, held=source.held, on_card=source.on_card)

    def _block(self, index: int) -> Delayed:
        number, columns = self._columns[index]
        return delayed(_narrowed)(self._source.block(number), columns, *self.edges[index : index + 2])


def _narrowed(block: Block, columns: np.ndarray, start: int, stop: int) -> Block:
    return Block(lambda: take(block.load(), columns - block.start, 1), start, stop)


def streamed_region(
    subjects: Subjects, subject_ids: np.ndarray, columns: np.ndarray | None = None
) -> Subjects:
    """The subjects that a mask marks, and some rising columns or all, read as they are needed."""
    coords, data = (
        subjects.coords.isel(subject=subject_ids),
        [subjects.data[i] for i in np.flatnonzero(subject_ids)],
    )
    if columns is not None:
        coords = coords.isel(voxel=columns)
        data = [_Columns(source, columns[columns < source.n_voxels]) for source in data]
    return replace(subjects, coords=coords, data=data)
