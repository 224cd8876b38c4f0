"""What a model keeps of the content of its fit's rows, and finding those rows again in other data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from dhyper.guard import similarity
from dhyper.guard.fingerprints import NONE, covered, fingerprints
from dhyper.guard.sample import Sample

FINGERPRINTED = 6  # voxels


class Moments(NamedTuple):
    """Of each sampled voxel; NaN where it is absent."""

    mean: np.ndarray
    std: np.ndarray  # within runs
    mean_image: np.ndarray  # the mean before any standardizing
    image_noise: np.ndarray  # the deviation before any standardizing, within runs and between them


class Content(NamedTuple):
    """What stands for one subject's fitted rows. A model holds each field as the array `sample_<field>`."""

    voxel_id: np.ndarray
    gap: int  # the frames for which the autocorrelation lasts
    fingerprints: np.ndarray  # (time, the first few voxels)
    axes: np.ndarray  # (voxel, axis), for `similarity.damped`
    signs: np.ndarray  # (time, byte): a bit for each voxel of the damped rows; all 0 in an absent row
    mean: np.ndarray  # this and the rest are the Moments
    std: np.ndarray
    mean_image: np.ndarray
    image_noise: np.ndarray


DIMS = dict.fromkeys(("voxel_id", *Moments._fields), ("sampled",)) | {
    "gap": (),
    "fingerprints": ("sampled_time", "fingerprinted"),
    "axes": ("sampled", "sampled_axis"),
    "signs": ("sampled_time", "sampled_byte"),
}


def moments(sample: Sample, run: np.ndarray) -> Moments:
    present = ~np.isnan(sample.values).all(axis=1)
    if not present.any():
        return Moments(*np.full((4, sample.voxel_id.size), np.nan))
    x, run = sample.values[present], run[present]
    mean = x.mean(axis=0)
    centred = [x[run == each] - x[run == each].mean(axis=0) for each in np.unique(run)]
    std = np.sqrt(sum(np.einsum("tv,tv->v", each, each) for each in centred) / len(x))
    scanned = np.isfinite(sample.voxel_mean).any(axis=1)
    if not np.nan_to_num(sample.voxel_mean).any():
        return Moments(mean, std, mean, x.std(axis=0))
    means, stds = sample.voxel_mean[scanned], sample.voxel_std[scanned]
    levels = np.nanmean(np.abs(means), axis=1, keepdims=True)  # each run may have a gain of its own
    between = (means * levels.mean() / np.where(levels > 0, levels, 1)).std(axis=0)
    return Moments(mean, std, means.mean(axis=0), np.hypot(stds.mean(axis=0), 2 * between))


def describe(sample: Sample, run: np.ndarray, frame: np.ndarray) -> Content:
    z = similarity.standardized(sample.values, run)
    axes = similarity.damping_axes(z)
    return Content(
        sample.voxel_id.astype(np.int32),
        similarity.autocorrelation_gap(z, run, frame),
        fingerprints(sample.values[:, :FINGERPRINTED]),
        axes,
        np.packbits(similarity.damped(z, axes) > 0, axis=1),
        *np.array(moments(sample, run)),
    )


class Prepared(NamedTuple):
    """One subject's new rows, beside its fitted ones."""

    same: np.ndarray  # (time,): whether the row is a fitted one
    damped: np.ndarray  # (time, voxel), over the voxels that both sides have
    fitted_signs: np.ndarray  # (fitted time, voxel)
    moments: Moments


def prepare(sample: Sample, content: Content, run: np.ndarray) -> Prepared:
    z = similarity.standardized(sample.values, run)
    used = z.any(axis=0) & (content.std > 0)
    return Prepared(
        _same_rows(sample.values, content.fingerprints),
        similarity.damped(z, content.axes).compress(used, axis=1),
        unpacked(content.signs).compress(used, axis=1),
        moments(sample, run),
    )


def recognise(subjects: Sequence[Prepared]) -> list[tuple[np.ndarray, np.ndarray, Moments]]:
    """For each of a few subjects of one fit: the fitted rows, the rows that resemble one, and the moments."""
    similar = similarity.resembling(
        [each.damped for each in subjects], [each.fitted_signs for each in subjects]
    )
    return [(each.same, rows, each.moments) for each, rows in zip(subjects, similar, strict=True)]


def unpacked(signs: np.ndarray) -> np.ndarray:
    """(time, voxel) as -1 and 1, and 0 in an absent row."""
    return (np.unpackbits(signs, axis=1) * np.float32(2) - 1) * signs.any(axis=1, keepdims=True)


def _same_rows(values: np.ndarray, fitted: np.ndarray) -> np.ndarray:
    """Rows that match in two voxels, since whole numbers of a small range may match in one by chance."""
    own = fingerprints(values[:, : fitted.shape[1]])
    matches = covered((own != NONE) & np.transpose(list(map(np.isin, own.T, fitted.T))))
    return matches.sum(axis=1) >= np.clip(own.any(axis=0).sum(), 1, 2)
