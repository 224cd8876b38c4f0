"""Reading a study that `append_subjects` has widened.

Columns that only later subjects need are stored after all the earlier ones, so that the earlier subjects' files
stay as they are. The study is opened with its columns sorted by region, as one ingest would have stored them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from dhyper.store.array import StoredArray


@dataclass(frozen=True)
class SortedColumns(StoredArray):
    """An array whose last axis is read in another order than it is stored in."""

    stretches: tuple[tuple[int, int], ...]  # of stored columns, as start and stop, in the order of reading
    widths: tuple[tuple[int, int], ...]  # the numbers of subjects and of columns before each widening

    def __getitem__(self, key: Any) -> np.ndarray:
        key = ((key if isinstance(key, tuple) else (key,)) + (slice(None),) * self.ndim)[: self.ndim]
        columns = columns_of(self.stretches)[key[-1]]
        if self.name != "bold":
            return super().__getitem__(key[:-1])[..., columns]
        subjects, rows = (np.arange(n)[part] for n, part in zip(self.shape[:2], key, strict=False))
        values = np.full((subjects.size, rows.size, columns.size), np.nan, self.dtype)
        for into, subject in zip(values, subjects.ravel().tolist(), strict=True):
            self._fill(into, subject, rows.ravel(), columns.ravel())
        return values.reshape(subjects.shape + rows.shape + columns.shape)

    def _fill(self, into: np.ndarray, subject: int, rows: np.ndarray, columns: np.ndarray) -> None:
        """Read whole chunks, one at a time. A subject has none for the columns that came after it."""
        _, n_times, n_voxels = self.shape
        own = min([n_voxels, *(width for n_subjects, width in self.widths if subject < n_subjects)])
        size = self.chunks[2]
        for start in (np.unique(columns[columns < own] // size) * size).tolist():
            corner = slice(subject, subject + 1), slice(0, n_times), slice(start, min(start + size, n_voxels))
            here = np.flatnonzero((columns >= start) & (columns < min(start + size, own)))
            into[:, here] = super().__getitem__(corner)[0].take(columns[here] - start, axis=1)[rows]


def sorted_columns(arrays: Mapping[str, StoredArray], record: Mapping[str, Any]) -> dict[str, StoredArray]:
    """The arrays of a widened study as they are read."""
    stretches, widths = (tuple(map(tuple, record[name])) for name in ("stretches", "widths"))
    return {
        name: SortedColumns(**vars(array), stretches=stretches, widths=widths)
        if "voxel" in array.dims
        else array
        for name, array in arrays.items()
    }


def stretches_of(order: np.ndarray) -> Sequence[tuple[int, int]]:
    """Column numbers as runs of consecutive ones."""
    parts = np.split(order, np.flatnonzero(np.diff(order) != 1) + 1)
    return [(int(part[0]), int(part[-1]) + 1) for part in parts]


def columns_of(stretches: Sequence[tuple[int, int]]) -> np.ndarray:
    return np.concatenate([np.arange(*each) for each in stretches])
