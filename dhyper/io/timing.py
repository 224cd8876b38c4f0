"""When a run's frames were taken: by its sidecar, else by its header."""

import math
from collections.abc import Mapping
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from dhyper.errors import InputError
from dhyper.io.options import check_stated_t_r
from dhyper.io.scan import Scan

T_R_TOLERANCE = 1e-3


def timed(scan: Scan, sidecar: Mapping[str, Any], given_t_r: float, *, has_events: bool) -> Scan:
    """The scan with its true `t_r` and `time_offset`. `given_t_r` is the user's, or NaN."""
    t_r, offset, notes = given_t_r, scan.time_offset, scan.notes
    if np.isnan(t_r):
        if "VolumeTiming" in sidecar:
            raise InputError(
                f"{scan.source} has a VolumeTiming, and evenly spaced frames are needed. If they are, give t_r."
            )
        if (stated := sidecar.get("RepetitionTime")) is not None:
            t_r = check_stated_t_r(stated, f"The RepetitionTime of {scan.source}")
            if not np.isnan(scan.t_r) and not _unit_error(t_r, scan.t_r):
                notes += (
                    f"{scan.source} has {scan.t_r:g} s per frame in its header. Its sidecar's {t_r:g} s is used.",
                )
        elif not np.isnan(scan.t_r):
            t_r = check_stated_t_r(scan.t_r, f"The repetition time in the header of {scan.source}")
    if (stated := sidecar.get("StartTime")) is not None:
        if isinstance(stated, bool) or not isinstance(stated, Real) or not math.isfinite(stated):
            raise InputError(f"The StartTime of {scan.source} must be a number of seconds, not {stated!r}.")
        offset = float(stated)
    else:
        offset = offset * (_unit_error(t_r, scan.t_r) or 1) if math.isfinite(offset) else 0.0
        if has_events and offset:
            notes += (
                f"The header of {scan.source} puts its first frame at {offset:g} s on the events' clock. "
                'If the onsets count from that frame, or you have subtracted this offset from them, put "StartTime": 0 '
                f'in its JSON sidecar. If not, "StartTime": {offset:g} confirms the offset.',
            )
    return replace(scan, t_r=t_r, time_offset=offset, notes=notes)


def _unit_error(t_r: float, in_header: float) -> float | None:
    """The factor that corrects the header's times, if they are right but for their unit."""
    factors = (1, 1e3, 1e-3, 1e6)
    return next(
        (each for each in factors if math.isclose(t_r, each * in_header, rel_tol=T_R_TOLERANCE)), None
    )
