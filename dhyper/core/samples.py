"""Reading chosen columns of a (sample, feature) array inside the task that needs them."""

from collections.abc import Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask import delayed
from dask.delayed import Delayed

from dhyper.core.arrays import Array, floating, keep, namespace, take
from dhyper.core.blocks import Block, Stream, stream
from dhyper.core.tasks import share

_KEPT_BYTES = 256 * 2**20


def picked(source: Stream, columns: np.ndarray) -> list[Delayed]:
    """The blocks that hold any of `columns`, as a task argument."""
    return [source.blocks(range(i, i + 1))[0] for i in _touched(source.edges, columns)]


def _touched(edges: Sequence[int], columns: np.ndarray) -> list[int]:
    return (np.unique(np.searchsorted(edges, columns, "right")) - 1).tolist()


def pick(blocks: list[Block], rows: np.ndarray, columns: np.ndarray) -> Array:
    """The rows that a mask marks, of some columns in any order, on the blocks' device."""
    places = [np.flatnonzero((columns >= block.start) & (columns < block.stop)) for block in blocks]
    parts = [
        floating(keep(take(block.load(), columns[inside] - block.start, 1), rows, 0))
        for block, inside in zip(blocks, places, strict=True)
    ]
    x = parts[0] if len(parts) == 1 else namespace(parts[0]).concat(parts, axis=1)
    order = np.concatenate(places)
    return x if (np.diff(order) > 0).all() else take(x, np.argsort(order), 1)


def block_reads(values: da.Array, groups: list[np.ndarray]) -> np.ndarray:
    """For each block of columns, how many of the groups need it."""
    edges = np.cumsum([0, *values.chunks[1]]).tolist()
    return np.bincount([n for columns in groups for n in _touched(edges, columns)], minlength=len(edges) - 1)


def is_kept(values: da.Array, groups: list[np.ndarray]) -> bool:
    """Whether to compute a table once. Each reader makes a block anew, and a lazy transform's block is dear."""
    return block_reads(values, groups).sum() > 2 * values.numblocks[1] and values.nbytes <= _KEPT_BYTES


def read_columns(values: Array, rows: np.ndarray, groups: list[np.ndarray]) -> list[Delayed]:
    """For each group of columns, a task argument that arrives as its (sample, feature) array."""
    bands = [values]
    if isinstance(values, da.Array):
        if is_kept(values, groups):
            values = values.persist()
        bands = [values.blocks[index] for index in range(values.numblocks[0])]
    masks = np.split(rows, np.cumsum([band.shape[0] for band in bands])[:-1])
    used = [(stream(band), share(mask)) for band, mask in zip(bands, masks, strict=True) if mask.any()]
    return [
        delayed(_stack)([[picked(source, columns), mask] for source, mask in used], share(columns))
        for columns in groups
    ]


def _stack(bands: list[list[Any]], columns: np.ndarray) -> Array:
    parts = [pick(blocks, rows, columns) for blocks, rows in bands]
    return parts[0] if len(parts) == 1 else namespace(parts[0]).concat(parts, axis=0)
