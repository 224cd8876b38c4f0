"""What a design's residuals say about the noise of a time series, and how surely.

A design takes part of the noise out of the residuals, mostly the slow part that its betas depend on. So each
statistic of the residuals is compared with its exact expectation under AR(1) noise, for a grid of coefficients.
The statistics are the product of neighbouring frames, and the power in overlapping frequency bands.
"""

from functools import cached_property
from itertools import count
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy import fft

from dhyper.core.arrays import Array, like, namespace, spread, to_host

RHO_STEPS = 100  # rho is a multiple of 1 / RHO_STEPS, so that voxels share their tables
GRID = np.arange(-98, 99) / RHO_STEPS
MOST_BANDS = 6
_FIRST_BAND = 10  # residual degrees of freedom between the centres of the two lowest bands, at least
_NORMAL_POINTS = np.array([NormalDist().inv_cdf((n + 0.5) / 32) for n in range(32)])  # equally likely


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
        self._length = next(
            n for n in count(longest) if 30**32 % n == 0
        )  # factors 2, 3 and 5 make a fast FFT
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
