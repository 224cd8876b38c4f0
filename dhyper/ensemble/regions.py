"""A table of samples, its regions, and running a function on each region in tasks."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import pandas as pd
import xarray as xr
from array_api_compat import is_array_api_obj
from dask import delayed
from dask.delayed import Delayed
from xxhash import xxh32_intdigest

from dhyper.core.arrays import Array, namespace, to_host
from dhyper.core.memory import check_task_memory
from dhyper.core.samples import read_columns
from dhyper.core.tasks import share
from dhyper.errors import InputError, listing, warn

_BATCH_CELLS = 2**22
_BYTES_PER_CELL = 64  # a batch, and a region's centred and float64 copies, and its null's


class Samples(NamedTuple):
    values: Array  # (sample, feature), lazy or not
    coords: Mapping[Any, np.ndarray]

    @classmethod
    def of(cls, X: Any) -> "Samples":
        coords = {}
        if isinstance(X, xr.Dataset) or (isinstance(X, xr.DataArray) and {"subject", "time"} & set(X.dims)):
            raise InputError("X must be samples by features. Pass dhyper.to_samples(X).")
        if isinstance(X, xr.DataArray):
            X = X.transpose("sample", ...) if "sample" in X.dims else X
            coords, X = {name: each.values for name, each in X.coords.items()}, X.data
        values = X if is_array_api_obj(X) else np.asarray(X)
        real = not isinstance(values.dtype, np.dtype) or values.dtype.kind in "fiub"
        if values.ndim != 2 or 0 in values.shape or not real:
            raise InputError(
                f"X must be a dense (sample, feature) array of real numbers, not {values.shape} of {values.dtype}."
            )
        if isinstance(values, da.Array) and np.isnan(values.shape).any():
            raise InputError("The Dask array's shape is unknown. Call its compute_chunk_sizes first.")
        return cls(values, coords)

    def along(self, axis: int, name: str, values: Any) -> np.ndarray:
        """`values`, if there is one for each sample or feature."""
        values, n = np.asarray(values), self.values.shape[axis]
        if values.shape != (n,):
            what = ("samples", "features")[axis]
            raise InputError(f"{name} has shape {values.shape}. It needs a value for each of the {n} {what}.")
        return values

    def known(self, axis: int, name: str) -> np.ndarray | None:
        """A coordinate, also where a selection has left one value of it."""
        return np.broadcast_to(self.coords[name], self.values.shape[axis]) if name in self.coords else None


class Regions(NamedTuple):
    table: xr.Dataset  # over `region`
    of_feature: np.ndarray  # each feature's row in the table, or -1

    @classmethod
    def of(cls, samples: Samples, region: Any) -> "Regions":
        ids = samples.known(1, "region") if region is None else samples.along(1, "region", region)
        if ids is None:
            raise InputError("Give region=, each feature's region, or pass what dhyper.to_samples returns.")
        if pd.isna(ids).any():
            raise InputError("region has missing values. Mark a feature that is in no region with 0 or ''.")
        ids = np.array(ids.tolist())
        if ids.dtype.kind == "f" and (ids % 1 == 0).all():  # as an atlas image gives them
            ids = ids.astype(int)
        if ids.dtype.kind not in "iuU":
            raise InputError(f"region must hold whole numbers or names, not {listing(ids, 3)}.")
        inside = ids != ("" if ids.dtype.kind == "U" else 0)
        if not inside.any():
            raise InputError(
                "No feature is in a region. Ingest with an atlas and align piecewise, or give region=."
            )
        if region is not None and ids.dtype.kind != "U" and not inside.all():
            warn(f"Region 0 is outside the atlas, so its {(~inside).sum():,} features are left out.")
        found, first, counts = np.unique(ids[inside], return_index=True, return_counts=True)
        coords = {"region": found.astype(object) if ids.dtype.kind == "U" else found}
        table = xr.Dataset({"n_features": ("region", counts)}, coords)
        if region is None and (names := samples.known(1, "region_name")) is not None:
            table["region_name"] = "region", names[inside][first].astype(object)
        return cls(table, np.where(inside, np.searchsorted(found, ids), -1))

    @property
    def ids(self) -> list[Any]:
        return self.table["region"].values.tolist()

    def seeds(self, seed: int) -> list[int]:
        """A seed for each region, which does not depend on the other regions."""
        return [xxh32_intdigest(f"{seed} {region}".encode()) for region in self.ids]


def columns_by_region(index: np.ndarray, n_regions: int) -> list[np.ndarray]:
    order = np.argsort(index, kind="stable")
    return np.split(order, np.searchsorted(index[order], np.arange(n_regions)))[1:]


def labelled_weights(state: xr.Dataset, *scores: str) -> xr.DataArray:
    beside = [name for name in ("region_name", "n_features", *scores) if name in state]
    return state.set_coords(beside)["weight"]


class Work(NamedTuple):
    """One region's share of a job."""

    columns: np.ndarray
    argument: Any


def for_each_region(
    function: Callable[..., Any], values: Array, rows: np.ndarray, work: list[Work], common: Any
) -> list[Delayed]:
    """Tasks that each give a list of `function(x, argument, common)`, for some regions in their order."""
    groups, columns = share_out(work, int(rows.sum()))
    common, numbers = share(common), share(np.flatnonzero(rows))
    return [
        delayed(_regions)(function, x, share(group), common, numbers)
        for x, group in zip(read_columns(values, rows, columns), groups, strict=True)
    ]


def share_out(work: list[Work], n: int) -> tuple[list[list[Work]], list[np.ndarray]]:
    """Each task's regions, and their columns. Refuses a region whose n samples no task can hold."""
    groups = list(_batches(work, n))
    columns = [np.concatenate([each.columns for each in group]) for group in groups]
    job = f"A region of {n:,} samples by {max(len(each.columns) for each in work):,} features"
    check_task_memory(_BYTES_PER_CELL * n * max(map(len, columns)), job, "Use smaller regions. ")
    return groups, columns


def _batches(work: list[Work], n_samples: int) -> Iterator[list[Work]]:
    """Enough tasks to keep workers level, but none so short that scheduling it costs more."""
    most = min(max(len(work) // 64, 1000 // n_samples, 1), 32)
    batch: list[Work] = []
    for each in work:
        width = sum(len(other.columns) for other in (*batch, each))
        if batch and (len(batch) == most or width * n_samples > _BATCH_CELLS):
            yield batch
            batch = []
        batch.append(each)
    yield batch


def _regions(
    function: Callable[..., Any], x: Array, work: list[Work], common: Any, rows: np.ndarray
) -> list[Any]:
    xp, results, start = namespace(x), [], 0
    for columns, argument in work:
        own = xp.asarray(x[:, start : start + len(columns)], copy=True)
        start += len(columns)
        if not xp.all(finite := xp.isfinite(own)):
            row, column = map(int, np.argwhere(~to_host(finite))[0])
            raise InputError(
                f"X has {float(own[row, column])} at sample {rows[row]}, feature {columns[column]}. "
                "Repair the value, or leave the sample or the feature out."
            )
        results.append(function(own, argument, common))
    return results
