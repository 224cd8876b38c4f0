"""A few hundred voxels of each subject, which stand for its data in the guard's checks."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask import delayed

from dhyper.core.arrays import floating, take, to_host
from dhyper.core.blocks import Block, fetch, fetch_rows
from dhyper.core.subjects import Subjects, as_subjects
from dhyper.core.tasks import share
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


def add_samples(subjects: Subjects, wanted: dict[int, np.ndarray] | None = None) -> list[Any]:
    """Delayed arguments that arrive as Samples: of a new choice of voxels for everyone, or of those `wanted`.

    `wanted` has voxel ids for some subjects, by rising position in the subjects.
    """
    samples = []
    for index, voxel_id, columns in _sampled(subjects, wanted):
        source = subjects.data[index]
        numbers = _blocks_of(columns, source.edges)
        blocks = [block for n in numbers for block in source.blocks(range(n, n + 1))]
        removed = [each[index].blocks() for each in subjects.standardizing] or [[], []]
        samples.append(delayed(_read)(blocks, *removed, share((voxel_id, columns, subjects.has_time[index]))))
    return samples


def sampled_blocks(subjects: Subjects) -> list[list[int]]:
    """The numbers of the blocks that a fit reads for each subject's sample."""
    return [_blocks_of(columns, subjects.data[index].edges) for index, _, columns in _sampled(subjects, None)]


def _blocks_of(columns: np.ndarray, edges: list[int]) -> list[int]:
    return np.unique(np.searchsorted(edges, columns[columns >= 0], "right") - 1).tolist()


def narrowed(study: xr.Dataset) -> xr.Dataset:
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
            yield index, wanted[index], _found(wanted[index], np.where(present, ids, PADDING))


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


def _found(wanted: np.ndarray, ids: np.ndarray) -> np.ndarray:
    """The column of each wanted voxel id, or -1."""
    columns = np.flatnonzero(np.isin(ids, wanted[wanted != PADDING]))
    column_of = dict(zip(ids[columns].tolist(), columns.tolist(), strict=True))
    return np.array([column_of.get(each, -1) for each in wanted.tolist()])


def _read(
    blocks: list[Block], means: list[Block], stds: list[Block], which: tuple[np.ndarray, ...]
) -> Sample:
    voxel_id, columns, has_time = which
    values = _columns(blocks, columns) if blocks else np.full((has_time.size, columns.size), np.nan)
    values[~has_time] = np.nan
    values[:, ~np.isfinite(values[has_time]).all(axis=0)] = np.nan  # the pass over all voxels refuses those
    return Sample(voxel_id, values, _columns(means, columns), _columns(stds, columns))


def _columns(blocks: list[Block], columns: np.ndarray) -> np.ndarray:
    values = np.empty((0, columns.size))
    for block in blocks:
        inside = (columns >= block.start) & (columns < block.stop)
        part = to_host(floating(take(block.load(), columns[inside] - block.start, 1)))
        if not len(values):
            values = np.full((len(part), columns.size), np.nan)
        values[:, inside] = part
    return values
