"""Linear algebra on stacks gives what LAPACK gives for each matrix, whatever else is in the stack."""

import numpy as np
import pytest
from aligners import assert_close

from dhyper.core import linalg


def rotations(shape, seed=0):
    return np.linalg.qr(np.random.default_rng(seed).standard_normal(shape))[0]


@pytest.mark.parametrize("condition", [1, 30, 1e4, 1e9])
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_polar_factors_by_iteration(condition, scale):
    left, right = rotations((2, 3, 40, 40))
    assert_close(linalg.polar(left * np.geomspace(scale, scale * condition, 40) @ right), left @ right, 1e-5)


@pytest.mark.parametrize("shapes", [[(40, 40), (30, 30)], [(40, 30), (28, 36)], [(5, 5), (3, 2)]], ids=str)
def test_polar_factors_leave_the_padding_zero(shapes):
    size, random = np.max(shapes), np.random.default_rng(0)
    stack, expected = np.zeros((2, 2, size, size))
    for matrix, factor, (n, m) in zip(stack, expected, shapes, strict=True):
        matrix[:n, :m] = random.standard_normal((n, m))
        left, _, right = np.linalg.svd(matrix[:n, :m], full_matrices=False)
        factor[:n, :m] = left @ right
    assert_close(linalg.polar(stack), expected, 1e-5)


def test_leading_eigenvectors_whether_or_not_the_iteration_converges(on_device):
    """The spectra have a wide gap; none at all; a vast range; and a rank below the number asked for."""
    flat = np.linspace(1, 0.999, 200)
    spectra = [
        np.r_[9, 8, 7, 6, 5, flat[5:]],
        flat,
        np.r_[1e8, 1e4, 30, 20, 10, flat[5:]],
        np.r_[3, 2, 1, np.zeros(197)],
    ]
    axes, spectra = rotations((4, 200, 200)), np.array(spectra)
    found = linalg.leading_eigen(on_device(axes * spectra[:, None] @ axes.mT), most=5, precision=1e-12)
    values, vectors = (linalg.to_host(each) for each in found)
    np.testing.assert_allclose(values, spectra[:, :5], rtol=1e-6)
    assert_close(np.abs(np.einsum("rtk,rtk->rk", vectors, axes[..., :5])), spectra[:, :5] > 0, 1e-6)


def test_the_inverse_of_a_triangle():
    x = np.random.default_rng(0).standard_normal((3, 200, 101))
    lower = np.linalg.cholesky(x.mT @ x)
    assert_close(linalg.lower_inverse(lower), np.linalg.inv(lower), 1e-10)


def test_a_power_is_taken_on_each_matrix_s_own_range():
    x = np.random.default_rng(0).standard_normal((2, 9, 6)) * [[[1e6] * 6], [[1e-6] * 3 + [0] * 3]]
    for found, square in zip(linalg.power(x.mT @ x, -1), x.mT @ x, strict=True):
        assert_close(found, np.linalg.pinv(square), 1e-9)


def test_rough_eigenvectors_find_what_stands_out(on_device):
    """The spectra have three values above a slope of noise; and a vast range, which is decomposed whole."""
    noise = np.linspace(1, 0.2, 200)
    spectra = np.array([np.r_[9, 4, 2, noise[3:]], np.r_[1e8, 1e4, 30, noise[3:]]])
    axes = rotations((2, 200, 200))
    found = linalg.rough_eigen(on_device(axes * spectra[:, None] @ axes.mT), most=9, precision=1e-12)
    values, vectors = (linalg.to_host(each) for each in found)
    np.testing.assert_allclose(values, spectra[:, :9], rtol=0.01)
    assert_close(np.abs(np.einsum("rtk,rtk->rk", vectors, axes[..., :9]))[:, :3], np.ones((2, 3)), 1e-6)
