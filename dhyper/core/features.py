"""Making features of a subject's rows with a function, lazily, a block of rows at a time."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import dask
import dask.array as da
import dask.local
import numpy as np
from dask import delayed
from dask.tokenize import tokenize

from dhyper.core.apply import Fitted, add_positions
from dhyper.core.arrays import double, floating, keep, namespace, spread, to_host
from dhyper.core.blocks import Block, Stream, stream
from dhyper.core.memory import check_task_memory
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.survey import stray_error, survey
from dhyper.core.tasks import inline_budget, lazy_array, share
from dhyper.errors import InputError
from dhyper.store.schema import PADDING

RowFunction = Callable[[np.ndarray], Any]
FEATURE_GRID = '{"kind": "features"}'

SAMPLE_CELLS = 2**25  # the most that a transformer is fitted on, whatever the workers
BLOCK_BYTES = 32 * 2**20
KEPT_BYTES = 256 * 2**20  # features up to this size are computed once, and not for each pass


def n_sampled(subjects: Subjects, index: int, *, fitting: bool) -> int:
    """How many of a subject's rows a transformer is fitted on; or, if none is `fitting`, a feature map is tried on."""
    n_voxels = subjects.data[index].n_voxels
    most = max(SAMPLE_CELLS // (1 if fitting else 16) // n_voxels, 2)
    n = min(most, int(subjects.has_time[index].sum()))
    if fitting:
        advice = "Pass fitted transformers by subject. "
        check_task_memory(32 * n * n_voxels, f"Fitting a transformer on {n} rows", advice)
    return n


def add_sample(subjects: Subjects, index: int, most: int) -> Any:
    """A task argument that arrives as a subject's rows, or an even sample if they are many.

    With them come the means of its columns, and which of those are no padding.
    """
    return delayed(_sample)(subjects.reader(index), subjects.voxel_id[index].whole(), most)


def _sample(reader: BlockReader, ids: np.ndarray, most: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    n = int(reader.rows.sum())
    chosen = np.isin(np.arange(n), np.arange(min(most, n)) * n // min(most, n))
    rows, means = np.zeros((chosen.sum(), ids.size)), np.zeros(ids.size)
    for columns, x, _ in reader.cells():
        rows[:, columns] = to_host(keep(x, chosen, 0))
        means[columns] = to_host(namespace(x).mean(double(x), axis=0))
    return rows[:, ids != PADDING], means, ids != PADDING


def apply_function(
    subject: str, function: RowFunction, rows: np.ndarray, width: int | None = None
) -> np.ndarray:
    """The function's result for float64 rows, checked."""
    try:
        with np.errstate(all="ignore"):
            result = function(rows)
    except TypeError as error:
        raise InputError(
            f"The feature map must take a (row, voxel) array, and failed on one: {error}"
        ) from error
    result = np.asarray(result.toarray() if hasattr(result, "toarray") else result)
    if result.ndim != 2 or len(result) != len(rows) or result.shape[1] != (width or max(result.shape[1], 1)):
        raise InputError(
            f"The feature map made shape {result.shape} from {rows.shape} for subject {subject!r}. "
            "It must give one row for each row, always with the same features."
        )
    if result.dtype.kind not in "fiub" or not np.isfinite(result).all():
        raise InputError(f"The feature map gave NaN, infinity or no real number for subject {subject!r}.")
    return floating(result)


def feature_arrays(
    subjects: Subjects, fitted: Sequence[Fitted], functions: Mapping[str, RowFunction], widths: Sequence[int]
) -> dict[str, da.Array]:
    """Each subject's lazy (time, feature) array. The function sees the fitted voxels, in their fitted order."""
    arrays, times = {}, subjects.coords["time"].values
    for index, (subject, own, width) in enumerate(zip(subjects.ids, fitted, widths, strict=True)):
        step = max(BLOCK_BYTES // (8 * max(subjects.data[index].n_voxels, width)), 1)
        by_rows = stream(_as_array(subjects.data[index], times.size).T.rechunk((-1, step)))
        voxels = [
            add_positions(subjects, index, own),
            *(own.whole(n) for n in ("voxel_id", "mean")),
        ]
        layout, function = delayed(tuple)(voxels), share(functions[subject])
        blocks = [
            [delayed(_features)(subject, block, subjects.has_time[index], times, layout, function, width)]
            for block in by_rows.blocks()
        ]
        chunks = (tuple(np.diff(by_rows.edges).tolist()), (int(width),))
        arrays[subject] = lazy_array("features", np.array(blocks, object), chunks, np.float64)
    return arrays


def _as_array(source: Stream, n_times: int) -> da.Array:
    blocks = np.array([[delayed(_load)(block) for block in source.blocks()]], object)
    return lazy_array("rows", blocks, ((n_times,), tuple(np.diff(source.edges).tolist())), np.float32)


def _load(block: Block) -> np.ndarray:
    return to_host(floating(block.load()))


def _features(
    subject: str,
    block: Block,
    has_time: np.ndarray,
    times: np.ndarray,
    layout: tuple[np.ndarray, ...],
    function: RowFunction,
    width: int,
) -> np.ndarray:
    positions, ids, means = layout
    present, columns = has_time[block.columns], np.flatnonzero(positions >= 0)
    if not present.any():
        return np.full((present.size, width), np.nan)
    values = block.load().T[present][:, columns]
    if not (finite := np.isfinite(values)).all():
        row, column = np.unravel_index(finite.argmin(), finite.shape)
        raise stray_error(subject, columns[column], times[block.columns][present][row], values[row, column])
    rows = np.tile(means, (len(values), 1))
    rows[:, positions[columns]] = values
    features = apply_function(subject, function, rows[:, ids != PADDING], width)
    return spread(features.astype(float, copy=False), present, 0, np.nan)


def feature_subjects(subjects: Subjects, arrays: dict[str, da.Array], *, surveyed: bool) -> Subjects:
    """The subjects with features for voxels. If `surveyed`, they are read now, and constant ones are absent."""
    widths = np.array([array.shape[1] for array in arrays.values()])
    columns = np.arange(widths.max(), dtype="int32")
    has_feature, checksums = columns < widths[:, None], []
    if surveyed:
        if sum(array.nbytes for array in arrays.values()) <= KEPT_BYTES:
            scheduler = dask.local.get_sync if inline_budget.get() else None
            arrays = dict(zip(arrays, dask.persist(*arrays.values(), scheduler=scheduler), strict=True))
        for index, (_, found) in enumerate(survey(arrays, measured=False)):
            has_feature[index, : widths[index]] = found.has_voxel
            checksums.append(tokenize(found.mean, found.std))
    coords = subjects.coords.drop_dims("voxel").assign_coords(
        has_voxel=(("subject", "voxel"), has_feature),
        voxel_id=(("subject", "voxel"), np.broadcast_to(columns, has_feature.shape)),
        geometry=("subject", np.full(widths.size, FEATURE_GRID, object)),
    )
    data = [stream(array) for array in arrays.values()]
    return replace(subjects, coords=coords, data=data, identity=(subjects.identity, checksums))
