"""The store of a transformed study: `shared` (subject, time, component) and its coordinates."""

import json
from collections.abc import Mapping
from typing import Any

import xarray as xr

from dhyper.errors import StoreError
from dhyper.store.array import StoredArray, open_arrays
from dhyper.store.location import Location, StoreLike
from dhyper.store.new_store import NewStore
from dhyper.store.study import block_width, saveable

KIND = "shared"


def declare_shared(new_store: NewStore, shared: xr.DataArray) -> StoredArray:
    """Declare the values of a (subject, time, feature) array, for tasks to fill a chunk each."""
    chunks = (1, shared.shape[1], block_width(*shared.shape[1:]))
    return new_store.array(KIND, tuple(map(str, shared.dims)), shared.shape, "float32", chunks)


def finish_shared(
    new_store: NewStore, coordinates: Mapping[str, xr.Variable], made_by: Mapping[str, Any]
) -> None:
    """Write the coordinates and commit the store. `made_by` says how it was made, as JSON."""
    for name, variable in coordinates.items():
        new_store.put(name, tuple(map(str, variable.dims)), variable.values)
    new_store.commit({"coordinates": " ".join(coordinates), "made_by": json.dumps(made_by)})


def open_shared(store: StoreLike | Location) -> xr.DataArray:
    """Open what `dhyper align` or `dhyper transform` wrote, as the lazy array that `transform` returns.

    Unlike `xarray.open_zarr`, it refuses an unfinished store, and a lost chunk raises StoreError.
    """
    location = Location.of(store)
    location.check(KIND)
    arrays = open_arrays(location)
    if lacking := [name for name in (KIND, "subject", "fitted") if name not in arrays]:
        raise StoreError(f"{location} is not whole: it lacks {', '.join(lacking)}. Make it again.")
    shared = arrays.pop(KIND)
    coordinates = {
        name: saveable(array.dims, array[()].astype(object) if array.kind == "str" else array[()], array.kind)
        for name, array in arrays.items()
    }
    made_by = (location.attributes() or {}).get("made_by", "{}")
    values = {KIND: saveable(shared.dims, shared.lazy(), shared.kind)}
    return xr.Dataset(values, coordinates)[KIND].assign_attrs(made_by=made_by)
