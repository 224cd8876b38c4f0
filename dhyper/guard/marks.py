"""The guard's two steps: a fit remembers its rows, and a transform marks them in other data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask import delayed

from dhyper.core.apply import Fitted, find_subjects
from dhyper.core.blocks import fetch
from dhyper.core.subjects import Subjects
from dhyper.core.tasks import compute, share
from dhyper.guard import mismatch
from dhyper.guard.content import DIMS, Content, Moments, describe, prepare, recognise
from dhyper.guard.duplicates import check_distinct_contents, check_distinct_scans
from dhyper.guard.identity import carried, near_in_time, scans_of, seen_ids, was_seen
from dhyper.guard.sample import add_samples
from dhyper.store.schema import NO_SCAN, WHOLE_SCAN

CONTENT_ARRAYS = ("data_set", *(f"sample_{name}" for name in Content._fields))  # format 1 has none

_TOGETHER = 8  # subjects whose similarities are pooled, and whose mean images are compared
_STEP = "Checking for leaks"


class Marks(NamedTuple):
    """Two (subject, time) masks. No row has both."""

    fitted: np.ndarray  # the fit has seen the row
    near_fitted: np.ndarray  # it shares noise with such a row

    def coordinates(self) -> dict[str, xr.Variable]:
        return {name: xr.Variable(("subject", "time"), mask) for name, mask in self._asdict().items()}


def seen_rows(subjects: Subjects) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """The arrays by which a model knows its fit's rows and people again. Refuses one person under two ids."""
    if not subjects.guarded:
        return seen_ids(subjects)
    check_distinct_scans(subjects)
    run, frames = share(subjects.coords["run"].values), subjects.coords["frame"].values
    tasks = [
        delayed(describe)(sample, run, share(frame))
        for sample, frame in zip(add_samples(subjects), frames, strict=True)
    ]
    contents = compute(tasks, _STEP)
    check_distinct_contents(subjects.ids, contents)
    arrays = {
        f"sample_{name}": (("subject", *DIMS[name]), np.array(values))
        for name, values in zip(Content._fields, zip(*contents, strict=True), strict=True)
    }
    return seen_ids(subjects) | arrays | {"data_set": (("subject",), np.array(_data_sets(subjects), object))}


def mark_rows(
    subjects: Subjects, parts: Sequence[xr.Dataset], *, check_scale: bool = False, check_people: bool = False
) -> Marks:
    """Find the rows that the model with these parts has seen, and those that share their noise.

    One block of each subject is read, if the model has a sample of that subject.
    """
    fitted, similar = was_seen(subjects, parts), np.zeros_like(subjects.has_time)
    for part in parts:
        if subjects.guarded and "sample_gap" in part and (indices := _in_part(subjects, part)):
            same, similar[indices], compared = _by_content(subjects, indices, part)
            fitted[indices] |= same
            if check_scale:
                mismatch.check_scale(compared)
            if check_people:
                mismatch.check_people(compared)
    gaps = [gap for part in parts if "sample_gap" in part for gap in part["sample_gap"].values]
    gap = int(np.median(gaps)) if gaps else 0
    fitted &= subjects.has_time
    near = near_in_time(subjects, parts, fitted, gap)
    if (unexplained := similar & subjects.has_time & ~near).any():  # a fitted frame must lie close to each
        near |= near_in_time(subjects, parts, unexplained, gap) | _interleaved(subjects, unexplained)
    return Marks(fitted, (near | similar | carried(subjects, "near_fitted")) & subjects.has_time & ~fitted)


def _interleaved(subjects: Subjects, similar: np.ndarray) -> np.ndarray:
    """All rows of the runs that resemble fitted rows all over. The others there only just escaped notice."""
    run, found = subjects.coords["run"].values, np.zeros_like(similar)
    for rows in (run == number for number in np.unique(run)):
        stretches = np.count_nonzero(np.diff(similar[:, rows].astype(int), prepend=0) == 1, axis=1)
        found[:, rows] = (stretches >= max(5, rows.sum() / 25))[:, None]
    return found


def _data_sets(subjects: Subjects) -> list[str]:
    return (
        list(subjects.coords["data_set"].values)
        if "data_set" in subjects.coords
        else [""] * len(subjects.ids)
    )


def _in_part(subjects: Subjects, part: xr.Dataset) -> list[int]:
    known = set(map(str, part["subject"].values))
    return [index for index, subject in enumerate(subjects.ids) if subject in known]


def _by_content(
    subjects: Subjects, indices: list[int], part: xr.Dataset
) -> tuple[np.ndarray, np.ndarray, list[mismatch.Comparison]]:
    """For these subjects, who are in this part: the fitted rows, the rows that resemble one, and both sides."""
    # The fields over rows and axes are large and may be in a store, so only the tasks read those.
    large = [name for name in Content._fields if len(DIMS[name]) == 2]
    fields = [
        [None] * part.sizes["subject"] if name in large else fetch(part[f"sample_{name}"].data)
        for name in Content._fields
    ]
    contents, fitted = (
        list(map(Content, *fields)),
        find_subjects([part], [subjects.ids[i] for i in indices]),
    )
    run = share(subjects.coords["run"].values)
    wanted = {index: contents[own.position].voxel_id for index, own in zip(indices, fitted, strict=True)}
    prepared = []
    for own, sample in zip(fitted, add_samples(subjects, wanted), strict=True):
        arrays = [own.whole(f"sample_{name}") for name in large]
        content = delayed(_filled)(share(contents[own.position]), large, arrays)
        prepared.append(delayed(prepare)(sample, content, run))
    groups = np.array_split(np.arange(len(prepared)), -(-len(prepared) // _TOGETHER))
    tasks = [delayed(recognise)([prepared[number] for number in group]) for group in groups]
    same, similar, given = zip(*(each for group in compute(tasks, _STEP) for each in group), strict=True)
    compared = [_comparison(subjects, contents, *each) for each in zip(indices, fitted, given, strict=True)]
    return np.array(same), np.array(similar), compared


def _filled(content: Content, names: list[str], values: list[Any]) -> Content:
    return content._replace(**dict(zip(names, values, strict=True)))


def _comparison(
    subjects: Subjects, contents: list[Content], index: int, own: Fitted, given: Moments
) -> mismatch.Comparison:
    rows, scans = subjects.has_time[index], own.value("seen_scan_id")
    frames = own.value("seen_frame")[scans != NO_SCAN], subjects.coords["frame"].values[index, rows]
    predicted = (
        "coverage" in subjects.coords
    )  # by another model, so with less variance than measured rows have
    alike = np.flatnonzero(own.part.arrays["geometry"].values == own.value("geometry"))
    return mismatch.Comparison(
        subjects.ids[index],
        contents[own.position],
        given,
        [contents[other] for other in alike[alike != own.position][:_TOGETHER]],
        (_n_frames(frames[0]), 0 if predicted else _n_frames(frames[1])),
        (own.value("data_set"), _data_sets(subjects)[index]),
        bool(np.isin(scans_of(subjects, index, rows), scans).any()),
    )


def _n_frames(frame: np.ndarray) -> int:
    """The length of a time series; 0 for betas, snapshots and other rows that mostly do not follow each other."""
    follows = (np.diff(frame) == 1) & (frame[:-1] != WHOLE_SCAN)
    return frame.size if 2 * follows.sum() > frame.size else 0
