"""A few hundred voxels of each subject, which stand for its data in the guard's checks."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xarray as xr
from dask.delayed import Delayed

from dhyper.core.blocks import Block, fetch, fetch_rows, gather
from dhyper.core.subjects import Subjects, as_subjects
from dhyper.core.tasks import built
from dhyper.store.schema import PADDING

N_VOXELS = 256
_BLOCKS_PER_PLACE = 10  # a transform may lack a tenth of the voxels, which should not be all of the sample


class Sample(NamedTuple):
    """Some voxels of one subject. An absent row or voxel is NaN."""

    voxel_id: np.ndarray  # (voxel,)
    values: np.ndarray  # (time, voxel)
    # (run, voxel): what standardizing took out. They have no rows if that is not known.
    voxel_mean: np.ndarray
    voxel_std: np.ndarray


@dataclass(frozen=True)
class SampleReader:
    """What a task receives, so that it reads one subject's Sample itself."""

    voxel_id: np.ndarray  # (voxel,)
    columns: np.ndarray  # (voxel,): where each is in the data, or -1
    has_time: np.ndarray
    values: list[Block]
    voxel_mean: list[Block]
    voxel_std: list[Block]

    def load(self) -> Sample:
        values = self._read(self.values, self.has_time.size)
        values[~self.has_time] = np.nan
        # A voxel with a stray NaN counts as absent here. The pass over all voxels refuses it.
        values[:, ~np.isfinite(values[self.has_time]).all(axis=0)] = np.nan
        return Sample(self.voxel_id, values, self._read(self.voxel_mean), self._read(self.voxel_std))

    def _read(self, blocks: list[Block], rows_if_none: int = 0) -> np.ndarray:
        if not blocks:
            return np.full((rows_if_none, self.columns.size), np.nan)
        found = gather(blocks, self.columns[self.columns >= 0])
        values = np.full((len(found), self.columns.size), np.nan)
        values[:, self.columns >= 0] = found
        return values


def sample_readers(
    subjects: Subjects, wanted: dict[int, np.ndarray] | None = None
) -> list[SampleReader | Delayed]:
    """Task arguments that arrive as SampleReaders, of a new choice of voxels for every subject.

    With `wanted`, which maps some subjects' positions to voxel ids, they are of those subjects and voxels.
    """
    readers = []
    for index, voxel_id, columns in _sampled(subjects, wanted):
        blocks = subjects.data[index].holding(columns)
        removed = [each[index].holding(columns) for each in subjects.standardizing] or [[], []]
        readers.append(built(SampleReader, voxel_id, columns, subjects.has_time[index], blocks, *removed))
    return readers


def sampled_blocks(subjects: Subjects) -> list[list[int]]:
    """The numbers of the blocks that a fit reads for each subject's sample."""
    return [
        np.unique(np.searchsorted(subjects.data[index].edges, columns[columns >= 0], "right") - 1).tolist()
        for index, _, columns in _sampled(subjects, None)
    ]


def sampled_study(study: xr.Dataset) -> xr.Dataset:
    """The study's sampled voxels, read once and kept, for checking several folds."""
    columns = np.unique([own for _, _, own in _sampled(as_subjects(study), None)])
    return study["bold"].isel(voxel=columns[columns >= 0]).persist().to_dataset()


def _sampled(
    subjects: Subjects, wanted: dict[int, np.ndarray] | None
) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each sampled subject's position, its voxel ids and their columns."""
    in_atlas = np.broadcast_to(
        fetch(subjects.coords["voxel_region"].data) != 0, subjects.coords["voxel_id"].shape
    )
    every_id, masks = (fetch_rows(subjects.coords[name].data) for name in ("voxel_id", "has_voxel"))
    complete = (subjects.n_voxels == in_atlas.shape[1]).all()  # then the masks need not be read again
    for index, (source, ids) in enumerate(zip(subjects.data, every_id, strict=True)):
        present = np.ones(ids.size, bool) if complete else next(masks)
        if wanted is None:
            inside = present & in_atlas[index]
            columns = _chosen(np.flatnonzero(inside if inside.any() else present), ids, source.edges)
            yield index, np.where(columns < 0, PADDING, ids[columns]), columns
        elif index in wanted:
            columns = positions(np.where(present, ids, PADDING), wanted[index])
            yield index, wanted[index], np.where(wanted[index] == PADDING, -1, columns)


def _chosen(columns: np.ndarray, ids: np.ndarray, edges: list[int]) -> np.ndarray:
    """N_VOXELS of the columns, then -1. They lie in one or two blocks, so that little is read.

    Within those, a hash of the ids picks them and orders them, so subjects on one grid get much the same voxels.
    """
    blocks = np.searchsorted(edges, columns, "right")
    near = np.zeros(columns.size, bool)
    for place in [0.5] if len(edges) <= _BLOCKS_PER_PLACE + 1 else [0.3, 0.7]:
        middle = int(place * columns.size)
        own = blocks == blocks[middle : middle + 1]
        if own.sum() < N_VOXELS:
            own[max(middle - N_VOXELS // 2, 0) :][:N_VOXELS] = True
        near |= own
    hashes = ids[columns[near]].astype(np.uint32) * np.uint32(2654435761)
    chosen = columns[near][np.argsort(hashes)[:N_VOXELS]]
    return np.pad(chosen, (0, N_VOXELS - chosen.size), constant_values=-1)


def positions(ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each of `wanted` stands in `ids`, or -1."""
    order = np.argsort(ids, kind="stable")
    found = order[np.minimum(np.searchsorted(ids, wanted, sorter=order), len(ids) - 1)]
    return np.where(ids[found] == wanted, found, -1)
