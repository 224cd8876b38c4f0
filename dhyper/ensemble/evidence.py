"""Weighted evidence accumulation: from several partitions of the same samples to one."""

from typing import Any

import numpy as np
import pandas as pd
from dask import delayed
from dask.utils import format_bytes
from scipy.cluster.hierarchy import linkage
from scipy.spatial.distance import squareform

from dhyper.core.arrays import Array, Place, to_host
from dhyper.core.memory import check_task_memory, client_budget
from dhyper.core.tasks import compute, share, tree
from dhyper.ensemble.clustering import evidence, whole_votes
from dhyper.ensemble.spectral import cut_tree, numbered
from dhyper.errors import InputError, TooLargeError

MOST_SAMPLES = 20_000
_BYTES_PER_PAIR = 20  # four float32 matrices and their sum; the linkage needs less
_MEMBERS_PER_TASK = 256
_ADVICE = "Cluster betas or snapshots instead of frames, or fewer subjects at a time. "


def check_samples(n: int, *, in_tasks: bool) -> None:
    """Refuse more samples than a samples-by-samples matrix allows."""
    job, needed = f"The co-association matrix of {n:,} samples", _BYTES_PER_PAIR * n**2
    if n > MOST_SAMPLES:
        raise TooLargeError(f"{job} is past the limit of {MOST_SAMPLES:,} samples. {_ADVICE}".strip())
    if in_tasks:
        check_task_memory(needed, job, _ADVICE)
    elif needed > (budget := client_budget()):
        raise TooLargeError(
            f"{job} needs about {format_bytes(needed)}, and {format_bytes(budget)} are allowed. "
            f"{_ADVICE}Or raise the setting dhyper.client-memory."
        )


def shares(weights: np.ndarray, usable: Any = True) -> np.ndarray:
    """Weights that add up to 1. If all are 0, the `usable` members count equally."""
    weights = weights if weights.any() else np.ones(len(weights)) * usable
    return weights / weights.sum()


def accumulate_evidence(labels: Any, *, weights: Any = None) -> np.ndarray:
    """The co-association matrix: for each pair of samples, the weighted share of partitions that join them.

    `labels` is (partition, sample). `weights` has one number from 0 for each partition; by default, or if all
    are 0, they count equally.
    """
    labels = np.asarray(labels)
    if labels.ndim != 2 or not labels.size or pd.isna(labels).any():
        raise InputError("labels must be a (partition, sample) table without gaps.")
    weights = np.ones(len(labels)) if weights is None else np.asarray(weights, float)
    if weights.shape != labels.shape[:1] or not (np.isfinite(weights) & (weights >= 0)).all():
        raise InputError(f"weights must be {len(labels)} finite numbers from 0, one for each partition.")
    check_samples(labels.shape[1], in_tasks=False)
    votes = whole_votes(shares(weights))
    total = evidence(np.array([numbered(row) for row in labels]), votes)
    total /= votes.sum()
    return total


def consensus(total: Array, n_clusters: int) -> np.ndarray:
    """Average linkage on what the members' votes lack of unanimity."""
    total = to_host(total)
    distances = squareform(total, checks=False).astype(float)
    np.subtract(total[0, 0], distances, out=distances)
    return numbered(cut_tree(linkage(distances, "average"), n_clusters))


def consensus_in_tasks(labels: np.ndarray, weights: np.ndarray, n_clusters: int, place: Place) -> np.ndarray:
    """The same from (member, sample) labels. The matrices are made, added and linked on the workers."""
    votes = whole_votes(weights)
    voters = np.flatnonzero(votes)
    parts = [
        delayed(evidence)(delayed(place.put)(share(labels[some])), votes[some])
        for some in np.array_split(voters, -(-len(voters) // _MEMBERS_PER_TASK))
    ]
    result = delayed(consensus)(tree(add_up, parts), n_clusters)
    return compute([result], "Accumulating evidence")[0]


def add_up(parts: list[Array]) -> Array:
    total = parts[0] + parts[1]
    for part in parts[2:]:
        total += part
    return total
