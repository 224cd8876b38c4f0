"""Which betas each run can give, and the checked designs that give them."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dhyper.errors import InputError, listing
from dhyper.io.tables import MISSING
from dhyper.store.labels import label_text
from dhyper.task.design import Recipe
from dhyper.task.events import natural, parse_events
from dhyper.task.glm_tasks import NUISANCE, UNUSED, joint_design
from dhyper.task.regression import inflation, span_with_constant
from dhyper.task.runs import Run, confound_columns

_FAINT = 0.1  # of a regressor's peak: with less in the frames at hand, its beta would be amplified noise
_SINGULAR, _UNSTEADY = 1e9, 1e3  # inflations of a beta's variance


class Key(NamedTuple):
    """A row of betas or snapshots. The same key is the same row for all subjects."""

    scan: int
    condition: str
    trial: int  # from 1 within its run and condition; 0 for all of them


class Plan(NamedTuple):
    """The design of one run's present rows."""

    scan: int
    rows: np.ndarray
    keys: list[Key]
    onsets: np.ndarray
    effects: np.ndarray
    nuisance: np.ndarray  # orthonormal
    named: set[str]  # the design's conditions, with a beta or without


def in_order(keys: Iterable[Key]) -> list[Key]:
    return sorted(set(keys), key=lambda key: (key.scan, natural(key.condition), key.trial))


def wanted_conditions(conditions: Any) -> list[str] | None:
    if conditions is None:
        return None
    several = isinstance(conditions, Iterable) and not isinstance(conditions, str)
    names = [label_text(name) for name in (np.array(list(conditions), object) if several else [conditions])]
    if not names:
        raise InputError("conditions is empty. Name some, or leave it out for all.")
    return list(dict.fromkeys(names))


def check_conditions(wanted: list[str] | None, found: set[str]) -> None:
    if lacking := [name for name in wanted or () if name not in found]:
        raise InputError(
            f"Condition {listing(lacking)} has no usable event in any run. Correct or remove the name."
        )
    if not found:
        raise InputError(
            "No run has a usable event of any condition. Onsets are seconds from the run's first frame."
        )


def plan_subject(
    subject: str, runs: list[Run], recipe: Recipe, per: str, wanted: list[str] | None
) -> tuple[list[Plan], list[str]]:
    """A plan for each run, and any warnings."""
    notes: list[str] = []
    plans = [_plan(run, recipe, per, wanted, notes) for run in runs]
    if per != "study":
        for run, plan in zip(runs, plans, strict=True):
            _check_rank([plan], run.place, notes)
    else:
        _check_rank(plans, f" of subject {subject!r}", notes)
    return plans, notes


def _plan(run: Run, recipe: Recipe, per: str, wanted: list[str] | None, notes: list[str]) -> Plan:
    if isinstance(run.design, str):
        events = parse_events(run.design, run.frame_times, run.place, notes)
        split = (wanted or set(events["trial_type"]) - {MISSING}) if per == "trial" else ()
        columns = recipe.columns(events, run.frame_times, split)
        values = columns.values[run.on_grid[run.present]]
    elif per == "trial":
        raise InputError(
            "per='trial' needs events. With a design matrix, give each trial a column of its own."
        )
    else:
        columns, values = run.design, run.design.values[run.present]
    counts: Counter[str] = Counter()
    keys = {}
    for column, condition in enumerate(columns.condition):
        if condition and (wanted is None or condition in wanted):
            counts[condition] += per == "trial"
            keys[column] = Key(0 if per == "study" else run.scan, condition, counts[condition])
    size = np.abs(values).max(axis=0)
    faint = [column for column in keys if size[column] <= _FAINT * columns.peak[column]]
    if named := [keys[column].condition for column in faint if size[column] or isinstance(run.design, str)]:
        notes.append(
            f"The response to {listing(dict.fromkeys(named))} all but misses the frames{run.place}, "
            "which are censored there or end too soon. Such a beta is absent."
        )
    shown = [column for column in keys if column not in faint]
    # A column of round-off, scaled up, would take a direction out of the data.
    other = [
        column
        for column in range(len(size))
        if column not in shown and size[column] > 1e-9 * columns.peak[column]
    ]
    nuisance = np.hstack(
        [values[:, other], confound_columns(run.confounds, run.frames[run.present], run.place)]
    )
    return Plan(
        run.scan,
        run.rows[run.present],
        [keys[column] for column in shown],
        columns.onset[shown],
        values[:, shown],
        span_with_constant(nuisance),
        {key.condition for key in keys.values()},
    )


def _check_rank(plans: list[Plan], place: str, notes: list[str]) -> None:
    if not (keys := in_order(key for plan in plans for key in plan.keys)):
        return
    number = {key: n for n, key in enumerate(keys)}
    effects, _, nuisance = joint_design(
        [plan.effects for plan in plans],
        [np.array([number[key] for key in plan.keys], int) for plan in plans],
        [plan.nuisance for plan in plans],
    )
    if len(keys) + nuisance.shape[1] >= len(effects):
        raise InputError(
            f"The design{place} has {len(keys)} betas and {nuisance.shape[1]} drifts and confounds for "
            f"{len(effects)} frames, which leaves none to measure the noise. Ask for fewer, or leave the run out."
        )
    names = np.array([f"{key.condition} {key.trial}" if key.trial else key.condition for key in keys], object)
    factors = inflation(effects, nuisance)
    if (factors > _SINGULAR).any():
        raise InputError(
            f"The design{place} is rank-deficient: {listing(names[factors > _SINGULAR])} cannot be told from one "
            "another, or from the constant, drifts and confounds. Merge or drop a condition, or leave rest unmodelled."
        )
    if (factors > _UNSTEADY).any():
        notes.append(
            f"The design{place} is nearly rank-deficient: other columns raise the variance of "
            f"{listing(names[factors > _UNSTEADY])} up to {factors.max():,.0f} times."
        )


def stored_designs(plans: list[list[Plan]], keys: list[Key], frames: np.ndarray, n_scans: int) -> xr.Dataset:
    """The plans as a model's arrays, with `has_beta` and `onset` over (subject, regressor)."""
    number = {key: n for n, key in enumerate(keys)}
    width = max(len(plan.keys) + plan.nuisance.shape[1] for own in plans for plan in own)
    design, scan = np.zeros((*frames.shape, width)), np.full(frames.shape, -1, "int32")
    role = np.full((len(plans), n_scans, width), UNUSED, "int32")
    has_beta, onset = np.zeros((len(plans), len(keys)), bool), np.full((len(plans), len(keys)), np.nan)
    for index, own in enumerate(plans):
        for plan in own:
            regressors = [number[key] for key in plan.keys]
            roles = regressors + [NUISANCE] * plan.nuisance.shape[1]
            design[index, plan.rows, : len(roles)] = np.hstack([plan.effects, plan.nuisance])
            role[index, plan.scan, : len(roles)], scan[index, plan.rows] = roles, plan.scan
            has_beta[index, regressors], onset[index, regressors] = True, plan.onsets
    return xr.Dataset(
        {
            "design": (("subject", "time", "column"), design),
            "design_regressor": (("subject", "scan", "column"), role),
            "design_scan": (("subject", "time"), scan),
            "design_frame": (("subject", "time"), frames),
            "has_beta": (("subject", "regressor"), has_beta),
            "onset": (("subject", "regressor"), onset),
        }
    )


def missing_conditions(subjects: list[str], names: list[str], plans: list[list[Plan]], per: str) -> list[str]:
    """A warning of the conditions that a run lacks, or with per="study" a subject."""
    had: dict[str, set[str]] = {}
    for subject, own in zip(subjects, plans, strict=True):
        for plan in own:
            place = ("" if per == "study" else f"run {names[plan.scan]!r} of ") + f"subject {subject!r}"
            had.setdefault(place, set()).update(key.condition for key in plan.keys)
    every = set().union(*had.values())
    lacking = pd.Series({place: every - own for place, own in had.items() if every - own}, dtype=object)
    if lacking.empty:
        return []
    others = f", nor has {listing(sorted(set().union(*lacking.iloc[1:]), key=natural))} in some others"
    return [
        f"Condition {listing(sorted(lacking.iloc[0], key=natural))} has no events to fit in {lacking.index[0]}"
        f"{others if len(lacking) > 1 else ''}. Those betas are absent."
    ]
