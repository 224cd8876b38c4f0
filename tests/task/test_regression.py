"""The GLM's kernel, against generalized least squares with the whole covariance matrix."""

import numpy as np
import pytest
from scipy.linalg import block_diag
from task_data import ar1_noise, generalized_least_squares

from dhyper.task.regression import (
    MOST_BANDS,
    Regression,
    Residuals,
    inflation,
    on_grid,
    span_with_constant,
    without,
)

FRAMES = [np.arange(30), np.delete(np.arange(40), [1, 5, 6, 7, 20, 22, 38])]


def problem(frames):
    rng = np.random.default_rng(0)
    nuisance = block_diag(*[span_with_constant(np.column_stack([each, 2 * each + 1])) for each in frames])
    effects = rng.standard_normal((len(nuisance), 3)).cumsum(axis=0)
    noise = np.column_stack([ar1_noise(rng, (len(effects),), rho) for rho in (-0.6, 0, 0.3, 0.6, 0.95)])
    return effects, nuisance, np.float32(effects @ rng.standard_normal((3, 5)) + noise + 1e4)


@pytest.mark.parametrize("noise", ["ols", "ar1"])
@pytest.mark.parametrize("frames", [FRAMES[:1], FRAMES], ids=["one run", "runs with gaps"])
def test_it_is_generalized_least_squares(frames, noise):
    effects, nuisance, y = problem(frames)
    regression, weights = Regression(effects, nuisance, frames, noise), np.array([1, -1, 0.5])
    found, run = regression.fit(y), np.repeat(range(len(frames)), list(map(len, frames)))
    assert found.rho.any() == (noise != "ols")
    variances = np.array([each for each, _ in regression.uncertainty(found, np.vstack([np.eye(3), weights]))])
    of_betas, of_contrast = variances[:3], variances[3]
    for voxel, rho in enumerate(found.rho):
        betas, covariance, variance = generalized_least_squares(
            np.hstack([effects, nuisance]), y[:, voxel] - 1e4, rho, np.concatenate(frames), run
        )
        np.testing.assert_allclose(found.betas[:, voxel], betas[:3], atol=2e-5)
        np.testing.assert_allclose(found.variance[voxel], variance, 1e-4)
        np.testing.assert_allclose(of_betas[:, voxel], covariance.diagonal()[:3], 1e-4)
        np.testing.assert_allclose(of_contrast[voxel], weights @ covariance[:3, :3] @ weights, 1e-4)


def test_expected_power_and_variances_are_those_of_the_whole_covariance_matrix():
    effects, nuisance, _ = problem(FRAMES)
    basis, frames = np.linalg.qr(np.hstack([effects, nuisance]))[0], np.concatenate(FRAMES)
    residuals = Residuals(basis, np.diff(frames, prepend=0).clip(0), MOST_BANDS)
    for rho in (-0.5, 0, 0.9):
        sigma = block_diag(*[rho ** np.abs(each[:, None] - each) for each in FRAMES])
        power = residuals.power(without(np.linalg.cholesky(sigma), basis))
        assert len(power) > 1
        np.testing.assert_allclose(residuals.expected_power[on_grid(rho)], power.sum(axis=1))
        np.testing.assert_allclose(power.sum(), np.trace(without(sigma, basis)))
        found = residuals.variances(effects[:, 0])[on_grid(rho)].sum()
        np.testing.assert_allclose(found, effects[:, 0] @ sigma @ effects[:, 0])


@pytest.mark.parametrize("noise", ["spectrum", "ols", "ar1"])
def test_another_array_library_agrees(noise, on_device):
    effects, nuisance, y = problem(FRAMES)
    regression = Regression(effects, nuisance, FRAMES, noise)
    for found, expected in zip(regression.fit(on_device(y)), regression.fit(y), strict=True):
        assert isinstance(found, np.ndarray)
        np.testing.assert_allclose(found, expected, 1e-4, 1e-5)


def test_a_slow_design_does_not_bias_rho():
    rng, frames = np.random.default_rng(0), np.delete(np.arange(130), np.arange(5, 130, 13))
    slow = np.cos(np.outer(frames + 0.5, np.arange(1, 13)) * np.pi / 130)
    regression = Regression(slow[:, 8:], span_with_constant(slow[:, :8]), [frames], "ar1")
    y = ar1_noise(rng, (130, 2000), 0.4)[frames]
    assert regression.fit(y).rho.mean() == pytest.approx(0.4, abs=0.02)


def test_inflation_is_the_variance_inflation_factor():
    effects, nuisance, _ = problem(FRAMES)
    design = np.hstack([effects, nuisance])
    expected = np.linalg.inv(design.T @ design).diagonal()[:3] * (effects**2).sum(axis=0)
    np.testing.assert_allclose(inflation(effects, nuisance), expected)
