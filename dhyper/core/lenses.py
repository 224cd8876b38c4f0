"""Lenses: what an aligner makes of a subject's summary before it regularises it."""

from typing import NamedTuple

import numpy as np

from dhyper.core.arrays import Array, double, namespace, single, take, to_host
from dhyper.core.linalg import norm
from dhyper.core.summary import Fold, Gram, Penalty, Spectrum, Summary
from dhyper.core.template import Weights, ridge_weights, whitened_weights
from dhyper.errors import InputError

_SAMPLED_ROWS = 1024
_SATURATED = 30.0  # exp(-30) and 1 - tanh(15) are lost in round-off
_FLAT = 1e-10  # a kernel that varies by less than this share of its size has too few digits left


class Truncation(NamedTuple):
    """The subject's first `rank` principal directions."""

    rank: int

    def summary(self, summary: Summary) -> Summary:
        return summary.spectrum().truncated(self.rank)

    def fold(self, fold: Fold) -> Fold:
        return fold._replace(train=self.summary(fold.train))


class Kernel(NamedTuple):
    """A kernel between centred rows. Every kind follows from their inner products."""

    name: str
    gamma: float
    relative: bool  # whether gamma is in units of 1 / the subject's median squared distance
    degree: int
    coef0: float

    def summary(self, summary: Summary) -> Summary:
        return self._fit(summary)[0]

    def fold(self, fold: Fold) -> Fold:
        summary, gamma, norms, means = self._fit(fold.train)
        cross = self.between(double(fold.cross), double(fold.norms), norms, gamma) - means
        cross -= namespace(cross).mean(cross, axis=1, keepdims=True)
        return fold._replace(train=summary, cross=single(cross))

    def between(self, inner: Array, norms: Array, other_norms: Array, gamma: float) -> Array:
        """The kernel, from rows' inner products with other rows and the squared norms of both."""
        xp = namespace(inner)
        if self.name == "rbf":
            return xp.exp(-gamma * xp.clip(norms[:, None] + other_norms - 2 * inner, 0.0, None))
        if self.name == "linear":
            return inner
        shifted = gamma * inner + self.coef0
        return xp.tanh(shifted) if self.name == "sigmoid" else shifted**self.degree

    def weights(self, summary: Summary, template: np.ndarray, penalty: Penalty, *, whiten: bool) -> Weights:
        """A new row maps to its kernel with the training rows, times `dual`, plus the offset."""
        lensed, gamma, norms, means = self._fit(summary)
        weights = (whitened_weights if whiten else ridge_weights)(lensed, template, penalty)
        dual = to_host(weights.forward)
        dual = dual - dual.mean(axis=0)  # so that a new row's own mean drops out
        extras = {
            "dual": (("fitted_row", "component"), _over_all_rows(dual, summary.rows)),
            "norms": (("fitted_row",), _over_all_rows(to_host(norms), summary.rows)),
            "gamma": ((), np.float64(gamma)),
            "inverse_offset": (("component",), weights.offset),
        }
        return Weights(None, weights.backward, weights.offset - to_host(means) @ dual, extras)

    def _fit(self, summary: Summary) -> tuple[Summary, float, Array, Array]:
        """The centred kernel's summary, gamma itself, the rows' squared norms and the kernel's column means."""
        inner = summary.dense()
        xp, n = namespace(inner), inner.shape[0]
        norms = xp.asarray(xp.linalg.diagonal(inner), copy=True)
        if self.name == "linear":
            return summary, np.nan, norms, xp.mean(inner, axis=0)
        distance = _median_distance(inner)
        gamma = self.gamma / distance if self.relative else self.gamma
        if self.name != "polynomial" and gamma * distance > _SATURATED:
            raise InputError(
                f"gamma is {gamma:g} and squared distances between rows are near {distance:.3g}, so the "
                f"{self.name} kernel saturates. Use gamma='auto', or about {0.1 / distance:.1g}."
            )
        with np.errstate(over="ignore", invalid="ignore"):
            matrix = self.between(inner, norms, norms, gamma)
            centred = Gram.of(matrix, summary.rows, n)
        if not xp.all(xp.isfinite(centred.matrix)):
            raise InputError(f"The {self.name} kernel overflows. Use gamma='auto', or a lower degree.")
        if norm(centred.matrix) <= _FLAT * norm(matrix):
            raise InputError(
                f"The {self.name} kernel is the same for all rows, to within round-off. "
                "Use gamma='auto', and a coef0 near 1."
            )
        means = xp.mean(matrix, axis=0)
        if self.name == "rbf" or (self.name == "polynomial" and self.coef0 >= 0):
            return centred, gamma, norms, means
        # A spectrum has the positive eigenvalues only, which makes any kernel positive semi-definite.
        spectrum: Spectrum = centred.spectrum()
        if spectrum.values.shape[0] == 0:
            raise InputError(f"The {self.name} kernel has no positive eigenvalue. Change gamma or coef0.")
        return spectrum._replace(energy=float(xp.sum(spectrum.values))), gamma, norms, means


Lens = Truncation | Kernel


def _median_distance(inner: Array) -> float:
    """The median squared distance between two different rows, of an even sample where there are many."""
    some = np.arange(0, inner.shape[0], -(-inner.shape[0] // _SAMPLED_ROWS))
    sample = to_host(take(take(inner, some, 0), some, 1))
    norms = np.diagonal(sample)
    distances = (norms[:, None] + norms - 2 * sample)[np.triu_indices(some.size, 1)]
    return float(np.median(distances[distances > 1e-5 * distances.mean()]))


def _over_all_rows(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    result = np.zeros((rows.size, *values.shape[1:]))
    result[rows] = values
    return result
