"""The guard's two steps: a fit remembers its rows, and a transform marks them in other data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dhyper.engine.apply import Fitted, find_subjects
from dhyper.engine.blocks import fetch
from dhyper.engine.cohort import Cohort
from dhyper.engine.graph import Graph, call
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


def seen_rows(cohort: Cohort) -> dict[str, tuple[tuple[str, ...], np.ndarray]]:
    """The arrays by which a model knows its fit's rows and people again. Refuses one person under two ids."""
    if not cohort.guarded:
        return seen_ids(cohort)
    check_distinct_scans(cohort)
    graph = Graph()
    run, frames = graph.share(cohort.coords["run"].values), cohort.coords["frame"].values
    tasks = [
        graph.add(describe, sample, run, graph.share(frame))
        for sample, frame in zip(add_samples(graph, cohort), frames, strict=True)
    ]
    contents = graph.compute(tasks, _STEP)
    check_distinct_contents(cohort.subjects, contents)
    arrays = {
        f"sample_{name}": (("subject", *DIMS[name]), np.array(values))
        for name, values in zip(Content._fields, zip(*contents, strict=True), strict=True)
    }
    return seen_ids(cohort) | arrays | {"data_set": (("subject",), np.array(_data_sets(cohort), object))}


def mark_rows(
    cohort: Cohort, parts: Sequence[xr.Dataset], *, check_scale: bool = False, check_people: bool = False
) -> Marks:
    """Find the rows that the model with these parts has seen, and those that share their noise.

    One block of each subject is read, if the model has a sample of that subject.
    """
    fitted, similar = was_seen(cohort, parts), np.zeros_like(cohort.has_time)
    for part in parts:
        if cohort.guarded and "sample_gap" in part and (indices := _in_part(cohort, part)):
            same, similar[indices], compared = _by_content(cohort, indices, part)
            fitted[indices] |= same
            if check_scale:
                mismatch.check_scale(compared)
            if check_people:
                mismatch.check_people(compared)
    gaps = [gap for part in parts if "sample_gap" in part for gap in part["sample_gap"].values]
    gap = int(np.median(gaps)) if gaps else 0
    fitted &= cohort.has_time
    near = near_in_time(cohort, parts, fitted, gap)
    if (unexplained := similar & cohort.has_time & ~near).any():  # a fitted frame must lie close to each
        near |= near_in_time(cohort, parts, unexplained, gap) | _interleaved(cohort, unexplained)
    return Marks(fitted, (near | similar | carried(cohort, "near_fitted")) & cohort.has_time & ~fitted)


def _interleaved(cohort: Cohort, similar: np.ndarray) -> np.ndarray:
    """All rows of the runs that resemble fitted rows all over. The others there only just escaped notice."""
    run, found = cohort.coords["run"].values, np.zeros_like(similar)
    for rows in (run == number for number in np.unique(run)):
        stretches = np.count_nonzero(np.diff(similar[:, rows].astype(int), prepend=0) == 1, axis=1)
        found[:, rows] = (stretches >= max(5, rows.sum() / 25))[:, None]
    return found


def _data_sets(cohort: Cohort) -> list[str]:
    return (
        list(cohort.coords["data_set"].values) if "data_set" in cohort.coords else [""] * len(cohort.subjects)
    )


def _in_part(cohort: Cohort, part: xr.Dataset) -> list[int]:
    known = set(map(str, part["subject"].values))
    return [index for index, subject in enumerate(cohort.subjects) if subject in known]


def _by_content(
    cohort: Cohort, indices: list[int], part: xr.Dataset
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
        find_subjects([part], [cohort.subjects[i] for i in indices]),
    )
    graph = Graph()
    run = graph.share(cohort.coords["run"].values)
    wanted = {index: contents[own.position].voxel_id for index, own in zip(indices, fitted, strict=True)}
    prepared = []
    for own, sample in zip(fitted, add_samples(graph, cohort, wanted), strict=True):
        arrays = [own.whole(graph, f"sample_{name}") for name in large]
        content = call(_filled, graph.share(contents[own.position]), large, arrays)
        prepared.append(graph.add(prepare, sample, content, run))
    groups = np.array_split(np.arange(len(prepared)), -(-len(prepared) // _TOGETHER))
    tasks = [graph.add(recognise, [prepared[number] for number in group]) for group in groups]
    same, similar, given = zip(
        *(each for group in graph.compute(tasks, _STEP) for each in group), strict=True
    )
    compared = [_comparison(cohort, contents, *each) for each in zip(indices, fitted, given, strict=True)]
    return np.array(same), np.array(similar), compared


def _filled(content: Content, names: list[str], values: list[Any]) -> Content:
    return content._replace(**dict(zip(names, values, strict=True)))


def _comparison(
    cohort: Cohort, contents: list[Content], index: int, own: Fitted, given: Moments
) -> mismatch.Comparison:
    rows, scans = cohort.has_time[index], own.value("seen_scan_id")
    frames = own.value("seen_frame")[scans != NO_SCAN], cohort.coords["frame"].values[index, rows]
    predicted = "coverage" in cohort.coords  # by another model, so with less variance than measured rows have
    alike = np.flatnonzero(own.part.arrays["geometry"].values == own.value("geometry"))
    return mismatch.Comparison(
        cohort.subjects[index],
        contents[own.position],
        given,
        [contents[other] for other in alike[alike != own.position][:_TOGETHER]],
        (_n_frames(frames[0]), 0 if predicted else _n_frames(frames[1])),
        (own.value("data_set"), _data_sets(cohort)[index]),
        bool(np.isin(scans_of(cohort, index, rows), scans).any()),
    )


def _n_frames(frame: np.ndarray) -> int:
    """The length of a time series; 0 for betas, snapshots and other rows that mostly do not follow each other."""
    follows = (np.diff(frame) == 1) & (frame[:-1] != WHOLE_SCAN)
    return frame.size if 2 * follows.sum() > frame.size else 0
