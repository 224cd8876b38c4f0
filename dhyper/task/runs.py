"""Each subject's runs, with the events or the design that belongs to each."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dhyper.core.blocks import fetch
from dhyper.core.subjects import Subjects
from dhyper.errors import InputError, listing
from dhyper.io.events import check_trial_types, stored_table
from dhyper.io.options import per_run
from dhyper.store.schema import NO_SCAN
from dhyper.store.select import select
from dhyper.task.design import Columns, as_columns
from dhyper.task.events import as_stored, is_events


class Run(NamedTuple):
    """One run of one subject. Its arrays cover the rows that came from a frame, censored or not."""

    scan: int  # its place among the subjects' runs
    place: str  # for messages, as " of run '1' of subject 'a'"
    rows: np.ndarray
    frames: np.ndarray
    present: np.ndarray
    frame_times: np.ndarray  # of every frame from its first to its last
    design: str | Columns  # events as text, or a row for each of `rows`
    confounds: str | None  # that ingest removed; None if the data do not say which

    @property
    def on_grid(self) -> np.ndarray:
        """Where each row is in `frame_times`."""
        return self.frames - self.frames.min()


def run_table(subjects: Subjects) -> tuple[np.ndarray, list[str]]:
    """The numbers and names of the runs, in the order in which they come."""
    runs = dict(zip(subjects.coords["run"].values.tolist(), subjects.coords["run_name"].values, strict=True))
    return np.array(list(runs), "int32"), list(map(str, runs.values()))


def by_scan(data: Any, subjects: Subjects, name: str) -> xr.Variable | None:
    """One of a study's (subject, scan, ...) coordinates for the subjects' runs, if `data` has it."""
    if not isinstance(data, xr.Dataset) or name not in data.variables or "scan" not in data.dims:
        return None
    places = pd.Index(data["scan"].values).get_indexer(run_table(subjects)[0])
    if (places < 0).any():
        raise InputError("The study's `scan` lacks some of its runs. Choose runs with dhyper.select.")
    variable = data[name].variable.isel(scan=places)
    variable = variable if "subject" in variable.dims else variable.set_dims(("subject", *variable.dims))
    return variable.transpose("subject", "scan", ...)


def subject_runs(data: Any, subjects: Subjects, design: Any) -> list[list[Run]]:
    """For each subject, the runs of which it has rows. `design` stands in for the study's events."""
    numbers, names = run_table(subjects)
    if isinstance(design, xr.Dataset):
        data, design = origin(design, subjects), None
    events = by_scan(data, subjects, "events")
    if events is None and design is None:
        raise InputError(
            "These data hold no events. Pass a whole study, or give design=: events, a design matrix, or the "
            "study that the data came from."
        )
    of_row, t_r = subjects.coords["run"].values, subjects.coords["t_r"].values
    frame, frame_time = subjects.coords["frame"].values, subjects.coords["frame_time"].values
    if (subjects.has_time & (frame < 0)).any():
        raise InputError(
            "These rows are betas, and the frames of the runs are needed. Pass the study they came from."
        )
    by_subject = []
    for index, subject in enumerate(subjects.ids):
        stored = [""] * len(names) if events is None else list(map(str, fetch(events[index].data)))
        removed = removed_confounds(data, subjects, index)
        given = stored if design is None else _given(design, subject, names, of_row[:, None] == numbers)
        runs = []
        for scan, number in enumerate(numbers):
            rows = np.flatnonzero((of_row == number) & (frame[index] >= 0))
            if not subjects.has_time[index, rows].any():
                continue
            place, frames, own = (
                f" of run {names[scan]!r} of subject {subject!r}",
                frame[index, rows],
                given[scan],
            )
            grid = np.arange(frames.min(), frames.max() + 1)
            times = frame_time[index, rows[0]] + (grid - frames[0]) * t_r[rows[0]]
            if own is None or (design is None and not own):
                raise InputError(
                    f"There are no events{place}. Ingest with events=, pass a design, or leave the run out."
                )
            if design is not None and is_events(own):
                own = as_stored(own, f"The events table{place}")
            elif design is not None:
                own = _placed(own, place, rows, np.flatnonzero(of_row == number))
            if isinstance(own, str) and (len(times) < 2 or np.isnan(times).any()):
                raise InputError(
                    f"The rows{place} are no series of timed frames, so events cannot be placed. "
                    "Pass a study that was ingested with t_r, or a design matrix."
                )
            runs.append(
                Run(scan, place, rows, frames, subjects.has_time[index, rows], times, own, removed[scan])
            )
        by_subject.append(runs)
    every = (run for runs in by_subject for run in runs)
    check_trial_types(
        {f"the events table{run.place}": run.design for run in every if isinstance(run.design, str)}
    )
    return by_subject


def removed_confounds(data: Any, subjects: Subjects, index: int) -> list[str | None]:
    """For each of a subject's runs, the confounds that ingest removed, as text. None where `data` has lost them."""
    numbers, stored = run_table(subjects)[0], by_scan(data, subjects, "confounds")
    tables = [""] * len(numbers) if stored is None else list(map(str, fetch(stored[index].data)))
    if "confounds_removed" in subjects.coords:
        removed = subjects.coords["confounds_removed"].variable.set_dims(subjects.coords["has_time"].sizes)
        rows = removed.values[index].astype(bool)
    else:  # A `bold` that was saved alone in format 1 does not say. Plain arrays, which had none, have no t_r.
        ingested = stored is None and "scan_id" in getattr(data, "coords", ())
        rows = ingested & np.isfinite(subjects.coords["t_r"].values)
    cleaned = set(subjects.coords["run"].values[rows].tolist())
    return [
        None if not table and run in cleaned else table for table, run in zip(tables, numbers, strict=True)
    ]


def confound_columns(confounds: str | None, frames: np.ndarray, place: str) -> np.ndarray:
    """(frame, confound): what a design must hold, since ingest took it out of the data."""
    if confounds is None:
        raise InputError(
            f"These data do not hold the confounds that ingest may have removed from the frames{place}, and a "
            "design without them gives biased betas. Pass the whole study as X, or as design. If your design has "
            "them, or none were removed, pass X.assign_coords(confounds_removed=False)."
        )
    return stored_table(confounds).to_numpy(float)[frames] if confounds else np.empty((len(frames), 0))


def origin(study: xr.Dataset, subjects: Subjects) -> xr.Dataset:
    """The study that the subjects' rows came from, with its subjects in their order."""
    if "events" not in study.coords or "subject" not in study.dims:
        raise InputError("A Dataset given as design must be a whole study, with its subjects and events.")
    study = select(study, subjects=subjects.ids)
    for index, subject in enumerate(subjects.ids):
        own, known = (
            set(zip(each["run"].values.tolist(), each["scan_id"].values[index].tolist(), strict=True))
            for each in (subjects.coords, study)
        )
        if foreign := sorted(run for run, scan in own - known if scan != NO_SCAN):
            raise InputError(
                f"Run {listing(foreign)} of subject {subject!r} is another scan in the study given as design. "
                "Give the study that these rows came from."
            )
    return study


def _given(design: Any, subject: str, names: list[str], in_run: np.ndarray) -> list[Any]:
    """A subject's table for each run, from one for all rows, a list by run, or {subject: either}."""
    if isinstance(design, xr.DataArray) and "subject" in design.dims:
        design = {each: design.sel(subject=each) for each in design["subject"].values}
    if isinstance(design, Mapping):
        by_id = {str(key): value for key, value in design.items()}
        if subject not in by_id:
            raise InputError(
                f"design lacks subject {subject!r}. Give {{subject: [a table per run]}}, or one list."
            )
        design = by_id[subject]
    if isinstance(design, Mapping):
        by_name = {str(key): value for key, value in design.items()}
        return [by_name.get(name) for name in names]
    if isinstance(design, list | tuple):
        return per_run("design", design, names)
    if len(names) == 1:
        return [design]
    whole = None if is_events(design) else as_columns(design, "The design")
    if whole is None or len(whole.values) != len(in_run):
        raise InputError(
            f"There are {len(names)} runs. Give a list with a table for each, or one design of {len(in_run)} rows."
        )
    return [whole._replace(values=whole.values[rows]) for rows in in_run.T]


def _placed(design: Any, place: str, rows: np.ndarray, run_rows: np.ndarray) -> Columns:
    columns = design if isinstance(design, Columns) else as_columns(design, f"The design{place}")
    if len(columns.values) == len(run_rows):
        return columns._replace(values=columns.values[np.isin(run_rows, rows)])
    if len(columns.values) != len(rows):
        raise InputError(
            f"The design{place} has {len(columns.values)} rows, and the run has {len(rows)} frames. "
            "Give a row for each, censored ones too, but none for frames that ingest skipped."
        )
    return columns
