"""The one place that builds a fit's graph, for every method and every kind of regions.

1. `schedule` cuts the regions into batches, and the subjects into groups.
2. A task reads a batch for a group. If that is everyone, it does the whole fit there (`fitting.fit_batch`).
3. Otherwise each group gives a factor, a tree merges those by the incremental SVD, and a second pass makes the maps.
4. A region too wide for a task is summarised subject by subject (`decompose`), and the same method then runs on
   those summaries, as tasks. Its maps take a second pass too.
5. `results.assemble` puts the model's arrays together.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import xarray as xr
from dask import delayed
from dask.delayed import Delayed
from dask.tokenize import tokenize

from dhyper.core import fitting
from dhyper.core.arrays import join_padded, namespace, to_host
from dhyper.core.blocks import along_first, fetch, read_entries
from dhyper.core.decompose import decompose
from dhyper.core.fitting import Arrays, Job
from dhyper.core.inspection import find_trends
from dhyper.core.linalg import polar
from dhyper.core.method import Choice, Method, Needs, Solution
from dhyper.core.regions import Batch, Regions, stacks
from dhyper.core.results import Result, assemble
from dhyper.core.schedule import Schedule, WideRegion
from dhyper.core.scratch import Scratch
from dhyper.core.series import Series, read_series
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.summary import Factor, Summary
from dhyper.core.tasks import compute, share, tree
from dhyper.errors import InputError, held_warnings
from dhyper.store.location import Location
from dhyper.store.new_store import NewStore

_TREND_PLACES = 4  # batches or wide regions, in which the subjects are checked for lags


@dataclass(frozen=True)
class Fit:
    """What a fit has found."""

    shared: xr.Dataset  # each region's choice and template; empty for new subjects
    own: xr.Dataset  # each subject's maps
    warnings: dict[int, list[str]]  # by the region's id
    trends: dict[str, list[np.ndarray]]  # for `check_lags`


class Driver:
    """One fit or, against the `frozen` arrays of a model, one calibration of new subjects.

    The first axis of a frozen array is the regions. With a new store, what tasks finish is kept in its scratch
    folder, under names that hold `key`, and a rerun skips it.
    """

    def __init__(
        self,
        method: Method,
        needs: Needs,
        subjects: Subjects,
        regions: Regions,
        schedule: Schedule,
        *,
        frozen: Mapping[str, xr.Variable] | None = None,
        new_store: NewStore | None = None,
        key: str = "",
    ) -> None:
        self._method, self._needs, self._regions, self._schedule = method, needs, regions, schedule
        self._frozen, self._new_store, self._key = frozen, new_store, key
        self._subjects = subjects
        places = [
            *(int(span[0].numbers[0]) for span in schedule.spans),
            *(wide.number for wide in schedule.wide),
        ]
        self._with_trends = set(places[:: -(-len(places) // _TREND_PLACES) or 1]) if method.timed else set()

    def run(self, without: Collection[str] = ()) -> Fit:
        """The arrays named in `without` are neither put together nor stored."""
        results = self._small_regions()
        if self._frozen:  # the new subjects' atlas may lack some of the model's regions
            lacking = np.flatnonzero((self._regions.sizes == 0) & (self._frozen["n_components"].values > 0))
            warnings = [(number, fitting.absent_warning(self._subjects.ids)) for number in lacking.tolist()]
            results.append(Result.of(lacking, lacking[:0], {}, warnings=warnings))
        for wide in self._schedule.wide:
            with fitting.naming(self._regions.dim, self._regions.ids[wide.number]):
                results += self._wide_region(wide)
        if not any("maps" in result.shapes for result in results):
            raise InputError(
                "No region has voxels that vary in two subjects. Check the atlas against the masks."
                if self._frozen is None
                else "The new subjects have no voxel that varies in any of the model's regions. Check the masks."
            )
        by_region: dict[int, list[str]] = {}
        for number, text in sorted(
            dict.fromkeys(each for result in results for each in result.warnings), key=lambda each: each[0]
        ):
            by_region.setdefault(int(self._regions.ids[number]), []).append(text)
        trends: dict[str, list[np.ndarray]] = {}
        for result in (result for result in results if "trends" in result.shapes):
            for index in result.subjects:
                trends.setdefault(self._subjects.ids[index], []).append(
                    result.load(["trends"], index)["trends"][0]
                )
        least = {"component": int(self._frozen["n_components"].max())} if self._frozen else {}
        results = [
            replace(each, shapes={name: x for name, x in each.shapes.items() if name not in without})
            for each in results
        ]
        shared, own = assemble(results, self._method, self._subjects, self._regions, self._new_store, least)
        for number, text in self._method.warnings_of_maps(self._subjects.ids, own):
            by_region.setdefault(int(self._regions.ids[number]), []).append(text)
        return Fit(shared, own, by_region, trends)

    def _job(self, group: list[int]) -> Job:
        subjects = self._subjects
        return Job(
            self._method,
            self._needs,
            self._regions.dim,
            self._frozen is None,
            [subjects.ids[index] for index in group],
            subjects.has_time[group],
            subjects.classes[group],
            subjects.coords["run"].values,
            subjects.has_time.sum(axis=0),
            self._schedule.stack_cells,
        )

    def _files(self, numbers: np.ndarray, n_own: int) -> list[Location | None]:
        """Where some regions' results are kept: the subjects' own, and last the shared ones, which mark them as done."""
        if self._new_store is None:
            return [None] * (n_own + 1)
        token = tokenize(self._key, numbers, n_own, int(numbers[0]) in self._with_trends)
        return [self._new_store.scratch / f"regions-{token}-{number}.npz" for number in range(n_own + 1)]

    # Small regions

    def _small_regions(self) -> list[Result]:
        groups, results, tasks = self._schedule.groups, [], []
        jobs = [share(self._job(group)) for group in groups] if self._schedule.spans else []
        for span in self._schedule.spans:
            files = [self._files(batch.numbers, len(groups)) for batch in span]
            done = [bool(own[-1] and own[-1].exists()) for own in files]
            results += [
                Result.open(file)
                for own, skip in zip(files, done, strict=True)
                if skip
                for file in own
                if file
            ]
            if left := [(batch, own) for batch, own, skip in zip(span, files, done, strict=True) if not skip]:
                tasks.append(self._span(jobs, *map(list, zip(*left, strict=True))))
        return results + [result for found in compute(tasks, "Fitting regions") for result in found]

    def _span(self, jobs: list[Delayed], batches: list[Batch], files: list[list[Location | None]]) -> Delayed:
        """The task that gives all results of these batches."""
        shared, groups = share(batches), self._schedule.groups
        readers = [[self._reader(index, batches) for index in group] for group in groups]
        with_trends = [int(batch.numbers[0]) in self._with_trends for batch in batches]
        given = None
        if self._frozen:
            given = [
                {name: read_entries(source, batch.numbers) for name, source in self._streams.items()}
                for batch in batches
            ]
        elif len(groups) == 1:
            return delayed(fit_regions)(jobs[0], shared, readers[0], groups[0], with_trends, files)
        else:
            first = delayed(decompose_group)(jobs[0], shared, readers[0], None)
            choices = delayed(_choices)(first)
            others = [
                delayed(decompose_group)(job, shared, own, choices)
                for job, own in zip(jobs[1:], readers[1:], strict=True)
            ]
            given = delayed(_templates)(jobs[0], tree(_combine, [first, *others], jobs[0]), choices)
        mapped = [
            delayed(map_group)(job, shared, own, group, given, with_trends, [each[number] for each in files])
            for number, (job, own, group) in enumerate(zip(jobs, readers, groups, strict=True))
        ]
        return delayed(_finish)(
            shared, None if self._frozen else given, tree(_join, mapped), [each[-1] for each in files]
        )

    @cached_property
    def _streams(self) -> dict:
        return {name: along_first(variable.data) for name, variable in (self._frozen or {}).items()}

    @cached_property
    def _columns(self) -> list[tuple[np.ndarray, Delayed]]:
        """Each subject's column of every voxel of the searchlights. Equal ones are sent once."""
        known: dict[bytes, tuple[np.ndarray, Delayed]] = {}
        each = self._regions.columns(self._subjects.coords)
        return [
            known.get(own.tobytes()) or known.setdefault(own.tobytes(), (own, share(own))) for own in each
        ]

    def _reader(self, index: int, batches: list[Batch]) -> list:
        """Arrives as a subject's BlockReader, and its columns of the regions' voxels, unless those are the same."""
        voxels = np.concatenate([batch.voxels for batch in batches])
        if not self._regions.overlap:
            return [self._subjects.reader(index, voxels), None]
        columns, shared = self._columns[index]
        return [self._subjects.reader(index, columns[voxels]), shared]

    # Wide regions

    def _wide_region(self, wide: WideRegion) -> list[Result]:
        number, subjects = np.array([wide.number]), self._subjects
        files = self._files(number, len(wide.routes))
        if files[-1] and files[-1].exists():
            return [Result.open(file) for file in files if file and file.exists()]
        job, who = self._job(list(range(len(subjects.ids)))), wide.n_voxels > 0
        choice = self._frozen and {name: fetch(x.data[number]) for name, x in self._frozen.items()}
        template = choice.pop("template") if choice else None
        if choice and not choice["n_components"].all():
            return []
        if who.sum() < (1 if choice else 2):
            warning = fitting.absent_warning(job.ids) if choice else fitting.LEFT_OUT
            return [Result.of(number, number[:0], {}, warnings=[(wide.number, warning)])]
        rows = np.zeros_like(job.rows)
        rows[who] = fitting.rows_to_fit(job, who, None if template is None else template[0])
        columns = self._regions.voxels(wide.number) if self._regions.dim else None

        with held_warnings() as texts, Scratch(self._new_store and self._new_store.scratch) as scratch:
            group = decompose(subjects.with_rows(rows), wide.routes, wide.n_voxels, scratch, columns)
            trends = find_trends(group) if wide.number in self._with_trends else {}
            if choice and template is not None:
                solution, shared = Solution(np.nan_to_num(template)), {}
                fitting.inspect_newcomers(job, group, choice)
            else:
                choice, solution = fitting.solve(job, group)
                shared = choice | {"template": fitting.with_absent_rows(job, solution.template, group.counts)}
            position = {subject: index for index, subject in enumerate(subjects.ids)}
            own = [
                (
                    position[subject],
                    trends.get(subject),
                    file,
                    None if solution.own is None else solution.own[[i]],
                )
                for i, (subject, file) in enumerate(zip(group.ids, files, strict=False))
            ]
            tasks = group.each(weigh_subject, self._method, solution.template, choice, number, own=own)
            results = group.compute(tasks, "Weighing the subjects")
        texts += [text for _, text in group.warnings]
        texts += [] if who.all() else [fitting.absent_warning(np.array(job.ids)[~who].tolist())]
        last = Result.of(number, number[:0], shared, warnings=[(wide.number, text) for text in texts])
        return [*results, last.saved(files[-1])]


Readers = list[tuple[BlockReader, np.ndarray | None]]


def _read(batches: list[Batch], readers: Readers) -> Iterator[list[Series]]:
    """The subjects' series of each batch in turn."""
    each = [
        read_series(reader, [batch.voxels if columns is None else columns[batch.voxels] for batch in batches])
        for reader, columns in readers
    ]
    for _ in batches:
        yield [next(own) for own in each]


def fit_regions(
    job: Job,
    batches: list[Batch],
    readers: Readers,
    group: list[int],
    with_trends: list[bool],
    files: list[list[Location | None]],
) -> list[Result]:
    """The whole fit of some batches, where one task holds all subjects."""
    results, series = [], _read(batches, readers)
    for batch, trends, (own_file, shared_file) in zip(batches, with_trends, files, strict=True):
        own, shared, anatomy = _map_batch(job, batch, next(series), group, None, trends)
        results += [own.saved(own_file), _shared_result(batch, shared, anatomy, []).saved(shared_file)]
    return results


Factors = list[
    tuple[Arrays, list[tuple[int, str]]]
]  # for each batch: a choice with its `factor`, and warnings


def decompose_group(
    job: Job, batches: list[Batch], readers: Readers, choices: list[Choice] | None
) -> Factors:
    """The first pass for one group of subjects. The first group also chooses the settings for all."""
    series, found = _read(batches, readers), []
    for number, batch in enumerate(batches):
        fit = fitting.fit_batch(job, batch, next(series), choices and choices[number], merging=True)
        found.append((fit.shared, fit.warnings))
    return found


def _choices(first: Factors) -> list[Choice]:
    return [
        {name: x for name, x in arrays.items() if name not in ("factor", "counts")} for arrays, _ in first
    ]


def _combine(groups: list[Factors], job: Job) -> Factors:
    """One step of the tree."""
    merged = []
    for parts in zip(*groups, strict=True):
        found = [arrays for arrays, _ in parts if "factor" in arrays]
        arrays = {}
        if found:
            arrays["factor"] = job.method.combine([each["factor"] for each in found])
            arrays["counts"] = np.sum([each["counts"] for each in found], axis=0)
        merged.append((arrays, list(dict.fromkeys(each for _, warnings in parts for each in warnings))))
    return merged


def _templates(job: Job, merged: Factors, choices: list[Choice]) -> Factors:
    found = []
    for (arrays, warnings), choice in zip(merged, choices, strict=True):
        template = np.zeros((choice["n_components"].size, 1, 1))
        if arrays:
            solution = job.method.template_of(arrays["factor"].astype(float), choice, job.counts)
            template, choice = solution.template, choice | solution.found
            template = (
                np.where(arrays["counts"][..., None] > 0, template, np.nan) if job.method.timed else template
            )
        found.append((choice | {"template": template}, warnings))
    return found


Mapped = list[
    tuple[list[Result], np.ndarray | None]
]  # for each batch: results, and the sum of X'G over subjects


def map_group(
    job: Job,
    batches: list[Batch],
    readers: Readers,
    group: list[int],
    given: Factors | list[dict[str, Callable[[], np.ndarray]]],
    with_trends: list[bool],
    files: list[Location | None],
) -> Mapped:
    """The second pass for one group, against the merged templates; or the only pass, against a model's."""
    series, found = _read(batches, readers), []
    for batch, own, trends, file in zip(batches, given, with_trends, files, strict=True):
        arrays = {name: read() for name, read in own.items()} if isinstance(own, dict) else own[0]
        result, _, anatomy = _map_batch(job, batch, next(series), group, arrays, trends)
        found.append(([result.saved(file)], anatomy if job.fitting else None))
    return found


def _map_batch(
    job: Job, batch: Batch, series: list[Series], group: list[int], given: Arrays | None, with_trends: bool
) -> tuple[Result, Arrays, np.ndarray | None]:
    fit = fitting.fit_batch(job, batch, series, given)
    anatomy = fit.own.pop("anatomy").sum(axis=1) if "anatomy" in fit.own else None
    if with_trends:
        fit.own["trends"] = fitting.batch_trends(job, series)[None]
    return (
        Result.of(batch.numbers, batch.slots, fit.own, subjects=group, warnings=fit.warnings),
        fit.shared,
        anatomy,
    )


def _join(groups: list[Mapped]) -> Mapped:
    joined = []
    for parts in zip(*groups, strict=True):
        sums = [anatomy[None] for _, anatomy in parts if anatomy is not None]
        joined.append(
            (
                [each for results, _ in parts for each in results],
                join_padded(sums).sum(axis=0) if sums else None,
            )
        )
    return joined


def _finish(
    batches: list[Batch], templates: Factors | None, mapped: Mapped, files: list[Location | None]
) -> list[Result]:
    results = [result for own, _ in mapped for result in own]
    for batch, (shared, warnings), (_, anatomy), file in zip(
        batches, templates or [], mapped, files, strict=False
    ):
        results.append(_shared_result(batch, shared, anatomy, warnings).saved(file))
    return results


def _shared_result(
    batch: Batch, shared: Arrays, anatomy: np.ndarray | None, warnings: list[tuple[int, str]]
) -> Result:
    """A searchlight's components go back to its voxels by the rotation that best meets the subjects' mean, polar(X'G)."""
    if not shared["n_components"].any():
        shared = {"n_components": shared["n_components"]}
    if anatomy is not None:
        back = np.zeros_like(anatomy)
        for _, members in stacks(batch.sizes, np.arange(batch.ids.size), 2**20 / anatomy.shape[1]):
            inside = members >= 0
            back[members[inside]] = polar(anatomy[members].astype(float) * inside[..., None])[inside]
        shared = shared | {"to_voxels": back}
    return Result.of(batch.numbers, batch.slots, shared, warnings=warnings)


def weigh_subject(
    summary: Summary,
    method: Method,
    template: np.ndarray,
    choice: Choice,
    region: np.ndarray,
    own: tuple[int, np.ndarray | None, Location | None, np.ndarray | None],
) -> Result:
    """One subject's weights over time in a wide region. Their products with its voxels are its maps."""
    index, trends, file, solved = own
    with held_warnings() as texts:
        weights = method.map(summary, template, choice, *([] if solved is None else [solved]))
    sides = [each for each in (weights.forward, fitting.regression(weights.target)) if each is not None]
    columns = to_host(summary.centred(namespace(sides[0]).concat(sides, axis=-1))[0])[0, 0]
    columns = np.column_stack([columns, summary.rows[0] / summary.rows.sum()])
    # Products of float32 are twice as fast, and a Gram matrix was no more precise.
    is_precise = type(summary) is Factor
    arrays = fitting.own_arrays(weights, 1) | {
        "weights": columns.astype(float if is_precise else np.float32)[None, None]
    }
    arrays |= {} if trends is None else {"trends": trends[None, None]}
    result = Result.of(
        region, region[:0], arrays, subjects=[index], warnings=[(int(region[0]), text) for text in texts]
    )
    width = len(columns) if weights.forward is None else weights.forward.shape[-1]
    by_voxel = {"maps": ((width,), "float32"), "patterns": (weights.target.shape[-1:], "float32")}
    return replace(
        result, shapes=result.shapes | by_voxel | {"mean": ((), "float64"), "used": ((), "bool")}
    ).saved(file)
