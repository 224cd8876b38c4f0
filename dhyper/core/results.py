"""What tasks have found of some regions, in memory or in a checkpoint file; and a model's arrays, made from those.

The size of those arrays is known only once every region has chosen its components. So results wait until then.
A wide region's results are weights over time, which a second pass over its voxels turns into maps.
"""

import json
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import xarray as xr
from dask import delayed
from dask.delayed import Delayed

from dhyper.core.arrays import cast, keep, like, to_host
from dhyper.core.method import Method
from dhyper.core.products import levelled
from dhyper.core.regions import Regions
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.tasks import active_client, compute, in_own_threads, share
from dhyper.store.array import StoredArray
from dhyper.store.checkpoints import read_arrays, write_arrays
from dhyper.store.location import Location
from dhyper.store.model_schema import blank
from dhyper.store.new_store import NewStore
from dhyper.store.study import block_width

GATHER_BYTES = 64 * 2**20  # of results that a worker holds before the client takes them
_SMALL_BYTES = 16 * 2**20  # an array over regions up to this size is put together on the client
_BY_SLOT = ("maps", "patterns", "mean", "used", "to_voxels")  # all other arrays lie along the regions
_NOT_KEPT = ("trends", "weights")

Shape = tuple[tuple[int, ...], str]  # of an array after its first axis, and its type


@dataclass(frozen=True, eq=False)
class Result:
    """Arrays over some regions or their slots: each of some subjects' own or, without subjects, the shared ones."""

    regions: np.ndarray  # positions among all regions
    slots: np.ndarray  # none for a wide region
    subjects: list[int]
    shapes: dict[str, Shape]
    warnings: list[tuple[int, str]]
    arrays: Mapping[str, np.ndarray] | Location

    @classmethod
    def of(
        cls,
        regions: np.ndarray,
        slots: np.ndarray,
        arrays: Mapping[str, np.ndarray],
        *,
        subjects: Iterable[int] = (),
        warnings: Iterable[tuple[int, str]] = (),
    ) -> "Result":
        """If there are `subjects`, they are the second axis of every array."""
        subjects = list(subjects)
        shapes = {name: (x.shape[1 + bool(subjects) :], x.dtype.name) for name, x in arrays.items()}
        if subjects:
            arrays = {f"{name}-{s}": x[:, i] for name, x in arrays.items() for i, s in enumerate(subjects)}
        return cls(regions, slots, subjects, shapes, list(warnings), arrays)

    def __sizeof__(self) -> int:
        """What it holds, so that Dask knows of the memory."""
        held = () if isinstance(self.arrays, Location) else self.arrays.values()
        return self.slots.nbytes + sum(values.nbytes for values in held)

    def saved(self, file: Location | None) -> "Result":
        """The result in a file, if one is given."""
        if file is None or isinstance(self.arrays, Location):
            return self
        about = np.array(json.dumps([self.subjects, self.shapes, self.warnings]))
        write_arrays(file, {"about": about, "regions": self.regions, "slots": self.slots, **self.arrays})
        return replace(self, arrays=file)

    @classmethod
    def open(cls, file: Location) -> "Result":
        found = read_arrays(file, ["about", "regions", "slots"])
        subjects, shapes, warnings = json.loads(found["about"].item())
        shapes = {name: (tuple(shape), kind) for name, (shape, kind) in shapes.items()}
        return cls(found["regions"], found["slots"], subjects, shapes, list(map(tuple, warnings)), file)

    def load(self, names: Iterable[str], subject: int | None) -> dict[str, np.ndarray]:
        """Those of these arrays that it has."""
        keys = {
            name: name if subject is None else f"{name}-{subject}" for name in names if name in self.shapes
        }
        found = read_arrays(self.arrays, keys.values()) if isinstance(self.arrays, Location) else self.arrays
        return {name: found[key] for name, key in keys.items()}


class _Layout(NamedTuple):
    """One of a model's arrays. Its first axes are the subject, if it has one, and the region or slot."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    kind: str


Target = np.ndarray | StoredArray


def assemble(
    results: list[Result],
    method: Method,
    subjects: Subjects,
    regions: Regions,
    new_store: NewStore | None,
    least: Mapping[str, int],
) -> tuple[xr.Dataset, xr.Dataset]:
    """The model's shared arrays, and the subjects' own. No dimension is shorter than in `least`.

    With a store, tasks write the large ones there, and these are lazy.
    """
    datasets, jobs = [], []
    layouts = _layouts(results, method, len(subjects.ids), regions, least)
    by_subject = defaultdict(list)
    for result in results:
        for subject in result.subjects or [None]:
            by_subject[subject].append(result)
    filling = _Filling(subjects, regions, by_subject)
    for owners in ([None], range(len(subjects.ids))):
        variables = {}
        for by_slot in (False, True):
            own = {
                n: x
                for n, x in layouts.items()
                if (n in _BY_SLOT) == by_slot and (x.dims[0] != "subject") == (None in owners)
            }
            if not own:
                continue
            pieces, targets = _targets(own, subjects, regions, new_store, by_slot=by_slot)
            jobs += [(targets, owner, piece, by_slot) for owner in owners for piece in pieces]
            variables |= {name: (own[name].dims, target) for name, target in targets.items()}
        datasets.append(variables)
    filling.run(jobs)
    state, part = (
        xr.Dataset(
            {
                _stored_name(n, regions): (dims, x.lazy() if isinstance(x, StoredArray) else x)
                for n, (dims, x) in each.items()
            }
        )
        for each in datasets
    )
    return (
        (state, part)
        if regions.dim
        else (state.isel(region=0, missing_dims="ignore"), part.isel(region=0, missing_dims="ignore"))
    )


def _stored_name(name: str, regions: Regions) -> str:
    return f"has_{regions.voxel_dim}" if name == "used" else name


def _layouts(
    results: list[Result], method: Method, n_subjects: int, regions: Regions, least: Mapping[str, int]
) -> dict[str, _Layout]:
    sizes, found = defaultdict(int, least), {}
    for result in results:
        for name, (shape, kind) in result.shapes.items():
            if name not in _NOT_KEPT:
                dims = method.dims.get(name, tuple(f"{name}_{axis}" for axis in range(len(shape))))
                found[name] = bool(result.subjects), dims, kind
                sizes |= {dim: max(sizes[dim], size) for dim, size in zip(dims, shape, strict=True)}
    region_dim, layouts = regions.dim or "region", {}
    sizes |= {"subject": n_subjects, region_dim: len(regions), regions.voxel_dim: regions.n_slots}
    for name, (is_own, dims, kind) in found.items():
        dims = (*["subject"] * is_own, regions.voxel_dim if name in _BY_SLOT else region_dim, *dims)
        layouts[name] = _Layout(dims, tuple(sizes[dim] for dim in dims), kind)
    return layouts


def _targets(
    layouts: dict[str, _Layout],
    subjects: Subjects,
    regions: Regions,
    new_store: NewStore | None,
    *,
    by_slot: bool,
) -> tuple[list[slice], dict[str, Target]]:
    """Empty arrays that share their first axes, and the pieces of their regions or slots that are filled at once."""
    first = next(iter(layouts.values()))
    axis = int(first.dims[0] == "subject")
    length, cells = first.shape[axis], max(math.prod(layout.shape[axis + 1 :]) for layout in layouts.values())
    width = min(block_width(cells, 2**30), max(_SMALL_BYTES // (4 * cells), 1))
    pieces = []
    if by_slot and not regions.overlap:  # whole blocks of the data, which a wide region reads again
        widest = max(subjects.data, key=lambda source: source.n_voxels)
        pieces = [widest.columns(span) for span in widest.spans(width)]
        width = max(piece.stop - piece.start for piece in pieces)
    size = sum(math.prod(layout.shape) * np.dtype(layout.kind).itemsize for layout in layouts.values())
    if new_store is None or not (by_slot or (regions.dim and size > _SMALL_BYTES)):
        arrays: dict[str, Target] = {
            name: np.empty(layout.shape, layout.kind) for name, layout in layouts.items()
        }
        return pieces or [slice(0, length)], arrays
    width = min(width, length)  # a task writes whole chunks, and those are even
    stored: dict[str, Target] = {
        name: new_store.array(
            _stored_name(name, regions),
            *layout,
            (*[1] * axis, width, *layout.shape[axis + 1 :]),
            compress=bool(regions.dim),
        )
        for name, layout in layouts.items()
    }
    return [slice(start, min(start + width, length)) for start in range(0, length, width)], stored


_Job = tuple[
    dict[str, Target], int | None, slice, bool
]  # targets, subject, piece, and whether it is of slots


class _Filling:
    """Decides which pieces the client fills, and which tasks do."""

    def __init__(
        self, subjects: Subjects, regions: Regions, results: Mapping[int | None, list[Result]]
    ) -> None:
        self._subjects, self._regions, self._results = subjects, regions, results
        self._shared: dict[object, Delayed] = {}

    def run(self, jobs: list[_Job]) -> None:
        client, writes = active_client(), []
        room = GATHER_BYTES * (len(client.nthreads()) if client else 4)
        gathered: list[list[tuple[_Job, Delayed]]] = []
        taken = room
        for job in jobs:
            targets, subject, piece, by_slot = job
            small, wide = self._needed(subject, piece, by_slot)
            shapes = {
                name: (x.shape[1 + (subject is not None) :], x.dtype.name) for name, x in targets.items()
            }
            is_stored = isinstance(next(iter(targets.values())), StoredArray)
            if not (wide or is_stored):
                _write(targets, subject, piece, _piece(shapes, subject, piece, by_slot, small, [], None))
                continue
            reader = self._subjects.reader(subject, piece) if wide and subject is not None else None
            given = [
                [self._share(result) for result in small],
                [self._wide(result, piece) for result in wide],
            ]
            if is_stored or in_own_threads():
                writes.append(
                    delayed(_fill)(share(_Targets(targets)), shapes, subject, piece, by_slot, *given, reader)
                )
                continue
            size = sum(x[subject, piece].nbytes for x in targets.values())
            if (taken := taken + size) > room:
                gathered.append([])
                taken = size
            gathered[-1].append((job, delayed(_piece)(shapes, subject, piece, by_slot, *given, reader)))
        compute(writes, "Making the maps")
        for some in gathered:
            for (job, _), arrays in zip(
                some, compute([task for _, task in some], "Making the maps"), strict=True
            ):
                _write(*job[:3], arrays)

    def _needed(self, subject: int | None, piece: slice, by_slot: bool) -> tuple[list[Result], list[Result]]:
        """The results that hold any of the piece; and those whose weights make part of it."""
        small, wide = [], []
        for result in self._results.get(subject, []):
            is_wide = by_slot and "weights" in result.shapes
            places = (
                self._regions.voxels(result.regions[0])
                if is_wide
                else result.slots
                if by_slot
                else result.regions
            )
            if places.size and (
                places[0] < piece.stop and piece.start <= places[-1]
                if is_wide
                else _inside(places, piece).any()
            ):
                (wide if is_wide else small).append(result)
        return small, wide

    def _share(self, result: Result) -> Delayed:
        if result not in self._shared:
            self._shared[result] = share(result)
        return self._shared[result]

    def _wide(self, result: Result, piece: slice) -> tuple[Delayed, Delayed | None]:
        """The result, and its region's columns in the piece, unless those are all."""
        if not self._regions.dim:
            return self._share(result), None
        if (key := (int(result.regions[0]), piece.start)) not in self._shared:
            columns = self._regions.voxels(key[0])
            self._shared[key] = share(columns[_inside(columns, piece)])
        return self._share(result), self._shared[key]


class _Targets:
    """Arrays for a task to write into, which Dask must neither copy nor look at."""

    def __init__(self, arrays: dict[str, Target]) -> None:
        self.arrays = arrays


def _inside(places: np.ndarray, piece: slice) -> np.ndarray:
    return (places >= piece.start) & (places < piece.stop)


def _fill(
    targets: _Targets, shapes: dict[str, Shape], subject: int | None, piece: slice, *args: object
) -> None:
    _write(targets.arrays, subject, piece, _piece(shapes, subject, piece, *args))  # type: ignore[arg-type]


def _write(
    targets: dict[str, Target], subject: int | None, piece: slice, arrays: dict[str, np.ndarray]
) -> None:
    for name, values in arrays.items():
        targets[name][piece if subject is None else (subject, piece)] = values


def _piece(
    shapes: dict[str, Shape],
    subject: int | None,
    piece: slice,
    by_slot: bool,
    small: list[Result],
    wide: list[tuple[Result, np.ndarray | None]],
    reader: BlockReader | None,
) -> dict[str, np.ndarray]:
    """A stretch of regions or slots of some of the model's arrays."""
    n = piece.stop - piece.start
    arrays = {
        name: np.full((n, *shape), blank(name, np.dtype(kind)), kind)
        for name, (shape, kind) in shapes.items()
    }

    def put(places: np.ndarray, found: dict[str, np.ndarray]) -> None:
        for name in found.keys() & arrays.keys():
            arrays[name][(places - piece.start, *map(slice, found[name].shape[1:]))] = found[name]

    for result in small:
        places = result.slots if by_slot else result.regions
        inside = _inside(places, piece)
        put(
            places[inside],
            {name: x if inside.all() else x[inside] for name, x in result.load(shapes, subject).items()},
        )
    if reader:
        weights = [result.load(["weights"], subject)["weights"][0][reader.rows] for result, _ in wide]
        wanted = None if wide[0][1] is None else np.concatenate([columns for _, columns in wide])  # type: ignore[misc]
        for columns, x, means in reader.only(wanted).cells():
            x, taken_off = levelled(x, means)
            for (result, own), own_weights in zip(wide, weights, strict=True):
                if (inside := np.ones(columns.size, bool) if own is None else np.isin(columns, own)).any():
                    found = _maps_of_block(keep(x, inside, 1), own_weights, result.shapes, reader.rows)
                    found["mean"] += 0 if taken_off is None else to_host(taken_off)[inside]
                    put(columns[inside], found)
            del x  # before the next block is read
    return arrays


def _maps_of_block(
    x: np.ndarray, weights: np.ndarray, shapes: dict[str, Shape], rows: np.ndarray
) -> dict[str, np.ndarray]:
    """The second pass. The columns of `weights` give the maps, if the model has any; the patterns; and the means."""
    there = like(weights, x, cast=False)
    products, k = to_host(there.T @ cast(x, there)).T, shapes["patterns"][0][0]
    maps, patterns, mean = products[:, : -k - 1], products[:, -k - 1 : -1], products[:, -1].astype(float)
    if not maps.shape[1]:  # the model keeps the centred rows themselves
        maps = np.zeros((len(mean), rows.size), np.float32)
        maps[:, rows] = (to_host(x) - mean).T * (weights[:, -1] > 0)
    return {"maps": maps, "patterns": patterns, "mean": mean, "used": np.ones(len(mean), bool)}
