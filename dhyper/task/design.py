"""Design matrices: nilearn's regressors and drifts, labelled."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr
from nilearn.glm.first_level import compute_regressor, make_first_level_design_matrix

from dhyper.errors import InputError, check_choice, check_count, check_positive, listing, warn_some
from dhyper.io.tables import MISSING
from dhyper.task.events import RESPONSE_SECONDS, as_stored, natural, parse_events

_RESPONSES = [
    name + more for name in ("glover", "spm") for more in ("", " + derivative", " + derivative + dispersion")
]
_NILEARN_NUISANCE = re.compile(r"constant|drift_\d+|.+_(derivative|dispersion)")
_LEAD_SECONDS = 24.0  # nilearn's default for how long before the first frame an event may start


class Columns(NamedTuple):
    """A design over some frames. The other fields have an entry per column."""

    values: np.ndarray
    name: list[str]
    condition: list[str]  # empty for nuisance
    onset: np.ndarray  # of a single trial, else NaN
    peak: np.ndarray  # what the regressor reaches where no frame is missing


class Recipe(NamedTuple):
    """How events become a design."""

    hrf_model: str | None = "glover"
    drift_model: str | None = "cosine"
    high_pass: float = 0.01
    drift_order: int = 1

    def checked(self) -> "Recipe":
        check_choice("hrf_model", self.hrf_model, *_RESPONSES, None)
        check_choice("drift_model", self.drift_model, "cosine", "polynomial", None)
        check_positive("high_pass", self.high_pass)
        check_count("drift_order", self.drift_order)
        return self

    def drifts(self, frame_times: np.ndarray) -> pd.DataFrame:
        """With a constant."""
        t_r = float(frame_times[1] - frame_times[0])
        if self.drift_model == "cosine" and self.high_pass * t_r >= 0.5:
            raise InputError(
                f"high_pass is {self.high_pass:g} Hz, and would remove all that frames {t_r:g} s apart can hold. "
                "It is a frequency: 0.01 removes periods above 100 s."
            )
        return make_first_level_design_matrix(
            frame_times, drift_model=self.drift_model, high_pass=self.high_pass, drift_order=self.drift_order
        )

    def columns(self, events: pd.DataFrame, frame_times: np.ndarray, split: Any = ()) -> Columns:
        """A regressor per condition, or per event for the conditions in `split`; then the drifts."""
        t_r = float(frame_times[1] - frame_times[0])
        drifts = self.drifts(frame_times)
        values, entries = [], []
        for name in sorted(set(events["trial_type"]), key=natural):
            own = events.loc[events["trial_type"] == name, ["onset", "duration", "modulation"]].to_numpy(
                float
            )
            for group in own[:, None] if name in split else [own]:
                lead = min(-_LEAD_SECONDS, group[:, 0].min() - frame_times[0] - t_r)
                regressors, names = compute_regressor(
                    group.T, self.hrf_model, frame_times, con_id=name, min_onset=lead
                )
                values.append(regressors)
                peak = _peak(self.hrf_model, t_r, min(group[:, 1].max(), RESPONSE_SECONDS))
                onset, condition = group[0, 0] if name in split else np.nan, "" if name == MISSING else name
                entries.append((name, condition, onset, peak * np.abs(group[group[:, 1].argmax(), 2])))
                entries += [(further, "", np.nan, 0.0) for further in names[1:]]
        entries += [(name, "", np.nan, 0.0) for name in drifts.columns]
        names, conditions, onsets, peaks = zip(*entries, strict=True)
        return Columns(
            np.hstack([*values, drifts.to_numpy()]),
            list(names),
            list(conditions),
            np.array(onsets),
            np.array(peaks),
        )


@lru_cache(256)
def _peak(hrf_model: str | None, t_r: float, duration: float) -> float:
    times = np.arange(0, duration + RESPONSE_SECONDS + t_r, t_r)
    return float(compute_regressor(np.array([[0.0], [duration], [1.0]]), hrf_model, times)[0][:, 0].max())


def design_matrix(
    events: Any,
    frame_times: Any,
    *,
    hrf_model: str | None = "glover",
    drift_model: str | None = "cosine",
    high_pass: float = 0.01,
    drift_order: int = 1,
    confounds: Any = None,
    condition_column: str | bool | None = None,
) -> xr.DataArray:
    """One run's design, by nilearn: a (time, regressor) array. Its coordinate `condition` is empty for nuisance.

    events
        A data frame or a file with `onset` and `duration` in seconds, and optionally `trial_type` and
        `modulation`.
    frame_times
        The seconds of every frame, censored or not, on the events' clock.
    hrf_model
        "glover" or "spm", optionally with " + derivative" or " + derivative + dispersion"; None for boxcars.
    drift_model, high_pass, drift_order
        "cosine" up to `high_pass` Hz, "polynomial" up to `drift_order`, or None. A constant is always there.
    confounds
        A data frame or an array of further nuisance columns, with a row per frame.
    condition_column
        The column of `events` that holds the conditions, if it is not `trial_type`; False if all are one.
    """
    recipe = Recipe(hrf_model, drift_model, high_pass, drift_order).checked()
    times = np.asarray(frame_times, float)
    steps = np.diff(times) if times.ndim == 1 else np.empty(0)
    if not steps.size or not (steps > 0).all() or np.ptp(steps) > 0.01 * steps[0]:
        raise InputError(
            "frame_times must be two or more evenly spaced seconds, such as t_r * np.arange(n_frames). "
            "Include censored frames, and make one design for each run."
        )
    notes: list[str] = []
    parsed = parse_events(as_stored(events, "The events table", condition_column), times, "", notes)
    warn_some(notes, "events and designs")
    if parsed.empty:
        raise InputError(
            f"No event falls in the frames from {times[0]:g} to {times[-1]:g} s. Give both in seconds."
        )
    values, names, conditions, *_ = recipe.columns(parsed, times)
    if confounds is not None:
        table = (
            confounds
            if isinstance(confounds, pd.DataFrame)
            else pd.DataFrame(confounds).add_prefix("confound_")
        )
        more = as_columns(table, "confounds")
        if len(more.values) != len(times):
            raise InputError(f"confounds has {len(more.values)} rows, and there are {len(times)} frames.")
        values, names, conditions = (
            np.hstack([values, more.values]),
            names + more.name,
            conditions + [""] * len(more.name),
        )
    _check_distinct(names, "The design")
    coords = {
        "regressor": np.array(names, object),
        "condition": ("regressor", np.array(conditions, object)),
        "frame_time": ("time", times),
    }
    return xr.DataArray(values, coords, ("time", "regressor"), "design")


def as_columns(design: Any, what: str) -> Columns:
    """A design that the user made. Without a `condition` coordinate, nilearn's names tell what is nuisance."""
    conditions = None
    if isinstance(design, xr.DataArray) and design.ndim == 2:
        design = design.transpose("time", ...) if "time" in design.dims else design
        conditions = list(map(str, design["condition"].values)) if "condition" in design.coords else None
        design = design.to_pandas()
    try:
        table = pd.DataFrame(design)
        values = table.to_numpy(float)
    except (TypeError, ValueError):
        raise InputError(f"{what} must be a (time, regressor) table of numbers.") from None
    names = list(map(str, table.columns))
    _check_distinct(names, what)
    if not values.size:
        raise InputError(f"{what} is empty.")
    if (bad := np.argwhere(~np.isfinite(values))).size:
        raise InputError(
            f"{what} has no finite value in column {names[bad[0, 1]]!r}, row {bad[0, 0]}. Fill it in."
        )
    if conditions is None:
        level = (np.ptp(values, axis=0) == 0) & (values[0] != 0)
        conditions = [
            "" if flat or _NILEARN_NUISANCE.fullmatch(name) else name
            for name, flat in zip(names, level, strict=True)
        ]
    _check_distinct(list(filter(None, conditions)), what)
    return Columns(values, names, conditions, np.full(len(names), np.nan), np.abs(values).max(axis=0))


def _check_distinct(names: list[str], what: str) -> None:
    if (index := pd.Index(names)).has_duplicates:
        raise InputError(
            f"{what} has two columns called {listing(index[index.duplicated()].unique())}. Rename one."
        )
