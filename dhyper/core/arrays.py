"""Moving arrays between the host and whatever library and device the data are on."""

import sys
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
from array_api_compat import array_namespace as namespace
from array_api_compat import device, is_cupy_array

Array = Any


def to_host(x: Array) -> np.ndarray:
    if isinstance(x, np.ndarray | np.generic):
        return np.asarray(x)
    return x.get() if is_cupy_array(x) else np.from_dlpack(x)


def like(values: Any, other: Array, *, cast: bool = True) -> Array:
    """Host `values` on `other`'s device, and in its dtype unless `cast` is off."""
    xp = namespace(other)
    moved = xp.asarray(np.asarray(values), device=device(other))
    return xp.astype(moved, other.dtype, copy=False) if cast else moved


def double(x: Array) -> Array:
    xp = namespace(x)
    return xp.astype(x, xp.float64, copy=False)


def single(x: Array) -> Array:
    xp = namespace(x)
    return xp.astype(x, xp.float32, copy=False)


def eye_like(square: Array) -> Array:
    return namespace(square).eye(square.shape[0], dtype=square.dtype, device=device(square))


def take(x: Array, index: np.ndarray, axis: int) -> Array:
    """Rows or columns of `x` at host positions `index`."""
    return namespace(x).take(x, like(index, x, cast=False), axis=axis)


def floating(x: Array) -> Array:
    """`x` as native float32 or float64, whichever holds it without loss."""
    if isinstance(x, np.ndarray):
        wide = np.result_type(x.dtype, np.float32).itemsize > 4
        return np.asarray(x, np.float64 if wide else np.float32)
    return x if x.dtype == namespace(x).float32 else double(x)


class Place(NamedTuple):
    """An array library and one of its devices, in a form that can travel and be stored."""

    library: str
    device: str = ""

    @classmethod
    def of(cls, x: Array) -> "Place":
        library = namespace(x).__name__.removeprefix("array_api_compat.")
        # A CuPy process works on its current card, which dask-cuda picks for each worker.
        return cls(library, "" if library in ("numpy", "cupy") else str(device(x)))

    def put(self, x: Array) -> Array:
        xp = import_module("cupy") if self.library == "cupy" else sys.modules[self.library]
        if Place.of(x) == self:
            return x
        if not self.device:
            return xp.asarray(to_host(x))
        devices = {str(each): each for each in xp.__array_namespace_info__().devices()}
        return xp.asarray(to_host(x), device=devices[self.device])


def keep(x: Array, mask: np.ndarray, axis: int) -> Array:
    """The rows or columns of a matrix that a host mask marks, without a copy if they lie together."""
    index = np.flatnonzero(mask)
    if index.size and index[-1] - index[0] + 1 == index.size:
        together = slice(int(index[0]), int(index[-1]) + 1)
        return x[together, :] if axis == 0 else x[:, together]
    return take(x, index, axis)


def spread(x: Array, mask: np.ndarray, axis: int, fill: float = 0.0) -> Array:
    """The reverse of `keep`, with `fill` where the mask is False."""
    if mask.all():
        return x
    blank = like(np.full((1, x.shape[1]) if axis == 0 else (x.shape[0], 1), fill), x)
    index = np.where(mask, np.cumsum(mask) - 1, x.shape[axis])
    return take(namespace(x).concat([x, blank], axis=axis), index, axis)


def cast(x: Array, other: Array) -> Array:
    """`x` in `other`'s dtype."""
    return namespace(x).astype(x, other.dtype, copy=False)
