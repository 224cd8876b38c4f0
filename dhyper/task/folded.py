"""Each subject's design, cut into folds whose noise is independent, and its data less what is nuisance."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask import delayed
from dask.delayed import Delayed

from dhyper.core.arrays import Array, like, namespace, take
from dhyper.core.blocks import fetch
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.tasks import compute, share
from dhyper.errors import InputError, listing, warn_some
from dhyper.guard.identity import GAP_SECONDS
from dhyper.task.design import Recipe
from dhyper.task.events import natural
from dhyper.task.plans import _FAINT, Key, Plan, _plan, check_conditions
from dhyper.task.regression import span_with_constant, without
from dhyper.task.runs import (
    Run,
    by_scan,
    confound_columns,
    origin,
    removed_confounds,
    run_table,
    subject_runs,
)
from dhyper.task.similarity import estimable

Piece = tuple[np.ndarray, np.ndarray]  # some of a subject's rows, and an orthonormal basis of their nuisance


class Folded(NamedTuple):
    """One subject's design. `rows` marks the time points that the other fields are over."""

    rows: np.ndarray
    effects: np.ndarray  # (row, condition), less the nuisance
    fold: np.ndarray  # of each row, from 0
    pieces: list[Piece]

    def held(self) -> Iterator[np.ndarray]:
        """Each fold's rows."""
        return (self.fold == number for number in range(self.fold.max() + 1))


def fold_designs(
    data: Any, subjects: Subjects, design: Any, recipe: Recipe, wanted: list[str] | None, n_folds: int | None
) -> tuple[list[str], list[Folded]]:
    """The conditions, and each subject's design: from `design`, else the study's events, else its labels."""
    if isinstance(design, xr.Dataset):
        data, design = origin(design, subjects), None
    if design is None and (subjects.coords["label"].values != "").any() and not _has_events(data, subjects):
        plans = [
            list(_from_labels(data, subjects, index, recipe, wanted)) for index in range(len(subjects.ids))
        ]
    else:
        results = [
            delayed(_from_runs)(share(runs), recipe, wanted) for runs in subject_runs(data, subjects, design)
        ]
        plans, notes = map(list, zip(*compute(results, "Making the designs"), strict=True))
        warn_some([note for own in notes for note in own], "events and designs")
    found = {key.condition for own in plans for plan in own for key in plan.keys}
    check_conditions(wanted, found)
    conditions = wanted or sorted(found, key=natural)
    if len(conditions) < 2:
        raise InputError(
            f"Similarity is between 2 or more conditions, and there is only {listing(conditions)}."
        )
    designs = [
        _folded(subject, own, conditions, n_folds, seconds)
        for subject, own, seconds in zip(
            subjects.ids, plans, subjects.coords["frame_time"].values, strict=True
        )
    ]
    return conditions, designs


def _has_events(data: Any, subjects: Subjects) -> bool:
    events = by_scan(data, subjects, "events")
    return events is not None and bool((fetch(events.data) != "").any())


def _from_runs(runs: list[Run], recipe: Recipe, wanted: list[str] | None) -> tuple[list[Plan], list[str]]:
    """Unlike the GLM's, these designs may be rank-deficient: a difference needs no baseline."""
    notes: list[str] = []
    return [_plan(run, recipe, "run", wanted, notes) for run in runs], notes


def _from_labels(
    data: Any, subjects: Subjects, index: int, recipe: Recipe, wanted: list[str] | None
) -> Iterator[Plan]:
    labels, frame = (subjects.coords[name].values[index] for name in ("label", "frame"))
    removed, (numbers, run_names) = removed_confounds(data, subjects, index), run_table(subjects)
    usable = subjects.has_time[index] & (labels != "" if wanted is None else np.isin(labels, wanted))
    for scan, number in enumerate(numbers):
        in_run = subjects.coords["run"].values == number
        if (rows := np.flatnonzero(usable & in_run)).size:
            names, codes = np.unique(labels[rows], return_inverse=True)
            keys, onsets = [Key(scan, str(name), 0) for name in names], np.full(names.size, np.nan)
            nuisance, t_r = np.empty((rows.size, 0)), subjects.coords["t_r"].values[rows[0]]
            if rows.size > 1 and t_r > 0 and (frame[rows] >= 0).all():  # betas and snapshots have no t_r
                frames = frame[in_run & (frame >= 0)]
                drifts = recipe.drifts(t_r * np.arange(np.ptp(frames) + 1))
                nuisance = drifts.to_numpy()[frame[rows] - frames.min()]
            if (frame[rows] >= 0).all():
                place = f" of run {run_names[scan]!r} of subject {subjects.ids[index]!r}"
                nuisance = np.hstack([nuisance, confound_columns(removed[scan], frame[rows], place)])
            effects = np.eye(names.size)[codes]
            yield Plan(scan, rows, keys, onsets, effects, span_with_constant(nuisance), set(names))


def _halves(plan: Plan, seconds: np.ndarray) -> Iterator[Plan]:
    """Each half has a nuisance of its own. Taking one out of both would tie their noise together.

    So would the frames that follow the cut, which are left out. `seconds` has the time of each of the plan's rows.
    """
    first, second = np.array_split(np.arange(plan.rows.size), 2)
    for half in (first, second[~(np.abs(seconds[second] - seconds[first[-1]]) <= GAP_SECONDS)]):
        effects = plan.effects[half]
        shown = np.abs(effects).max(axis=0, initial=0) > _FAINT * np.abs(plan.effects).max(axis=0)
        if shown.any():
            nuisance = span_with_constant(np.hstack([plan.nuisance[half], effects[:, ~shown]]))
            keys = [key for key, kept in zip(plan.keys, shown, strict=True) if kept]
            yield plan._replace(
                rows=plan.rows[half],
                keys=keys,
                onsets=plan.onsets[shown],
                effects=effects[:, shown],
                nuisance=nuisance,
            )


def _folded(
    subject: str, plans: list[Plan], conditions: list[str], n_folds: int | None, seconds: np.ndarray
) -> Folded:
    plans, n_times = [plan for plan in plans if plan.keys], len(seconds)
    if len(plans) == 1:
        plans = list(_halves(plans[0], seconds[plans[0].rows]))
    effects, fold = np.zeros((n_times, len(conditions))), np.full(n_times, -1)
    column = {name: number for number, name in enumerate(conditions)}
    for number, plan in enumerate(plans):
        own = without(plan.effects, plan.nuisance)
        own *= np.linalg.norm(own, axis=0) > 1e-6 * np.linalg.norm(plan.effects, axis=0)
        effects[plan.rows[:, None], [column[key.condition] for key in plan.keys]] = own
        fold[plan.rows] = number % (n_folds or len(plans))
    rows = fold >= 0
    position = np.cumsum(rows) - 1
    found = Folded(rows, effects[rows], fold[rows], [(position[plan.rows], plan.nuisance) for plan in plans])
    sides = ([estimable(found.effects[side]) for side in (held, ~held)] for held in found.held())
    if len(plans) < 2 or not any(np.triu(inner & outer, 1).any() for inner, outer in sides):
        raise InputError(
            f"Subject {subject!r} has no two conditions that can be told apart both in a fold and outside it, so "
            "nothing can be held out. Conditions must recur, in several runs or in both halves of the only one."
        )
    return found


@dataclass(frozen=True)
class CleanedSubjects(Subjects):
    """Subjects for `decompose`, whose tasks take the nuisance out of each block before any product."""

    designs: list[Folded]

    @classmethod
    def of(cls, subjects: Subjects, designs: list[Folded]) -> "CleanedSubjects":
        used = subjects.with_rows(np.array([design.rows for design in designs]))
        return cls(used.coords, used.data, used.identity, used.numbered, designs)

    def reader(self, index: int, columns: slice = slice(0, None), voxels: Any = None) -> Delayed:
        pieces = share(self.designs[index].pieces)
        return delayed(_cleaned)(super().reader(index, columns, voxels), pieces)


@dataclass(frozen=True)
class _CleanedSlab(BlockReader):
    pieces: list[Piece]

    def levelled(self) -> Iterator[Array]:
        order = np.argsort(np.concatenate([rows for rows, _ in self.pieces]))
        for x in super().levelled():
            rest = [without(take(x, rows, 0), like(nuisance, x)) for rows, nuisance in self.pieces]
            x = namespace(x).concat(rest)
            del rest
            yield x if (np.diff(order) > 0).all() else take(x, order, 0)


def _cleaned(reader: BlockReader, pieces: list[Piece]) -> BlockReader:
    return _CleanedSlab(**vars(reader), pieces=pieces)
