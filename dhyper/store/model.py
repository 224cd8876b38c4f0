"""A fitted model as labelled arrays, and its store.

A model is its `settings` (JSON), a `state` that all subjects share, and one or more parts. A part holds
arrays whose first dimension is `subject`: the first is made by `fit`, and each further one by `add_subjects`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import dask.array as da
import dask.local
import numpy as np
import xarray as xr
from distributed import futures_of

from dhyper.errors import StoreError
from dhyper.store.array import StoredArray, open_arrays
from dhyper.store.location import Location, StoreLike
from dhyper.store.new_store import NewStore
from dhyper.store.schema import PADDING, dtype_name
from dhyper.store.study import block_width

_SMALL_BYTES = 2**20


class Model(NamedTuple):
    settings: dict[str, Any]
    state: xr.Dataset
    parts: list[xr.Dataset]
    source: Location | None = None  # the store that its first part reads from
    live: Mapping[str, Any] | None = None  # the user's code, by subject, which is not stored


def _fill(name: Any, dtype: np.dtype) -> Any:
    """What stands where a subject has fewer voxels or rows than another."""
    return PADDING if name == "voxel_id" else "" if dtype.kind in "OUT" else np.zeros((), dtype)[()]


def joined(parts: Sequence[xr.Dataset], names: Sequence[str]) -> xr.Dataset:
    """Some arrays of all parts as one, padded to the largest."""
    variables = {}
    for name in ("subject", *names):
        pieces = [part[name].variable.to_base_variable() for part in parts]
        sizes = {dim: max(piece.sizes[dim] for piece in pieces) for dim in pieces[0].dims[1:]}
        padded = [_padded(name, piece, sizes) for piece in pieces]
        variables[name] = padded[0] if len(padded) == 1 else xr.Variable.concat(padded, "subject")
    return xr.Dataset(variables)


def _padded(name: Any, variable: xr.Variable, sizes: Mapping[Any, int]) -> xr.Variable:
    short = {
        dim: (0, size - variable.sizes[dim]) for dim, size in sizes.items() if size > variable.sizes[dim]
    }
    return variable.pad(short, constant_values=_fill(name, variable.dtype)) if short else variable


def write_model(new_store: NewStore, model: Model) -> Location:
    """Write what tasks have not written into the new store already, a chunk at a time, and commit it."""
    new_store.put("settings", (), np.array(json.dumps(model.settings), object))
    for name, variable in model.state.variables.items():
        new_store.put(str(name), tuple(map(str, variable.dims)), variable.values)
    for name in model.parts[0].variables:
        _write_by_subject(new_store, str(name), [part[name].variable for part in model.parts])
    return new_store.commit({"estimator": model.settings["estimator"]})


def _write_by_subject(new_store: NewStore, name: str, pieces: list[xr.Variable]) -> None:
    dims = tuple(map(str, pieces[0].dims))
    shape = (sum(len(piece) for piece in pieces), *np.max([piece.shape for piece in pieces], axis=0)[1:])
    sizes, kind = dict(zip(dims[1:], shape[1:], strict=True)), dtype_name(np.empty(0, pieces[0].dtype))
    if len(dims) == 1 or np.prod(shape) * pieces[0].dtype.itemsize <= _SMALL_BYTES:
        new_store.put(
            name, dims, np.concatenate([_read(_padded(name, piece, sizes).data) for piece in pieces]), kind
        )
        return
    width = block_width(int(np.prod(shape[2:])), shape[1]) if len(dims) > 2 else shape[1]
    array = new_store.array(name, dims, shape, kind, (1, width, *shape[2:]))
    rows = (_padded(name, piece[i : i + 1], sizes).data for piece in pieces for i in range(len(piece)))
    for index, row in enumerate(rows):
        for start in range(0, shape[1], width):
            array[index : index + 1, start : start + width] = _read(row[:, start : start + width])


def _read(values: Any) -> np.ndarray:
    if isinstance(values, da.Array):
        return values.compute(scheduler=None if futures_of(values) else dask.local.get_sync)
    return np.asarray(values)


def read_model(store: StoreLike | Location) -> Model:
    """Open a model. What lies along subjects' voxels stays in the store, for tasks to read."""
    location = Location.of(store)
    location.check("model")
    arrays = open_arrays(location)
    if "settings" not in arrays:
        raise StoreError(f"{location} is not a whole model: it lacks its settings. Save it with model.save.")
    settings = json.loads(str(arrays.pop("settings")[()]))
    state = {name: _variable(array) for name, array in arrays.items() if "subject" not in array.dims}
    part = {name: _variable(array) for name, array in arrays.items() if "subject" in array.dims}
    return Model(settings, xr.Dataset(state), [xr.Dataset(part)], location)


def _variable(array: StoredArray) -> xr.Variable:
    if array.dims[:1] == ("subject",) and (array.ndim > 2 or {"voxel", "feature", "byte"} & set(array.dims)):
        return xr.Variable(array.dims, array.lazy((1, *array.chunks[1:])))
    if array.dims == ("time", "template_voxel"):  # as large as a subject
        return xr.Variable(array.dims, array.lazy())
    values = array[()]
    return xr.Variable(array.dims, values.astype(object) if array.kind == "str" else values)
