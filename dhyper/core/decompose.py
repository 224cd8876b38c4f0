"""The first pass: from each subject's voxels to its summary."""

from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask import delayed

from dhyper.core.arrays import Array, like, namespace, to_host
from dhyper.core.memory import card_budget, check_task_memory
from dhyper.core.products import inner_products, sketch
from dhyper.core.shelf import Shelf, Shelves, sum_up
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.summary import Gram, Spectrum, Summary, from_sketch, from_voxel_side
from dhyper.core.tasks import tree
from dhyper.errors import InputError, listing, warn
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
    subjects: Subjects, rank: int | None, *, exact: bool, longest: int = LONGEST_EXACT
) -> list[Route]:
    """The exact route on the smaller side, or the randomized one if that costs more than `longest` time points do.

    The data's shape decides, so that no result depends on the workers. Workers that are too small are refused.
    """
    routes = []
    for n, n_voxels in zip(subjects.has_time.sum(axis=1).tolist(), subjects.n_voxels.tolist(), strict=True):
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
    rough = [s for s, route in zip(subjects.ids, routes, strict=True) if route.name == "randomized"]
    advice = (
        "Pass a lower rank, or fit" if rough else "Use solver='randomized' if the method has a solver, or fit"
    )
    job = f"Decomposing {subjects.has_time.sum(axis=1).max()} time points"
    check_task_memory(
        max(route.task_bytes for route in routes), job, "" if exact else f"{advice} on fewer time points. "
    )
    if rough and longest:
        warn(
            f"The series are too long to decompose exactly by default, so subject {listing(rough)} is cut to rank "
            f"{sketched} by a randomized SVD. If the method has them, raise rank or use solver='exact'."
        )
    return routes


def decompose(subjects: Subjects, routes: list[Route], shelves: Shelves) -> Shelf:
    adders = {"gram": _add_gram, "voxels": _add_voxel_side, "randomized": _add_randomized}
    makers = {
        subject: partial(adders[route.name], subjects, index, route.rank)
        for index, (subject, route) in enumerate(zip(subjects.ids, routes, strict=True))
    }
    size = max(route.summary_bytes for route in routes)
    if subjects.data[0].on_card:
        shelves.room = card_budget()
    return shelves.fill(makers, size, "Decomposing subjects", checkpoint="summary")


def _over_spans(subjects: Subjects, index: int, function: Any, *args: Any) -> Any:
    source = subjects.data[index]
    readers = [subjects.reader(index, source.columns(span)) for span in source.spans(SPAN_VOXELS)]
    if len(readers) == 1:
        return delayed(function)(readers[0], *args)
    return tree(_sum_present, [delayed(function)(reader, *args) for reader in readers])


def _sum_present(parts: list[Any]) -> Any:
    """A span that holds only padding gives None."""
    present = [part for part in parts if part is not None]
    return sum_up(present) if present else None


def _add_gram(subjects: Subjects, index: int, rank: int) -> Any:
    products = _over_spans(subjects, index, _gram)
    return delayed(_finish_gram)(
        products, subjects.ids[index], subjects.has_time[index], int(subjects.n_voxels[index])
    )


def _gram(reader: BlockReader) -> Array:
    return inner_products(reader.levelled())


def _finish_gram(products: Array, subject: str, rows: np.ndarray, n_voxels: int) -> Summary:
    with np.errstate(invalid="ignore", over="ignore"):
        return _checked(subject, Gram.of(products, rows, n_voxels))


def _add_voxel_side(subjects: Subjects, index: int, rank: int) -> Any:
    return delayed(_voxel_side)(subjects.reader(index))


def _voxel_side(reader: BlockReader) -> Summary:
    blocks = list(reader.levelled())
    return _checked(reader.subject, from_voxel_side(namespace(blocks[0]).concat(blocks, axis=1), reader.rows))


def _add_randomized(subjects: Subjects, index: int, rank: int) -> Any:
    rows = subjects.has_time[index]
    probe = delayed(_random_probe)(int(rows.sum()), rank + _OVERSAMPLING)
    for _ in range(_SKETCH_PASSES - 1):
        probe = delayed(_next_probe)(_over_spans(subjects, index, _sketch, probe))
    image = _over_spans(subjects, index, _sketch, probe)
    return delayed(_finish_sketch)(
        probe, image, rank, subjects.ids[index], rows, int(subjects.n_voxels[index])
    )


def _random_probe(n_rows: int, width: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((n_rows, width), np.float32)


def _sketch(reader: BlockReader, probe: np.ndarray) -> tuple[Array, float] | None:
    image, energy = sketch(reader.levelled(), probe)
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
