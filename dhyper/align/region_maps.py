"""Applying a model of many regions, lazily: from voxels to the regions' components, and back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask import delayed

from dhyper.align.pieces import OFFSETS, Piece, is_linear, naming, piece_of
from dhyper.core import batching
from dhyper.core.apply import Fitted, add_positions, check_voxels, find_subjects
from dhyper.core.arrays import spread
from dhyper.core.batching import NOBODY, Cut
from dhyper.core.blocks import Block, fetch, gather, streams
from dhyper.core.memory import task_budget
from dhyper.core.packs import KINDS, Arrays, Record, unpack_blocks
from dhyper.core.products import project
from dhyper.core.subjects import Subjects
from dhyper.core.tasks import compute, inline, lazy_array, share
from dhyper.errors import listing, warn
from dhyper.store.model import Model
from dhyper.store.study import block_width

_COPIES = 8  # a task's memory over its data: as cut, joined and centred, and the maps


class _Region(NamedTuple):
    """One region, for the subjects of one `fit` or `add_subjects`."""

    id: int
    columns: np.ndarray  # among the model's voxels
    components: slice
    record: Record


class Regions:
    """Where a model keeps each region of some of its subjects."""

    def __init__(self, model: Model, subjects: Sequence[str]) -> None:
        self.model, self.subjects = model, subjects
        turned = [part.transpose("subject", "cell", ...) for part in model.parts]  # streams cut the last axis
        self.fitted = find_subjects(turned, subjects)
        of_component = model.state["component_region"].values
        self.components = {
            r: slice(c[0], c[-1] + 1) for r, c in batching.columns_by_region(of_component).items()
        }
        self._numbers = {region: number for number, region in enumerate(self.components)}
        self._layouts: dict[int, dict[int, _Region]] = {}

    def of(self, own: Fitted) -> dict[int, _Region]:
        """The regions that a subject was fitted in."""
        if (layout := int(own.value("layout"))) not in self._layouts:
            columns = batching.columns_by_region(fetch(own.part.arrays["voxel_region"].data[own.position]))
            self._layouts[layout] = {
                int(r): _Region(int(r), columns[int(r)], self.components[int(r)], record)
                for r, record in self.model.settings["layouts"][layout].items()
            }
        has_piece = own.value("has_piece")
        return {r: region for r, region in self._layouts[layout].items() if has_piece[self._numbers[r]]}

    def arrays(self, own: Fitted, regions: Sequence[_Region]) -> Any:
        """A task argument that arrives as the subject's arrays for each region."""
        blocks = []
        for kind in KINDS:
            source = own.stream(kind)
            ends = np.array([region.record["pages"][kind] for region in regions]) - [0, 1]
            spans = np.searchsorted(source.edges, ends, "right") - 1
            numbers = sorted({n for first, last in spans.tolist() for n in range(first, last + 1)})
            blocks.append([source.blocks(range(n, n + 1))[0] for n in numbers])
        mean = own.whole("mean") if "mean" in own.part.arrays else None
        return delayed(_unpack)(tuple(regions), blocks, mean)


def _unpack(regions: Sequence[_Region], blocks: list[list[Block]], mean: np.ndarray | None) -> list[Arrays]:
    found = unpack_blocks([region.record for region in regions], blocks)
    if mean is None:
        return found
    return [recentred(own, mean[None, region.columns]) for own, region in zip(found, regions, strict=True)]


def recentred(arrays: Arrays, mean: np.ndarray) -> Arrays:
    """A region's arrays, for a model that has a `mean` of its own because it maps other rows than it fitted."""
    offsets = {name: (dims, np.zeros_like(x)) for name, (dims, x) in arrays.items() if name in OFFSETS}
    return arrays | offsets | {"mean": (("subject", "voxel"), mean)}


def to_components(
    model: Model, prototype: Any, subjects: Subjects, min_coverage: float, aligner_of: Callable[[int], Any]
) -> tuple[da.Array, np.ndarray]:
    """The lazy (subject, time, component) array, and each subject's coverage, which is checked now."""
    regions, n_times, budget = Regions(model, subjects.ids), subjects.has_time.shape[1], task_budget()
    coverage = check_voxels(subjects, regions.fitted, min_coverage)[0]
    own_regions = [regions.of(own) for own in regions.fitted]
    widths = {
        r: max(own[r].columns.size if r in own else 0 for own in own_regions) for r in regions.components
    }
    room = budget / _COPIES / 4 / n_times
    large = {region for region, width in widths.items() if width > room}
    most = min(block_width(n_times, 2**30), room)
    batches = batching.batch_regions({r: max(width, 1) for r, width in widths.items()}, most, large)
    small = {number: batch for number, batch in enumerate(batches) if batch[0] not in large}
    numbers = {region: number for number, batch in small.items() for region in batch}
    wanted, shares = _survey(regions, subjects, numbers, min_coverage)

    blocks = np.empty((len(own_regions), 1, len(batches)), object)
    spans = [slice(regions.components[b[0]].start, regions.components[b[-1]].stop) for b in batches]
    others = {} if is_linear(prototype) else _Other.by_batch(model, prototype, small, budget)
    rows = share(batching.without_voxels(subjects)) if others else None
    by_batch = share(numbers)
    for index, (subject, own) in enumerate(zip(subjects.ids, regions.fitted, strict=True)):
        positions = add_positions(subjects, index, own)
        owner = delayed(_owners)(positions, own.whole("voxel_region"), by_batch)
        cuts = batching.add_cuts(subjects, index, owner, wanted[index], once=True)
        has_time = subjects.has_time[index]
        for number, (batch, span) in enumerate(zip(batches, spans, strict=True)):
            mapped: Any = ()
            here = tuple(own_regions[index][r] for r in batch if shares[index].get(r))
            if number in cuts and has_time.any():
                given = (here, regions.arrays(own, here), cuts[number], positions)
                code = {r: each for r, each in (model.live or {}).get(subject, {}).items() if r in batch}
                mapped = (
                    delayed(_Other.apply)(others[number], rows, index, share(code), *given)
                    if others
                    else delayed(_project)(*given)
                )
            blocks[index, 0, number] = delayed(map_regions)(mapped, span, has_time)
    chunks = ((1,) * len(own_regions), (n_times,), tuple(int(span.stop - span.start) for span in spans))
    values = lazy_array("shared", blocks, chunks, np.float32)
    if not large:
        return values, coverage
    parts = [values[..., span] for span in spans]
    for number in set(range(len(batches))) - small.keys():
        [region] = batches[number]
        if (present := np.array([bool(own.get(region)) for own in shares])).any():
            own_values = aligner_of(region)._to_shared(batching.streamed_region(subjects, present), 0)[0]
            order = np.cumsum(present) - 1
            by_subject = [
                own_values[n] if has else parts[number][i]
                for i, (n, has) in enumerate(zip(order, present, strict=True))
            ]
            parts[number] = da.stack(by_subject)
    return da.concatenate(parts, axis=2), coverage


def _survey(
    regions: Regions, subjects: Subjects, numbers: Mapping[int, int], min_coverage: float
) -> tuple[Any, Any]:
    """For each subject: the batches that want each block, and the share of each region that is present."""
    results = []
    shared = share(numbers)
    for index, own in enumerate(regions.fitted):
        vectors = [own.whole(name) for name in ("voxel_region", "has_voxel")]
        positions, edges = add_positions(subjects, index, own), tuple(subjects.data[index].edges)
        results.append(delayed(_reach)(positions, *vectors, shared, edges))
    wanted, shares = zip(*compute(results, "Matching regions"), strict=True)
    low = [(s, r) for s, own in zip(subjects.ids, shares, strict=True) for r in own if own[r] < min_coverage]
    if low:
        subject_ids, ids = (listing(dict.fromkeys(each)) for each in zip(*low, strict=True))
        warn(
            f"In region {ids}, subject {subject_ids} has less than {min_coverage} of the voxels that were fitted. "
            "The others count as their mean, and a region that has none gives NaN."
        )
    return wanted, shares


def _reach(
    positions: np.ndarray,
    of_voxel: np.ndarray,
    has_voxel: np.ndarray,
    numbers: Mapping[int, int],
    edges: tuple[int, ...],
) -> tuple[list[tuple[int, ...]], dict[int, float]]:
    here = np.isin(np.arange(of_voxel.size), positions)
    fitted = batching.columns_by_region(np.where(has_voxel, of_voxel, 0))
    shares = {region: float(here[columns].mean()) for region, columns in fitted.items()}
    return batching.wanted_by_block(_owners(positions, of_voxel, numbers), edges), shares


def _owners(positions: np.ndarray, of_voxel: np.ndarray, numbers: Mapping[int, int]) -> np.ndarray:
    """The batch that wants each of the data's columns."""
    ids, places = np.unique(of_voxel, return_inverse=True)
    by_id = np.array([numbers.get(region, NOBODY) for region in ids.tolist()], np.int32)
    return np.where(positions >= 0, by_id[places[positions]], NOBODY)


def _by_region(regions: Sequence[_Region], cuts: list[Cut], positions: np.ndarray) -> list[Cut]:
    whole = batching.joined_cuts(cuts)
    return [whole.of(whole.columns[np.isin(positions[whole.columns], each.columns)]) for each in regions]


def _project(
    regions: Sequence[_Region], found: list[Arrays], cuts: list[Cut], positions: np.ndarray
) -> list[tuple[slice, np.ndarray]]:
    mapped = []
    for region, arrays, cut in zip(regions, found, _by_region(regions, cuts, positions), strict=True):
        mean, maps, offset = (arrays[name][1][0] for name in ("mean", "maps", "offset"))
        places = np.searchsorted(region.columns, positions[cut.columns])
        mapped.append((region.components, project(cut.values, mean[places], maps[places]) + offset))
    return mapped


class _Other(NamedTuple):
    """Regions of an aligner that is not linear, which a task rebuilds so as to use its own transform."""

    prototype: Any
    pieces: dict[int, Piece]
    budget: int

    @classmethod
    def by_batch(
        cls, model: Model, prototype: Any, batches: Mapping[int, list[int]], budget: int
    ) -> dict[int, Any]:
        return {
            number: share(cls(prototype, {r: piece_of(model, r) for r in batch}, budget))
            for number, batch in batches.items()
        }

    def apply(
        self,
        rows: Subjects,
        position: int,
        code: Mapping[int, Any],
        regions: Sequence[_Region],
        found: list[Arrays],
        cuts: list[Cut],
        positions: np.ndarray,
    ) -> list[tuple[slice, np.ndarray]]:
        mapped, chosen = [], np.arange(len(rows.ids)) == position
        for region, arrays, cut in zip(regions, found, _by_region(regions, cuts, positions), strict=True):
            with inline(self.budget), naming(region.id):
                subjects = batching.region_subjects(rows, chosen, [cut], region.id)
                names = {name: subjects.coords.variables[name] for name in ("subject", "geometry")}
                live = {subjects.ids[0]: code[region.id]} if region.id in code else {}
                aligner = self.pieces[region.id].aligner(self.prototype, [xr.Dataset(arrays | names)], live)
                values = fetch(aligner._to_shared(subjects, 0)[0])
            mapped.append((region.components, values[0, subjects.has_time[0]]))
        return mapped


def map_regions(mapped: Sequence[tuple[slice, np.ndarray]], span: slice, rows: np.ndarray) -> np.ndarray:
    values = np.full((rows.sum(), span.stop - span.start), np.nan, np.float32)
    for components, own in mapped:
        values[:, components.start - span.start : components.stop - span.start] = own
    return spread(values, rows, 0, np.nan)[None]


def to_region_voxels(model: Model, shared: Any, subjects: Sequence[str]) -> da.Array:
    """The lazy (subject, time, voxel) array of what `shared` predicts. Voxels that have no map are NaN."""
    regions, n_times = Regions(model, subjects), shared.shape[1]
    n_voxels = max(part.sizes["voxel"] for part in model.parts)
    width = block_width(n_times, n_voxels)
    edges = [(start, min(start + width, n_voxels)) for start in range(0, n_voxels, width)]
    blocks = np.empty((len(subjects), 1, len(edges)), object)
    for index, (own, source) in enumerate(zip(regions.fitted, streams(shared), strict=True)):
        own_regions = regions.of(own).values()
        for number, (start, stop) in enumerate(edges):
            here = tuple(each for each in own_regions if each.columns[0] < stop and start <= each.columns[-1])
            given: Any = ((), (), ())
            if here:
                values = source.covering(here[0].components.start, here[-1].components.stop)
                given = (here, regions.arrays(own, here), values)
            blocks[index, 0, number] = delayed(_predict)(*given, n_times, start, stop)
    chunks = ((1,) * len(subjects), (n_times,), tuple(stop - start for start, stop in edges))
    return lazy_array("bold", blocks, chunks, np.float32)


def _predict(
    regions: Sequence[_Region], found: list[Arrays], shared: list[Block], n_times: int, start: int, stop: int
) -> np.ndarray:
    result = np.full((1, n_times, stop - start), np.nan, np.float32)
    first = regions[0].components.start if regions else 0
    values = gather(shared, np.arange(first, regions[-1].components.stop)) if regions else result[0]
    for region, arrays in zip(regions, found, strict=True):
        mean, patterns, has = (arrays[name][1][0] for name in ("mean", "patterns", "has_voxel"))
        offset = arrays.get("inverse_offset", arrays["offset"])[1][0]
        inside = has & (region.columns >= start) & (region.columns < stop)
        own = values[:, region.components.start - first : region.components.stop - first]
        result[0][:, region.columns[inside] - start] = (own - offset) @ patterns[inside].T + mean[inside]
    return result
