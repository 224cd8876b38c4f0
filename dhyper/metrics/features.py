"""Which column of each subject is which feature, in spans that a task can hold."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask import delayed

from dhyper.core.arrays import Array, floating, like, namespace, take
from dhyper.core.blocks import Block, Stream, fetch, fetch_rows, streams
from dhyper.errors import InputError
from dhyper.store.geometry import describe, same_grid
from dhyper.store.schema import PADDING


class GridError(InputError):
    """Subjects whose voxels do not correspond."""


class Span(NamedTuple):
    ids: np.ndarray  # sorted
    blocks: np.ndarray  # (subject, 2): the first block that holds any of them, and the end


class Features:
    """Voxels are the same feature when their `voxel_id` is; anything else, when its position is."""

    def __init__(self, sources: list[Stream], width: int, labelled: xr.DataArray | None) -> None:
        self._sources = sources
        self._ids = _voxel_ids(labelled) if labelled is not None else None
        self._id_streams = streams(self._ids) if self._ids is not None else None
        if labelled is not None and self._ids is not None:
            _check_grid(labelled)
        self.spans = self._find_blocks(self._cut(width))

    def of_subjects(self) -> Iterator[np.ndarray]:
        """The id of each subject's columns; PADDING for an absent voxel."""
        if self._ids is not None:
            return fetch_rows(self._ids)
        return (np.arange(source.n_voxels) for source in self._sources)

    def gather(self, subject: int, span: Span, wanted: Any) -> Any:
        """A task argument that arrives as Columns. `wanted` refers to `span.ids`."""
        first, end = map(int, span.blocks[subject])
        blocks = self._sources[subject].blocks(range(first, end))
        ids = self._id_streams[subject].whole() if self._id_streams else None
        return delayed(_gather)(blocks, ids, wanted)

    def _cut(self, width: int) -> list[np.ndarray]:
        """Group the ids by where most subjects store them, so that a span touches few blocks."""
        source = self._sources[0]
        ids, place = np.arange(source.n_voxels), np.arange(source.n_voxels)
        if self._ids is not None:
            ids, place = self._mean_places()
        if len(ids) <= width:
            return [ids]
        edges = [source.columns(span).start for span in source.spans(width)]
        order = np.argsort(place, kind="stable")
        groups = np.split(ids[order], np.searchsorted(place[order], edges[1:]))
        return [
            np.sort(part)
            for group in groups
            if len(group)
            for part in np.array_split(group, -(-len(group) // width))
        ]

    def _mean_places(self) -> tuple[np.ndarray, np.ndarray]:
        """The ids that two or more subjects have, and their mean column."""
        count, place = np.zeros(0, int), np.zeros(0)
        for ids in self.of_subjects():
            columns = np.flatnonzero(ids != PADDING)
            more = (0, max(int(ids.max()) + 1 - len(count), 0))
            count, place = np.pad(count, more), np.pad(place, more)
            count[ids[columns]] += 1
            place[ids[columns]] += columns
        ids = np.flatnonzero(count > 1)
        if not len(ids):
            raise GridError("No voxel is present in two subjects, so they can be compared only once aligned.")
        return ids, place[ids] / count[ids]

    def _find_blocks(self, groups: list[np.ndarray]) -> list[Span]:
        wanted = np.concatenate(groups)
        group_of = np.repeat(np.arange(len(groups)), [len(group) for group in groups])
        blocks = np.empty((len(groups), len(self._sources), 2), int)
        for subject, (source, ids) in enumerate(zip(self._sources, self.of_subjects(), strict=True)):
            columns = positions(ids, wanted)
            found = columns >= 0
            block = np.searchsorted(source.edges, columns[found], "right") - 1
            first, last = np.full(len(groups), len(source.edges) - 2), np.zeros(len(groups), int)
            np.minimum.at(first, group_of[found], block)
            np.maximum.at(last, group_of[found], block)
            blocks[:, subject] = np.stack([np.minimum(first, last), last + 1], axis=1)
        return [Span(*span) for span in zip(groups, blocks, strict=True)]


def positions(ids: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """Where each of `wanted` stands in `ids`, or -1."""
    order = np.argsort(ids, kind="stable")
    found = order[np.minimum(np.searchsorted(ids, wanted, sorter=order), len(ids) - 1)]
    return np.where(ids[found] == wanted, found, -1)


class Columns(NamedTuple):
    values: Array  # (time, feature), NaN where the subject lacks the feature
    source: np.ndarray  # the subject's own column for each feature, or -1


def _gather(blocks: list[Block], ids: np.ndarray | None, wanted: np.ndarray) -> Columns:
    source = wanted if ids is None else positions(ids, wanted)
    parts: list[Array] = []
    order = []
    for block in blocks:
        inside = np.flatnonzero((source >= block.start) & (source < block.stop))
        if len(inside) or (block is blocks[-1] and not parts):
            x, columns = floating(block.load()), source[inside] - block.start
            parts.append(x if np.array_equal(columns, np.arange(x.shape[1])) else take(x, columns, 1))
            order.append(inside)
    if len(lacking := np.flatnonzero(source < 0)):
        parts.append(like(np.full((parts[0].shape[0], len(lacking)), np.nan, np.float32), parts[0]))
        order.append(lacking)
    x = parts[0] if len(parts) == 1 else namespace(parts[0]).concat(parts, axis=1)
    places = np.concatenate(order)
    return Columns(x if (np.diff(places) > 0).all() else take(x, np.argsort(places), 1), source)


def _voxel_ids(data: xr.DataArray) -> Array | None:
    """(subject, voxel) ids with absent voxels as PADDING, or None where the features are not voxels."""
    dim = data.dims[-1]
    known = {
        name: data[name].variable
        for name in ("voxel_id", "has_voxel")
        if name in data.coords and dim in data[name].dims
    }
    if not known:
        return None
    ids = known.get("voxel_id", xr.Variable(dim, np.arange(data.shape[-1])))
    ids = ids.where(known["has_voxel"] == 1, PADDING) if "has_voxel" in known else ids
    sizes = {"subject": data.shape[0], dim: data.shape[-1]}
    return ids.fillna(PADDING).astype(np.int64).set_dims(sizes).transpose(*sizes).data


def _check_grid(data: xr.DataArray) -> None:
    name = next((name for name in ("geometry", "space_id") if name in data.coords), None)
    if name is None or not data[name].ndim:
        return
    grids, subjects = fetch(data[name].data).tolist(), data["subject"].values
    for subject, grid in zip(subjects, grids, strict=True):
        if grid != grids[0] and not (name == "geometry" and same_grid(grid, grids[0])):
            first, other = (describe(each) if name == "geometry" else each for each in (grids[0], grid))
            raise GridError(
                f"Subject {str(subjects[0])!r} has {first} and subject {str(subject)!r} has {other}, so "
                "their voxels do not correspond. Score them once aligned, or ingest on one grid."
            )
