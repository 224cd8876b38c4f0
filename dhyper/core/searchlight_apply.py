"""Applying searchlights' maps, lazily, and writing one subject's out as a sparse matrix."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask import delayed
from scipy.sparse import csr_array

from dhyper.core.apply import Fitted, find_subjects
from dhyper.core.blocks import Block, fetch
from dhyper.core.searchlight import Tile, apply_tile
from dhyper.core.searchlights import Searchlights
from dhyper.core.tasks import lazy_array
from dhyper.core.tiles import Layout, Reader, Series, Tiling, blocks_by_tile, even_edges


class _Affine(NamedTuple):
    """What comes before and after the maps: ((x - centre) * inner) maps * outer + shift. Unfitted voxels are 0."""

    centre: np.ndarray
    inner: np.ndarray
    outer: np.ndarray
    shift: np.ndarray
    inverse: bool


def _affine(mean: np.ndarray, offset: np.ndarray, scale: np.ndarray, inverse: bool) -> _Affine:
    fitted = (scale > 0).astype(np.float32)
    if inverse:
        return _Affine(offset, fitted / np.where(scale > 0, scale, 1), fitted, mean, inverse)
    return _Affine(mean, fitted, scale, offset, inverse)


def fitted_subjects(parts: Sequence[xr.Dataset], subjects: Sequence[str]) -> list[Fitted]:
    """With `maps` as a stream of pages."""
    return find_subjects([part.transpose(..., "page", missing_dims="ignore") for part in parts], subjects)


def apply_maps(
    reader: Reader, lights: Searchlights, fitted: list[Fitted], into: Layout, n_voxels: int, *, inverse: bool
) -> da.Array:
    """The lazy (subject, time, voxel) array, with `n_voxels` columns as in `into`. Absent cells are NaN."""
    has_time = reader.subjects.has_time
    lights.check_memory(has_time.shape[1], "Transform fewer time points at once. ")
    edges = even_edges(has_time.shape[1], n_voxels)
    blocks = np.empty((len(fitted), 1, len(edges) - 1), object)
    tiling = Tiling(lights)
    for index, (own, places) in enumerate(zip(fitted, into.each(), strict=True)):
        affine = delayed(_affine)(*(own.whole(name) for name in ("mean", "offset", "scale")), inverse)
        series = reader.series(tiling, index, reader.layout.add(tiling, index))
        parts = []
        for number, inputs in enumerate(zip(tiling.tiles, series, strict=True)):
            pages = lights.pages(number)
            maps = own.stream("maps").covering(pages.start, pages.stop)
            parts.append(delayed(_apply)(*inputs, affine, maps, pages))
        columns = into.add(tiling, index)
        touched = blocks_by_tile(lights, places, edges) if has_time[index].any() else [[] for _ in parts]
        sums = tiling.add_up(parts, columns, touched, edges)
        for number, (total, ends) in enumerate(zip(sums, pairwise(edges), strict=True)):
            blocks[index, 0, number] = delayed(_finish)(total, affine, columns, has_time[index], *ends)
    chunks = ((1,) * len(fitted), (has_time.shape[1],), tuple(np.diff(edges).tolist()))
    return lazy_array("bold" if inverse else "shared", blocks, chunks, np.float32)


def _apply(tile: Tile, series: Series, affine: _Affine, maps: list[Block], pages: slice) -> np.ndarray:
    x = np.empty(series.values.shape, np.float32)
    np.subtract(series.values, affine.centre[tile.voxels, None], out=x)
    x *= (affine.inner[tile.voxels] * series.present)[:, None]
    own = [block.load().T[max(pages.start - block.start, 0) : pages.stop - block.start] for block in maps]
    return apply_tile(tile, series.place.put(x), np.concatenate(own).ravel(), inverse=affine.inverse)


def _finish(
    total: np.ndarray | None, affine: _Affine, columns: np.ndarray, rows: np.ndarray, start: int, stop: int
) -> np.ndarray:
    result = np.full((1, rows.size, stop - start), np.nan, np.float32)
    if total is not None:
        voxels = np.flatnonzero((columns >= start) & (columns < stop) & (affine.outer > 0))
        outer, shift = np.full((2, stop - start), np.nan, np.float32)
        outer[columns[voxels] - start] = affine.outer[voxels]
        shift[columns[voxels] - start] = affine.shift[voxels]
        result[0, rows] = total.T * outer + shift
    return result


def sparse_map(lights: Searchlights, own: Fitted, n_cells: int) -> csr_array:
    """The weighted, scaled sum of one subject's maps, indexed by `voxel_id`."""
    arrays = own.part.arrays
    scale = fetch(arrays["scale"].data[own.position])
    maps: Any = arrays["maps"].variable.transpose("subject", "page", "entry").data
    total = csr_array((n_cells, n_cells), dtype=np.float32)
    for number, tile in enumerate(lights.tiles):
        flat, entries = fetch(maps[own.position, lights.pages(number)]).ravel(), []
        for members, weights, where in tile.batches(1):
            voxels = tile.voxels[members]
            values = flat[where].reshape(*voxels.shape, -1) * (weights * scale[voxels])[:, None, :]
            light, row, column = np.nonzero(values * (scale[voxels] > 0)[:, :, None])
            ids = lights.voxel_id[voxels]
            entries.append((values[light, row, column], ids[light, row], ids[light, column]))
        values, rows, columns = map(np.concatenate, zip(*entries, strict=True))
        total += csr_array((values, (rows, columns)), shape=total.shape)
    return total
