"""Letting betas, and other rows that are made from a whole scan, be known by that scan's content."""

import numpy as np

from dhyper.engine.cohort import Cohort
from dhyper.engine.graph import Graph
from dhyper.guard.content import FINGERPRINTED
from dhyper.guard.fingerprints import NONE, fingerprints
from dhyper.guard.sample import Sample, add_samples

_PER_VOXEL = 4  # fingerprints that stand for a scan. The smallest are taken, which lie at random times


def is_measured(cohort: Cohort) -> bool:
    """Whether these are a scanner's frames. What a model has transformed carries marks instead."""
    return cohort.guarded and "fitted" not in cohort.coords


def scan_fingerprints(cohort: Cohort) -> list[dict[int, list[int]]]:
    """For each subject, a few fingerprints by scan id. A model that was fitted on the scan has them too."""
    if not is_measured(cohort):
        return [{} for _ in cohort.subjects]
    graph, scans = Graph(), cohort.coords["scan_id"].values
    tasks = [
        graph.add(_by_scan, sample, graph.share(own))
        for sample, own in zip(add_samples(graph, cohort), scans, strict=True)
    ]
    return graph.compute(tasks, "Checking for leaks")


def _by_scan(sample: Sample, scan: np.ndarray) -> dict[int, list[int]]:
    found = {}
    for each in np.unique(scan).tolist():
        hashes = fingerprints(sample.values[scan == each, :FINGERPRINTED])
        found[each] = [
            n for column in hashes.T for n in np.sort(column[column != NONE])[:_PER_VOXEL].tolist()
        ]
    return found
