"""The guard's two steps: a fit remembers its rows, and a transform marks them in other data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dhyper.engine.apply import Fitted, find_subjects
from dhyper.engine.blocks import fetch
from dhyper.engine.cohort import Cohort
from dhyper.engine.graph import Graph, batches, call
from dhyper.guard import mismatch
from dhyper.guard.content import DIMS, Content, Moments, describe, moments, recognise
from dhyper.guard.duplicates import check_distinct_contents, check_distinct_scans
from dhyper.guard.identity import carried, near_in_time, scans_of, seen_ids, was_seen
from dhyper.guard.sample import Sample, add_samples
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
    sampled = [part for part in parts if "sample_gap" in part and cohort.guarded]
    known = {str(subject) for part in sampled for subject in part["subject"].values}
    if indices := [index for index, subject in enumerate(cohort.subjects) if subject in known]:
        own = find_subjects(sampled, [cohort.subjects[index] for index in indices])
        small = {id(part): _without_rows(part) for part in sampled}
        contents = [small[id(each.part.arrays)][each.position] for each in own]
        same, similar[indices], given = _recognised(cohort, indices, own, contents)
        fitted[indices] |= same
        compared = list(map(_comparison, [cohort] * len(own), indices, own, contents, given))
        if check_scale:
            mismatch.check_scale(compared)
        if check_people:
            mismatch.check_people(compared, [_others(each, small[id(each.part.arrays)]) for each in own])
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


def _without_rows(part: xr.Dataset) -> list[Content]:
    """Each subject's Content, less the large fields, which may be in a store."""
    fields = [
        fetch(part[f"sample_{name}"].data) if len(DIMS[name]) < 2 else [None] * part.sizes["subject"]
        for name in Content._fields
    ]
    return list(map(Content, *fields))


def _recognised(
    cohort: Cohort, indices: list[int], own: list[Fitted], contents: list[Content]
) -> tuple[np.ndarray, np.ndarray, list[Moments]]:
    """For these subjects: the fitted rows, the rows that resemble one, and the sample's moments."""
    graph = Graph()
    run = graph.share(cohort.coords["run"].values)
    samples = add_samples(
        graph, cohort, dict(zip(indices, (each.voxel_id for each in contents), strict=True))
    )
    by_part: dict[int, list[int]] = {}
    for number in sorted(range(len(own)), key=lambda number: own[number].position):
        by_part.setdefault(id(own[number].part), []).append(number)
    groups = [
        group.tolist()
        for each in by_part.values()
        for group in np.array_split(each, len(batches(each, _TOGETHER)))
    ]
    large = [name for name in Content._fields if len(DIMS[name]) == 2]
    tasks = []
    for group in groups:
        whole = [
            call(
                _filled, graph.share(contents[n]), large, [own[n].whole(graph, f"sample_{x}") for x in large]
            )
            for n in group
        ]
        tasks.append(graph.add(_recognise, [graph.add(_same, samples[n]) for n in group], whole, run))
    found = [each for result in graph.compute(tasks, _STEP) for each in zip(*result, strict=True)]
    same, similar, given = zip(*(found[n] for n in np.argsort(np.concatenate(groups))), strict=True)
    return np.array(same), np.array(similar), list(given)


def _same(sample: Sample) -> Sample:
    return sample


def _filled(content: Content, names: list[str], values: list[Any]) -> Content:
    return content._replace(**dict(zip(names, values, strict=True)))


def _recognise(
    samples: list[Sample], contents: list[Content], run: np.ndarray
) -> tuple[np.ndarray, np.ndarray, list[Moments]]:
    return *recognise(samples, contents, run), [moments(sample, run) for sample in samples]


def _comparison(
    cohort: Cohort, index: int, own: Fitted, content: Content, given: Moments
) -> mismatch.Comparison:
    rows, scans = cohort.has_time[index], own.value("seen_scan_id")
    frames = own.value("seen_frame")[scans != NO_SCAN], cohort.coords["frame"].values[index, rows]
    predicted = "coverage" in cohort.coords  # by another model, so with less variance than measured rows have
    return mismatch.Comparison(
        cohort.subjects[index],
        content,
        given,
        (_n_frames(frames[0]), 0 if predicted else _n_frames(frames[1])),
        (own.value("data_set"), _data_sets(cohort)[index]),
        bool(np.isin(scans_of(cohort, index, rows), scans).any()),
    )


def _n_frames(frame: np.ndarray) -> int:
    """The length of a time series; 0 for betas, snapshots and other rows that mostly do not follow each other."""
    follows = (np.diff(frame) == 1) & (frame[:-1] != WHOLE_SCAN)
    return frame.size if 2 * follows.sum() > frame.size else 0


def _others(own: Fitted, contents: list[Content]) -> list[Content]:
    grids = own.part.arrays["space_id"].values
    alike = np.flatnonzero(grids == grids[own.position])
    return [contents[index] for index in alike[alike != own.position][:_TOGETHER]]
