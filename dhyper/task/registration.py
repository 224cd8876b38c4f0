"""Affine registration of images, or of a study's subjects, to a reference."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask import delayed

from dhyper.core.arrays import to_host
from dhyper.core.blocks import streams
from dhyper.core.subjects import BlockReader, Subjects, as_subjects
from dhyper.core.tasks import compute, share
from dhyper.errors import InputError, listing, warn
from dhyper.io.formats import check_map, is_surface, open_map
from dhyper.io.formats.nifti import NiftiMap
from dhyper.store.geometry import describe
from dhyper.store.schema import WHOLE_SCAN
from dhyper.task.runs import by_scan

MATRIX_DIMS = ("subject", "row", "column")
_LEAST_SLICES = 8
_MOST_STRETCH = 1.5
_LEAST_POSITIVE = 0.9  # of the voxels of a mean image


class Volume(NamedTuple):
    name: str
    values: np.ndarray
    affine: np.ndarray
    notes: tuple[str, ...] = ()


def register(moving: Any, reference: Any) -> xr.DataArray:
    """The affine transforms to `reference` that maximise normalized mutual information, subjects in parallel.

    moving
        A study, whose subjects' mean images are used; `{subject: image}`; or one image.
    reference
        An image, such as a template. Images are 3-D NIfTI, as paths or from nibabel, of any contrast.

    Returns (subject, row, column) matrices, or one matrix for one image, which take a point of the moving image
    to the same place in the reference, in millimetres. The coordinate `nmi` has the value reached, from 1 for
    unrelated images to 2.
    """
    target = _usable(open_volume(check_volume(reference, "reference"), "reference"))
    several = isinstance(moving, Mapping | xr.DataArray)
    if isinstance(moving, xr.Dataset | xr.DataArray):
        subjects = as_subjects(moving)
        subject_ids, volumes = subjects.ids, _mean_images(moving, subjects)
    else:
        images = moving if several else {"": moving}
        subject_ids = list(map(str, images))
        if not subject_ids or len(set(subject_ids)) < len(subject_ids):
            raise InputError("moving needs one image for each subject, and at least one subject.")
        sources = [check_volume(each, "moving image") for each in images.values()]
        volumes = [delayed(open_volume)(share(each), "moving image") for each in sources]
    shared = share(target)
    found = compute([delayed(_register)(each, shared) for each in volumes], "Registering")
    matrices, values, notes = zip(*found, strict=True)
    for note in dict.fromkeys([*target.notes, *(note for own in notes for note in own)]):
        warn(note)
    coords = {"subject": np.array(subject_ids, object), "nmi": ("subject", np.array(values))}
    transforms = xr.DataArray(np.array(matrices), coords, MATRIX_DIMS, "transform")
    return transforms if several else transforms[0].drop_vars("subject")


def check_volume(source: Any, what: str) -> Any:
    """A NIfTI image, in the form that `open_volume` takes on any worker."""
    if is_surface(source := check_map(source, what)):
        raise InputError(f"The {what} is a surface, and a NIfTI volume is needed.")
    return source


def open_volume(source: Any, what: str) -> Volume:
    image = open_map(source, what)
    assert isinstance(image, NiftiMap)
    return Volume(image.name, image.values, image.affine, tuple(image.notes))


def check_volumes(subjects: Subjects) -> None:
    for subject, grid in zip(subjects.ids, subjects.coords["geometry"].values, strict=True):
        if json.loads(grid)["kind"] != "volume":
            raise InputError(
                f"Subject {subject!r} has {describe(grid)}, and only a study of NIfTI images can be mapped to a "
                "reference."
            )


def _mean_images(study: Any, subjects: Subjects) -> list[Any]:
    """For each subject, a task argument that arrives as its Volume."""
    check_volumes(subjects)
    if (subjects.has_time & (subjects.coords["frame"].values == WHOLE_SCAN)).any():
        raise InputError("Betas show no anatomy. Use register on the study of the runs, for the transforms.")
    if (means := by_scan(study, subjects, "voxel_mean")) is None:
        raise InputError("The mean images are kept beside `bold`, in `voxel_mean`. Pass the whole study.")
    return [
        delayed(_mean_image)(
            subjects.reader(index),
            source.whole(),
            subjects.voxel_id[index].whole(),
            subjects.has_voxel[index].whole(),
            subjects.coords["geometry"].values[index],
        )
        for index, source in enumerate(streams(means.data))
    ]


def _mean_image(
    reader: BlockReader, by_run: np.ndarray, ids: np.ndarray, present: np.ndarray, geometry: str
) -> Volume:
    if not reader.rows.any():
        raise InputError(
            f"Subject {reader.subject!r} has no time points in this selection. Leave the subject out."
        )
    by_run = by_run[:, present]
    means = by_run[np.isfinite(by_run).all(axis=1)].mean(axis=0)
    if not means.any():  # the study was not standardized, so its rows keep their means
        means = np.concatenate([to_host(each) for _, _, each in reader.cells()])
    if np.mean(means > 0) < _LEAST_POSITIVE:
        raise InputError(
            f"The mean of subject {reader.subject!r} shows no anatomy: the runs were centred before ingest. "
            "Register {subject: mean image} instead."
        )
    grid = json.loads(geometry)
    values = np.zeros(grid["shape"], np.float32)
    values.flat[ids[present]] = means
    return Volume(f"The mean image of subject {reader.subject!r}", values, np.array(grid["affine"]))


def _usable(volume: Volume) -> Volume:
    """As floats, in which whatever is not finite is background."""
    values = np.nan_to_num(np.asarray(volume.values, np.float32), nan=0, posinf=0, neginf=0)
    filled = values > values.min()
    if not filled.any():
        raise InputError(f"{volume.name} is blank, so it cannot be registered.")
    if min(filled.any(axis=axes).sum() for axes in ((0, 1), (0, 2), (1, 2))) < _LEAST_SLICES:
        raise InputError(
            f"{volume.name} has under {_LEAST_SLICES} slices with data, too few to fix an affine transform. "
            "Register a whole-brain image of the same session."
        )
    return volume._replace(values=values)


def _register(moving: Volume, reference: Volume) -> tuple[np.ndarray, float, list[str]]:
    from dhyper.task.affine import best_affine  # DIPY is slow to import

    moving = _usable(moving)
    matrix, value = best_affine((moving.values, moving.affine), (reference.values, reference.affine))
    notes, stretch = list(moving.notes), np.linalg.svd(matrix[:3, :3], compute_uv=False)
    if stretch[0] > _MOST_STRETCH or stretch[-1] < 1 / _MOST_STRETCH or np.linalg.det(matrix) < 0:
        notes.append(
            f"{moving.name} is stretched by {listing(stretch.round(2))} to fit the reference, so the registration "
            "has probably failed. Check the header, and that both images have a skull or neither has."
        )
    return matrix, value, notes
