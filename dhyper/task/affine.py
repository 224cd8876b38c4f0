"""The affine transform between two volumes that maximises their normalized mutual information."""

from typing import Any, NamedTuple

import numpy as np
from dipy.align.imaffine import AffineRegistration, MutualInformationMetric
from dipy.align.transforms import AffineTransform3D, RigidTransform3D
from nibabel.affines import apply_affine, from_matvec, voxel_sizes
from scipy import ndimage

_MOST_CELLS = 96  # along the reference's brain; twelve numbers gain nothing from more
_LEAST_CELLS = 8  # along any axis of a level of the pyramid
_MOST_STEPS = 100


class _Volume(NamedTuple):
    values: np.ndarray
    affine: np.ndarray


class _NormalizedMutualInformation(MutualInformationMetric):
    """(H(A) + H(B)) / H(A, B), from DIPY's histogram. DIPY itself has only H(A) + H(B) - H(A, B)."""

    def distance_and_gradient(self, params: np.ndarray) -> tuple[float, np.ndarray]:
        if not np.isfinite(super().distance_and_gradient(params)[0]):
            return 0.0, np.zeros(len(params))
        joint, slopes = np.asarray(self.histogram.joint), np.asarray(self.histogram.joint_grad)
        both, both_slope = _entropy(joint, slopes)
        if not both > 0:  # the volumes do not overlap
            return 0.0, np.zeros(len(params))
        (first, first_slope), (second, second_slope) = (_entropy(joint.sum(i), slopes.sum(i)) for i in (0, 1))
        value = (first + second) / both
        return -value, -(first_slope + second_slope - value * both_slope) / both


def _entropy(shares: np.ndarray, slopes: np.ndarray) -> tuple[float, np.ndarray]:
    logs = np.log(np.where(shares > 0, shares, 1))
    return -float((shares * logs).sum()), -np.tensordot(logs, slopes, logs.ndim)


def best_affine(moving: Any, reference: Any) -> tuple[np.ndarray, float]:
    """The matrix from `moving`'s millimetres to `reference`'s, and the value reached. Each is (values, affine)."""
    moving, static = _scaled(*moving), _cropped(_scaled(*reference))
    extent = (voxel_sizes(static.affine) * static.values.shape).max()
    step = max(extent / _MOST_CELLS, *(voxel_sizes(each.affine).min() for each in (moving, static)))
    moving, static = _coarsened(moving, step), _coarsened(static, step)
    # The optimiser takes all parameters to have one scale. They do, about the centres and in units of the radius.
    from_moving, from_static = _centring(moving, extent / 4), _centring(static, extent / 4)
    levels = [each for each in (4, 2) if min(static.values.shape) >= _LEAST_CELLS * each] + [1]
    matrix = np.eye(4)
    for transform, level in (
        (RigidTransform3D(), levels[0]),
        *((AffineTransform3D(), each) for each in levels),
    ):
        # DIPY's own pyramid always ends at full size and blurs by voxels, so it is given one level at a time.
        own, other = _blurred(moving, step * (level - 1) / 2), _coarsened(static, step * level)
        search = AffineRegistration(
            metric=_NormalizedMutualInformation(),
            level_iters=[_MOST_STEPS],
            sigmas=[0],
            factors=[1],
            options={"gtol": 1e-5, "ftol": 1e-6, "maxls": 8},
            verbosity=0,
        )
        found, _, loss = search.optimize(
            other.values,
            own.values,
            transform,
            None,
            static_grid2world=from_static @ other.affine,
            moving_grid2world=from_moving @ own.affine,
            starting_affine=matrix,
            moving_mask=np.ones(own.values.shape, np.int32),  # what lies outside the scan is not background
            ret_metric=True,
        )
        matrix = found.affine
    return np.linalg.solve(matrix @ from_static, from_moving), -float(loss)


def _scaled(values: np.ndarray, affine: np.ndarray) -> _Volume:
    """From 0 to 1. A few extreme voxels would otherwise squeeze all others into one bin."""
    values = np.asarray(values, float)
    top = np.quantile(values[values > values.min()], 0.995)
    return _Volume(np.minimum((values - values.min()) / (top - values.min()), 1), affine)


def _cropped(volume: _Volume) -> _Volume:
    """Without the empty space, but for a margin."""
    [box] = ndimage.find_objects((volume.values > 0).view(np.int8))
    margins = [max((side.stop - side.start) // 10, _LEAST_CELLS // 2) for side in box]
    box = [
        slice(max(side.start - more, 0), side.stop + more) for side, more in zip(box, margins, strict=True)
    ]
    return _Volume(volume.values[*box], volume.affine @ from_matvec(np.eye(3), [side.start for side in box]))


def _coarsened(volume: _Volume, step: float) -> _Volume:
    """With voxels of about `step` millimetres, where they were finer."""
    strides = np.maximum(np.round(step / voxel_sizes(volume.affine)), 1).astype(int)
    blurred = ndimage.gaussian_filter(volume.values, (strides - 1) / 2)
    return _Volume(blurred[*(slice(None, None, each) for each in strides)], volume.affine * [*strides, 1])


def _blurred(volume: _Volume, width: float) -> _Volume:
    return volume._replace(values=ndimage.gaussian_filter(volume.values, width / voxel_sizes(volume.affine)))


def _centring(volume: _Volume, unit: float) -> np.ndarray:
    centre = apply_affine(volume.affine, ndimage.center_of_mass(volume.values))
    return from_matvec(np.eye(3) / unit, -centre / unit)
