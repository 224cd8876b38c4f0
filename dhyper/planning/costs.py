"""The terms in which every kind of fit is costed."""

import math
from collections import Counter
from typing import NamedTuple

import dask.array as da
import dask.core
import numpy as np
import xarray as xr

from dhyper.core.blocks import fetch_rows
from dhyper.core.memory import Workers, active_workers
from dhyper.core.shelf import Shelves
from dhyper.core.subjects import Subjects
from dhyper.core.tasks import FAN_IN
from dhyper.guard.sample import N_VOXELS, sampled_blocks

METADATA_BYTES = 2**16  # of a model's store: a few dozen arrays, and its settings
_SAMPLE_BYTES, _SAMPLE_ROW_BYTES = 76_000, 80  # of the leak guard's arrays, for each subject


class Step(NamedTuple):
    """One stage of a fit. No two run at once."""

    name: str
    task_bytes: int
    n_tasks: int  # the most that can run at once
    held_bytes: int = 0  # results that wait on one worker for other tasks, and can spill
    passes: int = 0
    bytes_read: int = 0

    def running_bytes(self, workers: Workers) -> int:
        return min(workers.threads, self.n_tasks) * self.task_bytes


class Cost(NamedTuple):
    steps: list[Step]
    model_bytes: int
    notes: tuple[str, ...] = ()
    library_bytes: int = 0  # of what its tasks import, beyond NumPy, Zarr and xarray


def waiting(n_parts: int) -> int:
    """The most parts of a tree's sum that wait for the rest of their group while another is made."""
    return max(sum(map(int, np.base_repr(done, FAN_IN))) for done in range(max(n_parts, 1)))


def shelf_bytes(item_bytes: int, n_items: int, *, stored: bool) -> int:
    """A worker's share of a shelf, unless that goes to files."""
    workers = active_workers()
    if item_bytes * n_items > Shelves().room and (stored or not workers.remote):
        return 0
    return item_bytes * math.ceil(n_items / max(workers.number, 1))


def bookkeeping_bytes(subjects: Subjects) -> int:
    """What any model of a study stores beside its maps: which voxels and rows it has seen."""
    names = ("geometry", "subject", "space_id")
    text = sum(len(str(each)) for name in names for each in subjects.coords[name].values)
    by_subject = 9 * subjects.coords.sizes["voxel"] + 20 * subjects.has_time.shape[1]
    return METADATA_BYTES + text + len(subjects.ids) * by_subject


def stored_bytes(array: xr.DataArray) -> int:
    """The bytes that are read for all of an array. Chunks are read whole, whichever rows are selected."""
    values = array.data
    if not isinstance(values, da.Array):
        return int(array.nbytes)
    needed = values.dask.cull(set(dask.core.flatten(values.__dask_keys__())))
    n_reads = Counter(key[0] for key in needed if isinstance(key, tuple))
    sizes = [
        n_reads[name] * math.prod(notes["chunksize"]) * notes["dtype"].itemsize
        for name, layer in values.dask.layers.items()
        if name.startswith("read-bold-") and (notes := layer.collection_annotations)
    ]
    return sum(sizes) or int(array.nbytes)


class Reading:
    """What it costs to read each block of each subject. A block without a present voxel is never read."""

    def __init__(self, subjects: Subjects, total: int) -> None:
        column = total / sum(source.n_voxels for source in subjects.data)
        self.blocks = [
            np.diff(source.edges) * column * np.logical_or.reduceat(present, source.edges[:-1])
            for source, present in zip(
                subjects.data, fetch_rows(subjects.coords["has_voxel"].data), strict=True
            )
        ]
        self._edges = [source.edges for source in subjects.data]

    def of(self, columns: np.ndarray | None = None) -> np.ndarray:
        """For each subject, the bytes of the blocks that hold any of these columns, or of all."""
        if columns is None:
            return np.array([own.sum() for own in self.blocks])
        touched = {
            e: np.unique(np.searchsorted(e, columns, "right")) - 1 for e in set(map(tuple, self._edges))
        }
        return np.array(
            [own[touched[tuple(e)]].sum() for own, e in zip(self.blocks, self._edges, strict=True)]
        )


def with_guard(cost: Cost, subjects: Subjects, reading: Reading, *, keeps_sample: bool = True) -> Cost:
    """A fit's cost with the leak guard's, which reads a block or two of each subject."""
    n_subjects, n_times = subjects.has_time.shape
    read = sum(
        own[blocks].sum() for own, blocks in zip(reading.blocks, sampled_blocks(subjects), strict=True)
    )
    block = 4 * n_times * int(np.diff(subjects.data[0].edges).max())
    step = Step("Checking for leaks", block + 64 * n_times * N_VOXELS, n_subjects, bytes_read=round(read))
    kept = keeps_sample * n_subjects * (_SAMPLE_BYTES + _SAMPLE_ROW_BYTES * n_times)
    return cost._replace(steps=[*cost.steps, step], model_bytes=cost.model_bytes + kept)
