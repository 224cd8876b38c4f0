"""What one pass over a subject's voxels leaves: all that an aligner needs to know of them.

A subject's centred data X = U diag(s) V' has n present rows. Both kinds of summary stand for the n x n
matrix K = XX', and take and give arrays over the present rows.
"""

from typing import NamedTuple

import numpy as np

from dhyper.core.arrays import Array, cast, double, eye_like, keep, like, namespace, single, take, to_host
from dhyper.core.linalg import centred, checked, doubly_centred, eigen, left_singular, norm
from dhyper.errors import InputError

# Eigenvalues below these shares of |K|_F are round-off.
GRAM_NOISE = 2e-6  # of float32 products
FACTOR_NOISE = 1e-10  # of float64 products of float32 data
# Above this share of |K|_F, eps drowns the round-off, and an inverse can stand in for a decomposition.
_SAFE_EPS = 1e-4
_DWARFING_EPS = 1e8  # from here on K (K + eps I)^-1 is K / eps, and an inverse would lose its digits
MOST_RIDGE = 1e8  # the mapped data shrink as 1 / ridge, and beyond this are lost beside their offset


class Spectrum(NamedTuple):
    """K = basis diag(values) basis', with the values falling."""

    basis: Array
    values: Array
    rows: np.ndarray  # which time points are present
    n_voxels: int
    energy: float  # |X|_F^2, which includes what a truncated basis leaves out

    def spectrum(self) -> "Spectrum":
        return self

    def dense(self) -> Array:
        """K, in float64."""
        f = self._factor()
        return f @ f.T

    def truncated(self, rank: int) -> "Spectrum":
        rank = min(rank, self.values.shape[0])
        return self._replace(basis=self.basis[:, :rank], values=self.values[:rank])

    def times(self, m: Array) -> Array:
        """K m."""
        return self.filtered(m, self.values)

    def solve(self, m: Array, eps: float) -> Array:
        """(K + eps I)^-1 m, less the part that X' takes to zero."""
        return self.filtered(m, 1 / (self.values + eps))

    def filtered(self, m: Array, gains: Array) -> Array:
        """U diag(gains) U' m."""
        return double(self.basis @ (cast(gains, self.basis)[:, None] * (self.basis.T @ cast(m, self.basis))))

    def whitened(self, eps: float) -> Array:
        """Z = U diag(s / sqrt(s^2 + eps))."""
        return self.basis * cast((self.values / (self.values + eps)) ** 0.5, self.basis)

    def projector(self, eps: float) -> Array:
        """ZZ' = K (K + eps I)^-1."""
        z = self.whitened(eps)
        return double(z @ z.T)

    def band(self, width: int) -> np.ndarray:
        """K[t, t + d] for d below `width`, as a host (row, d) array; zero past the end."""
        f = self._factor()
        n = f.shape[0]
        band = np.zeros((n, width))
        for d in range(min(width, n)):
            band[: n - d, d] = to_host(namespace(f).vecdot(f[: n - d, :], f[d:, :]))
        return band

    def rank(self, most: int) -> int:
        return min(self.values.shape[0], most)

    def split(self, train: np.ndarray, held: np.ndarray) -> "Fold":
        f = self._factor()
        fit = keep(f, train[self.rows], 0)
        mean = namespace(f).mean(fit, axis=0)
        fit = fit - mean
        values, basis = left_singular(fit, precision=FACTOR_NOISE)
        left_out = max(self.energy - norm(f) ** 2, 0) * fit.shape[0] / f.shape[0]
        summary = Spectrum(basis, values, self.rows & train, self.n_voxels, norm(fit) ** 2 + left_out)
        other = keep(f, held[self.rows], 0) - mean
        return Fold(summary, other @ fit.T, namespace(f).vecdot(other, other), self.rows & held)

    def _factor(self) -> Array:
        return double(self.basis) * self.values**0.5


class Gram(NamedTuple):
    """K itself, as float32: the products that it is summed from are no more precise."""

    matrix: Array
    rows: np.ndarray
    n_voxels: int
    energy: float

    @classmethod
    def of(cls, products: Array, rows: np.ndarray, n_voxels: int) -> "Gram":
        """From the float64 inner products of the present rows, centred or not."""
        matrix = doubly_centred(products)
        return cls(single(matrix), rows, n_voxels, float(namespace(matrix).linalg.trace(matrix)))

    def spectrum(self) -> Spectrum:
        values, basis = eigen(self.matrix, above=GRAM_NOISE * norm(self.matrix))
        return Spectrum(basis, values, self.rows, self.n_voxels, self.energy)

    def dense(self) -> Array:
        return double(self.matrix)

    def times(self, m: Array) -> Array:
        return double(self.matrix) @ m

    def solve(self, m: Array, eps: float) -> Array:
        if (shifted := self._shifted(eps)) is None:
            return self.spectrum().solve(m, eps)
        with checked(m):
            return centred(namespace(m).linalg.solve(shifted, centred(m)))

    def projector(self, eps: float) -> Array:
        if eps > _DWARFING_EPS * self.energy:
            return double(self.matrix) / eps
        if (shifted := self._shifted(eps)) is None:
            return self.spectrum().projector(eps)
        with checked(shifted):
            projector = namespace(shifted).linalg.inv(shifted)
        projector *= -eps
        projector += eye_like(projector)
        return projector

    def band(self, width: int) -> np.ndarray:
        n = self.matrix.shape[0]
        row, column = np.arange(n)[:, None], np.arange(n)[:, None] + np.arange(width)
        cells = (row * n + np.minimum(column, n - 1)).ravel()
        values = to_host(take(namespace(self.matrix).reshape(self.matrix, (-1,)), cells, 0))
        return np.where(column < n, values.reshape(n, width), 0).astype(float)

    def rank(self, most: int) -> int:
        """The numerical rank, counted up to `most`."""
        n, floor = self.matrix.shape[0], GRAM_NOISE * norm(self.matrix)
        most = min(most, n - 1)
        # A submatrix's eigenvalues are no larger than K's, so a small one usually settles it.
        some = np.arange(most) * n // most
        if eigen(take(take(self.matrix, some, 0), some, 1), above=floor)[0].shape[0] == most:
            return most
        return self.spectrum().rank(most)

    def split(self, train: np.ndarray, held: np.ndarray) -> "Fold":
        xp = namespace(self.matrix)
        against = double(keep(self.matrix, train[self.rows], 1))
        inner = keep(against, train[self.rows], 0)
        cross = keep(against, held[self.rows], 0) - xp.mean(inner, axis=0)
        means = xp.mean(cross, axis=1)
        own = take(double(xp.linalg.diagonal(self.matrix)), np.flatnonzero(held[self.rows]), 0)
        train_summary = Gram.of(inner, self.rows & train, self.n_voxels)
        return Fold(
            train_summary, single(cross - means[:, None]), own - 2 * means - xp.mean(inner), self.rows & held
        )

    def _shifted(self, eps: float) -> Array | None:
        if eps <= _SAFE_EPS * norm(self.matrix):
            return None
        matrix = double(self.matrix)
        return matrix + eye_like(matrix) * eps


Summary = Gram | Spectrum


class Fold(NamedTuple):
    """A summary of some rows, and what it takes to map others: X_held X', both less the training mean."""

    train: Summary
    cross: Array
    norms: Array  # the held-out rows' squared distances from the training mean
    held: np.ndarray

    def mapped(self, weights: Array) -> Array:
        """X_held R, for the map R = X' weights."""
        return double(self.cross @ cast(weights, self.cross))


class Penalty(NamedTuple):
    """The regularisation: `epsilon` itself, or else `ridge` times a subject's mean eigenvalue."""

    ridge: float | None
    epsilon: float | None = None

    def of(self, summary: Summary) -> float:
        n = min(int(summary.rows.sum()), summary.n_voxels)
        if self.ridge is not None:
            return self.ridge * summary.energy / n
        if self.epsilon and 0 < MOST_RIDGE * summary.energy < self.epsilon * n:
            raise InputError(
                f"epsilon must be at most {MOST_RIDGE:g} times a subject's mean eigenvalue, which is "
                f"{summary.energy / n:.3g}. Give ridge instead, which follows the scale of the data."
            )
        return float(self.epsilon or 0)


def beside(values: np.ndarray, summary: Summary) -> Array:
    """Host values as float64, on the summary's device."""
    return like(np.asarray(values, float), summary[0], cast=False)


def own_rows(template: np.ndarray, summary: Summary) -> tuple[Array, np.ndarray]:
    """A host template over the subject's rows: centred, on its device; and the mean that this took out."""
    own = template[summary.rows]
    offset = own.mean(axis=0)
    return beside(own - offset, summary), offset


def from_voxel_side(x: Array, rows: np.ndarray) -> Spectrum:
    """The summary of a whole subject that has fewer voxels than rows."""
    x = centred(double(x))
    values, basis = left_singular(x, precision=FACTOR_NOISE)
    return Spectrum(basis, values, rows, x.shape[1], norm(x) ** 2)


def from_sketch(
    probe: Array, image: Array, rank: int, rows: np.ndarray, n_voxels: int, energy: float
) -> Spectrum:
    """The Nystrom approximation of K, from an orthonormal `probe` and its `image` K probe."""
    core = probe.T @ image
    values, vectors = eigen((core + core.T) / 2, above=GRAM_NOISE * norm(core))
    values, basis = left_singular(image @ (vectors / values**0.5), most=rank, precision=GRAM_NOISE)
    return Spectrum(basis, values, rows, n_voxels, energy)
