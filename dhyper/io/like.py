"""Taking voxels and regions from an earlier study or a fitted model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from dhyper.core.blocks import Stream, fetch, fetch_rows, streams
from dhyper.errors import InputError, listing
from dhyper.io.scan import is_path
from dhyper.io.surfaces import STRUCTURES, structure_codes
from dhyper.store.geometry import describe, same_grid, structures
from dhyper.store.location import Location
from dhyper.store.study import open_study

_NEEDED = ("subject", "geometry", "voxel_id", "voxel_region")


class Pattern(NamedTuple):
    """What `like` fixes. The lists follow the new study's subjects."""

    geometry: list[str]
    voxel_id: list[Stream]
    coordinates: dict[str, np.ndarray]


def voxels_of(given: Any, what: str) -> xr.Dataset | xr.DataArray:
    """The coordinates over voxels of a study or a fitted model, or of the store of either."""
    if is_path(given) and Location.of(given).kind() == "model":
        raise InputError(f"{given} holds a model. Give it to {what} opened: dhyper.load_model(store).")
    voxels = open_study(given) if is_path(given) else given
    if not isinstance(voxels, xr.Dataset | xr.DataArray):
        voxels = getattr(voxels, "_voxels", None)
    if voxels is None or not all(name in voxels.coords for name in _NEEDED):
        raise InputError(
            f"{what} must be a study or a fitted model, and this {type(given).__name__} is neither."
        )
    return voxels


def read_like(like: Any, subjects: Sequence[str], grids: Sequence[str]) -> Pattern:
    voxels = voxels_of(like, "like")
    known = [str(subject) for subject in np.atleast_1d(voxels["subject"].values)]
    geometries = [str(grid) for grid in np.atleast_1d(voxels["geometry"].values)]
    voxel_id = voxels["voxel_id"].transpose(..., "voxel").data.reshape(len(known), -1)
    if (new := [subject for subject in subjects if subject not in known]) and not _alike(
        geometries, voxel_id
    ):
        raise InputError(
            f"like has no subject {listing(new)}, and its own subjects differ in their voxels. "
            "Leave the new subjects out, or ingest them with a mask."
        )
    rows = [known.index(subject) if subject in known else 0 for subject in subjects]
    for subject, row, grid in zip(subjects, rows, grids, strict=True):
        if not same_grid(grid, geometries[row]):
            raise InputError(
                f"Subject {subject!r} is on {describe(grid)}, and in like on {describe(geometries[row])}. "
                "Resample the images to that grid."
            )
    of_voxel = fetch(voxels["voxel_region"].data)
    regions = np.setdiff1d(of_voxel, [0])
    table = voxels["region_name"].to_series() if "region" in voxels.dims else {}
    names = np.array([table.get(region, str(region)) for region in regions], object)
    coordinates = {"voxel_region": of_voxel, "region": regions, "region_name": names}
    if structures(geometries[0]):
        coordinates["structure"] = _structure(geometries, voxel_id)
    by_row = streams(voxel_id)
    return Pattern(
        [geometries[row] for row in rows],
        [by_row[row] for row in rows],
        coordinates,
    )


def _structure(geometries: list[str], voxel_id: Any) -> np.ndarray:
    """Each column's structure. It is empty where subjects who joined a model later have another there."""
    common, mixed = np.zeros(voxel_id.shape[1], int), np.zeros(voxel_id.shape[1], bool)
    for codes in map(structure_codes, geometries, fetch_rows(voxel_id)):
        mixed |= (codes != common) & (codes != 0) & (common != 0)
        common = np.maximum(common, codes)
    return STRUCTURES[np.where(mixed, 0, common)]


def _alike(geometries: list[str], voxel_id: Any) -> bool:
    rows = fetch_rows(voxel_id)
    first = next(rows)
    return all(same_grid(grid, geometries[0]) for grid in geometries) and all(
        np.array_equal(row, first) for row in rows
    )
