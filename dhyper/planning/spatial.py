"""The costs of aligning by region, by connectivity and by searchlight."""

import json
from typing import Any

import numpy as np
from sklearn.base import clone

from dhyper.align import piecewise
from dhyper.align.connectivity import ConnectivityAlignment, unread_profiles
from dhyper.align.piecewise import PiecewiseAlignment
from dhyper.align.region_fits import choose_batches, reads_once
from dhyper.align.searchlight import SearchlightAlignment
from dhyper.core import batching, searchlight_fit
from dhyper.core.blocks import fetch
from dhyper.core.decompose import SPAN_VOXELS, block_bytes
from dhyper.core.group import shared_rank
from dhyper.core.memory import active_workers, task_needs
from dhyper.core.packs import KINDS, PAGE
from dhyper.core.subjects import Subjects
from dhyper.core.tiles import Reader, even_edges
from dhyper.errors import held_warnings
from dhyper.planning.costs import Cost, Reading, Step, bookkeeping_bytes, shelf_bytes, waiting
from dhyper.planning.whole import SCIENCE_BYTES, first_pass, library_bytes, shared_bytes, whole_brain
from dhyper.store.new_store import NewStore

_RECORD_BYTES = 1200  # of the JSON that says where a region's arrays are


def by_region(
    estimator: PiecewiseAlignment, subjects: Subjects, reading: Reading, new_store: NewStore | None
) -> Cost:
    prototype, columns = estimator._unfitted(), batching.regions_of(subjects, "PiecewiseAlignment")
    maps = piecewise.model_bytes(prototype, subjects, columns)
    piecewise.check_size(maps, new_store)
    batches, large = choose_batches(subjects, columns)
    small = [regions for regions in batches if regions[0] not in large]
    steps, costs = [], []
    if small:
        costs.append(_dearest(prototype, subjects, [columns[r] for regions in small for r in regions]))
        wanted = [np.concatenate([columns[region] for region in regions]) for regions in small]
        per_voxel = maps // sum(own.size for own in columns.values())
        step = _batches(subjects, wanted, costs[0], per_voxel, reading)
        steps.append(step._replace(passes=0) if large else step)  # no voxel is in both kinds of region
    if large:
        costs.append(_dearest(prototype, subjects, [columns[region] for region in large]))
        once = round(sum(reading.of(columns[region]).sum() for region in large))
        steps += [
            step._replace(name=f"{step.name} (large regions)", bytes_read=step.passes * once)
            for step in costs[-1].steps
        ]

    size = maps + bookkeeping_bytes(subjects) + _pieces_bytes(prototype, subjects, columns)
    if prototype._output(1).axis == "feature":
        size = max(size, len(columns) * max(cost.model_bytes for cost in costs))
    return Cost(steps, size, costs[-1].notes, max(library_bytes(prototype), SCIENCE_BYTES))


def _dearest(prototype: Any, subjects: Subjects, regions: list[np.ndarray]) -> Cost:
    """A bound on any of these regions' fits: that of the widest, and of the widest on the voxel side."""
    narrow = [columns for columns in regions if columns.size < subjects.has_time.shape[1]]
    chosen = [regions, narrow] if 0 < len(narrow) < len(regions) else [regions]
    costs = [cost for each in chosen if (cost := _one_region(prototype, subjects, max(each, key=len)))]
    if not costs:
        return Cost([], 0)
    steps = [
        Step(alike[0].name, *np.max([step[1:] for step in alike], axis=0).tolist())
        for alike in zip(*(cost.steps for cost in costs), strict=True)
    ]
    return costs[0]._replace(steps=steps)


def _one_region(prototype: Any, subjects: Subjects, columns: np.ndarray) -> Cost | None:
    subject_ids = np.count_nonzero(fetch(subjects.coords["has_voxel"].data[:, columns]), axis=1) > 0
    if subject_ids.sum() < 2:  # the fit leaves it out
        return None
    own, aligner = batching.streamed_region(subjects, subject_ids, columns), clone(prototype)
    if isinstance(asked := getattr(aligner, "n_components", None), int | np.integer):
        rows = (own.has_time & (own.has_time.sum(axis=0) > 1)).sum(axis=1)
        most = shared_rank(np.minimum(own.n_voxels, rows - 1))
        aligner.set_params(n_components=max(min(int(asked), most), 1))
    with held_warnings():
        return whole_brain(aligner, own, np.zeros(subject_ids.sum()), None)


def _batches(
    subjects: Subjects, wanted: list[np.ndarray], inner: Cost, per_voxel: int, reading: Reading
) -> Step:
    """The tasks that each fit some small regions, whose columns are `wanted`. `inner` is for the widest region."""
    (n_subjects, n_times), width = subjects.has_time.shape, max(map(len, wanted))
    block = 4 * n_times * int(np.diff(subjects.data[0].edges).max())
    fitting = max((step.task_bytes + step.held_bytes for step in inner.steps), default=0)
    # The data as cut and as joined; the maps as fitted and as packed.
    task = max(fitting + 2 * width * (4 * n_subjects * n_times + per_voxel), 3 * block)
    if reads_once(subjects):
        total = reading.of(np.concatenate(wanted)).sum()
        n_blocks, n_workers = len(subjects.data[0].edges) - 1, active_workers().number
        # Threads read a block when its regions are next. Workers read all before they start on any.
        held = n_subjects * block * (n_blocks if n_workers else min(n_blocks, 2)) // max(n_workers, 1)
    else:
        total, held = sum(reading.of(columns).sum() for columns in wanted), 0
    return Step("Fitting regions", task, len(wanted), held, 1, round(total))


def _pieces_bytes(prototype: Any, subjects: Subjects, columns: dict[int, np.ndarray]) -> int:
    """What the regions store beside their maps, and what their last pages may waste."""
    (n_subjects, n_times), total = subjects.has_time.shape, 0
    with held_warnings():
        needs = prototype._check(prototype._prepared(subjects))
    spare = n_subjects * PAGE * sum(kind.itemsize for kind in KINDS.values())
    for width in (own.size for own in columns.values()):
        most = min(needs.most_components, width) if needs.linear else needs.most_components
        own = needs._replace(components=min(needs.components or most, most), most_components=most)
        total += shared_bytes(prototype, n_subjects, n_times, own) + spare + _RECORD_BYTES
        total += 4 * n_subjects * width * prototype._output(1).further
    return total


def by_connectivity(
    estimator: ConnectivityAlignment, subjects: Subjects, reading: Reading, new_store: NewStore | None
) -> Cost:
    inner, (n_subjects, n_times) = estimator._unfitted(), subjects.has_time.shape
    targets = np.array(list(batching.regions_of(subjects, "ConnectivityAlignment")), np.int32)
    profiles = unread_profiles(subjects, targets)
    if isinstance(inner, PiecewiseAlignment):
        cost = by_region(inner, profiles, reading, new_store)
    else:
        cost = whole_brain(inner, profiles, reading.of(), new_store)

    width = int(np.diff(subjects.data[0].edges).max())
    block = min(block_bytes(n_times), 12 * n_times * width)
    sums = 8 * (n_times * targets.size + subjects.coords.sizes["voxel"])
    weights = 4 * n_times * targets.size * -(-n_subjects // max(active_workers().number, 1))
    means = 8 * n_subjects * subjects.coords.sizes["voxel"]
    n_spans = len(subjects.data[0].spans(SPAN_VOXELS))
    held = weights + means // max(active_workers().number, 1) + waiting(n_spans) * sums
    steps = [
        Step("Averaging regions", block + 4 * sums, n_subjects * n_spans, held, 1, round(reading.of().sum()))
    ]
    for step in cost.steps:
        # A block of profiles is as wide as the block that it is made from, however many the regions.
        making = (block + 8 * targets.size * width) * (step.passes > 0)
        steps.append(step._replace(task_bytes=step.task_bytes + making, held_bytes=step.held_bytes + weights))
    size = cost.model_bytes + 20 * n_subjects * n_times + len(json.dumps(targets.tolist()))
    return cost._replace(steps=steps, model_bytes=size + means * isinstance(inner, PiecewiseAlignment))


def by_searchlight(
    estimator: SearchlightAlignment, subjects: Subjects, reading: Reading, new_store: NewStore | None
) -> Cost:
    estimator._parameters()
    with task_needs() as checked:
        subjects, _, lights, routes = estimator._sized(subjects)
    n_subjects, n_times = subjects.has_time.shape
    searchlight_fit.check_size(lights, n_subjects, n_times, new_store, "Pass store= to fit.")
    touched = Reader(subjects, lights).touched
    once = round(
        sum(own[blocks].sum() for own, tiles in zip(reading.blocks, touched, strict=True) for blocks in tiles)
    )

    edges, share = even_edges(n_times, lights.voxel_id.size), max(active_workers().number, 1)
    series = [4 * n_times * tile.voxels.size for tile in lights.tiles]
    template = 0 if new_store else 2 * shelf_bytes(4 * n_times * edges[1], len(edges) - 1, stored=False)
    # A tile's part waits for the others that touch the same block of the template.
    held = template + 2 * sum(series) // share + 2 * waiting(n_subjects) * max(series)
    n_tasks, rounds = n_subjects * len(series), estimator.n_iter
    steps = [
        first_pass(subjects, routes, reading.of(), stored=bool(new_store)),
        Step("Refining the template", checked[0], n_tasks, held, rounds, rounds * once),
        Step("Making the maps", checked[0], n_tasks, held, 1, once),
    ]
    size = searchlight_fit.model_bytes(lights, n_subjects, n_times) + bookkeeping_bytes(subjects)
    size += sum(values.nbytes for _, values in lights.arrays().values()) + 4 * n_subjects * lights.size.size
    return Cost(steps, size + 8 * 14 * n_times)
