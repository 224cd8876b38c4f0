"""Local discriminant hyperalignment, on class-by-class matrices.

Y is a subject's one-hot labels, each column divided by its count, less the mean of the columns; and H = Y'Z.
Within H's own row space H is h = (HH')^1/2, so the pairwise terms are P_ij = h_i' N h_j, with
N = (1 + c) I - c 11' and c = 1 / classes.
A subject's rotation q there gives the map R = X'(K + eps I)^-1 Y h^-1 q, and the class means h q.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dhyper.core.arrays import Array, like, to_host
from dhyper.core.linalg import centred, left_singular, polar, power, with_fixed_signs
from dhyper.core.summary import Penalty, Summary, beside
from dhyper.core.template import Weights, regression

UNLABELLED = -1
_TOLERANCE, _MOST_SWEEPS = 1e-7, 500
_PRECISION = 1e-9


def contrast(means: np.ndarray) -> np.ndarray:
    """N times (..., class, component) arrays."""
    n = means.shape[-2]
    return (1 + 1 / n) * means - means.mean(axis=-2, keepdims=True)


def _solved(
    summary: Summary, codes: np.ndarray, n_classes: int, penalty: Penalty
) -> tuple[Array, np.ndarray, np.ndarray]:
    """(K + eps I)^-1 Y; HH'; and the mean of the class means under the first.

    What all classes have in common against unlabelled rows is left out of Y, or it could take a component.
    """
    one_hot = codes[summary.rows, None] == np.arange(n_classes)
    averaging = one_hot / one_hot.sum(axis=0)
    common = averaging.mean(axis=1)
    y = beside(averaging - common[:, None], summary)
    solved = summary.solve(y, penalty.of(summary))
    mapped = summary.times(solved)
    inner = to_host(y.T @ mapped)
    return solved, (inner + inner.T) / 2, (common - common.mean()) @ to_host(mapped)


def class_factor(summary: Summary, codes: np.ndarray, n_classes: int, penalty: Penalty) -> np.ndarray:
    return power(_solved(summary, codes, n_classes, penalty)[1], 0.5, precision=_PRECISION)


def sweep(factors: Sequence[np.ndarray], k: int, tolerance: float = _TOLERANCE) -> np.ndarray:
    """Each subject's q, as (subject, class, component), from q_i = polar(sum over j != i of P_ij q_j).

    That sum is h_i' N times the others' summed class means, so a sweep is linear in the subjects.
    """
    h = np.array(factors)
    start = left_singular(np.hstack(list(h)), most=k, precision=-1)[1]
    q = np.array([polar(each @ with_fixed_signs(start)) for each in h])
    means = h @ q
    for _ in range(_MOST_SWEEPS):
        before, total = means.copy(), means.sum(axis=0)
        for i in range(len(h)):
            total -= means[i]
            q[i] = polar(h[i] @ contrast(total))
            means[i] = h[i] @ q[i]
            total += means[i]
        if np.linalg.norm(means - before) <= tolerance * np.linalg.norm(means):
            break
    return q


def solve_rotations(factors: Sequence[np.ndarray], k: int) -> tuple[np.ndarray, np.ndarray]:
    """Each subject's q, and the mean of their class means."""
    q = sweep(factors, k)
    return q, (np.array(factors) @ q).mean(axis=0)


def discriminant_weights(
    summary: Summary, anchor: np.ndarray, codes: np.ndarray, penalty: Penalty, q: np.ndarray | None
) -> Weights:
    """A subject's map from its q; or, for a newcomer, from the q that best meets the frozen class means."""
    solved, inner, origin = _solved(summary, codes, len(anchor), penalty)
    h = power(inner, 0.5, precision=_PRECISION)
    q = polar(h @ contrast(anchor)) if q is None else q
    means = h @ q
    # The origin is the mean of the class means, which does not depend on how many trials each class has.
    rotation = power(inner, -0.5, precision=_PRECISION) @ q
    offset = -origin @ rotation
    own = codes[summary.rows]
    labelled = own != UNLABELLED
    forward = solved @ like(rotation, solved)
    # Voxels are regressed on the template over the labelled rows, whose mean there is not `offset`.
    target = centred(anchor)[own]
    centre = target[labelled].mean(axis=0)
    backward = regression(beside((target - centre) * labelled[:, None], summary))
    extras = {"class_means": (("class", "component"), means), "inverse_offset": (("component",), centre)}
    return Weights(forward, backward, offset, extras)


def pair_scores(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """tr(q_i' P_ij q_j) for a tile of subject pairs, from (subject, class, component) class means."""
    return first.reshape(len(first), -1) @ contrast(second).reshape(len(second), -1).T


class Trial(NamedTuple):
    """One subject's part in trying one penalty on one fold."""

    factor: np.ndarray  # h, of the training rows
    held: np.ndarray  # the held-out rows, such that `held @ q` maps them
    codes: np.ndarray  # their classes


def trials(
    summary: Summary,
    codes: np.ndarray,
    fitted: np.ndarray,
    held: np.ndarray,
    n_classes: int,
    penalties: Sequence[Penalty],
) -> list[Trial]:
    fold = summary.split(fitted, held & (codes != UNLABELLED))
    train, result = fold.train.spectrum(), []
    for penalty in penalties:
        solved, inner, origin = _solved(train, codes, n_classes, penalty)
        rows = (to_host(fold.mapped(solved)) - origin) @ power(inner, -0.5, precision=_PRECISION)
        result.append(Trial(power(inner, 0.5, precision=_PRECISION), rows, codes[fold.held]))
    return result


def held_out_cosines(subjects: Sequence[Sequence[Trial]], k: int) -> np.ndarray:
    """For each penalty, the mean cosine between a subject's held-out rows and the others' class means."""
    scores = []
    for tried in zip(*subjects, strict=True):
        factors = np.array([trial.factor for trial in tried])
        q = sweep(list(factors), k, 1e-4)
        means = factors @ q
        others = means.sum(axis=0) - means
        cosines = [
            _cosines(trial.held @ q[i], others[i][trial.codes]).mean()
            for i, trial in enumerate(tried)
            if trial.codes.size
        ]
        scores.append(np.mean(cosines))
    return np.array(scores)


def _cosines(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    sizes = np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1)
    return (a * b).sum(axis=1) / np.where(sizes > 0, sizes, np.inf)
