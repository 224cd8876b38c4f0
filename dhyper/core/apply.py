"""Applying the maps of the whole brain or of an atlas, lazily: from voxels to components, and back.

A task takes a stretch of one subject's columns, and gives the products of the regions there with their maps. Those
of a region that lies in several stretches are added up.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import dask.array as da
import numpy as np
import xarray as xr
from dask import delayed
from dask.delayed import Delayed

from dhyper.core.arrays import double, lengthen, like, namespace, take, to_host
from dhyper.core.blocks import Block, along_first, gather, join, read_entries, streams
from dhyper.core.matching import (
    FittedSubject,
    check_grids,
    checked_coverage,
    find_subjects,
    match_voxels,
    model_columns,
    voxel_blocks,
)
from dhyper.core.method import Method, is_linear
from dhyper.core.products import less_means
from dhyper.core.regions import stacks
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.tasks import compute, lazy_array, share, tree
from dhyper.errors import listing, warn
from dhyper.store.study import block_width

_STACK_MEMBERS = 4096
Read = Callable[[], np.ndarray]


@dataclass(frozen=True, eq=False)
class Components:
    """Where each region's components lie in the shared space."""

    counts: np.ndarray  # (region,); 0 for one that was left out
    ids: np.ndarray | None  # (region,), sorted; None for the whole brain

    @classmethod
    def of(cls, state: xr.Dataset) -> "Components":
        counts = state["n_components"]
        return cls(np.atleast_1d(counts.values), state["region"].values if counts.ndim else None)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum([0, *self.counts])

    def mask(self, regions: np.ndarray, width: int) -> np.ndarray:
        """Which columns of a padded (region, component) table are components."""
        return np.arange(width) < self.counts[regions, None]

    def region_of(self, voxel_region: list[Block], columns: np.ndarray) -> np.ndarray:
        """The position of the region that holds each of these fitted columns of a model."""
        return (
            np.zeros(columns.size, int)
            if self.ids is None
            else np.searchsorted(self.ids, gather(voxel_region, columns))
        )

    def blocks_of(self, own: FittedSubject) -> list[Block]:
        """The `voxel_region` of `region_of`, for a task."""
        return [] if self.ids is None else own.stream("voxel_region").blocks()


@dataclass(frozen=True)
class _Products:
    """Some rising regions' (region, present row, column) products. The last column has the rows' squared lengths."""

    regions: np.ndarray
    values: np.ndarray


def to_components(
    method: Method, state: xr.Dataset, parts: Sequence[xr.Dataset], subjects: Subjects, min_coverage: float
) -> tuple[da.Array, np.ndarray]:
    """The lazy (subject, time, component) array, and each subject's coverage, which is checked now."""
    fitted, components, n_times = (
        find_subjects(parts, subjects.ids),
        Components.of(state),
        subjects.has_time.shape[1],
    )
    n_products, shared = max(part["maps"].shape[2] for part in parts), share(components)
    pieces = [
        [source.columns(span) for span in source.spans(block_width(n_products, 2**30))]
        for source in subjects.data
    ]
    coverage, reaches = survey_voxels(subjects, fitted, components, shared, pieces, min_coverage)

    regions = np.flatnonzero(components.counts)
    most = max(block_width(n_times, 2**30) // n_products, 1)
    outputs = np.array_split(regions, -(-regions.size // most))
    choices = [{} if is_linear(method) else _choice(state, numbers) for numbers in outputs]
    blocks = np.empty((len(fitted), 1, len(outputs)), object)
    for index, own in enumerate(fitted):
        positions, rows, sums = model_columns(subjects, index, own), subjects.has_time[index], []
        for piece, (ends, touched) in zip(pieces[index], reaches[index], strict=True):
            if touched.size and rows.any():
                model = [own.stream(name).covering(*ends) for name in ("maps", "mean")]
                reader, voxel_region = subjects.reader(index, piece), components.blocks_of(own)
                sums.append(
                    (
                        touched,
                        delayed(_project)(
                            reader, positions, *model, voxel_region, shared, not is_linear(method)
                        ),
                    )
                )
        names = ["offset"] if is_linear(method) else _own_names(method, own)
        for number, (numbers, choice) in enumerate(zip(outputs, choices, strict=True)):
            needed = [task for touched, task in sums if np.isin(touched, numbers).any()]
            arrays = choice | {name: own.entries(name, "region", numbers) for name in names}
            total = tree(_add, needed) if needed else None
            blocks[index, 0, number] = delayed(_finish)(
                method, total, numbers, components.counts[numbers], arrays, rows
            )
    chunks = (
        (1,) * len(fitted),
        (n_times,),
        tuple(int(components.counts[numbers].sum()) for numbers in outputs),
    )
    return lazy_array("shared", blocks, chunks, np.float32), coverage


def by_region(state: xr.Dataset, method: Method) -> dict[str, xr.Variable]:
    """A model's choice and template, each with the regions as its first axis."""
    if dims := state["n_components"].dims:
        found = {str(name): each.variable for name, each in state.data_vars.items() if each.dims[:1] == dims}
        return {name: each for name, each in found.items() if each.dtype.kind in "biuf"}
    names = [name for name, each in state.data_vars.items() if name in method.dims or not each.dims]
    return {str(name): state[name].variable.set_dims(("region", *state[name].dims)) for name in names}


def _choice(state: xr.Dataset, numbers: np.ndarray) -> dict[str, Read]:
    dims = state["n_components"].dims
    found = {
        str(name): np.atleast_1d(x.values)
        for name, x in state.data_vars.items()
        if x.dims == dims and x.dtype.kind in "biuf"
    }
    return {name: read_entries(along_first(values), numbers) for name, values in found.items()}


def _own_names(method: Method, own: FittedSubject) -> list[str]:
    return [name for name in ("offset", *method.applies) if name in own.part.arrays]


def survey_voxels(
    subjects: Subjects,
    fitted: list[FittedSubject],
    components: Components,
    shared: Delayed,
    pieces: list[list[slice]],
    min_coverage: float,
) -> tuple[np.ndarray, Sequence[list[tuple[tuple[int, int], np.ndarray]]]]:
    """Each subject's coverage; and for each of its pieces, the model's columns and the regions that it needs."""
    check_grids(subjects, fitted)
    tasks = [
        delayed(_reach)(*voxel_blocks(subjects, index, own), components.blocks_of(own), shared, pieces[index])
        for index, own in enumerate(fitted)
    ]
    coverage, reaches, shares = zip(*compute(tasks, "Matching voxels"), strict=True)
    checked_coverage(subjects, np.array(coverage), min_coverage)
    if components.ids is not None and (low := np.array(shares) < min_coverage).any():
        warn(
            f"In region {listing(components.ids[low.any(axis=0)])}, subject "
            f"{listing(np.array(subjects.ids)[low.any(axis=1)])} has less than {min_coverage} of the voxels that were "
            "fitted. The others count as their mean, and a region that has none gives NaN."
        )
    return np.array(coverage), reaches


def _reach(
    subject: str,
    blocks: list[list[Block]],
    voxel_region: list[Block],
    components: Components,
    pieces: list[slice],
) -> tuple[float, list[tuple[tuple[int, int], np.ndarray]], np.ndarray]:
    positions, coverage = match_voxels(subject, blocks)
    fitted = join(blocks[-1])
    region = np.zeros(fitted.size, int)
    region[fitted] = components.region_of(voxel_region, np.flatnonzero(fitted))
    needed = [positions[piece][positions[piece] >= 0] for piece in pieces]
    reaches = [
        ((int(own.min(initial=2**31 - 1)), int(own.max(initial=0)) + 1), np.unique(region[own]))
        for own in needed
    ]
    found, wanted = (
        np.bincount(region[own], minlength=components.counts.size)
        for own in (positions[positions >= 0], fitted)
    )
    return coverage, reaches, np.divide(found, wanted, out=np.ones(found.size), where=wanted > 0)


def _project(
    reader: BlockReader,
    positions: np.ndarray,
    maps: list[Block],
    means: list[Block],
    voxel_region: list[Block],
    components: Components,
    with_norms: bool,
) -> _Products:
    matched = reader.start + np.flatnonzero(positions[reader.start : reader.stop] >= 0)
    own_maps, own_means = gather(maps, positions[matched]).T, gather(means, positions[matched])
    regions, region = np.unique(components.region_of(voxel_region, positions[matched]), return_inverse=True)
    total = np.zeros(
        (regions.size, reader.rows.sum(), own_maps.shape[1] + 1), float if regions.size == 1 else np.float32
    )
    for columns, x, _ in reader.only(matched).cells():
        here, xp = np.searchsorted(matched, columns), namespace(x)
        rest = less_means(x, own_means[here])
        if regions.size == 1:
            parts = [(np.zeros(1, int), rest[None, ...], own_maps[None, here])]
        else:
            series, order = (
                take(lengthen(rest, columns.size + 1, 1).T, np.arange(columns.size + 1), 0),
                np.argsort(region[here], kind="stable"),
            )
            sizes, order = np.bincount(region[here]), np.append(order, columns.size)
            parts = [
                (stack, take(series, order[members], 0).mT, own_maps[np.append(here, 0)[order[members]]])
                for stack, members in stacks(sizes, np.flatnonzero(sizes), _STACK_MEMBERS)
            ]
        for stack, values, stack_maps in parts:
            with np.errstate(invalid="ignore", over="ignore"):
                total[stack, :, :-1] += to_host(values @ like(stack_maps, values))
                if with_norms:
                    total[stack, :, -1] += to_host(xp.sum(double(values * values), axis=-1))
    return _Products(regions, total)


def _add(parts: list[_Products]) -> _Products:
    regions = np.unique(np.concatenate([part.regions for part in parts]))
    total = np.zeros((regions.size, *parts[0].values.shape[1:]))
    for part in parts:
        total[np.searchsorted(regions, part.regions)] += part.values
    return _Products(regions, total)


def _finish(
    method: Method,
    total: _Products | None,
    regions: np.ndarray,
    counts: np.ndarray,
    arrays: Mapping[str, Read],
    rows: np.ndarray,
) -> np.ndarray:
    """One subject's block of components. They are NaN in a region of which it has no voxel."""
    shared = np.full((rows.size, regions.size, counts.max()), np.nan, np.float32)
    if total is not None:
        has, values = np.isin(regions, total.regions), total.values[np.isin(total.regions, regions)]
        own = {name: read()[has] for name, read in arrays.items()}
        mapped = method.apply(values[..., :-1], values[..., -1], own)
        mapped = (
            lengthen(mapped, counts.max(), -1)[..., : counts.max()] + own["offset"][:, None, : counts.max()]
        )
        shared[np.ix_(rows, has)] = mapped.swapaxes(0, 1)
    return shared[None, :, np.arange(counts.max()) < counts[:, None]]


def to_voxels(
    state: xr.Dataset, parts: Sequence[xr.Dataset], shared: np.ndarray | da.Array, ids: list[str]
) -> da.Array:
    """The lazy (subject, time, voxel) array of what `shared` predicts. Voxels that have no map are NaN."""
    components, n_times, n_voxels = (
        share(Components.of(state)),
        shared.shape[1],
        max(part.sizes["voxel"] for part in parts),
    )
    width, n_regions = block_width(n_times, n_voxels), state["n_components"].size
    edges = [(start, min(start + width, n_voxels)) for start in range(0, n_voxels, width)]
    blocks = np.empty((len(ids), 1, len(edges)), object)
    for index, (own, source) in enumerate(zip(find_subjects(parts, ids), streams(shared), strict=True)):
        offset = own.entries(
            "inverse_offset" if "inverse_offset" in own.part.arrays else "offset",
            "region",
            np.arange(n_regions),
        )
        values = source.blocks()
        for number, ends in enumerate(edges):
            model = [own.stream(name).covering(*ends) for name in ("patterns", "mean", "has_voxel")]
            voxel_region = (
                own.stream("voxel_region").covering(*ends) if "region" in state["n_components"].dims else []
            )
            blocks[index, 0, number] = delayed(_predict)(
                values, offset, *model, voxel_region, components, n_times, *ends
            )
    chunks = ((1,) * len(ids), (n_times,), tuple(stop - start for start, stop in edges))
    return lazy_array("bold", blocks, chunks, np.float32)


def _predict(
    shared: list[Block],
    offset: Read,
    patterns: list[Block],
    means: list[Block],
    has_voxel: list[Block],
    voxel_region: list[Block],
    components: Components,
    n_times: int,
    start: int,
    stop: int,
) -> np.ndarray:
    result = np.full((1, n_times, stop - start), np.nan, np.float32)
    if not (has_voxel and start < has_voxel[-1].stop):
        return result
    columns = np.arange(start, min(stop, has_voxel[-1].stop))
    if not (columns := columns[gather(has_voxel, columns)]).size:
        return result
    region, own_patterns, own_means = (
        components.region_of(voxel_region, columns),
        gather(patterns, columns),
        gather(means, columns),
    )
    first, offsets = components.starts[region.min()], offset()
    values = gather(shared, np.arange(first, components.starts[region.max() + 1]))
    for number in np.unique(region):
        inside, k = region == number, components.counts[number]
        own = values[:, components.starts[number] - first :][:, :k] - offsets[number, :k]
        result[0][:, columns[inside] - start] = (
            own.astype(np.float32) @ own_patterns[:k, inside] + own_means[inside]
        )
    return result
