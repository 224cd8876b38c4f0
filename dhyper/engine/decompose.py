"""The first pass: from each subject's voxels to its summary."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dhyper.engine.cohort import Cohort, Slab
from dhyper.engine.graph import Graph, call
from dhyper.engine.memory import card_budget, check_task_memory
from dhyper.engine.shelf import Shelf, Shelves, sum_up
from dhyper.errors import InputError, listing, warn
from dhyper.kernels.arrays import Array, like, namespace, to_host
from dhyper.kernels.products import inner_products, sketch
from dhyper.kernels.summary import Gram, Spectrum, Summary, from_sketch, from_voxel_side
from dhyper.store.study import block_width

SPAN_VOXELS = 65536  # so that a task reads several times what it returns
LONGEST_EXACT = 4096  # time points; a task on them takes about 1 GB
DEFAULT_SKETCH_RANK = 500
_OVERSAMPLING = 20
_SKETCH_PASSES = 3


def block_bytes(n_times: int) -> int:
    """A task's memory for the block at hand: as read, as selected and as levelled."""
    return 3 * 4 * n_times * block_width(n_times, 2**30)


def square_bytes(n_times: int) -> int:
    """A task's memory for adding up or factorising time-by-time matrices."""
    return 7 * 8 * n_times**2


def factor_bytes(n_times: int, rank: int) -> int:
    """A task's memory for factorising or splitting a (time, rank) matrix."""
    return 8 * (5 * n_times * rank + 4 * rank**2 + n_times**2 // 5)


class Route(NamedTuple):
    """How one subject is summarised."""

    name: str  # "gram", "voxels" or "randomized"
    rank: int
    task_bytes: int
    summary_bytes: int

    @property
    def passes(self) -> int:
        return _SKETCH_PASSES if self.name == "randomized" else 1


def choose_routes(
    cohort: Cohort, rank: int | None, *, exact: bool, longest: int = LONGEST_EXACT
) -> list[Route]:
    """The exact route on the smaller side, or the randomized one if that costs more than `longest` time points do.

    The data's shape decides, so that no result depends on the workers. Workers that are too small are refused.
    """
    routes = []
    for n, n_voxels in zip(cohort.has_time.sum(axis=1).tolist(), cohort.n_voxels.tolist(), strict=True):
        block = min(block_bytes(n), 3 * 4 * n * n_voxels)
        route = Route("gram", n, block + square_bytes(n), 4 * n * n)
        if n_voxels < n:
            route = Route("voxels", n_voxels, block + factor_bytes(n, n_voxels), 8 * n * n_voxels)
        sketched = rank or DEFAULT_SKETCH_RANK
        if (
            route.task_bytes - block > square_bytes(longest)
            and not exact
            and sketched + _OVERSAMPLING < route.rank
        ):
            route = Route(
                "randomized", sketched, block + factor_bytes(n, sketched + _OVERSAMPLING), 8 * n * sketched
            )
        routes.append(route)
    rough = [s for s, route in zip(cohort.subjects, routes, strict=True) if route.name == "randomized"]
    advice = (
        "Pass a lower rank, or fit" if rough else "Use solver='randomized' if the method has a solver, or fit"
    )
    job = f"Decomposing {cohort.has_time.sum(axis=1).max()} time points"
    check_task_memory(
        max(route.task_bytes for route in routes), job, "" if exact else f"{advice} on fewer time points. "
    )
    if rough and longest:
        warn(
            f"The series are too long to decompose exactly by default, so subject {listing(rough)} is cut to rank "
            f"{sketched} by a randomized SVD. If the method has them, raise rank or use solver='exact'."
        )
    return routes


def decompose(cohort: Cohort, routes: list[Route], shelves: Shelves) -> Shelf:
    adders = {"gram": _add_gram, "voxels": _add_voxel_side, "randomized": _add_randomized}
    makers = {
        subject: partial(adders[route.name], cohort, index, route.rank)
        for index, (subject, route) in enumerate(zip(cohort.subjects, routes, strict=True))
    }
    size = max(route.summary_bytes for route in routes)
    if cohort.data[0].on_card:
        shelves.room = card_budget()
    return shelves.fill(makers, size, "Decomposing subjects", checkpoint="summary")


def _over_spans(cohort: Cohort, index: int, graph: Graph, function: Any, *args: Any) -> Any:
    source = cohort.data[index]
    slabs = [cohort.slab(graph, index, source.columns(span)) for span in source.spans(SPAN_VOXELS)]
    if len(slabs) == 1:
        return call(function, slabs[0], *args)
    return graph.tree(_sum_present, [graph.add(function, slab, *args) for slab in slabs])


def _sum_present(parts: list[Any]) -> Any:
    """A span that holds only padding gives None."""
    present = [part for part in parts if part is not None]
    return sum_up(present) if present else None


def _add_gram(cohort: Cohort, index: int, rank: int, graph: Graph) -> Any:
    products = _over_spans(cohort, index, graph, _gram)
    return call(
        _finish_gram, products, cohort.subjects[index], cohort.has_time[index], int(cohort.n_voxels[index])
    )


def _gram(slab: Slab) -> Array:
    return inner_products(slab.levelled())


def _finish_gram(products: Array, subject: str, rows: np.ndarray, n_voxels: int) -> Summary:
    with np.errstate(invalid="ignore", over="ignore"):
        return _checked(subject, Gram.of(products, rows, n_voxels))


def _add_voxel_side(cohort: Cohort, index: int, rank: int, graph: Graph) -> Any:
    return call(_voxel_side, cohort.slab(graph, index))


def _voxel_side(slab: Slab) -> Summary:
    blocks = list(slab.levelled())
    return _checked(slab.subject, from_voxel_side(namespace(blocks[0]).concat(blocks, axis=1), slab.rows))


def _add_randomized(cohort: Cohort, index: int, rank: int, graph: Graph) -> Any:
    rows = cohort.has_time[index]
    probe = graph.add(_random_probe, int(rows.sum()), rank + _OVERSAMPLING)
    for _ in range(_SKETCH_PASSES - 1):
        probe = graph.add(_next_probe, _over_spans(cohort, index, graph, _sketch, probe))
    image = _over_spans(cohort, index, graph, _sketch, probe)
    return call(_finish_sketch, probe, image, rank, cohort.subjects[index], rows, int(cohort.n_voxels[index]))


def _random_probe(n_rows: int, width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((n_rows, width), np.float32)


def _sketch(slab: Slab, probe: np.ndarray) -> tuple[Array, float] | None:
    image, energy = sketch(slab.levelled(), probe)
    return None if isinstance(image, float) else (image, energy)


def _next_probe(sketched: tuple[Array, float]) -> np.ndarray:
    return to_host(namespace(sketched[0]).linalg.qr(sketched[0])[0])


def _finish_sketch(
    probe: np.ndarray, sketched: tuple[Array, float], rank: int, subject: str, rows: np.ndarray, n_voxels: int
) -> Summary:
    image, energy = sketched
    return _checked(subject, from_sketch(like(probe, image), image, rank, rows, n_voxels, energy))


def _checked(subject: str, summary: Gram | Spectrum) -> Summary:
    if not 1e-28 < summary.energy / summary.rows.sum() / summary.n_voxels < 1e26:
        raise InputError(
            f"Subject {subject!r} does not vary over these time points, or on a scale whose square float32 "
            "cannot hold. Leave the subject out, or rescale its data."
        )
    return summary
