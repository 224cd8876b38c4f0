"""Gaussian smoothing that does not cross the borders of regions."""

import numpy as np
from scipy import ndimage

_BOX_CELLS = 2**21  # of rows times a region's box, at a time


def smooth_within(
    x: np.ndarray, points: np.ndarray, region: np.ndarray, covered: np.ndarray, smoothing: float | str
) -> None:
    """conv(x m) / conv(m), in place, for each region's mask m of covered voxels. `points` is (voxel, 3)."""
    for each in np.unique(region[covered]):
        columns = np.flatnonzero(covered & (region == each))
        if len(columns) > 1:
            # The source's 1 / (5 ln N) stands where a Gaussian has its variance.
            sigma = (5 * np.log(len(columns))) ** -0.5 if isinstance(smoothing, str) else smoothing
            own = points[columns] - points[columns].min(axis=0)
            shape = own.max(axis=0) + 1
            total, step = _blur(np.ones((1, len(own))), own, sigma), max(_BOX_CELLS // shape.prod(), 1)
            for start in range(0, len(x), step):
                x[start : start + step, columns] = _blur(x[start : start + step, columns], own, sigma) / total


def _blur(x: np.ndarray, points: np.ndarray, sigma: float) -> np.ndarray:
    box = np.zeros((len(x), *(points.max(axis=0) + 1)), np.float32)
    box[:, *points.T] = x
    radius = min(2 * int(np.ceil(sigma)), max(box.shape[1:]))
    return ndimage.gaussian_filter(box, sigma, mode="constant", radius=radius, axes=(1, 2, 3))[:, *points.T]
