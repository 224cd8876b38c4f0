"""Fitting an aligner on each region: small ones together in a task, and a large one on the whole cluster."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from dask.tokenize import tokenize
from sklearn.base import clone

from dhyper.align.pieces import Piece, RegionFit, flatten, naming
from dhyper.align.region_procrustes import shortcut
from dhyper.engine import batching
from dhyper.engine.batching import Cut
from dhyper.engine.blocks import fetch_rows
from dhyper.engine.cohort import Cohort
from dhyper.engine.decompose import square_bytes
from dhyper.engine.graph import Graph, in_own_threads, inline
from dhyper.engine.group import shared_rank
from dhyper.engine.heap import reusing_memory
from dhyper.engine.memory import active_workers, client_budget, task_budget
from dhyper.engine.packs import Pack, open_pack, pack, shelve_pack
from dhyper.engine.shelf import Shelves
from dhyper.errors import RankError, held_warnings, listing, warn
from dhyper.kernels.arrays import namespace
from dhyper.store.location import Location

_BATCH_BYTES = 16 * 2**20  # of data
_LEAST_BATCHES = 8
_COPIES = 10  # a task's memory over its data: as cut and joined, as summaries and folds, and as maps


class Job(NamedTuple):
    prototype: Any
    pieces: Mapping[int, Piece] | None  # of a fitted model, if subjects are being added to it

    def of(self, regions: Sequence[int]) -> "Job":
        return self._replace(pieces=self.pieces and {region: self.pieces[region] for region in regions})


class _Result(NamedTuple):
    region: int
    fit: RegionFit | None  # None if the region is left out
    subjects: np.ndarray
    warnings: list[str]


def choose_batches(cohort: Cohort, columns: Mapping[int, np.ndarray]) -> tuple[list[list[int]], set[int]]:
    """The regions of each task, and those that are too large for one."""
    n_subjects, n_times = cohort.has_time.shape
    per_voxel, widths = 4 * n_subjects * n_times, {region: own.size for region, own in columns.items()}
    room = (task_budget() - square_bytes(n_times)) / _COPIES / per_voxel
    large = {region for region, width in widths.items() if width > room}
    most = min(_BATCH_BYTES / per_voxel, sum(widths.values()) / _LEAST_BATCHES, room)
    return batching.batch_regions(widths, most, large), large


def reads_once(cohort: Cohort) -> bool:
    """Everyone's block waits for the tasks that share it. Workers can spill those, and local threads cannot."""
    waiting = 4 * cohort.has_time.size * int(np.diff(cohort.data[0].edges).max())
    return active_workers().number > 0 or waiting <= client_budget() // 2


def fit_regions(
    job: Job, cohort: Cohort, columns: Mapping[int, np.ndarray], shelves: Shelves, *, lasting: bool
) -> tuple[list[Pack], dict[str, dict[int, Any]]]:
    """The regions' packs, and the fitted code by subject and region. If `lasting`, earlier packs are reused."""
    budget, (batches, large) = task_budget(), choose_batches(cohort, columns)
    folder = shelves.place() if lasting or not in_own_threads() else None
    files = [folder and folder / f"regions-{tokenize(regions)}" for regions in batches]
    todo = {n: batches[n] for n, file in enumerate(files) if not (file and file.exists())}
    small = {number: regions for number, regions in todo.items() if regions[0] not in large}
    found = _fit_small(job, cohort, columns, small, files, budget) if small else {}
    for number in sorted(todo.keys() - small.keys()):
        [region] = batches[number]
        subjects = np.array(
            [row[columns[region]].any() for row in fetch_rows(cohort.coords["has_voxel"].data)]
        )
        own = batching.streamed_region(cohort, subjects, columns[region]) if subjects.any() else None
        own = own and replace(own, guarded=False)  # the whole model keeps the guard's sample, not each region
        found[number] = _packed([_fit(job, region, own, cohort.subjects, subjects)], cohort, files[number])

    live: dict[str, dict[int, Any]] = {}
    for _, code in found.values():
        for (subject, region), function in code.items():
            live.setdefault(subject, {})[region] = function
    return [open_pack(file) if file else found[number][0] for number, file in enumerate(files)], live


def _fit_small(
    job: Job,
    cohort: Cohort,
    columns: Mapping[int, np.ndarray],
    batches: Mapping[int, list[int]],
    files: Sequence[Location | None],
    budget: int,
) -> dict[int, Any]:
    graph, owner = Graph(), batching.owners(batches, columns, cohort.coords.sizes["voxel"])
    shared, rows = graph.share(owner), graph.share(batching.without_voxels(cohort))
    once = reads_once(cohort)
    wanted = {e: batching.wanted_by_block(owner, e) for e in {tuple(each.edges) for each in cohort.data}}
    cuts = [
        batching.add_cuts(graph, cohort, index, shared, wanted[tuple(source.edges)], once=once)
        for index, source in enumerate(cohort.data)
    ]
    results = [
        graph.add(
            fit_batch,
            graph.share(job.of(regions)),
            rows,
            graph.share({region: columns[region] for region in regions}),
            [own[number] for own in cuts],
            budget,
            files[number],
        )
        for number, regions in batches.items()
    ]
    return dict(zip(batches, graph.compute(results, "Fitting regions"), strict=True))


@reusing_memory()
def fit_batch(
    job: Job,
    rows: Cohort,
    columns: Mapping[int, np.ndarray],
    cuts: list[list[Cut]],
    budget: int,
    file: Location | None,
) -> tuple[Any, dict[tuple[str, int], Any]]:
    whole, results = [batching.joined_cuts(own) for own in cuts], []
    with inline(budget):
        quick = shortcut(job.prototype, rows, whole) if job.pieces is None else None
        for region, wanted in columns.items():
            own = [cut.of(wanted) for cut in whole]
            if quick and (fit := quick(own)):
                results.append(_Result(region, fit, np.ones(len(own), bool), []))
                continue
            subjects = np.array([_varies(cut) for cut in own])
            chosen = [own[index] for index in np.flatnonzero(subjects)]
            cohort = batching.region_cohort(rows, subjects, chosen, region) if chosen else None
            results.append(_fit(job, region, cohort, rows.subjects, subjects))
    return _packed(results, rows, file)


def _varies(cut: Cut) -> bool:
    x = cut.values
    return bool(cut.present.any() and x.shape[0] and namespace(x).any(x != x[:1, :]))


def _fit(job: Job, region: int, cohort: Cohort | None, ids: list[str], subjects: np.ndarray) -> _Result:
    aligner = None
    with held_warnings() as warnings, naming(region):
        if cohort is None or (job.pieces is None and subjects.sum() < 2):
            warn("Too few subjects have a voxel that varies here, so the region is left out.")
        else:
            if absent := [subject for subject, has in zip(ids, subjects, strict=True) if not has]:
                warn(f"Subject {listing(absent)} has no voxel that varies here, and gets NaN components.")
            if job.pieces is None:
                aligner = _fit_to_rank(job.prototype, cohort)
            else:
                aligner = job.pieces[region].aligner(job.prototype, [], {}).add_subjects(cohort)
    return _Result(region, aligner and RegionFit.of(aligner), subjects, warnings)


def _fit_to_rank(prototype: Any, cohort: Cohort) -> Any:
    """A fit with as many of the components that were asked for as two subjects have directions in the region."""
    aligner, asked = clone(prototype), getattr(prototype, "n_components", None)
    k = min(int(asked), shared_rank(cohort.n_voxels)) if isinstance(asked, int | np.integer) else None
    while True:
        try:
            with held_warnings() as warnings:
                (aligner.set_params(n_components=k) if k else aligner).fit(cohort)
            break
        except RankError as error:
            if not k or not 0 < error.rank < k:
                raise
            k = error.rank
    if k and k != asked:
        warn(f"The rank is {k}, so there are that many components and not {asked}.")
    elif cohort.n_voxels.min() == 1:
        warn(f"Subject {cohort.subjects[cohort.n_voxels.argmin()]!r} has just one voxel here.")
    for message in warnings:
        warn(message)
    return aligner


def _packed(results: list[_Result], rows: Cohort, file: Location | None) -> tuple[Any, dict[Any, Any]]:
    """The pack, unless it goes to a file; and the fitted code, which no file can hold."""
    fitted = [(each.region, each.fit, each.subjects) for each in results if each.fit]
    records, pages = pack([(fit.arrays, subjects) for _, fit, subjects in fitted])
    pieces, numbers, live, seen = {}, [np.zeros(0)], dict[Any, Any](), np.zeros_like(rows.has_time)
    for (region, fit, subjects), record in zip(fitted, records, strict=True):
        pieces[region] = {
            "settings": fit.piece.settings,
            "state": flatten(fit.piece.state, numbers),
            "n_components": fit.n_components,
            "record": record,
            "absent": np.flatnonzero(~subjects).tolist(),
        }
        seen[subjects] |= fit.seen[:, : seen.shape[1]]  # the scans of pooled betas may follow the rows
        live |= {(subject, region): function for subject, function in fit.live.items()}
    notes = json.loads(json.dumps({"pieces": pieces, "warnings": {e.region: e.warnings for e in results}}))
    whole = Pack(notes, {"state": np.concatenate(numbers), "seen": seen}, pages)
    if file:
        shelve_pack(whole, file)
    return None if file else whole, live
