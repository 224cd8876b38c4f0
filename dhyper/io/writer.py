"""The last stage of every ingest: cleaning a subject's columns and writing them, a shard per task."""

from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
from dask import delayed
from dask.delayed import Delayed

from dhyper.core.memory import check_task_memory
from dhyper.core.quality import moments
from dhyper.errors import InputError
from dhyper.store.array import StoredArray
from dhyper.store.study import block_width

_EXPLAINED = 1e-5  # of a voxel's deviation: confounds that leave less have left round-off


class Run(NamedTuple):
    """One run of one subject."""

    rows: slice
    basis: np.ndarray | None = None  # of its confounds: orthonormal and centred, over the rows present
    events: str = ""
    confounds: str = ""


class Subject(NamedTuple):
    """All that is known of a subject before its values are written."""

    id: str
    runs: tuple[Run, ...]
    has_time: np.ndarray
    has_voxel: np.ndarray
    voxel_id: np.ndarray


# Gives a subject's values in each of these stretches of the study's columns, as a new float (time, voxel) array.
Reader = Callable[[Subject, list[slice]], Iterator[np.ndarray]]


class _Written(NamedTuple):
    """What cleaning found in some of a subject's columns."""

    has_voxel: np.ndarray
    mean: np.ndarray  # (run, voxel)
    std: np.ndarray


def study_bytes(n_subjects: int, n_times: int, n_voxels: int, n_runs: int) -> int:
    return 4 * n_subjects * n_voxels * (n_times + 2 * n_runs + 2)


def check_writer_memory(n_times: int, n_voxels: int) -> None:
    check_task_memory(16 * n_times * block_width(n_times, n_voxels), f"Writing {n_times} time points")


def shards(bold: StoredArray) -> list[slice]:
    assert bold.shards
    return cut(slice(0, bold.shape[2]), bold.shards[2])


def add_subject(
    arrays: Mapping[str, StoredArray],
    index: int,
    subject: Delayed,
    reader: Callable[[slice], Reader | Delayed],
    *,
    standardize: bool,
) -> Delayed:
    """Add the tasks that write a Subject. `reader(columns)` gives the Reader for one shard."""
    bold = arrays["bold"]
    parts = [
        delayed(_write_shard)(bold, index, columns, subject, reader(columns), standardize)
        for columns in shards(bold)
    ]
    return delayed(_write_fields)(arrays, index, subject, parts)


def cut(columns: slice, width: int) -> list[slice]:
    return [slice(at, min(at + width, columns.stop)) for at in range(columns.start, columns.stop, width)]


def _write_shard(
    bold: StoredArray, index: int, columns: slice, subject: Subject, read: Reader, standardize: bool
) -> list[_Written]:
    written, parts = [], cut(columns, bold.chunks[2])

    def chunks() -> Iterator[np.ndarray]:
        for part, values in zip(parts, read(subject, parts), strict=True):
            written.append(_clean(values, subject, subject.has_voxel[part], standardize))
            yield values[None]

    bold.write_shard((index, 0, columns.start), chunks())
    return written


def _clean(values: np.ndarray, subject: Subject, has_voxel: np.ndarray, standardize: bool) -> _Written:
    """Remove confounds, standardize and blank what is absent, in place."""
    has_voxel = has_voxel.copy()
    mean, std = np.full((2, len(subject.runs), values.shape[1]), np.nan, np.float32)
    if not has_voxel.all():
        np.copyto(values, 0, where=~has_voxel)
    for number, run in enumerate(subject.runs):
        present = subject.has_time[run.rows]
        if not present.any():
            continue
        mean[number], std[number] = 0, 1
        if not standardize and run.basis is None:
            continue
        x = values[run.rows] if present.all() else values[run.rows][present]
        _, centre, spread = moments(x)
        rough = centre.astype(x.dtype)
        x -= rough
        x -= (centre - rough).astype(x.dtype)
        if run.basis is not None:
            basis = run.basis.astype(x.dtype)
            x -= basis @ (basis.T @ x)
            before, spread = spread, moments(x).std
            has_voxel &= spread > _EXPLAINED * before
        if standardize:
            spread = np.where(spread > 0, spread, 1)
            x /= spread.astype(x.dtype)
            mean[number], std[number] = centre, spread
        else:
            x += rough
        if not present.all():
            values[run.rows][present] = x
    values[~subject.has_time] = np.nan
    if not has_voxel.all():
        for array in (values, mean, std):
            np.copyto(array, np.nan, where=~has_voxel)
    return _Written(has_voxel, mean, std)


def _write_fields(
    arrays: Mapping[str, StoredArray], index: int, subject: Subject, by_shard: list[list[_Written]]
) -> None:
    parts = [part for shard in by_shard for part in shard]
    has_voxel, mean, std = (np.concatenate(field, axis=-1) for field in zip(*parts, strict=True))
    if not has_voxel.any():
        raise InputError(f"The confounds of subject {subject.id!r} explain all of its data. Use fewer.")
    arrays["has_voxel"][index] = has_voxel
    arrays["voxel_id"][index] = subject.voxel_id
    arrays["voxel_mean"][index] = mean
    arrays["voxel_std"][index] = std
    arrays["events"][index] = [run.events for run in subject.runs]
    arrays["confounds"][index] = [run.confounds for run in subject.runs]


def check_standardizable(subject: str, run: str, n_rows: int) -> None:
    if n_rows == 1:
        raise InputError(
            f"Run {run!r} of subject {subject!r} has one row, which standardizing would erase. "
            "Mark it as missing, or pass standardize=False."
        )
