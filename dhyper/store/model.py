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
_CHUNK_CELLS = 2**22
_REGION_DIMS = {"region", "searchlight", "member"}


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
    is_padded = bool(_REGION_DIMS & {*model.state.dims} & {*model.parts[0].dims})
    for name, variable in model.state.variables.items():
        if not new_store.has_array(str(name)):
            _write_shared(new_store, str(name), variable)
    for name in model.parts[0].variables:
        if not new_store.has_array(str(name)):
            _write_by_subject(new_store, str(name), [part[name].variable for part in model.parts], is_padded)
    return new_store.commit({"estimator": model.settings["estimator"]})


def _write_shared(new_store: NewStore, name: str, variable: xr.Variable) -> None:
    dims = tuple(map(str, variable.dims))
    if not _is_large(dims) or variable.nbytes <= _SMALL_BYTES:
        new_store.put(name, dims, variable.values)
        return
    width = _chunk_length(variable.shape)
    array = new_store.array(
        name, dims, variable.shape, variable.dtype.name, (width, *variable.shape[1:]), compress=True
    )
    for start in range(0, len(variable), width):
        array[start : start + width] = _read(variable.data[start : start + width])


def _chunk_length(shape: tuple[int, ...]) -> int:
    """Along the first axis."""
    cells = int(np.prod(shape[1:]))
    return min(block_width(cells, shape[0]), max(_CHUNK_CELLS // cells, 1)) if shape[1:] else shape[0]


def _is_large(dims: tuple[str, ...]) -> bool:
    """Whether an array of these dimensions stays in the store when a model is opened."""
    if dims[:1] == ("subject",):
        return len(dims) > 2 or bool({"voxel", "feature", "member", "byte"} & set(dims))
    return len(dims) > 1 and dims[0] in _REGION_DIMS


def _write_by_subject(new_store: NewStore, name: str, pieces: list[xr.Variable], compress: bool) -> None:
    dims = tuple(map(str, pieces[0].dims))
    shape = (sum(len(piece) for piece in pieces), *np.max([piece.shape for piece in pieces], axis=0)[1:])
    sizes, kind = dict(zip(dims[1:], shape[1:], strict=True)), dtype_name(np.empty(0, pieces[0].dtype))
    if len(dims) == 1 or np.prod(shape) * pieces[0].dtype.itemsize <= _SMALL_BYTES:
        new_store.put(
            name, dims, np.concatenate([_read(_padded(name, piece, sizes).data) for piece in pieces]), kind
        )
        return
    width = _chunk_length(shape[1:])
    array = new_store.array(name, dims, shape, kind, (1, width, *shape[2:]), compress=compress)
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
    if _is_large(array.dims):
        return xr.Variable(
            array.dims, array.lazy((1, *array.chunks[1:]) if array.dims[0] == "subject" else None)
        )
    values = array[()]
    return xr.Variable(array.dims, values.astype(object) if array.kind == "str" else values)
