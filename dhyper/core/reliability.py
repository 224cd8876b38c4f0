"""How well subjects agree on rows that no fit has seen. Host arrays."""

import numpy as np

_LEADING = 10
_BEYOND_CHANCE = 3.5  # standard errors; it allows for trying several ridges and numbers of components


def reliability(mapped: list[np.ndarray]) -> np.ndarray:
    """Each component's correlation between a subject and the others' mean, averaged and clipped at 0.

    Each subject's array is (row, component), with NaN in the rows that it lacks. The result is
    (2, component): those means; and the mean of those up to each component, in its standard errors if subjects
    shared nothing.
    """
    total = sum(np.nan_to_num(each.astype(float)) for each in mapped)
    count = np.sum([~np.isnan(each[:, 0]) for each in mapped], axis=0)
    correlations = []
    for each in mapped:
        rows = ~np.isnan(each[:, 0]) & (count > 1)
        if rows.sum() > 2:
            own = each[rows].astype(float)
            others = (np.asarray(total)[rows] - own) / (count[rows, None] - 1)
            correlations.append([_shifted(own, others)[0], *_evidence(own, others)])
    if not correlations:
        return np.zeros((2, mapped[0].shape[1]))
    r, summed, variance = np.mean(correlations, axis=0)
    # Each pair of subjects enters twice, so the mean has half as many independent terms as there are subjects.
    errors = np.sqrt(variance * 2 / len(correlations))
    return np.array([np.clip(r, 0, 1), summed / np.where(errors > 0, errors, np.inf)])


def beyond_chance(z: np.ndarray) -> np.ndarray:
    """Whether the leading components stand out of the noise, from the second row of `reliability`.

    Later ones are no evidence: in filtered noise they are the waves that the filter spreads over the held-out rows.
    """
    return z[..., :_LEADING].max(axis=-1) > _BEYOND_CHANCE


def information(reliabilities: np.ndarray) -> np.ndarray:
    """-sum log(1 - r^2) over the last axis, which rewards many good components and few excellent ones alike."""
    return -np.log1p(-np.minimum(reliabilities**2, 1 - 1e-6)).sum(axis=-1)


def _evidence(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The running sum of the prewhitened columns' correlations, and its variance over circular shifts.

    The shifts allow for the autocorrelation that is left, and for columns that resemble each other.
    """
    sums = np.cumsum(_shifted(_prewhitened(a), _prewhitened(b)), axis=1)
    return sums[0], (sums[1:] ** 2).mean(axis=0)


def _prewhitened(x: np.ndarray) -> np.ndarray:
    """Each column without its linear trend, and less what the row before predicts.

    Slow noise, continued from the fitted rows, drifts alike in everyone. A shared response also moves alike.
    """
    ramp = np.linspace(-1, 1, len(x))[:, None]
    x = x - x.mean(axis=0) - ramp * (ramp.T @ x) / (ramp.T @ ramp)
    energy = (x * x).sum(axis=0)
    return x[1:] - x[:-1] * (x[1:] * x[:-1]).sum(axis=0) / np.where(energy > 0, energy, np.inf)


def _shifted(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The columns' correlations at each circular shift, from none."""
    a, b = a - a.mean(axis=0), b - b.mean(axis=0)
    scale = np.sqrt((a * a).sum(axis=0) * (b * b).sum(axis=0))
    shifted = np.fft.irfft(np.fft.rfft(a, axis=0) * np.fft.rfft(b, axis=0).conj(), len(a), axis=0)
    return shifted / np.where(scale > 0, scale, np.inf)
