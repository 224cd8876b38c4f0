"""Refusing a study's values as plain arrays, where its columns were sorted by region and so are not their ids."""

from dataclasses import replace

import numpy as np
import xarray as xr
from dask import delayed

from dhyper.core.blocks import fetch
from dhyper.core.subjects import Subjects
from dhyper.core.tasks import compute, share
from dhyper.errors import InputError
from dhyper.guard.sample import Sample, add_samples
from dhyper.guard.similarity import standardized


def check_column_order(subjects: Subjects, part: xr.Dataset) -> None:
    """Refuse data whose voxels covary as in the fit if they are matched by position, and not if by id.

    This is for a study on one side and plain arrays on the other. One subject decides.
    """
    subject_ids = list(part["subject"].values)
    index = next((n for n, subject in enumerate(subjects.ids) if subject in subject_ids), None)
    if index is None or "sample_axes" not in part:
        return
    own = part.isel(subject=subject_ids.index(subjects.ids[index]))
    ids, given = fetch(own["voxel_id"].data), subjects.coords["voxel_id"]
    if ids.size != given.shape[1] or np.array_equal(ids, fetch(given.data[index])):
        return
    in_place = given.variable.copy(data=np.broadcast_to(ids, given.shape))
    wanted = {index: fetch(own["sample_voxel_id"].data)}
    axes, run = share(fetch(own["sample_axes"].data)), share(subjects.coords["run"].values)
    shares = [
        delayed(_variance_along)(add_samples(each, wanted)[0], axes, run)
        for each in (subjects, replace(subjects, coords=subjects.coords.assign_coords(voxel_id=in_place)))
    ]
    by_id, by_position = compute(shares, "Matching voxels")
    if by_position > 1.5 * by_id:
        raise InputError(
            "The plain arrays seem to be the values of a study whose columns were sorted by region, so their "
            "columns are not the voxel ids. Pass the study itself, both to fit and to transform."
        )


def _variance_along(sample: Sample, axes: np.ndarray, run: np.ndarray) -> float:
    return float(np.sum((standardized(sample.values, run) @ axes) ** 2))
