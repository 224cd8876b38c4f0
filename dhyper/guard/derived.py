"""Letting betas, and other rows that are made from a whole scan, be known by that scan's content."""

import numpy as np
from dask import delayed

from dhyper.core.subjects import Subjects
from dhyper.core.tasks import compute, share
from dhyper.guard.content import FINGERPRINTED
from dhyper.guard.fingerprints import NONE, fingerprints
from dhyper.guard.sample import Sample, add_samples

_PER_VOXEL = 4  # fingerprints that stand for a scan. The smallest are taken, which lie at random times


def is_measured(subjects: Subjects) -> bool:
    """Whether these are a scanner's frames. What a model has transformed carries marks instead."""
    return subjects.guarded and "fitted" not in subjects.coords


def scan_fingerprints(subjects: Subjects) -> list[dict[int, list[int]]]:
    """For each subject, a few fingerprints by scan id. A model that was fitted on the scan has them too."""
    if not is_measured(subjects):
        return [{} for _ in subjects.ids]
    scans = subjects.coords["scan_id"].values
    tasks = [
        delayed(_by_scan)(sample, share(own))
        for sample, own in zip(add_samples(subjects), scans, strict=True)
    ]
    return compute(tasks, "Checking for leaks")


def _by_scan(sample: Sample, scan: np.ndarray) -> dict[int, list[int]]:
    found = {}
    for each in np.unique(scan).tolist():
        hashes = fingerprints(sample.values[scan == each, :FINGERPRINTED])
        found[each] = [
            n for column in hashes.T for n in np.sort(column[column != NONE])[:_PER_VOXEL].tolist()
        ]
    return found
