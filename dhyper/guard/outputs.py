"""Knowing a transform's fitted rows after their marks are lost, as with `.values`.

The process that computes such rows notes their fingerprints. It keeps the latest, up to a fixed size.
"""

from collections import OrderedDict
from threading import Lock

import dask.array as da
import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

from dhyper.core.arrays import Array, floating, take, to_host
from dhyper.core.quality import digest
from dhyper.core.tasks import active_client
from dhyper.guard.fingerprints import FINE, NONE, WINDOW, fingerprints

_FEATURES = 32  # of a block, the first ones that have values
_MOST_BYTES = 32 * 2**20
_MARKS = ("fitted", "near_fitted")

# Each note is fingerprints, and for each a (mark,) row of bits that say which rows of its window have the mark.
Note = tuple[np.ndarray, np.ndarray]

_notes: OrderedDict[int, Note] = OrderedDict()
_lock = Lock()


def noting_marks(array: xr.DataArray) -> xr.DataArray:
    """The same (subject, time, feature) array, whose marked rows are noted whenever they are computed."""
    if not isinstance(array.data, da.Array) or not all(name in array.coords for name in _MARKS):
        return array
    marks = np.stack([array[name].transpose(*array.dims[:2]).values for name in _MARKS], axis=-1)
    if not marks.any():
        return array
    marks = da.from_array(marks, (*array.data.chunks[:2], -1))
    noted = da.map_blocks(_note, array.data, marks, chunks=array.data.chunks, meta=array.data._meta)
    return array.copy(deep=False, data=noted)


def first_features(x: Array) -> np.ndarray:
    """The first few columns of a (time, feature) array that vary, on the host. At least one; perhaps all NaN."""
    first = to_host(floating(take(x, np.arange(min(x.shape[1], 8 * _FEATURES)), 1)))
    varied = np.fmax.reduce(first, axis=0) > np.fmin.reduce(first, axis=0)
    return first[:, varied][:, :_FEATURES] if varied.any() else first[:, :1]


def _fingerprints(features: np.ndarray) -> np.ndarray:
    """(time, feature + 1): those of each feature over time, and last that of each row over its first features."""
    return np.column_stack([fingerprints(features, FINE), fingerprints(features[:, :WINDOW].T, FINE)[0]])


def _note(block: Array, marks: np.ndarray) -> Array:
    """Note a (subject, time, feature) block. `marks` is (subject, time, mark)."""
    for index in np.flatnonzero(marks.any(axis=(1, 2))):
        x, bits = block[int(index), ...], _window_bits(marks[index])
        first = _fingerprints(first_features(x))
        of_row = bits & (1 << (WINDOW - 1))  # a row's own fingerprint says nothing of the rows after it
        parts = [(first[:, :-1], bits), (first[:, -1:], of_row)]
        # Of all other features, one window is enough to refuse a selection of them.
        start = int(bits[:, 0].argmax())
        window = to_host(floating(x[start : min(start + WINDOW, x.shape[0]), :]))
        parts.append((fingerprints(window, FINE)[:1], bits[start : start + 1]))
        hashes = np.concatenate([own.ravel() for own, _ in parts])
        bits = np.concatenate([np.repeat(rows, own.shape[1], axis=0) for own, rows in parts])
        kept = (hashes != NONE) & bits.any(axis=1)
        _keep(digest(hashes), (hashes[kept], bits[kept]))
    return block


def _window_bits(marks: np.ndarray) -> np.ndarray:
    """(time, mark) bytes, whose bits from the highest down are the marks of the window that starts at each row."""
    padded = np.pad(marks, ((0, WINDOW - 1), (0, 0)))
    return np.packbits(sliding_window_view(padded, WINDOW, axis=0), axis=-1)[..., 0]


def _keep(key: int, note: Note) -> None:
    with _lock:
        _notes[key] = note
        _notes.move_to_end(key)
        while len(_notes) > 1 and sum(each.nbytes for own in _notes.values() for each in own) > _MOST_BYTES:
            _notes.popitem(last=False)


def recall_marks(subjects: list[np.ndarray]) -> np.ndarray:
    """The (mark, subject, time) masks `fitted` and `near_fitted`, from each subject's `first_features`."""
    subjects = list(map(_fingerprints, subjects))
    wanted = np.unique(np.concatenate([each.ravel() for each in subjects]))
    found = [_look_up(wanted)]
    if client := active_client():
        found += client.run(_look_up, wanted, on_error="ignore").values()
    hashes, bits = (np.concatenate(each) for each in zip(*found, strict=True))
    marks = np.zeros((len(_MARKS), len(subjects), len(subjects[0]) + WINDOW), bool)
    order = np.argsort(hashes)
    for index, own in enumerate(subjects if hashes.size else []):
        rows, columns = np.nonzero(np.isin(own, hashes))
        own_bits = bits[order[np.searchsorted(hashes, own[rows, columns], sorter=order)]]
        match, mark, lag = np.nonzero(np.unpackbits(own_bits[:, :, None], axis=-1))
        marks[mark, index, rows[match] + lag] = True
    return marks[:, :, :-WINDOW]


def _look_up(wanted: np.ndarray) -> Note:
    """The part of this process's notes that has any of these sorted fingerprints."""
    with _lock:
        notes = [(np.empty(0, np.int64), np.empty((0, len(_MARKS)), np.uint8)), *_notes.values()]
    hashes, bits = (np.concatenate(each) for each in zip(*notes, strict=True))
    known = wanted[np.minimum(np.searchsorted(wanted, hashes), wanted.size - 1)] == hashes
    return hashes[known], bits[known]
