"""Moving a study's chunks to a device."""

from importlib import import_module
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from array_api_compat import is_array_api_obj

from dhyper.core.arrays import Place
from dhyper.core.tasks import active_client
from dhyper.errors import InputError
from dhyper.store.select import Labelled


def to_device(study: Labelled, device: Any) -> Labelled:
    """A study, or its `bold`, whose chunks move to a device as they are read. Select first, then move.

    `device` is "cpu", "gpu" (CuPy), or an array of any Array API library, whose device is meant. Aligners
    compute where the chunks are; their results are NumPy arrays. A GPU that is not there is an error.
    """
    if not isinstance(study, xr.Dataset | xr.DataArray):
        raise InputError(f"to_device takes a study or its bold, not {type(study).__name__}.")
    place = _place(device)
    bold = study["bold"] if isinstance(study, xr.Dataset) else study
    values = da.asarray(bold.data)
    moved = bold.copy(deep=False, data=values.map_blocks(place.put, meta=_meta(place, values)))
    return study.assign(bold=moved.variable) if isinstance(study, xr.Dataset) else moved


def _place(device: Any) -> Place:
    if is_array_api_obj(device):
        return Place.of(device)
    if device not in ("cpu", "gpu"):
        raise InputError(f"device must be 'cpu', 'gpu' or an array on the device, not {device!r}.")
    if device == "cpu":
        return Place("numpy")
    client = active_client()
    for problem in client.run(_gpu_problem).values() if client else [_gpu_problem()]:
        if problem:
            raise InputError(f"There is no usable GPU: {problem}. Install dhyper[gpu], or use the CPU.")
    return Place("cupy")


def _gpu_problem() -> str:
    try:
        import_module("cupy").zeros(1).sum()
    except Exception as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return ""


def _meta(place: Place, values: da.Array) -> Any:
    """Dask wants to know CuPy chunks, but cannot be told on a client that has no card."""
    empty = np.empty((0,) * values.ndim, values.dtype)
    return place.put(empty) if place.library == "cupy" and not _gpu_problem() else empty
