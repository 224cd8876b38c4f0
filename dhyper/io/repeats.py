"""Refusing a scan that is given twice: under two subjects' ids, or as two runs."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from dhyper.core.frames import KEEP_FRAMES
from dhyper.core.quality import NO_ROW_ID
from dhyper.errors import InputError

Place = tuple[str, str]  # a subject's id and a run's name

_LEAST_ROWS = 3


def check_distinct_files(files: Iterable[tuple[Place, str]]) -> None:
    """Refuse one file in two places, whether by the same path or through a link. Nothing is read."""
    seen: dict[str, Place] = {}
    for place, path in files:
        if (first := seen.setdefault(real := os.path.realpath(path), place)) != place:
            raise _repeated(first, place, f"both are the file {real}")


def check_distinct_scans(coordinates: Mapping[str, Any]) -> None:
    """Refuse two runs that share most of the shorter one's rows, as a copy does even if it is trimmed.

    `coordinates` holds a study's `subject`, `run_name`, `row_id` and `has_time`.
    """
    row_id = np.where(coordinates["has_time"], coordinates["row_id"], NO_ROW_ID)
    run_name = np.asarray(coordinates["run_name"])
    runs = {str(name): run_name == name for name in dict.fromkeys(run_name)}
    places, sizes, rows = [], [], []
    for subject, own in zip(np.asarray(coordinates["subject"]), row_id, strict=True):
        for name, in_run in runs.items():
            ids, counts = np.unique(own[in_run & (own != NO_ROW_ID)], return_counts=True)
            places.append((str(subject), name))
            sizes.append(len(ids))
            rows.append(ids[counts == 1])  # rows of a few whole numbers recur by chance, also within a run
    ids, scan = np.concatenate(rows), np.repeat(np.arange(len(rows)), list(map(len, rows)))
    order = np.argsort(ids, kind="stable")
    again = np.flatnonzero(ids[order][1:] == ids[order][:-1])
    shared = Counter(zip(scan[order[again]].tolist(), scan[order[again + 1]].tolist(), strict=True))
    for (first, second), n in sorted(shared.items()):
        if n >= _LEAST_ROWS and 2 * n > min(sizes[first], sizes[second]):
            raise _repeated(places[first], places[second], f"{n} frames are identical")


def _repeated(first: Place, second: Place, evidence: str) -> InputError:
    harm = "A run would predict its copy" if first[0] == second[0] else "One person would match themselves"
    return InputError(
        f"Run {second[1]!r} of subject {second[0]!r} holds the same data as run {first[1]!r} of subject "
        f"{first[0]!r}: {evidence}. {harm}, so leave one out, or give the right data in its place. "
        f"If the repeat is meant, as in a simulation without noise, {KEEP_FRAMES}."
    )
