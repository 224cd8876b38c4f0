"""A study or a shared array as one table of samples by features."""

from collections.abc import Iterator
from typing import Any

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from dask import delayed

from dhyper.core.blocks import Stream, fetch, fetch_rows, streams
from dhyper.core.samples import pick, picked
from dhyper.core.subjects import with_subject_axis
from dhyper.core.tasks import lazy_array, share
from dhyper.errors import InputError, listing, warn
from dhyper.store.geometry import describe, same_grid
from dhyper.store.schema import DERIVED_FIELDS, FIELDS, PADDING

_NOT_OF_SAMPLES = ("has_time", "geometry", "space_id")
_MARKS = ("fitted", "near_fitted")
_LEAST_KEPT = 0.9


def to_samples(X: xr.Dataset | xr.DataArray) -> xr.DataArray:
    """A study, or what an aligner's `transform` gives, as a lazy (sample, feature) array.

    The samples are the present rows, subject by subject, with coordinates such as `subject`, `run`, `label`
    and `fitted`. The features are components, or the voxels that every subject has, matched by id. Their
    coordinate `region` is 0 outside the atlas. Subjects on different grids must be aligned first.
    """
    array = with_subject_axis(_array(X))
    present = (
        _by_row(array, "has_time") == 1 if "has_time" in array.coords else np.ones(array.shape[:2], bool)
    )
    if not present.any():
        raise InputError("There are no samples: every row of this selection is absent.")
    if not (has_rows := present.any(axis=1)).all():  # their voxels and grids must not count
        array, present = array.isel(subject=has_rows), present[has_rows]

    coords: dict[Any, Any] = {
        "label": ("sample", np.full(present.sum(), "", object)),
        **{name: ("sample", np.zeros(present.sum(), bool)) for name in _MARKS},
    }
    for name, coord in array.coords.items():
        if set(coord.dims) <= {"subject", "time"} and name not in _NOT_OF_SAMPLES:
            values = _by_row(array, name)[present]
            coords[name] = "sample", values == 1 if name in _MARKS else values

    if "voxel_id" in array.coords:
        coords |= _common_grid(array)
        ids, regions = _common_voxels(array)
        coords["voxel_id"] = "feature", ids
        columns: Any = (own.index.get_indexer(ids) for own in _voxels(array))
    else:
        last = array.dims[-1]
        coords["component"] = "feature", array[last].values
        regions = array.coords.get("component_region", xr.zeros_like(array[last], "int32")).values
        columns = [np.arange(array.shape[-1])] * len(array)
    coords["region"] = "feature", regions
    if "region_name" in X.coords and X["region_name"].dims == ("region",):
        names = X["region_name"].to_series().reindex(regions, fill_value="")
        coords["region_name"] = "feature", names.to_numpy(object)
    values = _stacked(streams(array.data), present, columns, np.result_type(array.dtype, np.float32))
    return xr.DataArray(values, coords, ("sample", "feature"), "samples")


def _array(X: Any) -> xr.DataArray:
    if isinstance(X, xr.Dataset) and "bold" in X:
        X = X.set_coords([name for name in (*FIELDS, *DERIVED_FIELDS) if name != "bold" and name in X])[
            "bold"
        ]
    if not isinstance(X, xr.DataArray) or X.dtype.kind not in "fiub":
        raise InputError(
            "to_samples takes a study, its bold, or what an aligner's transform gives. "
            "Make a study of plain arrays with from_arrays."
        )
    return X


def _by_row(array: xr.DataArray, name: Any) -> np.ndarray:
    variable = array[name].variable.to_base_variable().compute()
    return variable.set_dims({dim: array.sizes[dim] for dim in array.dims[:2]}).values


def _common_grid(array: xr.DataArray) -> dict[str, Any]:
    """The scalar coordinates of the one grid on which all subjects lie."""
    grids = {
        name: np.ravel(fetch(array[name].data)) for name in ("geometry", "space_id") if name in array.coords
    }
    name, subjects = next(iter(grids), ""), array["subject"].values
    for subject, grid in zip(subjects, grids.get(name, []), strict=False):
        first = grids[name][0]
        if not (same_grid(grid, first) if name == "geometry" else grid == first):
            one, other = (describe(each) if name == "geometry" else each for each in (first, grid))
            raise InputError(
                f"Subject {subjects[0]!r} has {one} and subject {subject!r} has {other}, so their voxels do "
                "not correspond. Align them first, or ingest them on one grid."
            )
    return {name: ((), np.array(values[0], object)) for name, values in grids.items()}


def _voxels(array: xr.DataArray) -> Iterator[pd.Series]:
    """For each subject, the region of each column, indexed by its voxel's id; absent ones have ids below 0."""
    sizes = {dim: array.sizes[dim] for dim in array.dims[::2]}
    tables = [
        fetch_rows(
            (array[name].variable if name in array.coords else xr.Variable((), default)).set_dims(sizes).data
        )
        for name, default in (("voxel_id", PADDING), ("has_voxel", True), ("voxel_region", np.int32(0)))
    ]
    for subject, ids, has_voxel, regions in zip(array["subject"].values, *tables, strict=True):
        index = pd.Index(np.where((has_voxel == 1) & (ids != PADDING), ids, -1 - np.arange(ids.size)))
        if index.has_duplicates:
            raise InputError(f"Subject {subject!r} has voxel {listing(index[index.duplicated()])} twice.")
        yield pd.Series(regions, index)


def _common_voxels(array: xr.DataArray) -> tuple[np.ndarray, np.ndarray]:
    """The ids that all subjects have, in the first one's order, and their regions."""
    voxels = (own[own.index >= 0] for own in _voxels(array))
    common = next(voxels)
    disputed, counts = np.zeros(len(common), bool), [len(common)]
    for own in voxels:
        places = own.index.get_indexer(common.index)
        found = places >= 0
        common = common[found]
        disputed = disputed[found] | (own.to_numpy()[places[found]] != common.to_numpy())
        counts.append(len(own))
    fewest = f"subject {array['subject'].values[np.argmin(counts)]!r} has the fewest, {min(counts):,}"
    if common.empty:
        raise InputError(f"No voxel is present in every subject ({fewest}). Align the subjects first.")
    if len(common) < _LEAST_KEPT * np.median(counts):
        warn(
            f"Only the {len(common):,} voxels that every subject has become features. A typical subject has "
            f"{np.median(counts):,.0f}, and {fewest}."
        )
    if disputed.any():
        warn(
            f"The subjects' atlases put {disputed.sum():,} voxels in different regions. They count as in none."
        )
    return common.index.to_numpy("int32"), np.where(disputed, 0, common.to_numpy())


def _stacked(sources: list[Stream], present: np.ndarray, columns: Any, dtype: np.dtype) -> da.Array:
    """A block for each subject and run of features. The runs follow the first subject's blocks."""
    grid = []
    shared: dict[bytes, Any] = {}
    cuts = None
    for source, rows, own in zip(sources, present, columns, strict=True):
        if cuts is None:
            cuts = np.flatnonzero(np.diff(np.searchsorted(source.edges, own, "right"))) + 1
        parts, mask = np.split(own.astype("int32"), cuts), share(rows)
        for part in parts:
            if (key := part.tobytes()) not in shared:
                shared[key] = share(part)
            grid.append(delayed(pick)(picked(source, part), mask, shared[key]))
    blocks = np.array(grid, object).reshape(len(sources), -1)
    return lazy_array("samples", blocks, (tuple(present.sum(axis=1).tolist()), tuple(map(len, parts))), dtype)
