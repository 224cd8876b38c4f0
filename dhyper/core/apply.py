"""Applying fitted maps, lazily: from voxels to the shared space, and back."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask import delayed
from dask.delayed import Delayed

from dhyper.core.arrays import spread
from dhyper.core.blocks import Block, Stream, gather, join, streams
from dhyper.core.products import project
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.tasks import compute, lazy_array, tree
from dhyper.errors import InputError, listing
from dhyper.store import geometry
from dhyper.store.study import block_width


class _Part(NamedTuple):
    arrays: xr.Dataset
    streams: dict[str, list[Stream]]  # made when first needed


class Fitted(NamedTuple):
    """One subject of a model."""

    part: _Part
    position: int

    def stream(self, name: str) -> Stream:
        if name not in self.part.streams:
            variable = self.part.arrays[name].variable.transpose(..., "voxel", missing_dims="ignore")
            self.part.streams[name] = streams(variable.data)
        return self.part.streams[name][self.position]

    def whole(self, name: str) -> Any:
        """A task argument that arrives as the subject's entry in one of the model's arrays."""
        return self.stream(name).whole() if self.part.arrays[name].ndim > 1 else self.value(name)

    def value(self, name: str) -> Any:
        return self.part.arrays[name].variable.values[self.position]


def find_subjects(parts: Sequence[xr.Dataset], subjects: Sequence[str]) -> list[Fitted]:
    known: dict[str, Fitted] = {}
    for part in (_Part(arrays, {}) for arrays in parts):
        known |= {str(subject): Fitted(part, i) for i, subject in enumerate(part.arrays["subject"].values)}
    if unknown := [subject for subject in subjects if subject not in known]:
        raise InputError(
            f"The model has no subject {listing(unknown)}. It knows {listing(known)}. "
            "Ids are compared as text; calibrate new people with add_subjects."
        )
    return [known[subject] for subject in subjects]


class Head(NamedTuple):
    """What a model does after the products: `function(products, *its named arrays)`.

    After those with its `rows`, the new rows' squared norms are the second argument.
    """

    function: Callable[..., np.ndarray]
    names: tuple[str, ...]
    after: str = "rows"  # or "maps"


def check_voxels(
    subjects: Subjects, fitted: list[Fitted], min_coverage: float, pieces: list[list[slice]] | None = None
) -> tuple[np.ndarray, list[Any]]:
    """Each subject's coverage, if that is enough; and the stretch of the model that each of its `pieces` needs."""
    _check_grids(subjects, fitted)
    pieces = pieces or [[] for _ in fitted]
    results = [delayed(_cover)(_matching(subjects, i, own), pieces[i]) for i, own in enumerate(fitted)]
    found = compute(results, "Matching voxels")
    coverage = np.array([share for share, _ in found])
    if low := [i for i, share in enumerate(coverage) if share < min_coverage or share == 0]:
        raise InputError(
            f"Subject {listing(subjects.ids[i] for i in low)} has too few of the voxels that were fitted: "
            f"{listing(np.floor(1000 * coverage[low]) / 1000)}, and min_coverage is {min_coverage}. "
            "Ingest the data with like=model, or lower min_coverage."
        )
    return coverage, [reaches for _, reaches in found]


def add_positions(subjects: Subjects, index: int, own: Fitted) -> Delayed:
    """Where in the model each of the subject's columns is, or -1."""
    return delayed(_positions)(_matching(subjects, index, own))


def to_shared(
    subjects: Subjects, fitted: list[Fitted], min_coverage: float, head: Head | None = None
) -> tuple[da.Array, np.ndarray]:
    """The lazy (subject, time, component) array, and each subject's coverage, which is checked now."""
    name, k = head.after if head else "maps", fitted[0].part.arrays.sizes["component"]
    width = block_width(fitted[0].part.arrays[name].shape[2], 2**30)
    pieces = [[source.columns(span) for span in source.spans(width)] for source in subjects.data]
    coverage, reaches = check_voxels(subjects, fitted, min_coverage, pieces)

    blocks = np.empty((len(fitted), 1, 1), object)
    for index, own in enumerate(fitted):
        total: Any = np.empty((0, k))
        if subjects.has_time[index].any():
            matched = add_positions(subjects, index, own)
            sums = [
                delayed(_project)(
                    subjects.reader(index, piece, delayed(_is_matched)(matched)),
                    matched,
                    own.stream(name).covering(*reach),
                    own.stream("mean").covering(*reach),
                    name == "rows",
                )
                for piece, reach in zip(pieces[index], reaches[index], strict=True)
                if reach
            ]
            total = tree(sum, sums)
            if head:
                arrays = [own.whole(each) for each in head.names]
                total = delayed(_apply_head)(head.function, total, arrays, name == "rows")
        blocks[index] = delayed(_finish)(total, own.value("offset"), subjects.has_time[index])
    chunks = ((1,) * len(fitted), (subjects.has_time.shape[1],), (k,))
    return lazy_array("shared", blocks, chunks, np.float32), coverage


def _apply_head(function: Callable[..., Any], total: np.ndarray, arrays: list[Any], norms: bool) -> Any:
    return function(total[:, :-1], total[:, -1], *arrays) if norms else function(total, *arrays)


def _check_grids(subjects: Subjects, fitted: list[Fitted]) -> None:
    for subject, grid, own in zip(subjects.ids, subjects.coords["geometry"].values, fitted, strict=True):
        if not geometry.same_grid(grid, own.value("geometry")):
            transposed = own.value("geometry") == geometry.columns(subjects.has_time.shape[1])
            raise InputError(
                f"Subject {subject!r} was fitted on {geometry.describe(own.value('geometry'))}, and these data "
                f"are on {geometry.describe(grid)}. "
                + ("Transpose (voxel, time) arrays." if transposed else "Use data from the same grid.")
            )


def _matching(subjects: Subjects, index: int, own: Fitted) -> Delayed:
    vectors = [
        subjects.voxel_id[index],
        subjects.has_voxel[index],
        own.stream("voxel_id"),
        own.stream("has_voxel"),
    ]
    return delayed(_match)(subjects.ids[index], *(vector.whole() for vector in vectors))


def _match(
    subject: str, ids: np.ndarray, present: np.ndarray, fitted_ids: np.ndarray, fitted: np.ndarray
) -> tuple[np.ndarray, float]:
    """Where in the model each column's voxel is, or -1; and the share of the model's voxels that are here."""
    positions = np.full(ids.size, -1, np.int32)
    if np.array_equal(ids, fitted_ids):
        here = there = np.flatnonzero(present & fitted)
    else:
        own, theirs = ids[present], fitted_ids[fitted]
        if np.unique(own).size < own.size or np.unique(theirs).size < theirs.size:
            raise InputError(
                f"A voxel of subject {subject!r} stands twice, so voxels cannot be matched by id."
            )
        _, here, there = np.intersect1d(own, theirs, assume_unique=True, return_indices=True)
        here, there = np.flatnonzero(present)[here], np.flatnonzero(fitted)[there]
    positions[here] = there
    return positions, here.size / fitted.sum()


def _cover(
    match: tuple[np.ndarray, float], pieces: list[slice]
) -> tuple[float, list[tuple[int, int] | None]]:
    """The coverage, and the stretch of the model's voxels that each piece of the data needs."""
    positions, coverage = match
    needed = [positions[piece][positions[piece] >= 0] for piece in pieces]
    return coverage, [(int(each.min()), int(each.max()) + 1) if each.size else None for each in needed]


def _positions(match: tuple[np.ndarray, float]) -> np.ndarray:
    return match[0]


def _is_matched(positions: np.ndarray) -> np.ndarray:
    return positions >= 0


def _project(
    reader: BlockReader, positions: np.ndarray, maps: list[Block], means: list[Block], norms: bool
) -> np.ndarray:
    wanted = positions[reader.start : reader.stop]
    own_maps, own_means = gather(maps, wanted[wanted >= 0]).T, gather(means, wanted[wanted >= 0])
    total, done = np.zeros(()), 0
    for columns, x, _ in reader.cells():
        here = slice(done, done + columns.size)
        total = total + project(x, own_means[here], own_maps[here], norms=norms)
        done += columns.size
    return total


def _finish(total: np.ndarray, offset: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return spread((total + offset).astype(np.float32), rows, 0, np.nan)[None]


def to_voxels(shared: Any, fitted: list[Fitted], n_voxels: int) -> da.Array:
    """The lazy (subject, time, voxel) array of what `shared` predicts. Absent voxels are NaN."""
    n_times = shared.shape[1]
    width = block_width(n_times, n_voxels)
    edges = [(start, min(start + width, n_voxels)) for start in range(0, n_voxels, width)]
    blocks = np.empty((len(fitted), 1, len(edges)), object)
    for index, (own, source) in enumerate(zip(fitted, streams(shared), strict=True)):
        values = delayed(join)(source.blocks())
        offset = own.value("inverse_offset" if "inverse_offset" in own.part.arrays else "offset")
        for number, reach in enumerate(edges):
            parts = [own.stream(name).covering(*reach) for name in ("patterns", "mean", "has_voxel")]
            blocks[index, 0, number] = delayed(_predict)(values, offset, *parts, *reach)
    chunks = ((1,) * len(fitted), (n_times,), tuple(stop - start for start, stop in edges))
    return lazy_array("bold", blocks, chunks, np.float32)


def _predict(
    shared: np.ndarray,
    offset: np.ndarray,
    patterns: list[Block],
    means: list[Block],
    has_voxel: list[Block],
    start: int,
    stop: int,
) -> np.ndarray:
    result = np.full((1, len(shared), stop - start), np.nan, np.float32)
    if has_voxel and start < has_voxel[-1].stop:
        columns = np.arange(start, min(stop, has_voxel[-1].stop))
        mean = np.where(gather(has_voxel, columns), gather(means, columns), np.nan).astype(np.float32)
        result[0, :, : columns.size] = (shared - offset).astype(np.float32) @ gather(patterns, columns) + mean
    return result
