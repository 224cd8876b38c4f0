"""A run's events as numbers, with a note on each that is not taken as it stands."""

import re
from typing import Any

import numpy as np
import pandas as pd

from dhyper.errors import InputError, listing
from dhyper.io.events import read_events, trial_types
from dhyper.io.events import stored_table as stored_table
from dhyper.io.formats.base import existing_file, is_path
from dhyper.io.tables import MISSING, read_table

RESPONSE_SECONDS = 32.0  # the length of nilearn's response functions


def is_events(table: Any) -> bool:
    if isinstance(table, pd.DataFrame):
        return "onset" in [str(column).strip().lower() for column in table.columns]
    return is_path(table)


def as_stored(events: Any, what: str, condition_column: str | bool | None = None) -> str:
    """A file or a data frame as the text that a study keeps."""
    if not is_path(events) and not isinstance(events, pd.DataFrame):
        raise InputError(f"{what} must be a data frame or the path of a table, not {type(events).__name__}.")
    source = existing_file(events) if is_path(events) else events
    return read_events(source, what, np.inf, condition_column)[0]


def parse_events(text: str, frame_times: np.ndarray, place: str, notes: list[str]) -> pd.DataFrame:
    """The events that can show in these frames, by onset: `onset`, `duration`, `modulation`, `trial_type`."""
    table = read_table(stored_table(text), f"The events table{place}")
    strength = table.find("modulation")
    events = pd.DataFrame({name: table.numbers(table.require(name)) for name in ("onset", "duration")})
    events["modulation"] = 1.0 if strength is None else table.numbers(strength)
    events["trial_type"] = np.array(trial_types(table, f"the events table{place}"), object)
    if (lacking := events["modulation"].isna()).any():
        raise InputError(f"{table.name} has no modulation in {table.places[lacking.argmax()]}. Fill it in.")

    def noted(which: pd.Series, problem: str) -> pd.Series:
        if which.any():
            of = listing(events["trial_type"][which].unique())
            notes.append(f"{which.sum()} of the events{place} (of {of}) {problem}")
        return which

    events = events[~noted(events["onset"].isna(), "have no onset, and are left out.")]
    noted(events["duration"].isna(), "have no duration, and count as instants.")
    events = events.fillna({"duration": 0.0})
    events = events[~noted(events.duplicated(), "repeat an earlier row, and count once.")]
    first, last = frame_times[0], frame_times[-1]
    late = f"start past the end, as the last frame is at {last:g} s. They are left out."
    events = events[~noted(events["onset"] > last, late)]
    early = f"are over long before the first frame, at {first:g} s. They are left out."
    events = events[~noted(events["onset"] + events["duration"] < first - RESPONSE_SECONDS, early)]
    noted(events["trial_type"] == MISSING, "have no trial_type. They are modelled, but are no condition.")
    return events.sort_values("onset", kind="stable")


def natural(name: str) -> tuple[list[Any], str]:
    """A key that puts c2 before c10."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", name))], name
