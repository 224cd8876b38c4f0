"""The graphs of local discriminant hyperalignment."""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import numpy as np
from dask import delayed

from dhyper.core import discriminant as kernels
from dhyper.core.group import Group
from dhyper.core.summary import Penalty
from dhyper.core.tasks import compute, share
from dhyper.core.tuning import Gap, measure_gap, sample

_FOLDS = 5
_ENOUGH_HELD_ROWS = 100  # per subject, over folds
_TILE = 32


def solve_classes(
    group: Group, codes: np.ndarray, n_classes: int, penalty: Penalty, k: int
) -> tuple[np.ndarray, ...]:
    """Each subject's rotation, and the mean of their class means."""
    factors = [
        delayed(kernels.class_factor)(group.shelf.get(subject), own, n_classes, penalty)
        for subject, own in zip(group.subjects, codes, strict=True)
    ]
    return compute([delayed(kernels.solve_rotations)(factors, k)], "Matching classes")[0]


def pair_scores(class_means: np.ndarray) -> np.ndarray:
    """(subject, subject), in tiles across the workers."""
    n = len(class_means)
    edges = [slice(start, start + _TILE) for start in range(0, n, _TILE)]
    shared = [share(class_means[edge]) for edge in edges]
    pairs = list(combinations_with_replacement(range(len(edges)), 2))
    tiles = [delayed(kernels.pair_scores)(shared[a], shared[b]) for a, b in pairs]
    scores = np.empty((n, n))
    for (a, b), tile in zip(pairs, compute(tiles, "Scoring pairs"), strict=True):
        scores[edges[a], edges[b]], scores[edges[b], edges[a]] = tile, tile.T
    return scores


def held_out_cosines(
    group: Group, codes: np.ndarray, n_classes: int, penalties: Sequence[Penalty], k: int
) -> np.ndarray | None:
    """Each penalty's score on held-out trials; None if there are none to hold out."""
    chosen = sample(np.arange(len(codes)))
    group, codes = group.subset(chosen), codes[chosen]
    folds = _by_runs(group.run, codes, n_classes) or _by_trials(codes, n_classes)
    labelled = np.cumsum([(held & (codes != kernels.UNLABELLED)).sum() for held in folds]) / len(codes)
    results, gap = [], measure_gap(group)
    for held in folds[: int(np.searchsorted(labelled, _ENOUGH_HELD_ROWS)) + 1]:
        train = _training_rows(held, gap, codes, n_classes)
        trials = [
            delayed(kernels.trials)(group.shelf.get(subject), *own, n_classes, tuple(penalties))
            for subject, *own in zip(group.subjects, codes, train, held, strict=True)
        ]
        results.append(delayed(kernels.held_out_cosines)(trials, k))
    return np.mean(compute(results, "Choosing the ridge"), axis=0) if results else None


def _training_rows(held: np.ndarray, gap: Gap, codes: np.ndarray, n_classes: int) -> np.ndarray:
    """The rows beyond the gap. It is narrowed until every subject keeps a third of its other rows of each class."""
    others = ~held[..., None] & (codes[..., None] == np.arange(n_classes))
    for width in range(gap.width, 0, -1):
        train = ~gap._replace(width=width).around(held)
        if (3 * (others & train[..., None]).sum(axis=1) >= others.sum(axis=1)).all():
            return train
    return ~held


def _by_runs(run: np.ndarray, codes: np.ndarray, n_classes: int) -> list[np.ndarray]:
    """(subject, time) masks of whole runs, from the last, whose loss leaves everyone every class."""
    numbers = np.unique(run[(codes != kernels.UNLABELLED).any(axis=0)])
    masks = [np.isin(run, some) for some in np.array_split(numbers[::-1], min(numbers.size, _FOLDS))]
    return [
        np.broadcast_to(held, codes.shape)
        for held in masks
        if all(np.isin(np.arange(n_classes), own[~held]).all() for own in codes)
    ]


def _by_trials(codes: np.ndarray, n_classes: int) -> list[np.ndarray]:
    """Masks of each fifth of every class's rows, from the last. A class's only row is never held out."""
    fold = np.full(codes.shape, -1)
    for own, numbers in zip(codes, fold, strict=True):
        for code in range(n_classes):
            if (rows := np.flatnonzero(own == code)[::-1]).size > 1:
                numbers[rows] = np.arange(rows.size) * min(rows.size, _FOLDS) // rows.size
    return [fold == number for number in range(fold.max() + 1)]
