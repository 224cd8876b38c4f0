"""Results that lie along a study's voxels: cutting them into tasks, and writing them as a study."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask import delayed
from dask.delayed import Delayed

from dhyper.core.arrays import take, to_host
from dhyper.core.blocks import Block, Stream, gather
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.tasks import lazy_array, share
from dhyper.store.array import StoredArray
from dhyper.store.study import block_width


def even_pieces(n_voxels: int, width: int) -> list[slice]:
    return [slice(start, min(start + width, n_voxels)) for start in range(0, n_voxels, width)]


def pieces_of(sources: Sequence[Stream], n_rows: int) -> list[slice]:
    """Even stretches of whole blocks, for tasks that each make `n_rows` rows of one."""
    widest = max(sources, key=lambda source: source.n_voxels)
    stretches = [widest.columns(span) for span in widest.spans(block_width(n_rows, 2**30))]
    return even_pieces(widest.n_voxels, max(each.stop - each.start for each in stretches))


def lazy_rows(
    name: str,
    shape: tuple[int, int],
    pieces: list[slice],
    add: Callable[[int, slice], Delayed],
) -> da.Array:
    """A lazy (subject, row, voxel) array. `add(subject, piece)` refers to a float32 (1, row, voxel) block."""
    blocks = np.empty((shape[0], 1, len(pieces)), object)
    for index in range(shape[0]):
        for number, piece in enumerate(pieces):
            blocks[index, 0, number] = add(index, piece)
    widths = tuple(piece.stop - piece.start for piece in pieces)
    return lazy_array(name, blocks, ((1,) * shape[0], (shape[1],), widths), np.float32)


def chosen_rows(subjects: Subjects, rows: np.ndarray) -> da.Array:
    """Lazily, means of present rows. `rows` is (subject, mean, member), and -1 for no row; none give NaN."""
    own = [share(each) for each in rows]

    def add(index: int, piece: slice) -> Delayed:
        return delayed(_choose_rows)(subjects.reader(index, piece), piece, own[index])

    return lazy_rows("rows", rows.shape[:2], pieces_of(subjects.data, rows.shape[1]), add)


def _choose_rows(reader: BlockReader, piece: slice, rows: np.ndarray) -> np.ndarray:
    found = np.full((len(rows), piece.stop - piece.start), np.nan, np.float32)
    places, counts = np.cumsum(reader.rows)[rows] - 1, (rows >= 0).sum(axis=1, keepdims=True)
    for columns, x, _ in reader.cells() if counts.any() else ():
        total = np.zeros((len(rows), len(columns)))
        for place, used in zip(places.T, rows.T >= 0, strict=True):
            total[used] += to_host(take(x, place[used], 0))
        found[:, columns - piece.start] = total / np.where(counts, counts, np.nan)
    return found[None]


def read_piece(blocks: list[Block], piece: slice) -> np.ndarray:
    return gather(blocks, np.arange(piece.start, piece.stop))


def add_shard_writes(bold: StoredArray, index: int, source: Stream) -> list[Delayed]:
    """Add the tasks that copy one subject's values into a study's store."""
    assert bold.shards
    return [
        delayed(_write_shard)(bold, index, shard, source.covering(shard.start, shard.stop))
        for shard in even_pieces(bold.shape[2], bold.shards[2])
    ]


def _write_shard(bold: StoredArray, index: int, shard: slice, blocks: list[Block]) -> None:
    def chunks() -> Iterator[np.ndarray]:
        held: Any = np.empty((bold.shape[1], 0), np.float32)
        for block in blocks:  # each is computed once, however the chunks cut it
            inside = slice(max(block.start, shard.start), min(block.stop, shard.stop))
            held = np.concatenate([held, read_piece([block], inside)], axis=1)
            while held.shape[1] >= bold.chunks[2] or (held.size and inside.stop == shard.stop):
                yield held[None, :, : bold.chunks[2]]
                held = held[:, bold.chunks[2] :]

    bold.write_shard((index, 0, shard.start), chunks())
