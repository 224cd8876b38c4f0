"""Putting a model's arrays together from the results of tasks, in memory or in a store.

The arrays' sizes are known only once every region has chosen its components, so this comes last. An array lies
along the regions, or along the slots: the study's columns or, for searchlights, their members.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np
import xarray as xr
from dask import delayed
from dask.delayed import Delayed

from dhyper.core.method import Method
from dhyper.core.regions import Regions
from dhyper.core.results import Result, Shape
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.tasks import active_client, compute, in_own_threads, share
from dhyper.core.wide_regions import second_pass
from dhyper.store.array import StoredArray
from dhyper.store.model_schema import blank
from dhyper.store.new_store import NewStore
from dhyper.store.study import block_width

GATHER_BYTES = 64 * 2**20  # of results that a worker holds before the client takes them
_CHUNK_BYTES = 16 * 2**20  # arrays over regions that are smaller than this are put together on the client
_BY_SLOT = ("maps", "patterns", "mean", "used", "to_voxels")  # all other arrays lie along the regions
_NOT_KEPT = ("trends", "weights")
_STEP = "Making the maps"


class _Layout(NamedTuple):
    """One of a model's arrays. Its first axes are the subject, if it has one, and the region or slot."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    kind: str


@dataclass(frozen=True, eq=False)
class _Piece:
    """A stretch of regions or of slots, in the arrays that lie along those: one subject's, or the common ones."""

    shapes: dict[str, Shape]  # of each array, after that axis
    subject: int | None
    stretch: slice
    by_slot: bool

    @property
    def nbytes(self) -> int:
        each = sum(math.prod(shape) * np.dtype(kind).itemsize for shape, kind in self.shapes.values())
        return each * (self.stretch.stop - self.stretch.start)

    def inside(self, places: np.ndarray) -> np.ndarray:
        return (places >= self.stretch.start) & (places < self.stretch.stop)

    def places(self, result: Result) -> np.ndarray:
        return result.slots if self.by_slot else result.regions


class _Targets:
    """Arrays to write pieces into. Dask neither copies them nor looks at them."""

    def __init__(self, arrays: Mapping[str, np.ndarray | StoredArray]) -> None:
        self.arrays = arrays
        self.are_stored = any(isinstance(array, StoredArray) for array in arrays.values())

    def write(self, piece: _Piece, found: Mapping[str, np.ndarray]) -> None:
        place = piece.stretch if piece.subject is None else (piece.subject, piece.stretch)
        for name, values in found.items():
            self.arrays[name][place] = values


def assemble(
    results: list[Result],
    method: Method,
    subjects: Subjects,
    regions: Regions,
    new_store: NewStore | None,
    *,
    least: Mapping[str, int],
    without: Collection[str],
) -> tuple[xr.Dataset, xr.Dataset]:
    """The model's common arrays, and the subjects' own, but for those named in `without`.

    No dimension is shorter than in `least`. With a store, tasks write the large arrays there, and these are lazy.
    """
    layouts = _layouts(results, method, len(subjects.ids), regions, least, {*without, *_NOT_KEPT})
    work: list[tuple[_Targets, _Piece]] = []
    common, by_subject = xr.Dataset(), xr.Dataset()
    for is_own, by_slot in product((False, True), repeat=2):
        alike = {
            name: layout
            for name, layout in layouts.items()
            if ("subject" in layout.dims, name in _BY_SLOT) == (is_own, by_slot)
        }
        if not alike:
            continue
        stretches, targets = _targets(alike, subjects, regions, new_store, by_slot=by_slot)
        shapes = {name: (layout.shape[1 + is_own :], layout.kind) for name, layout in alike.items()}
        for subject, stretch in product(range(len(subjects.ids)) if is_own else [None], stretches):
            work.append((targets, _Piece(shapes, subject, stretch, by_slot)))
        dataset = by_subject if is_own else common
        for name, array in targets.arrays.items():
            values = array.lazy() if isinstance(array, StoredArray) else array
            dataset[_stored_name(name, regions)] = alike[name].dims, values
    _fill(work, _Sources(results, subjects, regions))
    if regions.dim:
        return common, by_subject
    return common.isel(region=0, missing_dims="ignore"), by_subject.isel(region=0, missing_dims="ignore")


def _stored_name(name: str, regions: Regions) -> str:
    return f"has_{regions.voxel_dim}" if name == "used" else name


def _layouts(
    results: list[Result],
    method: Method,
    n_subjects: int,
    regions: Regions,
    least: Mapping[str, int],
    without: set[str],
) -> dict[str, _Layout]:
    region_dim = regions.dim or "region"
    sizes = defaultdict(int, least)
    found = {}
    for result in results:
        for name, (shape, kind) in result.shapes.items():
            if name in without:
                continue
            last = method.dims.get(name, tuple(f"{name}_{axis}" for axis in range(len(shape))))
            sizes |= {dim: max(sizes[dim], size) for dim, size in zip(last, shape, strict=True)}
            first = regions.voxel_dim if name in _BY_SLOT else region_dim
            found[name] = ("subject", first, *last) if result.subjects else (first, *last), kind
    sizes |= {"subject": n_subjects, region_dim: len(regions), regions.voxel_dim: regions.n_slots}
    return {
        name: _Layout(dims, tuple(sizes[dim] for dim in dims), kind) for name, (dims, kind) in found.items()
    }


def _targets(
    layouts: dict[str, _Layout],
    subjects: Subjects,
    regions: Regions,
    new_store: NewStore | None,
    *,
    by_slot: bool,
) -> tuple[list[slice], _Targets]:
    """Empty arrays that share their first axes, and the stretches of them that are filled at once."""
    first = next(iter(layouts.values()))
    axis = int(first.dims[0] == "subject")
    cells = max(math.prod(layout.shape[axis + 1 :]) for layout in layouts.values())
    length = first.shape[axis]
    width = min(block_width(cells, 2**30), max(_CHUNK_BYTES // (4 * cells), 1))
    stretches = [slice(0, length)]
    if by_slot and not regions.overlap:  # whole blocks of the data, which a wide region reads again
        widest = max(subjects.data, key=lambda source: source.n_voxels)
        stretches = [widest.columns(span) for span in widest.spans(width)]
        width = max(stretch.stop - stretch.start for stretch in stretches)
    size = sum(math.prod(layout.shape) * np.dtype(layout.kind).itemsize for layout in layouts.values())
    if new_store is None or not (by_slot or (regions.dim and size > _CHUNK_BYTES)):
        return stretches, _Targets(
            {name: np.empty(layout.shape, layout.kind) for name, layout in layouts.items()}
        )

    width = min(width, length)  # a task writes whole chunks, and those are even
    stored = {}
    for name, layout in layouts.items():
        chunks = (*[1] * axis, width, *layout.shape[axis + 1 :])
        stored[name] = new_store.array(
            _stored_name(name, regions), *layout, chunks, compress=bool(regions.dim)
        )
    return [slice(start, min(start + width, length)) for start in range(0, length, width)], _Targets(stored)


class _Sources:
    """Finds the results that a piece is made from, and sends each to the workers once."""

    def __init__(self, results: list[Result], subjects: Subjects, regions: Regions) -> None:
        self._subjects, self._regions = subjects, regions
        self._sent: dict[object, Delayed] = {}
        self._by_subject: dict[int | None, list[Result]] = defaultdict(list)
        for result in results:
            for subject in result.subjects or [None]:  # type: ignore[list-item]
                self._by_subject[subject].append(result)

    def small(self, piece: _Piece) -> list[Result]:
        """The results that hold any of the piece."""
        return [
            result for result in self._by_subject[piece.subject] if piece.inside(piece.places(result)).any()
        ]

    def wide(self, piece: _Piece) -> list[Result]:
        """The results whose weights make part of the piece, in the second pass."""
        if not piece.by_slot:
            return []
        results = []
        for result in self._by_subject[piece.subject]:
            if "weights" in result.shapes:
                first, last = self._regions.voxels(result.regions[0])[[0, -1]]
                if first < piece.stretch.stop and piece.stretch.start <= last:
                    results.append(result)
        return results

    def for_task(self, piece: _Piece) -> tuple[object, ...]:
        """The arguments of `_gather`."""
        wide = [(self._share(result, result), self._columns(result, piece)) for result in self.wide(piece)]
        reader = None
        if wide and piece.subject is not None:
            reader = self._subjects.reader(piece.subject, piece.stretch)
        return piece, [self._share(result, result) for result in self.small(piece)], wide, reader

    def _columns(self, result: Result, piece: _Piece) -> Delayed | None:
        if not self._regions.dim:
            return None
        columns = self._regions.voxels(result.regions[0])
        return self._share((int(result.regions[0]), piece.stretch.start), columns[piece.inside(columns)])

    def _share(self, key: object, value: object) -> Delayed:
        if key not in self._sent:
            self._sent[key] = share(value)
        return self._sent[key]


def _fill(work: list[tuple[_Targets, _Piece]], sources: _Sources) -> None:
    """The client fills what needs no data and no store. Tasks do the rest, and write it themselves if they can."""
    writes, fetched = [], []
    for targets, piece in work:
        if not (targets.are_stored or sources.wide(piece)):
            targets.write(piece, _gather(piece, sources.small(piece), [], None))
        elif targets.are_stored or in_own_threads():
            writes.append(delayed(write_maps)(targets, *sources.for_task(piece)))
        else:
            fetched.append((targets, piece))
    compute(writes, _STEP)
    for some in _in_turns(fetched):
        found = compute([delayed(_gather)(*sources.for_task(piece)) for _, piece in some], _STEP)
        for (targets, piece), arrays in zip(some, found, strict=True):
            targets.write(piece, arrays)


def _in_turns(work: list[tuple[_Targets, _Piece]]) -> Iterator[list[tuple[_Targets, _Piece]]]:
    """As many pieces at a time as the workers may hold."""
    client = active_client()
    room = GATHER_BYTES * (len(client.nthreads()) if client else 4)
    turn = np.cumsum([piece.nbytes for _, piece in work]) // max(room, 1)
    for number in np.unique(turn):
        yield [work[index] for index in np.flatnonzero(turn == number)]


Wide = list[tuple[Result, np.ndarray | None]]  # as `second_pass` takes it


def write_maps(
    targets: _Targets, piece: _Piece, small: list[Result], wide: Wide, reader: BlockReader | None
) -> None:
    targets.write(piece, _gather(piece, small, wide, reader))


def _gather(
    piece: _Piece, small: list[Result], wide: Wide, reader: BlockReader | None
) -> dict[str, np.ndarray]:
    length = piece.stretch.stop - piece.stretch.start
    arrays = {
        name: np.full((length, *shape), blank(name, np.dtype(kind)), kind)
        for name, (shape, kind) in piece.shapes.items()
    }

    def put(places: np.ndarray, found: dict[str, np.ndarray]) -> None:
        for name in found.keys() & arrays.keys():
            arrays[name][(places - piece.stretch.start, *map(slice, found[name].shape[1:]))] = found[name]

    for result in small:
        places = piece.places(result)
        inside = piece.inside(places)
        found = result.load(arrays, piece.subject)
        put(places[inside], found if inside.all() else {name: x[inside] for name, x in found.items()})
    if reader and piece.subject is not None:
        for columns, found in second_pass(reader, piece.subject, wide):
            put(columns, found)
    return arrays
