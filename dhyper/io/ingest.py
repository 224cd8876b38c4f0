"""Running an image ingest: choose the voxels, spool each file to scratch, and write the study.

A job that is run again resumes. Its key is made from all that decides the result: the state of the runs' files,
and the voxels, events, confounds and censored frames as they come out of the checks.
"""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask import delayed
from dask.tokenize import tokenize

from dhyper._version import __version__
from dhyper.core.memory import check_task_memory
from dhyper.core.quality import NO_ROW_ID, Moments
from dhyper.core.survey import describe_faults, usable_voxels, warn_frozen
from dhyper.core.tasks import compute, share
from dhyper.errors import InputError, StoreError, listing, warn, warn_some
from dhyper.io import checkpoints, writer
from dhyper.io.confounds import check_leaves_data, confound_basis, leaves_data, read_confounds
from dhyper.io.formats.base import Scan
from dhyper.io.layout import (
    Layout,
    Timeline,
    check_distinct_scans,
    count_regions,
    place_keys,
    placed_coordinates,
)
from dhyper.io.scratch import BATCH_BYTES, Found, Spool, spool_scan
from dhyper.io.voxels import Pattern, choose_voxels
from dhyper.store.geometry import space_id
from dhyper.store.location import Location, StoreLike
from dhyper.store.new_store import NewStore, check_space
from dhyper.store.study import PER_SUBJECT, block_width, declare_study, finish_study


class Entry(NamedTuple):
    """One run of one subject, as the user gave it."""

    run: int  # its index in the timeline
    scan: Scan
    start: int
    events: str  # as the study keeps them
    confounds: Any
    censored: tuple[int, ...] = ()  # frames of the file

    @property
    def n_rows(self) -> int:
        return self.scan.n_frames - self.start


class Person(NamedTuple):
    id: str
    geometry: str
    entries: tuple[Entry, ...]
    masks: tuple[Any, ...]
    atlas: Any
    data_set: str = ""


class _Prepared(NamedTuple):
    key: str  # differs for other input
    censored: list[tuple[int, ...]]  # by entry
    lost: list[str]  # the runs that are wholly censored
    counts: dict[int, int]  # by `place_keys`
    regions: set[int]
    atlas_regions: list[int]
    notes: list[str]


class _Runs(NamedTuple):
    """What tasks need of the timeline."""

    names: tuple[str, ...]
    rows: tuple[slice, ...]
    t_r: tuple[float, ...]


def ingest(
    people: Sequence[Person],
    timeline: Timeline,
    new_store: NewStore,
    *,
    like: Pattern | None,
    region_names: Mapping[int, str],
    scratch: StoreLike | None,
    standardize: bool,
    check_frames: bool,
    made_by: Mapping[str, Any],
) -> xr.Dataset:
    scans = [entry.scan for person in people for entry in person.entries]
    check_task_memory(3 * BATCH_BYTES + 24 * max(scan.n_cells for scan in scans), "Reading these images")
    runs = _Runs(tuple(timeline.names), timeline.runs, tuple(timeline.t_r))
    with _scratch(new_store, scratch) as folder:
        results = []
        for index, person in enumerate(people):
            fixed = like.voxel_id[index].whole() if like else None
            results.append(delayed(_prepare)(_share(person), runs, fixed, folder))
        prepared = compute(results, "Checking masks and tables")
        warn_some([note for scan in scans for note in scan.notes], "headers")
        warn_some([note for each in prepared for note in each.notes], "masks and tables")
        if lost := [note for each in prepared for note in each.lost]:
            warn(f"Censoring leaves too few frames to use, so these runs are absent: {'; '.join(lost)}.")
        people = list(map(_censored, people, prepared))
        layout = Layout.fitting(each.counts for each in prepared)
        columns = like.coordinates if like else placed_coordinates(layout, region_names)
        _warn_of_regions(people, prepared, region_names)
        sizes = (len(people), timeline.n_times, len(columns["voxel_region"]), len(runs.names))
        writer.check_writer_memory(*sizes[1:3])

        form = (BATCH_BYTES, block_width(*sizes[1:3]), __version__)
        key = tokenize(
            [each.key for each in prepared], repr(runs), standardize, check_frames, folder.url, form
        )
        work = _work_folder(folder, new_store.claim(key))
        found = [checkpoints.load(work / f"{index}.npz") for index in range(len(people))]
        left = [index for index, saved in enumerate(found) if saved is None]
        n_rows = sum(_unread_rows(work, index, people[index]) for index in left)
        _check_disks(
            new_store.location, writer.study_bytes(len(left), *sizes[1:]), folder, 4 * n_rows * sizes[2]
        )
        if len(left) < len(people):
            stored = {name: new_store.earlier_array(name) for name in ("bold", *PER_SUBJECT)}
        else:
            stored = declare_study(new_store, *sizes)
        results = []
        for index in left:
            # Each task reads the ids itself: as one shared result, every subject's would be held at once.
            chosen = _voxels_file(folder, prepared[index].key)
            ids = like.voxel_id[index].whole() if like else delayed(_place)(chosen, layout)
            results.append(
                _add_person(stored, index, people[index], ids, runs, work, standardize, check_frames)
            )
        for index, rows in zip(left, compute(results, "Writing the study") if left else [], strict=True):
            found[index] = rows
        notes = [
            _note_rows(timeline, index, person, found[index], check_frames)
            for index, person in enumerate(people)
        ]
        if check_frames:
            check_distinct_scans(timeline.coordinates)
        warn_some([note for own in notes for note in own], "faulty frames")
        grids = like.geometry if like else [person.geometry for person in people]
        spaces = {"geometry": grids, "space_id": [space_id(grid) for grid in grids]}
        spaces["data_set"] = [person.data_set for person in people]
        return finish_study(new_store, timeline.coordinates | columns | spaces, made_by)


@contextmanager
def _scratch(new_store: NewStore, scratch: StoreLike | None) -> Iterator[Location]:
    """Enter the new store, and give the scratch folder, which stays only as long as the new store is unfinished."""
    if scratch is None:
        with new_store:
            yield new_store.scratch
        return
    # Named after the study, so that running again finds what a killed job left.
    name = f"dhyper-scratch-{hashlib.sha256(new_store.target.url.encode()).hexdigest()[:16]}"
    new_store.other_scratch = Location.of(scratch) / name
    with new_store:
        try:
            (new_store.scratch / "probe").write(b"")
        except OSError as error:
            raise InputError(
                f"{scratch} cannot be written ({error.strerror}). Set scratch elsewhere."
            ) from None
        yield new_store.scratch


def _work_folder(scratch: Location, stamp: str) -> Location:
    """The folder for the new store with this stamp. What was done for any other is removed."""
    if (parent := scratch / "work").exists():
        for entry in parent.fs.ls(parent.url, detail=False):
            if (name := entry.rstrip("/").rpartition("/")[2]) != stamp:
                (parent / name).remove()
    return parent / stamp


def _voxels_file(scratch: Location, key: str) -> Location:
    return scratch / f"voxels-{key}.npz"


def _spool_file(work: Location, index: int, entry: Entry) -> Location:
    return work / f"{index}-{entry.run}.raw"


def _unread_rows(work: Location, index: int, person: Person) -> int:
    return sum(entry.n_rows for entry in person.entries if not _spool_file(work, index, entry).exists())


def _censored(person: Person, prepared: _Prepared) -> Person:
    pairs = zip(person.entries, prepared.censored, strict=True)
    return person._replace(entries=tuple(entry._replace(censored=frames) for entry, frames in pairs))


def _check_disks(store: Location, store_bytes: int, scratch: Location, scratch_bytes: int) -> None:
    check_space(store, store_bytes, "Use a larger disk or a smaller mask.")
    if store.is_local and scratch.is_local and len({_device(store), _device(scratch)}) == 1:
        scratch_bytes += store_bytes
    check_space(scratch, scratch_bytes, "Set scratch to a folder on another disk.")


def _device(place: Location) -> int:
    return next(path for path in (Path(place.url), *Path(place.url).parents) if path.exists()).stat().st_dev


def _share(person: Person) -> Any:
    """A person as a task argument. Tables and images held in memory are shared, not embedded."""

    def held(value: Any) -> Any:
        return value if value is None or isinstance(value, str | tuple) else share(value)

    entries = [delayed(Entry)(*entry[:4], held(entry.confounds), entry.censored) for entry in person.entries]
    return delayed(Person)(*person[:2], entries, list(map(held, person.masks)), held(person.atlas))


def _confounds(subject: str, entry: Entry, runs: _Runs) -> tuple[np.ndarray | None, str]:
    """A run's confounds, as numbers from `start` on and as text."""
    if entry.confounds is None:
        return None, ""
    what = f"The confounds table of run {runs.names[entry.run]!r} of subject {subject!r}"
    values, text = read_confounds(entry.confounds, what, entry.scan, entry.start)
    return values[entry.start :], text


def _prepare(person: Person, runs: _Runs, fixed: np.ndarray | None, scratch: Location) -> _Prepared:
    """Check a subject's tables and, unless its voxels are `fixed`, choose them and save them to scratch."""
    lost, censored, parts = [], [], []
    for entry in person.entries:
        confounds, text = _confounds(person.id, entry, runs)
        frames = _frames_to_censor(entry, confounds)
        if len(frames) == entry.n_rows:
            count = f"{sum(frame >= entry.start for frame in entry.censored)} of {entry.n_rows} censored"
            lost.append(f"run {runs.names[entry.run]!r} of subject {person.id!r} ({count})")
        censored.append(frames)
        parts.append(
            tokenize(entry.run, entry.start, checkpoints.file_states(entry.scan), entry.events, text, frames)
        )
    if len(lost) == len(person.entries):
        raise InputError(
            f"Censoring leaves subject {person.id!r} no usable run. Leave the subject out, or raise fd_threshold."
        )
    if fixed is not None:
        return _Prepared(tokenize(person.id, parts, fixed), censored, lost, {}, set(), [], [])
    voxels = choose_voxels(person.id, [entry.scan for entry in person.entries], person.masks, person.atlas)
    keys = place_keys(person.geometry, voxels.ids, voxels.region)
    key = tokenize(person.id, parts, voxels.ids, keys)
    checkpoints.save(_voxels_file(scratch, key), [voxels.ids, keys])
    regions = set(np.unique(voxels.region).tolist())
    return _Prepared(key, censored, lost, count_regions(keys), regions, voxels.atlas_regions, voxels.notes)


def _frames_to_censor(entry: Entry, confounds: np.ndarray | None) -> tuple[int, ...]:
    """The censored frames from `start` on, or all of them if too few would be left."""
    if confounds is not None:
        check_leaves_data(confound_basis(confounds), entry.scan.source)
    frames = np.arange(entry.start, entry.scan.n_frames)
    kept = ~np.isin(frames, entry.censored)
    enough = kept.sum() > 3 and (confounds is None or leaves_data(confound_basis(confounds[kept])))
    return tuple((frames[~kept] if enough or kept.all() else frames).tolist())


def _place(file: Location, layout: Layout) -> np.ndarray:
    if (saved := checkpoints.load(file)) is None:
        raise StoreError(
            f"{file} is gone, or this worker cannot see it. Set scratch to a folder that all workers share."
        )
    return layout.place(*saved)


def _add_person(
    stored: Mapping[str, Any],
    index: int,
    person: Person,
    voxel_id: Any,
    runs: _Runs,
    work: Location,
    standardize: bool,
    check_frames: bool,
) -> Any:
    """Add both stages for one subject. The result is each scan's row ids, present rows and faults, in turn."""
    bold = stored["bold"]
    spools = tuple(
        Spool.plan(_spool_file(work, index, entry), entry.n_rows, bold.shape[2], bold.chunks[2])
        for entry in person.entries
    )
    found = [
        delayed(spool_scan)(person.id, entry.scan, entry.start, entry.censored, voxel_id, spool, check_frames)
        for entry, spool in zip(person.entries, spools, strict=True)
    ]
    tables = _share(person._replace(masks=(), atlas=None))
    subject = delayed(_subject)(tables, runs, voxel_id, found, standardize)
    starts = tuple(runs.rows[entry.run].start for entry in person.entries)
    read = delayed(_reader)(spools, starts, bold.shape[1])
    written = writer.add_subject(stored, index, subject, lambda _: read, standardize=standardize)
    return delayed(_mark_done)(written, delayed(_rows)(found), work / f"{index}.npz")


def _subject(
    person: Person, runs: _Runs, voxel_id: np.ndarray, found: list[Found], standardize: bool
) -> writer.Subject:
    has_time = np.zeros(runs.rows[-1].stop, bool)
    by_run = [writer.Run(rows) for rows in runs.rows]
    for entry, scan in zip(person.entries, found, strict=True):
        has_time[runs.rows[entry.run]][: entry.n_rows] = scan.has_time
        if standardize:
            writer.check_standardizable(person.id, runs.names[entry.run], scan.has_time.sum())
        values, confounds = _confounds(person.id, entry, runs)
        basis = None
        if values is not None and scan.has_time.any():
            basis = confound_basis(values[scan.has_time])
            check_leaves_data(basis, entry.scan.source)
        by_run[entry.run] = writer.Run(runs.rows[entry.run], basis, entry.events, confounds)
    n_rows = np.array([scan.has_time.sum() for scan in found])
    by_scan = Moments(*map(np.stack, zip(*(scan.moments for scan in found), strict=True)))
    has_voxel = usable_voxels(person.id, n_rows, by_scan)
    return writer.Subject(person.id, tuple(by_run), has_time, has_voxel, voxel_id)


def _reader(spools: tuple[Spool, ...], starts: tuple[int, ...], n_times: int) -> writer.Read:
    def read(columns: slice) -> np.ndarray:
        values = np.empty((n_times, columns.stop - columns.start), np.float32)
        for spool, start in zip(spools, starts, strict=True):
            spool.read(columns, values[start:])
        return values

    return read


def _rows(found: list[Found]) -> list[np.ndarray]:
    return [each for scan in found for each in (scan.row_id, scan.has_time, scan.faults)]


def _mark_done(_: None, rows: list[np.ndarray], file: Location) -> list[np.ndarray]:
    checkpoints.save(file, rows)
    return rows


def _note_rows(timeline: Timeline, index: int, person: Person, found: Any, check_frames: bool) -> list[str]:
    """Put a subject's scans on the timeline, and describe their faulty frames."""
    notes = []
    for entry, row_id, has_time, faults in zip(
        person.entries, found[::3], found[1::3], found[2::3], strict=True
    ):
        source, start = entry.scan.source, entry.start
        timeline.add(
            index, entry.run, row_id, has_time, start=start, first_time=entry.scan.time_offset, source=source
        )
        kept = np.append(np.zeros(start, bool), has_time)
        if check_frames:
            warn_frozen(person.id, np.where(kept, row_id, NO_ROW_ID), f"{source}, frames")
        if not has_time.any() and len(entry.censored) < entry.n_rows:
            warn(f"{source} is all NaN inside the mask, so subject {person.id!r} lacks that run.")
        if faults.any():
            whose = f"{source}, of subject {person.id!r},"
            notes.append(describe_faults(whose, np.pad(faults, (start, 0)), "frame"))
    return notes


def _warn_of_regions(people: Sequence[Person], prepared: list[_Prepared], names: Mapping[int, str]) -> None:
    regions = sorted({region for each in prepared for region in each.atlas_regions})
    kept = {region for each in prepared for region in each.regions if region}
    if lost := [names.get(region, region) for region in regions if region not in kept]:
        warn(
            f"{len(lost)} of the atlas's {len(regions)} regions have no voxel inside the mask, "
            f"and are left out: {listing(lost)}."
        )
    lacking = {person.id: kept - each.regions for person, each in zip(people, prepared, strict=True)}
    if partly := sorted(set().union(*lacking.values())):
        warn(
            f"Region {listing(names.get(region, region) for region in partly)} has no voxel in some "
            f"subjects: {listing(subject for subject, regions in lacking.items() if regions)}."
        )
    if names and (nameless := sorted(kept - names.keys())):
        warn(f"The table of region names lacks id {listing(nameless)}. Check that it belongs to the atlas.")
