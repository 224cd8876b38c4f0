"""From subjects' summaries to the shared template, and back to each subject's weights."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from dhyper.core.arrays import Array, double, like, namespace, single, spread, to_host
from dhyper.core.linalg import centred, eigen, left_singular, power, with_fixed_signs
from dhyper.core.summary import Gram, Penalty, Summary, own_rows


def projector(summary: Summary, penalty: Penalty) -> Array:
    """ZZ' over all time points, zero where the subject has none."""
    return spread(spread(summary.projector(penalty.of(summary)), summary.rows, 0), summary.rows, 1)


def factor(summary: Summary, penalty: Penalty, rank: int, counts: np.ndarray) -> Array:
    """The first `rank` columns of N^-1/2 Z, for N the subjects per time point."""
    z = double(spread(summary.spectrum().truncated(rank).whitened(penalty.of(summary)), summary.rows, 0))
    return z * like(_shares(counts)[:, None], z)


def merge_factors(factors: list[Array], most: int) -> Array:
    """U diag(s) of the joined factors, cut to `most` columns."""
    joined = namespace(factors[0]).concat(factors, axis=1)
    if joined.shape[1] <= most:
        return joined
    values, vectors = left_singular(joined, most=most)
    return vectors * values**0.5


def template_from_projectors(total: Array, counts: np.ndarray, k: int) -> np.ndarray:
    shares = like(_shares(counts), total)
    scaled = total * shares
    scaled *= shares[:, None]
    return _scaled(eigen(scaled, most=k)[1], counts)


def template_from_factor(merged: Array, counts: np.ndarray, k: int) -> np.ndarray:
    return _scaled(left_singular(merged, most=k)[1], counts)


def _shares(counts: np.ndarray) -> np.ndarray:
    return np.where(counts > 0, np.maximum(counts, 1) ** -0.5, 0)


def _scaled(vectors: Array, counts: np.ndarray) -> np.ndarray:
    """G with G'NG = mean(N) I, which is G'G = I where nothing is missing."""
    return with_fixed_signs(to_host(vectors) * _shares(counts)[:, None] * counts[counts > 0].mean() ** 0.5)


class Weights(NamedTuple):
    """One subject's map R = X' forward, its way back X' backward, and what its output is shifted by."""

    forward: Array | None  # None if the model keeps X itself
    backward: Array
    offset: np.ndarray
    extras: Mapping[str, tuple[tuple[str, ...], Any]] = MappingProxyType({})  # small host arrays, with dims

    def stacked(self, summary: Summary) -> Array:
        """Both, in the precision that the summary deserves."""
        sides = [self.backward] if self.forward is None else [self.forward, self.backward]
        both = centred(namespace(self.backward).concat(sides, axis=1))
        return single(both) if isinstance(summary, Gram) or summary.n_voxels >= both.shape[0] else both


def regression(target: Array) -> Array:
    """The weights that regress each voxel on a centred target."""
    return target @ power(target.T @ target, -1)


def ridge_weights(summary: Summary, template: np.ndarray, penalty: Penalty) -> Weights:
    """R = X'(K + eps I)^-1 G."""
    target, offset = own_rows(template, summary)
    return Weights(summary.solve(target, penalty.of(summary)), regression(target), offset)


def whitened_weights(summary: Summary, template: np.ndarray, penalty: Penalty) -> Weights:
    """R = V (s^2 + eps)^-1/2 polar(Z'G), which is the ridge map times (G'ZZ'G)^-1/2."""
    target, offset = own_rows(template, summary)
    solved = summary.solve(target, penalty.of(summary))
    turn = power(_symmetric(target.T @ summary.times(solved)), -0.5) * _whitened_size(summary, template)
    return Weights(solved @ turn, regression(target), offset)


def _whitened_size(summary: Summary, template: np.ndarray) -> float:
    """1, or less for a subject with under half of the rows: a unit norm over those would dwarf the others."""
    return min(2 * int(summary.rows.sum()) / int(template.any(axis=1).sum()), 1) ** 0.5


def whitened_fit(summary: Summary, template: np.ndarray, penalty: Penalty) -> np.ndarray:
    """Z polar(Z'G) plus the offset, over all time points: the training rows under `whitened_weights`."""
    spectrum = summary.spectrum()
    target, offset = own_rows(template, summary)
    smoothed = spectrum.filtered(target, spectrum.values / (spectrum.values + penalty.of(summary)))
    turn = power(_symmetric(target.T @ smoothed), -0.5) * _whitened_size(summary, template)
    return spread(to_host(smoothed @ turn) + offset, summary.rows, 0)


def _symmetric(square: Array) -> Array:
    return (square + square.T) / 2
