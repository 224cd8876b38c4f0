"""Finding where values over voxels or regions belong in a brain."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dhyper.core.blocks import fetch
from dhyper.errors import InputError, listing
from dhyper.io.like import voxels_of
from dhyper.store.geometry import describe, same_grid
from dhyper.store.schema import PADDING


class Placed(NamedTuple):
    """Column `column[i]` of `values` belongs at `voxel_id[i]`."""

    values: xr.DataArray  # (voxel or region), or (one more dimension, voxel or region)
    geometry: str
    voxel_id: np.ndarray
    column: np.ndarray


def image_format(geometry: str) -> str:
    grid = json.loads(geometry)
    if grid["kind"] == "columns":
        raise InputError("This study was made from arrays, so it has no brain. Ingest images to export any.")
    return "nifti" if grid["kind"] == "volume" else "cifti" if "_ids" in grid else "gifti"


def place(values: Any, study: Any, subject: Any) -> Placed:
    voxels = voxels_of(study, "study")
    values, subject = one_subject(labelled(values, voxels), None if subject is None else str(subject))
    known = [str(each) for each in np.atleast_1d(voxels["subject"].values)]
    if subject is not None and subject not in known:
        raise InputError(f"The study has no subject {subject!r}. It has {listing(known)}.")
    brains = [
        voxels.isel(subject=index, missing_dims="ignore")
        for index, each in enumerate(known)
        if subject in (None, each)
    ]
    grid = brains[0]["geometry"].item()
    image_format(grid)
    if not all(same_grid(grid, brain["geometry"].item()) for brain in brains):
        raise InputError("The subjects are on different grids. Say whose brain to use with subject=.")
    if "voxel" not in values.dims:
        return Placed(values, grid, *_by_region(values, brains, json.loads(grid)["shape"]))
    if "voxel_id" in values.coords:
        if "geometry" in values.coords and not same_grid(own := values["geometry"].item(), grid):
            raise InputError(f"The values are on {describe(own)}, and the study is on {describe(grid)}.")
        brains = [values]
    else:
        check_columns(values, brains[0])
    return Placed(values, grid, *_by_voxel(brains))


def labelled(values: Any, voxels: Any) -> xr.DataArray:
    if isinstance(values, xr.Dataset):
        if len(values.data_vars) != 1:
            raise InputError(f"Choose one variable to export, of {listing(values.data_vars)}.")
        [values] = values.data_vars.values()
    if isinstance(values, Mapping | pd.Series):
        series = pd.Series(values)
        if 0 in series.index:
            raise InputError(
                "The values have the key 0, which is no region. Key them by region id or name, as with "
                "table.set_index('region'). Give values over voxels as an array."
            )
        values = xr.DataArray(series.to_numpy(), {"region": series.index.to_numpy()}, "region")
    if not isinstance(values, xr.DataArray):
        values = values if hasattr(values, "ndim") else np.asarray(values)
        if values.ndim not in (1, 2) or values.shape[-1] != voxels.sizes["voxel"]:
            raise InputError(
                f"The values have shape {values.shape}, and the study has {voxels.sizes['voxel']} voxels. "
                "Give (voxel,) or (map, voxel) values, or {region: value}."
            )
        values = xr.DataArray(values, dims=("map", "voxel")[-values.ndim :])
    if not {"voxel", "region"} & set(values.dims):
        raise InputError(
            f"The values are over {listing(values.dims)}, and an image needs voxel or region. "
            "Bring shared components back with the model's inverse_transform."
        )
    if values.dtype.kind not in "fiub" or not values.size:
        raise InputError(f"An image needs real numbers, and these are {values.size} of type {values.dtype}.")
    return values


def one_subject(values: xr.DataArray, subject: str | None) -> tuple[xr.DataArray, str | None]:
    if "subject" in values.coords or "subject" in values.dims:
        own = [str(each) for each in np.atleast_1d(values["subject"].values)]
        if subject is None and len(own) > 1:
            raise InputError(f"The values are of subjects {listing(own)}. Choose one with subject=.")
        if subject is not None and subject not in own:
            raise InputError(
                f"The values are of subject {listing(own)}, not of {subject!r}. To see them in another "
                "brain, use dhyper.project."
            )
        subject = own[0] if subject is None else subject
        values = values.isel(subject=own.index(subject), missing_dims="ignore")
    values = values.transpose(..., "voxel" if "voxel" in values.dims else "region")
    if values.ndim > 2:
        values = values.squeeze([dim for dim in values.dims[:-1] if values.sizes[dim] == 1])
    if values.ndim > 2:
        raise InputError(
            f"An image holds one series, and these run over {listing(values.dims[:-1])}. Select."
        )
    return values, subject


def check_columns(values: xr.DataArray, brain: Any) -> None:
    same = values.sizes["voxel"] == brain.sizes["voxel"]
    if same and "voxel_region" in values.coords:
        same = np.array_equal(fetch(values["voxel_region"].data), fetch(brain["voxel_region"].data))
    if same and "voxel" in values.coords:
        same = np.array_equal(values["voxel"].values, brain["voxel"].values)
    if not same:
        raise InputError(
            f"The {values.sizes['voxel']} voxels of the values are not the study's {brain.sizes['voxel']}. "
            "Give the same selection of the study that they came from."
        )


def _present_ids(brain: Any) -> np.ndarray:
    ids = fetch(brain["voxel_id"].data)
    return np.where(fetch(brain["has_voxel"].data), ids, PADDING) if "has_voxel" in brain.coords else ids


def _by_voxel(brains: list[Any]) -> tuple[np.ndarray, np.ndarray]:
    ids = np.full(brains[0].sizes["voxel"], PADDING)
    for own in map(_present_ids, brains):
        if ((own != ids) & (own != PADDING) & (ids != PADDING)).any():
            raise InputError(
                "A column is not the same voxel in all subjects. Say whose values these are with subject=. "
                "For a map across subjects, ingest them with one mask, or average their images."
            )
        ids = np.maximum(ids, own)
    column = np.flatnonzero(ids != PADDING)
    if np.unique(ids[column]).size < column.size:
        raise InputError("A voxel stands in two columns, so it has two values. Keep one, or give subject=.")
    return ids[column], column


def _by_region(values: xr.DataArray, brains: list[Any], shape: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Without a subject, a region covers the voxels that anyone has in it."""
    atlas = np.zeros(np.prod(shape), np.int32)
    for brain in brains:
        ids = _present_ids(brain)
        region = fetch(brain["voxel_region"].data)
        ids, region = (each[(ids != PADDING) & (region != 0)] for each in (ids, region))
        if ((atlas[ids] != 0) & (atlas[ids] != region)).any():
            raise InputError("The subjects have atlases of their own. Say whose brain to use with subject=.")
        atlas[ids] = region
    regions = _region_ids(values, brains[0])
    column = regions.get_indexer(atlas)
    ids = np.flatnonzero((column >= 0) & (atlas != 0))
    return ids, column[ids]


def _region_ids(values: xr.DataArray, brain: Any) -> pd.Index:
    if "region" not in values.coords:
        raise InputError("Values over region need a region coordinate, of ids or names.")
    known = np.unique(fetch(brain["voxel_region"].data)).tolist()
    names = brain["region_name"].to_series() if "region_name" in brain.coords else pd.Series()
    ids: list[int] = []
    for region in values["region"].values.tolist():
        found = names.index[names == region].tolist() if isinstance(region, str) else [region]
        if len(found) != 1 or not (found[0] in known or found[0] in names.index):
            raise InputError(
                f"The study has {'several regions' if found[1:] else 'no region'} {region!r}. "
                f"Its ids are {listing(known)}."
            )
        ids += found
    if (index := pd.Index(ids)).has_duplicates:
        raise InputError(f"Region {listing(index[index.duplicated()])} has two values. Keep one.")
    return index
