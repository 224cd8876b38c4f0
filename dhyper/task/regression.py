"""Least squares for many voxels that share one design, and the variance of its estimates.

"spectrum" and "ols" give ordinary least squares, and differ in that variance. The AR(1) models whiten.
With Q an orthonormal basis of the design and r the least-squares residuals, the AR(1) solution needs only
r'r, r's lag product, (AQ)'r and a few rows of r, where A links neighbouring frames. Those are float32 products
on the data's device. What depends on a voxel's rho is small, and is float64 on the host.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from dhyper.core.arrays import Array, like, namespace, single, take, to_host
from dhyper.core.products import column_means
from dhyper.task.noise import GRID, MOST_BANDS, Residuals, on_grid

Noise = Literal["spectrum", "ar1", "ar1-corrected", "ols"]

_CACHE_BYTES_PER_ROW = 2**13
_COARSE = np.arange(0, len(GRID), 7)  # enough of the grid to tell how a variance changes with rho


class Estimate(NamedTuple):
    betas: np.ndarray  # (effect, voxel)
    variance: np.ndarray  # of the noise's innovations
    rho: np.ndarray
    power: np.ndarray  # (band, voxel), as a multiple of what that AR(1) noise has; only for "spectrum"


class _Whitened(NamedTuple):
    """For one rho: linear and quadratic forms in the residuals' features, and the betas' covariance."""

    forms: np.ndarray
    covariance: np.ndarray


class Regression:
    """One design over the rows of one or more runs.

    `effects` (row, effect) get betas. `nuisance` is orthonormal, and spans each run's constant. `frames` has
    the frame numbers of each run's rows, in which a gap is censored frames.
    """

    def __init__(
        self, effects: np.ndarray, nuisance: np.ndarray, frames: Sequence[np.ndarray], noise: Noise
    ) -> None:
        self._noise = noise
        own, mixing = np.linalg.qr(without(effects, nuisance))
        self._basis, self._unmix = np.hstack([own, nuisance]), np.linalg.inv(mixing)
        self._starts = np.cumsum([0, *map(len, frames)]).tolist()
        # Frames since the row before, and 0 where the noise starts afresh.
        self._steps = np.concatenate([np.maximum(np.diff(each, prepend=each[0]), 0) for each in frames])
        self._linked = self._steps[1:] == 1
        self._edges = np.flatnonzero((self._steps != 1) | ~np.append(self._linked, False))
        self._cache: dict[int, _Whitened] = {}
        self.dof = len(effects) - self._basis.shape[1]

    def fit(self, y: Array) -> Estimate:
        """Fit the columns of a (row, voxel) block."""
        k, basis = len(self._unmix), like(self._basis, single(y[:1, :1]))
        runs = [y[start:stop, :] for start, stop in zip(self._starts, self._starts[1:], strict=False)]
        runs = [single(run - column_means(run)) for run in runs]  # a baseline would cost precision
        rest = runs[0] if len(runs) == 1 else namespace(y).concat(runs)
        del runs
        loadings = basis.T @ rest
        rest -= basis @ loadings
        betas = self._unmix @ to_host(loadings)[:k]
        energy = to_host(like(np.ones(rest.shape[0]), rest) @ (rest * rest)).astype(float)
        no_bands = np.empty((0, len(energy)))
        if self._noise == "ols":
            return Estimate(betas, energy / self.dof, np.zeros(len(energy)), no_bands)

        lagged = to_host(like(self._linked, rest) @ (rest[1:, :] * rest[:-1, :])).astype(float)
        rho = self._residuals.rho(lagged, energy)
        steps = on_grid(rho)
        if self._noise == "spectrum":
            expected = self._residuals.expected_power[steps].T
            total = energy / expected.sum(axis=0)
            power = self._residuals.power(rest) / (expected * np.where(total > 0, total, 1))
            return Estimate(betas, total * (1 - rho**2), rho, power)

        parts = [like(self._neighbours, rest).T @ rest, take(rest, self._edges, 0)]
        order = np.argsort(steps, kind="stable")
        features = np.vstack([to_host(part) for part in parts]).T[order].astype(float)
        found = np.empty((len(order), k + features.shape[1]))
        values, starts = np.unique(steps[order], return_index=True)
        for step, start, stop in zip(values.tolist(), starts, [*starts[1:], len(order)], strict=True):
            np.matmul(features[start:stop], self._whitened(step).forms, out=found[start:stop])
        energy = (1 + rho**2) * energy - 2 * rho * lagged
        back = np.argsort(order)
        energy += np.einsum("vf,vf->v", found[:, k:], features)[back]
        return Estimate(betas + found[back, :k].T, np.maximum(energy, 0) / self.dof, rho, no_bands)

    def uncertainty(self, found: Estimate, weights: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """For each row of `weights`: over voxels, the variance of `row @ betas` and its degrees of freedom."""
        steps, loadings = on_grid(found.rho), weights @ self._unmix
        if self._noise == "ols":
            for row in loadings:
                yield found.variance * (row @ row), np.full(len(steps), self.dof)
        elif self._noise == "spectrum":
            power = found.power * found.variance / (1 - GRID[steps] ** 2)
            for row in loadings:
                table = self._residuals.variances(self._basis[:, : len(row)] @ row)
                bias, dof = self._residuals.sampling(table)
                yield (table[steps].T * power[: table.shape[1]]).sum(axis=0) / bias[steps], dof[steps]
        else:
            needed = np.union1d(steps, _COARSE)
            covariances = (self._whitened(step).covariance for step in needed.tolist())
            table = np.array([(weights @ each * weights).sum(axis=1) for each in covariances])
            for own, coarse in zip(table.T, table[np.isin(needed, _COARSE)].T, strict=True):
                smooth = np.exp(np.interp(GRID, GRID[_COARSE], np.log(coarse))) * (1 - GRID**2)
                _, dof = self._residuals.sampling(smooth[:, None])
                yield found.variance * own[np.searchsorted(needed, steps)], dof[steps]

    @cached_property
    def _residuals(self) -> Residuals:
        return Residuals(self._basis, self._steps, MOST_BANDS if self._noise == "spectrum" else 1)

    @cached_property
    def _neighbours(self) -> np.ndarray:
        neighbours = np.zeros_like(self._basis)
        neighbours[1:] += self._linked[:, None] * self._basis[:-1]
        neighbours[:-1] += self._linked[:, None] * self._basis[1:]
        return neighbours

    @cached_property
    def _overlap(self) -> np.ndarray:
        return self._basis.T @ self._neighbours

    def _whitened(self, step: int) -> _Whitened:
        if step in self._cache:
            return self._cache[step]
        rho, k, p = GRID[step], len(self._unmix), self._basis.shape[1]
        correction, at_edges = self._edge_precision(rho), self._basis[self._edges]
        pull = at_edges.T @ correction
        inverse = np.linalg.inv((1 + rho**2) * np.eye(p) - rho * self._overlap + pull @ at_edges)
        gradient = np.hstack([-rho * np.eye(p), pull])
        change = inverse @ gradient
        quadratic = -gradient.T @ change
        quadratic[p:, p:] += correction
        forms = np.hstack([(self._unmix @ change[:k]).T, quadratic])
        whitened = _Whitened(forms, self._unmix @ inverse[:k, :k] @ self._unmix.T)
        if len(self._cache) * forms.nbytes < _CACHE_BYTES_PER_ROW * len(self._steps):
            self._cache[step] = whitened
        return whitened

    def _edge_precision(self, rho: float) -> np.ndarray:
        """The noise's precision less (1 + rho^2) I - rho A. That is 0 but at the ends of runs and at gaps."""
        carried = np.append(np.where(self._steps > 0, rho**self._steps, 0), 0)
        weight = (1 - rho**2) / (1 - carried**2)
        here, after = self._edges, self._edges + 1
        diagonal = weight[here] + weight[after] * carried[after] ** 2 - (1 + rho**2)
        across = np.where(self._steps > 1, -(weight * carried)[:-1], 0)[here[1:]]
        return np.diag(diagonal) + np.diag(across, 1) + np.diag(across, -1)


def without(columns: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """What an orthonormal basis leaves of the columns."""
    return columns - basis @ (basis.T @ columns)


def span_with_constant(columns: np.ndarray) -> np.ndarray:
    """An orthonormal basis of a constant and the columns, whatever their scales and however they repeat."""
    centred = columns - columns.mean(axis=0)
    size = np.linalg.norm(centred, axis=0)
    varying = size > 1e-12 * np.linalg.norm(columns, axis=0)
    scaled = np.column_stack(
        [np.full(len(columns), len(columns) ** -0.5), centred[:, varying] / size[varying]]
    )
    basis, strength, _ = np.linalg.svd(scaled, full_matrices=False)
    return basis[:, strength > 1e-9]


def inflation(effects: np.ndarray, nuisance: np.ndarray) -> np.ndarray:
    """How many times the other columns raise the variance of each effect's beta. Huge if it has none."""
    rest = without(effects, nuisance) / np.linalg.norm(effects, axis=0)
    strength, directions = np.linalg.eigh(rest.T @ rest)
    return directions**2 @ (1 / np.maximum(strength, 1e-16))
