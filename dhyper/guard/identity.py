"""Knowing fitted rows by the scan and frame that they came from, and the frames that lie near them in time."""

from collections.abc import Sequence

import dask.array as da
import numpy as np
import xarray as xr
from dask import delayed

from dhyper.core.quality import NO_ROW_ID
from dhyper.core.subjects import Subjects
from dhyper.core.tasks import compute, share
from dhyper.store.schema import NO_SCAN, POOLED_SCANS, WHOLE_SCAN

STEP = "Checking for leaks"
GAP_SECONDS = 10  # the least time between a fitted frame and a scored one


def seen_ids(subjects: Subjects) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """The arrays in which a model keeps the identity of its fit's rows."""
    blank = {"scan_id": NO_SCAN, "frame": 0, "row_id": NO_ROW_ID}
    seen = {
        name: np.where(subjects.has_time, subjects.coords[name].values, each) for name, each in blank.items()
    }
    if POOLED_SCANS in subjects.coords:  # their scans follow the rows, each as a whole
        own = [scans_of(subjects, index, rows) for index, rows in enumerate(subjects.has_time)]
        width = max(map(len, own))
        scans = np.array([np.pad(each, (0, width - len(each)), constant_values=NO_SCAN) for each in own])
        more = {"scan_id": scans, "frame": WHOLE_SCAN, "row_id": NO_ROW_ID}
        for name, each in seen.items():
            seen[name] = np.hstack([each, np.full(scans.shape, more[name], each.dtype)])
    return {f"seen_{name}": (("subject", "seen"), each) for name, each in seen.items()}


def scans_of(subjects: Subjects, index: int, rows: np.ndarray) -> np.ndarray:
    """The ids of all the scans that went into some of a subject's rows."""
    scans = set(subjects.coords["scan_id"].values[index, rows].tolist())
    if POOLED_SCANS in subjects.coords:
        scans.update(map(int, " ".join(set(subjects.coords[POOLED_SCANS].values[index, rows])).split()))
    return np.array(sorted(scans - {NO_SCAN}), np.int64)


def was_seen(subjects: Subjects, parts: Sequence[xr.Dataset]) -> np.ndarray:
    """Which of the subjects' rows a fit has seen, under whatever subject id, as a (subject, time) mask."""
    scans, frames, ids = (_seen(parts, name) for name in ("scan_id", "frame", "row_id"))
    scan, frame, row_id = (subjects.coords[name].values for name in ("scan_id", "frame", "row_id"))
    known = scans != NO_SCAN
    seen = np.isin(row_id, ids[ids != NO_ROW_ID])
    seen |= np.isin(frame_ids(scan, frame), frame_ids(scans, frames)[known])
    seen |= np.isin(scan, scans[known & (frames == WHOLE_SCAN)])
    seen |= (frame == WHOLE_SCAN) & np.isin(scan, scans[known])
    if POOLED_SCANS in subjects.coords:
        pooled = subjects.coords[POOLED_SCANS].values
        ids_in = {text: set(map(int, text.split())) for text in set(pooled.ravel())}
        wanted = np.array(list(set().union(*ids_in.values())), np.int64)
        used = _among(scans[known], wanted) | _fitted_fingerprints(parts, wanted)
        seen |= np.isin(pooled, np.array([text for text, own in ids_in.items() if own & used], object))
    return (seen | carried(subjects, "fitted")) & subjects.has_time


def carried(subjects: Subjects, mark: str) -> np.ndarray:
    """The rows that an earlier step has marked, as a (subject, time) mask."""
    if mark not in subjects.coords:
        return np.zeros_like(subjects.has_time)
    return subjects.coords[mark].variable.set_dims(subjects.coords["has_time"].sizes).values.astype(bool)


def near_in_time(subjects: Subjects, parts: Sequence[xr.Dataset], marked: np.ndarray, gap: int) -> np.ndarray:
    """Which rows lie within GAP_SECONDS, or `gap` frames, of a fitted or a `marked` frame of their scan."""
    scan, frame = (subjects.coords[name].values for name in ("scan_id", "frame"))
    scans = np.concatenate([_seen(parts, "scan_id"), scan[marked]])
    frames = np.concatenate([_seen(parts, "frame"), frame[marked]])
    known = (scans != NO_SCAN) & (frames != WHOLE_SCAN)
    if not known.any():
        return np.zeros_like(marked)
    taken, own = np.unique(frame_ids(scans, frames)[known]), frame_ids(scan, frame)
    reach = np.maximum(np.nan_to_num(GAP_SECONDS / _seconds_per_frame(subjects) + 1e-6).astype(np.int64), gap)
    between = np.searchsorted(taken, own + reach, "right") - np.searchsorted(taken, own - reach)
    return (between > 0) & (scan != NO_SCAN) & (frame != WHOLE_SCAN) & subjects.has_time


def frame_ids(scan: np.ndarray, frame: np.ndarray) -> np.ndarray:
    """One number for a frame of a scan, rising with the frame. Scan ids are hashes, so scans all but never meet."""
    return (scan.astype(np.int64) >> 1) + frame


def _seen(parts: Sequence[xr.Dataset], name: str) -> np.ndarray:
    return np.concatenate([part[f"seen_{name}"].values.ravel() for part in parts])


def _fitted_fingerprints(parts: Sequence[xr.Dataset], wanted: np.ndarray) -> set[int]:
    """Those of `wanted` that a model has. A stored model's are searched by tasks, a chunk at a time."""
    arrays = [part["sample_fingerprints"].data for part in parts if "sample_fingerprints" in part]
    found = [_among(own, wanted) for array in arrays if not isinstance(array, da.Array) for own in array]
    chunks = [own for array in arrays if isinstance(array, da.Array) for own in array.to_delayed().flat]
    if chunks:
        shared = share(wanted)
        found += compute([delayed(_among)(chunk, shared) for chunk in chunks], STEP)
    return set().union(*found)


def _among(values: np.ndarray, wanted: np.ndarray) -> set[int]:
    return set(values[np.isin(values, wanted)].tolist())


def _seconds_per_frame(subjects: Subjects) -> np.ndarray:
    """(subject, time); NaN if unknown. Snapshots have no `t_r`, but their frames and times give it."""
    scan, frame, seconds = (subjects.coords[name].values for name in ("scan_id", "frame", "frame_time"))
    t_r = np.broadcast_to(subjects.coords["t_r"].values, scan.shape).copy()
    timed = np.isnan(t_r) & np.isfinite(seconds) & (frame != WHOLE_SCAN)
    for index in np.flatnonzero(timed.any(axis=1)):
        for each in np.unique(scan[index, timed[index]]):
            rows = timed[index] & (scan[index] == each)
            if n_frames := np.ptp(frame[index, rows]):
                t_r[index, rows] = np.ptp(seconds[index, rows]) / n_frames
    return np.where(t_r > 0, t_r, np.nan)
