"""Least squares for many voxels that share one design, and the variance of its estimates.

"spectrum" and "ols" give ordinary least squares, and differ in that variance. The AR(1) models whiten.
With Q an orthonormal basis of the design and r the least-squares residuals, the AR(1) solution needs only
r'r, r's lag product, (AQ)'r and a few rows of r, where A links neighbouring frames. Those are float32 products
on the data's device. What depends on a voxel's rho is small, and is float64 on the host.

A design takes part of the noise out of the residuals, mostly the slow part that its betas depend on. So each
statistic of the residuals is compared with its exact expectation under AR(1) noise, for a grid of coefficients.
The statistics are the product of neighbouring frames, and the power in overlapping frequency bands.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import NormalDist
from typing import Literal, NamedTuple

import numpy as np
from numpy import fft
from scipy.fft import next_fast_len

from dhyper.core.arrays import Array, like, namespace, single, spread, take, to_host
from dhyper.core.products import column_means

Noise = Literal["spectrum", "ar1", "ar1-corrected", "ols"]

RHO_STEPS = 100  # rho is a multiple of 1 / RHO_STEPS, so that voxels share their tables
GRID = np.arange(-98, 99) / RHO_STEPS
MOST_BANDS = 6
_FIRST_BAND = 10  # residual degrees of freedom between the centres of the two lowest bands, at least
_NORMAL_POINTS = np.array([NormalDist().inv_cdf((n + 0.5) / 32) for n in range(32)])  # equally likely
_CACHE_BYTES_PER_ROW = 2**13
_COARSE = np.arange(0, len(GRID), 7)  # enough of the grid to tell how a variance changes with rho


class Estimate(NamedTuple):
    """The betas of some voxels, and the parameters of their noise."""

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
    def _residuals(self) -> "Residuals":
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


def on_grid(rho: np.ndarray) -> np.ndarray:
    """Each coefficient's place in GRID. NaN counts as 0."""
    return np.rint(RHO_STEPS * (np.nan_to_num(rho) - GRID[0])).astype(int)


class _Series(NamedTuple):
    """Rows whose frames ascend. The noise starts afresh in the next series."""

    rows: slice
    places: np.ndarray  # frames since its first


class Residuals:
    """The residuals of an orthonormal (row, column) `basis`.

    `steps` has the frames since the row before, and 0 where the noise starts afresh. With one band, the noise
    is taken to be AR(1). With more, AR(1) gives only the spectrum's shape within a band.
    """

    def __init__(self, basis: np.ndarray, steps: np.ndarray, most_bands: int) -> None:
        starts = [*np.flatnonzero(steps == 0).tolist(), len(steps)]
        self._series = [_Series(rows, np.cumsum(steps[rows])) for rows in map(slice, starts, starts[1:])]
        self._basis, self._has_neighbours = basis, bool((steps == 1).any())
        longest = max(int(each.places[-1]) for each in self._series) + 1
        self._length = next_fast_len(longest, real=True)
        # Spectra here are of series padded to twice that length, so that no lag wraps round.
        self._share = np.r_[0.5, np.ones(self._length - 1), 0.5] / self._length
        self._cosine = np.cos(np.linspace(0, np.pi, self._length + 1))
        self._left = np.maximum(self._response(np.ones(self._length + 1)), 0) * self._share
        self._bands = _bands(self._left, most_bands)

        kernels = self._bands * np.resize([2, 0], self._length + 1)  # `power` does not pad
        responses = np.array([self._response(kernel) for kernel in (*kernels, self._cosine)])
        expected = self._spectra @ (responses * self._share).T
        self.expected_power = expected[:, :-1]  # (rho, band), of noise with variance 1
        self._ratio = np.maximum.accumulate(expected[:, -1] / self.expected_power.sum(axis=1))

    def rho(self, lagged: np.ndarray, energy: np.ndarray) -> np.ndarray:
        """The coefficients that are expected to leave these sums of neighbours' products and of squares."""
        if not self._has_neighbours:
            return np.zeros(len(energy))
        return GRID[on_grid(np.interp(lagged / np.where(energy > 0, energy, 1), self._ratio, GRID))]

    def power(self, residuals: Array) -> np.ndarray:
        """(band, voxel): the sum of squares of (row, voxel) residuals, shared out among the bands."""
        xp, length = namespace(residuals), self._length
        twice = 2 * np.arange(length // 2 + 1) % length != 0
        weights, total = like(self._bands[:, ::2] * (1 + twice), residuals), np.zeros(1)
        for rows, places in self._series:
            filled = spread(residuals[rows, :], np.isin(np.arange(length), places), 0)
            size = xp.abs(xp.fft.rfft(filled, axis=0, norm="ortho"))
            total = total + to_host(weights @ (size * size))
        return total

    def variances(self, weights: np.ndarray) -> np.ndarray:
        """(rho, band): the variance of `weights @ noise`, for a weight on each row and noise of variance 1."""
        spectrum = sum(np.abs(self._transform(weights[rows], places)) ** 2 for rows, places in self._series)
        return self._spectra @ (self._bands * self._share * spectrum).T

    def sampling(self, variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Over rho: the bias, as a factor, and the degrees of freedom of sum(variances * power / expected_power).

        Both count the error in rho. They are Satterthwaite's, with the frequencies taken as independent.
        """
        shares = variances / variances.sum(axis=1, keepdims=True)
        bias, slope = np.ones(len(GRID)), np.zeros(len(GRID))
        if self._has_neighbours:
            # The estimate is far from linear in the ratio, so average over the ratio's normal error.
            errors = np.sqrt(self._covariance[:, -1, -1:]) * _NORMAL_POINTS
            factors = variances / self.expected_power
            found = [np.interp(self._ratio[:, None] + errors, self._ratio, each) for each in factors.T]
            change = np.einsum("rb,bre->re", shares / factors, found)
            bias = change.mean(axis=1)
            slope = (change * errors).sum(axis=1) / (errors**2).sum(axis=1) / bias
            # A band's power errs together with the ratio, and so does the sum of squares under that ratio.
            apart = shares - self.expected_power / self.expected_power.sum(axis=1, keepdims=True)
            bias *= np.exp(slope * (apart * self._covariance[:, -1, :-1]).sum(axis=1))
        gradient = np.column_stack([shares, slope])
        dof = 2 / np.einsum("ra,rab,rb->r", gradient, self._covariance, gradient)
        return bias, dof.clip(1, max(self._left.sum(), 1))

    @cached_property
    def _covariance(self) -> np.ndarray:
        """(rho, band + 1, band + 1): of the log of each band's power, and of the ratio that gives rho."""
        tables = []
        for spectrum in self._spectra:
            mean = self._left * spectrum
            ratio = (self._cosine - self._cosine @ mean / mean.sum()) / mean.sum()
            influence = np.vstack([self._bands / (self._bands @ mean)[:, None], ratio])
            tables.append(2 * (influence * mean * spectrum) @ influence.T)
        return np.array(tables)

    @cached_property
    def _spectra(self) -> np.ndarray:
        """(rho, frequency): of AR(1) noise with variance 1."""
        return fft.hfft(np.vander(GRID, self._length + 1, increasing=True))[:, : self._length + 1].copy()

    def _transform(self, values: np.ndarray, places: np.ndarray) -> np.ndarray:
        filled = np.zeros((2 * self._length, *values.shape[1:]))
        filled[places] = values
        return fft.rfft(filled, axis=0)

    def _response(self, kernel: np.ndarray) -> np.ndarray:
        """What noise of each frequency adds to r'Kr, for residuals r and the filter K whose spectrum is `kernel`.

        That is the spectrum of (I - QQ')K(I - QQ'), for the basis Q.
        """
        response, overlap, parts = np.zeros(len(kernel)), np.zeros(2 * self._basis.shape[1:]), []
        for rows, places in self._series:
            used = np.flatnonzero(self._basis[rows].any(axis=0))
            own = self._basis[rows, used]
            spectra = self._transform(own, places)
            filtered = fft.irfft(kernel[:, None] * spectra, axis=0)[places]
            overlap[np.ix_(used, used)] += own.T @ filtered
            pairs = fft.irfft(np.abs(self._transform(np.ones(len(places)), places)) ** 2)
            response += fft.rfft(pairs * fft.irfft(kernel)).real
            parts.append((places, used, own, spectra, filtered))
        for places, used, own, spectra, filtered in parts:
            other = self._transform(own @ overlap[np.ix_(used, used)] - 2 * filtered, places)
            response += (spectra.conj() * other).real.sum(axis=1)
        return response


def _bands(dof: np.ndarray, most: int) -> np.ndarray:
    """(band, frequency) triangles that add up to 1, from the residual degrees of freedom at each frequency.

    Each step between their centres holds twice the degrees of freedom of the one before, since the spectrum
    of fMRI noise changes fastest at its low end.
    """
    n_bands = int(np.clip(np.log2(dof.sum() / _FIRST_BAND + 1) + 1, 1, most))
    if n_bands == 1:
        return np.ones((1, len(dof)))
    centres = 2.0 ** np.arange(n_bands) - 1
    below = (np.cumsum(dof) - dof / 2) / dof.sum()
    return np.array([np.interp(below, centres / centres[-1], unit) for unit in np.eye(n_bands)])
