"""Connectivity profiles: each voxel's covariance with each region's standardized mean, a block at a time."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from dask import delayed
from dask.delayed import Delayed

from dhyper.core.arrays import Array, double, like, namespace, single, spread, take, to_host
from dhyper.core.blocks import Block, Stream
from dhyper.core.quality import NO_ROW_ID
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.tasks import active_client, persist, share, tree
from dhyper.store.schema import NO_SCAN

_SPAN_VOXELS = 65536
_FOLDS = 5


def profile_subjects(
    subjects: Subjects, columns: Mapping[int, np.ndarray], targets: np.ndarray
) -> tuple[Subjects, np.ndarray]:
    """The subjects with a row for each target region, and its voxels' means in time. It reads the data once."""
    target_of = np.full(subjects.coords.sizes["voxel"], -1, np.int32)
    for number, region in enumerate(targets.tolist()):
        target_of[columns.get(region, [])] = number
    results = []
    shared, run = share(target_of), subjects.coords["run"].values
    for index, source in enumerate(subjects.data):
        readers = [subjects.reader(index, source.columns(span)) for span in source.spans(_SPAN_VOXELS)]
        sums = tree(_add, [delayed(_sum_regions)(reader, shared, targets.size) for reader in readers])
        weights = delayed(_standardize)(sums, run[subjects.has_time[index]])
        results += [weights, delayed(_facts)(sums, weights)]
    held, client = persist(results, "Averaging regions"), active_client()
    means, has_target = map(
        np.array, zip(*(client.gather(held[1::2]) if client else held[1::2]), strict=True)
    )
    profiles = as_profiles(subjects, targets, has_target, held[::2])
    return replace(profiles, identity=(subjects.token(), run, target_of)), means


def as_profiles(
    subjects: Subjects, targets: np.ndarray, has_target: np.ndarray, weights: list[Any]
) -> Subjects:
    """The subjects of profiles, which are made from each subject's `weights` as they are read."""
    dims, n = ("subject", "time"), targets.size
    coords = subjects.coords.drop_dims("time").assign_coords(
        time=targets,
        # Tuning holds out whole runs. These make it hold out regions from all over the brain.
        run=("time", (np.arange(n) % _FOLDS + 1).astype(np.int32)),
        run_name=("time", np.full(n, "regions", object)),
        run_row=("time", np.arange(n, dtype=np.int32)),
        t_r=("time", np.full(n, np.nan)),
        has_time=(dims, has_target),
        label=(dims, np.broadcast_to(targets.astype(str).astype(object), has_target.shape)),
        scan_id=(dims, np.full(has_target.shape, NO_SCAN)),
        frame=(dims, np.zeros(has_target.shape, np.int32)),
        row_id=(dims, np.full(has_target.shape, NO_ROW_ID)),
    )
    data: list[Stream] = [_Profiles(subjects, index, own, n) for index, own in enumerate(weights)]
    return replace(subjects, coords=coords, data=data, numbered=True)


def _sum_regions(reader: BlockReader, target_of: np.ndarray, n_targets: int) -> tuple[np.ndarray, ...]:
    """Over each target's centred voxels: their sum in each row, and of their squares. Then the voxels' means."""
    sums, energy = np.zeros((reader.rows.sum(), n_targets + 1)), np.zeros(n_targets + 1)
    means = np.zeros(target_of.size)
    for columns, x, _ in reader.cells():
        xp, own = namespace(x), target_of[columns]  # -1, for no target, counts in a spare last column
        order = np.argsort(own, kind="stable")
        numbers, starts = np.unique(own[order], return_index=True)
        for number, places in zip(numbers, np.split(order, starts[1:]), strict=True):
            values = double(take(x, places, 1))
            mean = xp.mean(values, axis=0)
            values = values - mean
            sums[:, number] += to_host(xp.sum(values, axis=1))
            energy[number] += float(xp.sum(values * values))
            means[columns[places]] = to_host(mean)
    return sums[:, :-1], energy[:-1], means


def _add(parts: list[tuple[np.ndarray, ...]]) -> tuple[Any, ...]:
    return tuple(sum(each) for each in zip(*parts, strict=True))


def _standardize(totals: tuple[np.ndarray, ...], run: np.ndarray) -> np.ndarray:
    """(row, target) weights that give covariances within runs; zero for a target that is absent or flat."""
    sums, energy = totals[0].copy(), totals[1]
    for number in np.unique(run):
        sums[run == number] -= sums[run == number].mean(axis=0)
    squares = (sums**2).sum(axis=0)
    scale = np.where(squares > 1e-10 * energy, np.sqrt(squares * len(sums)), np.inf)
    return (sums / scale).astype(np.float32)


def _facts(totals: tuple[np.ndarray, ...], weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return totals[2], np.count_nonzero(weights, axis=0) > 0


class _Profiles(Stream):
    def __init__(self, subjects: Subjects, index: int, weights: Any, n_targets: int) -> None:
        source = subjects.data[index]
        widths = tuple(np.diff(source.edges).tolist())
        super().__init__(
            self._block, widths, max(source.n_rows, n_targets), held=source.held, on_card=source.on_card
        )
        self._subjects, self._index, self._weights = subjects, index, weights

    def _block(self, index: int) -> Delayed:
        reader = self._subjects.reader(self._index, slice(*self.edges[index : index + 2]))
        return delayed(_profile_block)(reader, share(self._weights))


def _profile_block(reader: BlockReader, weights: np.ndarray) -> Block:
    def load() -> Array:
        for columns, x, means in reader.cells():
            centred = single(x - means)
            return spread(
                like(weights, centred).T @ centred, np.isin(range(reader.start, reader.stop), columns), 1
            )
        return np.zeros((weights.shape[1], reader.stop - reader.start), np.float32)

    return Block(load, reader.start, reader.stop)
