"""Refusing one person's data under two ids, which would match itself."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dhyper.core.subjects import Subjects
from dhyper.errors import LeakError
from dhyper.guard.content import SampleSummary, unpacked
from dhyper.guard.fingerprints import fingerprints, shared_stretches
from dhyper.guard.identity import frame_ids
from dhyper.store.schema import NO_SCAN

_COMPARED = 16  # subjects
_COMPARED_ROWS, _SLOTS, _LEAST_VOXELS = 32, 1021, 64
_SAME_NOISE = 0.4  # a correlation of signs, which values have that correlate at 0.6


def check_distinct_scans(subjects: Subjects) -> None:
    """Refuse two subjects who have the same frame of the same scan. No data is read."""
    scan, frame = (subjects.coords[name].values for name in ("scan_id", "frame"))
    known = subjects.has_time & (scan != NO_SCAN)
    owners = np.nonzero(known)[0]
    _, first, place = np.unique(frame_ids(scan, frame)[known], return_index=True, return_inverse=True)
    other = np.flatnonzero(owners[first][place] != owners)[:1]
    _refuse(subjects.ids, [(owners[first[place[row]]], owners[row]) for row in other])


def check_distinct_samples(subjects: Sequence[str], summaries: Sequence[SampleSummary]) -> None:
    """Refuse two subjects with the same values in the same voxels, or with the same noise."""
    voxel_ids = [each.moments.voxel_id for each in summaries]
    _refuse(subjects, shared_stretches([each.fingerprints for each in summaries], voxel_ids))
    _refuse(subjects, _same_noise(summaries))


def _same_noise(summaries: Sequence[SampleSummary]) -> list[tuple[int, int]]:
    """The pairs whose damped rows agree, where those of most pairs do not: one scan, preprocessed in two ways."""
    if len(summaries) < 3:
        return []
    rows = np.unique(np.linspace(0, len(summaries[0].signs) - 1, _COMPARED_ROWS).astype(int))
    signs = np.zeros((len(summaries), rows.size, _SLOTS), np.float32)
    for own, summary in zip(signs, summaries, strict=True):
        if (used := summary.moments.std > 0).sum() >= _LEAST_VOXELS:
            # A voxel has the same slot in everyone. The few that share a slot only blur the agreement.
            own[:, summary.moments.voxel_id[used] % _SLOTS] = unpacked(summary.signs[rows])[:, used]
    flat = signs.reshape(len(summaries), -1)
    flat /= np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1)
    first, second = np.triu_indices(len(summaries), 1)
    agreement = (flat @ flat.T)[first, second]
    if np.quantile(agreement, 0.25, method="lower") > _SAME_NOISE / 2:
        return []
    found = agreement > _SAME_NOISE
    return list(zip(first[found].tolist(), second[found].tolist(), strict=True))


def check_distinct_series(subjects: Sequence[str], series: Sequence[np.ndarray]) -> None:
    """Refuse two subjects whose (time, feature) values are the same, unless everyone's are, as without noise."""
    columns = [np.arange(each.shape[1]) for each in series]
    if pairs := shared_stretches(list(map(fingerprints, series)), columns):
        first = pd.DataFrame(np.transpose([each[:, 0] for each in series[:_COMPARED]]))
        if not np.median(np.nan_to_num(first.corr().to_numpy()[np.triu_indices(first.shape[1], 1)])) > 0.99:
            _refuse(subjects, pairs)


def _refuse(subjects: Sequence[str], pairs: Sequence[tuple[int, int]]) -> None:
    if pairs:
        first, second = (subjects[index] for index in pairs[0])
        raise LeakError(
            f"Subjects {first!r} and {second!r} have the same data, in some rows or all, apart from their "
            "preprocessing. One person under two ids would match themselves. Keep one of them, or repair the input."
        )
