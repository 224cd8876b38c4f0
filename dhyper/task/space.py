"""The standard space of region features: its grid, its regions, and where each subject lies in it."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dhyper.core.blocks import fetch, fetch_rows
from dhyper.core.subjects import Subjects
from dhyper.errors import InputError, listing, warn
from dhyper.io.formats.nifti import NiftiMap, nearest
from dhyper.io.voxels import read_atlases
from dhyper.store import geometry
from dhyper.task.registration import MATRIX_DIMS, check_volume, check_volumes, open_volume
from dhyper.task.resample import Placement


class Space(NamedTuple):
    geometry: str
    cells: np.ndarray  # the voxel ids, by region
    region: np.ndarray
    names: dict[int, str]


def standard_space(subjects: Subjects, reference: Any, atlas: Any, region_names: Any) -> Space:
    """The reference's grid or the subjects' one grid, with the atlas's regions or the study's."""
    if reference is None:
        grid = subjects.coords["geometry"].values[0]
    else:
        check_volumes(subjects)
        image = open_volume(check_volume(reference, "reference"), "reference")
        grid = geometry.volume(image.values.shape, image.affine)
    if atlas is not None:
        region, names = _atlas_regions(grid, atlas, region_names)
    elif reference is not None or region_names is not None:
        raise InputError(
            "reference and region_names go with an atlas. Give atlas=, in the reference's space."
        )
    else:
        placements(subjects, grid, None)
        region = _own_regions(subjects, grid)
        names = (
            subjects.coords["region_name"].to_series().to_dict() if "region_name" in subjects.coords else {}
        )
    cells = np.flatnonzero(region).astype("int32")
    cells = cells[np.argsort(region[cells], kind="stable")]
    return Space(grid, cells, region[cells].astype("int32"), names)


def _atlas_regions(grid: str, atlas: Any, region_names: Any) -> tuple[np.ndarray, dict[int, str]]:
    box = json.loads(grid)
    if box["kind"] != "volume":
        raise InputError(
            f"An atlas cannot be placed on {geometry.describe(grid)} here. Give the regions at ingest."
        )
    [source], names = read_atlases([check_volume(atlas, "atlas")], None, region_names)
    image, ids = source.open()
    assert isinstance(image, NiftiMap)
    for note in image.notes:
        warn(note)
    region = nearest(ids, image.affine, box, np.arange(np.prod(box["shape"])))
    if not region.any():
        raise InputError(
            f"{image.name} is empty, or misses {geometry.describe(grid)}. Give one in that space."
        )
    if (lost := np.setdiff1d(ids[ids > 0], region)).size:
        warn(f"Region {listing(lost)} of the atlas has no voxel on {geometry.describe(grid)}.")
    return region, names


def _own_regions(subjects: Subjects, grid: str) -> np.ndarray:
    """The region of each cell that any subject has."""
    coords, region = subjects.coords, np.full(np.prod(json.loads(grid)["shape"]), -1, "int32")
    disputed = np.zeros(len(region), bool)
    of_column = fetch(coords["voxel_region"].data)
    for ids, present in zip(
        *(fetch_rows(coords[name].data) for name in ("voxel_id", "has_voxel")), strict=True
    ):
        ids, own = ids[present], of_column[present]
        disputed[ids] |= (region[ids] >= 0) & (region[ids] != own)
        region[ids] = own
    if disputed.any():
        warn(
            f"The subjects' atlases put {disputed.sum():,} voxels in different regions. They count as in none."
        )
    region[disputed | (region < 0)] = 0
    if not region.any():
        raise InputError("The study has no regions. Give atlas=, or ingest with one.")
    return region


def checked_transforms(transforms: Any) -> xr.DataArray:
    """(subject, row, column) matrices, from what `register` gives or from {subject: matrix}."""
    if isinstance(transforms, xr.DataArray) and "subject" in transforms.coords:
        transforms = transforms if "subject" in transforms.dims else transforms.expand_dims("subject")
        transforms = dict(
            zip(transforms["subject"].values, transforms.transpose(*MATRIX_DIMS).values, strict=True)
        )
    if not isinstance(transforms, Mapping) or len(set(map(str, transforms))) < max(len(transforms), 1):
        raise InputError("transforms must be what register gives for several subjects, or {subject: matrix}.")
    for subject, matrix in transforms.items():
        matrix = np.asarray(matrix)
        valid = matrix.shape == (4, 4) and matrix.dtype.kind in "fiu" and np.isfinite(matrix).all()
        if not valid or not np.allclose(matrix[3], [0, 0, 0, 1]) or np.linalg.matrix_rank(matrix[:3, :3]) < 3:
            raise InputError(
                f"The transform of subject {str(subject)!r} must be an invertible 4 x 4 matrix whose last row is "
                "0, 0, 0, 1."
            )
    matrices = np.array([np.asarray(each, float) for each in transforms.values()])
    return xr.DataArray(
        matrices, {"subject": np.array(list(map(str, transforms)), object)}, MATRIX_DIMS, "transform"
    )


def placements(subjects: Subjects, standard: str, transforms: xr.DataArray | None) -> list[Placement]:
    """Without transforms, every subject must be on the standard grid."""
    grids = subjects.coords["geometry"].values
    if transforms is None:
        for subject, grid in zip(subjects.ids, grids, strict=True):
            if not geometry.same_grid(grid, standard):
                raise InputError(
                    f"Subject {subject!r} is on {geometry.describe(grid)}, and the features are on "
                    f"{geometry.describe(standard)}. Fit with a reference, to map every subject to its grid."
                )
        return [Placement(standard, standard, None)] * len(grids)
    check_volumes(subjects)
    places = pd.Index(transforms["subject"].values).get_indexer(subjects.ids)
    if (places < 0).any():
        raise InputError(
            f"There is no transform for subject {listing(np.array(subjects.ids)[places < 0])}. Give fit the "
            "transforms of everyone, held-out subjects too: transforms=dhyper.register(study, reference)."
        )
    return [
        Placement(grid, standard, matrix)
        for grid, matrix in zip(grids, transforms.values[places], strict=True)
    ]
