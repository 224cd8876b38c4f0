"""Orthogonal maps, R = polar(X'S), from summaries alone: Procrustes and the shared response model."""

from typing import NamedTuple

import numpy as np

from dhyper.core.arrays import Array, double, namespace, spread, to_host
from dhyper.core.linalg import checked, eigen, polar, power, with_fixed_signs
from dhyper.core.summary import Spectrum, Summary, own_rows
from dhyper.core.template import Weights, regression


def _rotation(summary: Summary, target: Array) -> tuple[Array, Array]:
    """The weights A with X'A = polar(X' target), and the mapped rows KA."""
    if isinstance(summary, Spectrum):
        basis, s = double(summary.basis), summary.values[:, None] ** 0.5
        q = polar(s * (basis.T @ target))
        return basis @ (q / s), basis @ (q * s)
    # Through an orthonormal basis of the target, since target' K target would square the condition number.
    with checked(target):
        basis, sizes = namespace(target).linalg.qr(target)
    image = summary.times(basis)
    inner = basis.T @ image
    root = power((inner + inner.T) / 2, -0.5, precision=1e-7)
    turn = root @ polar(root @ inner @ sizes)
    return basis @ turn, image @ turn


def orthogonal_weights(summary: Summary, template: np.ndarray, k: int) -> Weights:
    """The first k columns of the rotation onto the whole template."""
    target, offset = own_rows(template, summary)
    return Weights(_rotation(summary, target)[0][:, :k], regression(target[:, :k]), offset[:k])


def orthogonal_fit(summary: Summary, template: np.ndarray) -> np.ndarray:
    """The training rows under the rotation, over all time points."""
    target, offset = own_rows(template, summary)
    return spread(to_host(_rotation(summary, target)[1]) + offset, summary.rows, 0)


def principal_axes(template: np.ndarray, used: np.ndarray) -> np.ndarray:
    """The template turned to its principal components, which a rotation of the shared space leaves free."""
    centred = np.where(used[:, None], template - template[used].mean(axis=0), 0)
    return with_fixed_signs(centred @ eigen(centred.T @ centred)[1])


class Posterior(NamedTuple):
    """The probabilistic model's shared response, on axes where its prior covariance is diagonal."""

    mean: np.ndarray  # (time, component)
    variance: np.ndarray


def evidence(summary: Summary, posterior: Posterior) -> tuple[np.ndarray, np.ndarray]:
    """The M step for one subject: its mapped rows over its noise variance, and 1 over that in its rows."""
    target, offset = own_rows(posterior.mean, summary)
    fit, own = to_host(_rotation(summary, target)[1]), to_host(target)
    residual = (
        summary.energy - 2 * (fit * own).sum() + (own**2).sum() + posterior.variance[summary.rows].sum()
    )
    precision = len(own) * summary.n_voxels / max(residual, 1e-6 * summary.energy)
    return spread((fit + offset) * precision, summary.rows, 0), summary.rows * precision


def expectation(
    tolerance: float, posterior: Posterior, total: tuple[np.ndarray, np.ndarray]
) -> tuple[Posterior, bool]:
    """The prior's M step and the E step, and whether the response has stopped moving."""
    weighted, precision = total
    used = precision > 0
    second_moment = posterior.mean.T @ posterior.mean + np.diag(posterior.variance[used].sum(axis=0))
    prior, axes = eigen(second_moment / used.sum())
    prior = np.maximum(prior, 0)
    variance = prior / (1 + prior * precision[:, None])
    mean = variance * (weighted @ axes)
    moved = np.linalg.norm(mean - posterior.mean @ axes)
    return Posterior(mean, variance), bool(moved <= tolerance * np.linalg.norm(mean))
