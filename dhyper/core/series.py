"""Reading one subject's time series for some batches of regions, with each block read once."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dhyper.core.arrays import Array, keep, namespace, single, spread, take, to_host
from dhyper.core.subjects import BlockReader


@dataclass(frozen=True)
class Series:
    """One subject's voxels of a batch. All but `values` are host arrays over the batch's voxels."""

    # (series, time), float32 and centred. Absent rows are zero, and so is the last series.
    values: Array | None
    place: np.ndarray  # each voxel's series; the last for one that is absent or constant
    present: np.ndarray
    varies: np.ndarray
    mean: np.ndarray

    def of(self, voxels: np.ndarray) -> Array:
        """The (region, time, member) series of a (region, member) table of voxels. Its -1 gives zeros."""
        return take(self.values, np.append(self.place, self.values.shape[0] - 1)[voxels], 0).mT  # type: ignore[union-attr]


class _Piece(NamedTuple):
    """What one block holds of some wanted columns."""

    columns: np.ndarray
    series: Array  # (column that varies, present row)
    means: np.ndarray
    varies: np.ndarray


def read_series(reader: BlockReader, wanted: list[np.ndarray]) -> Iterator[Series]:
    """The series of each array of columns in turn; -1 is an absent column.

    What a block holds of later arrays is kept for them, so those should follow the order of the columns.
    """
    blocks = deque(reader.blocks)
    waiting: deque[tuple[np.ndarray, list[_Piece]]] = deque((columns, []) for columns in wanted)
    while waiting:
        while blocks and blocks[0].start <= waiting[0][0].max():
            _distribute(replace(reader, blocks=[blocks.popleft()]), waiting)
        yield _joined(*waiting.popleft(), reader.rows)


def _distribute(reader: BlockReader, waiting: deque[tuple[np.ndarray, list[_Piece]]]) -> None:
    every = np.concatenate([columns for columns, _ in waiting])
    for found, x, means in reader.only(every[every >= 0]).cells():
        for columns, pieces in waiting:
            inside = np.isin(found, columns)
            if inside.any():
                own, own_means = keep(x, inside, 1), keep(means, inside, 0)
                varies = to_host(namespace(x).any(own != own[:1, :], axis=0))
                series = take(single(own - own_means).T, np.flatnonzero(varies), 0)
                pieces.append(_Piece(found[inside], series, to_host(own_means), varies))


def _joined(columns: np.ndarray, pieces: list[_Piece], rows: np.ndarray) -> Series:
    if not pieces:
        nothing = np.zeros(columns.size, bool)
        return Series(None, np.zeros(columns.size, int), nothing, nothing, np.zeros(columns.size))
    found = np.concatenate([piece.columns for piece in pieces])
    means = np.concatenate([piece.means for piece in pieces])
    varies = np.concatenate([piece.varies for piece in pieces])
    first = pieces[0].series
    xp = namespace(first)
    blank = xp.zeros((1, first.shape[1]), dtype=first.dtype, device=first.device)
    values = spread(xp.concat([*(piece.series for piece in pieces), blank]), rows, 1)
    at = np.minimum(np.searchsorted(found, columns), found.size - 1)
    present = found[at] == columns
    place = np.where(present & varies[at], np.cumsum(varies)[at] - 1, varies.sum())
    return Series(values, place, present, present & varies[at], np.where(present, means[at], 0).astype(float))
