"""Refusing one person's data under two ids, which would match itself."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dhyper.core.subjects import Subjects
from dhyper.errors import LeakError
from dhyper.guard.content import Content, unpacked
from dhyper.guard.fingerprints import fingerprints, shared_stretches
from dhyper.guard.identity import frame_ids
from dhyper.store.schema import NO_SCAN

_COMPARED = 16  # subjects
_COMPARED_ROWS, _SLOTS, _LEAST_VOXELS = 32, 1021, 64
_SAME_NOISE = 0.4  # a correlation of signs, which values have that correlate at 0.6


def check_distinct_scans(subjects: Subjects) -> None:
    """Refuse two subjects who have the same frame of the same scan. No data is read."""
    scan, frame = (subjects.coords[name].values for name in ("scan_id", "frame"))
    known, owners = (
        subjects.has_time & (scan != NO_SCAN),
        np.nonzero(subjects.has_time & (scan != NO_SCAN))[0],
    )
    _, first, place = np.unique(frame_ids(scan, frame)[known], return_index=True, return_inverse=True)
    other = np.flatnonzero(owners[first][place] != owners)[:1]
    _refuse(subjects.ids, [(owners[first[place[row]]], owners[row]) for row in other])


def check_distinct_contents(subjects: Sequence[str], contents: Sequence[Content]) -> None:
    """Refuse two subjects with the same values in the same voxels, or with the same noise."""
    _refuse(
        subjects,
        shared_stretches(*zip(*((each.fingerprints, each.voxel_id) for each in contents), strict=True)),
    )
    _refuse(subjects, _same_noise(contents))


def _same_noise(contents: Sequence[Content]) -> list[tuple[int, int]]:
    """The pairs whose damped rows agree, where those of most pairs do not: one scan, preprocessed in two ways."""
    rows = np.unique(np.linspace(0, len(contents[0].signs) - 1, _COMPARED_ROWS).astype(int))
    signs = np.zeros((len(contents), rows.size, _SLOTS), np.float32)
    for own, content in zip(signs, contents, strict=True):
        if (used := content.std > 0).sum() >= _LEAST_VOXELS:
            # A voxel has the same slot in everyone. The few that share a slot only blur the agreement.
            own[:, content.voxel_id[used] % _SLOTS] = unpacked(content.signs[rows])[:, used]
    flat = signs.reshape(len(contents), -1)
    flat /= np.maximum(np.linalg.norm(flat, axis=1, keepdims=True), 1)
    first, second = np.triu_indices(len(contents), 1)
    agreement = (flat @ flat.T)[first, second]
    if len(contents) < 3 or np.quantile(agreement, 0.25, method="lower") > _SAME_NOISE / 2:
        return []
    found = agreement > _SAME_NOISE
    return list(zip(first[found].tolist(), second[found].tolist(), strict=True))


def check_distinct_series(subjects: Sequence[str], series: Sequence[np.ndarray]) -> None:
    """Refuse two subjects whose (time, feature) values are the same, unless everyone's are, as without noise."""
    if pairs := shared_stretches(
        list(map(fingerprints, series)), [np.arange(each.shape[1]) for each in series]
    ):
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
