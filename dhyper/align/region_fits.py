"""Fitting an aligner on each region: small ones together in a task, and a large one on the whole cluster."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from dask import delayed
from dask.tokenize import tokenize
from sklearn.base import clone

from dhyper.align.pieces import Piece, RegionFit, flatten, naming
from dhyper.align.region_procrustes import shortcut
from dhyper.core import batching
from dhyper.core.arrays import namespace
from dhyper.core.batching import Cut
from dhyper.core.blocks import fetch_rows
from dhyper.core.decompose import square_bytes
from dhyper.core.group import shared_rank
from dhyper.core.memory import active_workers, client_budget, task_budget
from dhyper.core.packs import Pack, open_pack, pack, shelve_pack
from dhyper.core.shelf import Shelves
from dhyper.core.subjects import Subjects
from dhyper.core.tasks import compute, in_own_threads, inline, share
from dhyper.errors import RankError, held_warnings, listing, warn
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


def choose_batches(subjects: Subjects, columns: Mapping[int, np.ndarray]) -> tuple[list[list[int]], set[int]]:
    """The regions of each task, and those that are too large for one."""
    n_subjects, n_times = subjects.has_time.shape
    per_voxel, widths = 4 * n_subjects * n_times, {region: own.size for region, own in columns.items()}
    room = (task_budget() - square_bytes(n_times)) / _COPIES / per_voxel
    large = {region for region, width in widths.items() if width > room}
    most = min(_BATCH_BYTES / per_voxel, sum(widths.values()) / _LEAST_BATCHES, room)
    return batching.batch_regions(widths, most, large), large


def reads_once(subjects: Subjects) -> bool:
    """Everyone's block waits for the tasks that share it. Workers can spill those, and local threads cannot."""
    waiting = 4 * subjects.has_time.size * int(np.diff(subjects.data[0].edges).max())
    return active_workers().number > 0 or waiting <= client_budget() // 2


def fit_regions(
    job: Job, subjects: Subjects, columns: Mapping[int, np.ndarray], shelves: Shelves, *, lasting: bool
) -> tuple[list[Pack], dict[str, dict[int, Any]]]:
    """The regions' packs, and the fitted code by subject and region. If `lasting`, earlier packs are reused."""
    budget, (batches, large) = task_budget(), choose_batches(subjects, columns)
    folder = shelves.place() if lasting or not in_own_threads() else None
    files = [folder and folder / f"regions-{tokenize(regions)}" for regions in batches]
    todo = {n: batches[n] for n, file in enumerate(files) if not (file and file.exists())}
    small = {number: regions for number, regions in todo.items() if regions[0] not in large}
    found = _fit_small(job, subjects, columns, small, files, budget) if small else {}
    for number in sorted(todo.keys() - small.keys()):
        [region] = batches[number]
        subject_ids = np.array(
            [row[columns[region]].any() for row in fetch_rows(subjects.coords["has_voxel"].data)]
        )
        own = batching.streamed_region(subjects, subject_ids, columns[region]) if subject_ids.any() else None
        own = own and replace(own, guarded=False)  # the whole model keeps the guard's sample, not each region
        found[number] = _packed([_fit(job, region, own, subjects.ids, subject_ids)], subjects, files[number])

    live: dict[str, dict[int, Any]] = {}
    for _, code in found.values():
        for (subject, region), function in code.items():
            live.setdefault(subject, {})[region] = function
    return [open_pack(file) if file else found[number][0] for number, file in enumerate(files)], live


def _fit_small(
    job: Job,
    subjects: Subjects,
    columns: Mapping[int, np.ndarray],
    batches: Mapping[int, list[int]],
    files: Sequence[Location | None],
    budget: int,
) -> dict[int, Any]:
    owner = batching.owners(batches, columns, subjects.coords.sizes["voxel"])
    shared, rows = share(owner), share(batching.without_voxels(subjects))
    once = reads_once(subjects)
    wanted = {e: batching.wanted_by_block(owner, e) for e in {tuple(each.edges) for each in subjects.data}}
    cuts = [
        batching.add_cuts(subjects, index, shared, wanted[tuple(source.edges)], once=once)
        for index, source in enumerate(subjects.data)
    ]
    results = [
        delayed(fit_batch)(
            share(job.of(regions)),
            rows,
            share({region: columns[region] for region in regions}),
            [own[number] for own in cuts],
            budget,
            files[number],
        )
        for number, regions in batches.items()
    ]
    return dict(zip(batches, compute(results, "Fitting regions"), strict=True))


def fit_batch(
    job: Job,
    rows: Subjects,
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
            subject_ids = np.array([_varies(cut) for cut in own])
            chosen = [own[index] for index in np.flatnonzero(subject_ids)]
            subjects = batching.region_subjects(rows, subject_ids, chosen, region) if chosen else None
            results.append(_fit(job, region, subjects, rows.ids, subject_ids))
    return _packed(results, rows, file)


def _varies(cut: Cut) -> bool:
    x = cut.values
    return bool(cut.present.any() and x.shape[0] and namespace(x).any(x != x[:1, :]))


def _fit(
    job: Job, region: int, subjects: Subjects | None, ids: list[str], subject_ids: np.ndarray
) -> _Result:
    aligner = None
    with held_warnings() as warnings, naming(region):
        if subjects is None or (job.pieces is None and subject_ids.sum() < 2):
            warn("Too few subjects have a voxel that varies here, so the region is left out.")
        else:
            if absent := [subject for subject, has in zip(ids, subject_ids, strict=True) if not has]:
                warn(f"Subject {listing(absent)} has no voxel that varies here, and gets NaN components.")
            if job.pieces is None:
                aligner = _fit_to_rank(job.prototype, subjects)
            else:
                aligner = job.pieces[region].aligner(job.prototype, [], {}).add_subjects(subjects)
    return _Result(region, aligner and RegionFit.of(aligner), subject_ids, warnings)


def _fit_to_rank(prototype: Any, subjects: Subjects) -> Any:
    """A fit with as many of the components that were asked for as two subjects have directions in the region."""
    aligner, asked = clone(prototype), getattr(prototype, "n_components", None)
    k = min(int(asked), shared_rank(subjects.n_voxels)) if isinstance(asked, int | np.integer) else None
    while True:
        try:
            with held_warnings() as warnings:
                (aligner.set_params(n_components=k) if k else aligner).fit(subjects)
            break
        except RankError as error:
            if not k or not 0 < error.rank < k:
                raise
            k = error.rank
    if k and k != asked:
        warn(f"The rank is {k}, so there are that many components and not {asked}.")
    elif subjects.n_voxels.min() == 1:
        warn(f"Subject {subjects.ids[subjects.n_voxels.argmin()]!r} has just one voxel here.")
    for message in warnings:
        warn(message)
    return aligner


def _packed(results: list[_Result], rows: Subjects, file: Location | None) -> tuple[Any, dict[Any, Any]]:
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
