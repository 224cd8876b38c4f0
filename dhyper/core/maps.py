"""The second pass: from each subject's weights over time to its maps over voxels."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask import delayed
from dask.utils import format_bytes

from dhyper.core.arrays import Array, to_host
from dhyper.core.memory import client_budget
from dhyper.core.products import back_project, levelled
from dhyper.core.shelf import Shelf
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.summary import Summary
from dhyper.core.tasks import (
    active_client,
    batches,
    compute,
    in_own_threads,
    share,
)
from dhyper.core.template import Weights
from dhyper.errors import TooLargeError
from dhyper.store.new_store import NewStore, check_space
from dhyper.store.study import block_width

Rule = Callable[[Summary, Any], Weights]  # from a subject's summary and what the group has learned

GATHER_BYTES = 64 * 2**20  # of results that a worker holds before the client takes them


class Output(NamedTuple):
    """The arrays over voxels that a model has."""

    n_components: int
    keeps_rows: bool = False  # the centred training rows, in place of maps
    axis: str = "voxel"  # or "feature"
    further: int = 0  # columns of the maps beyond the components, for a Head to use

    def arrays(self, subjects: Subjects) -> dict[str, tuple[tuple[str, ...], tuple[int, ...], str]]:
        """Each one's dims, shape and type."""
        dims, shape = ("subject", self.axis), (len(subjects.ids), subjects.coords.sizes["voxel"])
        by_component = ((*dims, "component"), (*shape, self.n_components), "float32")
        by_row = ((*dims, "fitted_row"), (*shape, subjects.has_time.shape[1]), "float32")
        first = {"rows": by_row} if self.keeps_rows else {"maps": by_component}
        if self.further:
            first = {"maps": ((*dims, "product"), (*shape, self.n_components + self.further), "float32")}
        return first | {"patterns": by_component, "mean": (dims, shape, "float64")}

    def nbytes(self, subjects: Subjects) -> int:
        return sum(
            math.prod(shape) * np.dtype(kind).itemsize for _, shape, kind in self.arrays(subjects).values()
        )


def check_model_size(subjects: Subjects, output: Output, new_store: NewStore | None, advice: str) -> None:
    """Refuse a model that would not fit where it is to be kept."""
    needed = output.nbytes(subjects)
    if new_store:
        check_space(new_store.location, needed, "Store the model on a larger disk.")
    elif needed > (budget := client_budget()):
        raise TooLargeError(
            f"The maps may take {format_bytes(needed)}, and {format_bytes(budget)} can be kept in memory. {advice}"
        )


def make_maps(
    subjects: Subjects,
    shelf: Shelf,
    rules: Sequence[Rule],
    learned: Any,
    output: Output,
    new_store: NewStore | None,
) -> xr.Dataset:
    """Each subject's arrays. With a new store, tasks write those over voxels there, and only the others come back."""
    n_subjects, n_voxels, plans = len(subjects.ids), subjects.coords.sizes["voxel"], output.arrays(subjects)
    widest = max(subjects.data, key=lambda source: source.n_voxels)
    most = block_width(next(iter(plans.values()))[1][2], 2**30)
    pieces = [widest.columns(span) for span in widest.spans(most)]

    stored: list[Any] | None = None  # what the tasks write into
    arrays, per_graph = {}, n_subjects
    if new_store:  # a task writes whole chunks, and those are even
        width = max(piece.stop - piece.start for piece in pieces)
        pieces = [slice(start, min(start + width, n_voxels)) for start in range(0, n_voxels, width)]
        stored = [new_store.array(name, *plan, (1, width, *plan[1][2:])) for name, plan in plans.items()]
    else:
        arrays = {name: np.empty(shape, kind) for name, (_, shape, kind) in plans.items()}
        if in_own_threads():
            stored = list(arrays.values())
        else:
            client = active_client()
            room = GATHER_BYTES * (len(client.nthreads()) if client else 4)
            per_graph = max(room * n_subjects // output.nbytes(subjects), 1)

    small = []
    for indices in batches(range(n_subjects), per_graph):
        shared = share(learned)
        weights = {i: delayed(_weigh)(rules[i], shelf.get(subjects.ids[i]), shared) for i in indices}
        places = [(index, piece) for index in indices for piece in pieces]
        results = [
            delayed(_map_voxels)(subjects.reader(index, piece), weights[index], output, index, piece, stored)
            for index, piece in places
        ]
        for (index, piece), (extras, *values) in zip(
            places, compute(results, "Making the maps"), strict=True
        ):
            small += [extras] if extras else []
            for array, part in zip([] if stored else arrays.values(), values, strict=True):
                array[index, piece] = part
    variables: dict[str, Any] = {name: (plans[name][0], array) for name, array in arrays.items()}
    for name, (dims, _) in small[0].items():
        variables[name] = (("subject", *dims), np.array([extras[name][1] for extras in small]))
    return xr.Dataset(variables)


def _weigh(rule: Rule, summary: Summary, learned: Any) -> tuple[Array, dict[str, Any]]:
    weights = rule(summary, learned)
    return weights.stacked(summary), {"offset": (("component",), weights.offset), **weights.extras}


def _map_voxels(
    reader: BlockReader,
    weighed: tuple[Array, dict[str, Any]],
    output: Output,
    index: int,
    piece: slice,
    stored: list[Any] | None,
) -> tuple[Any, ...]:
    """The subject's small arrays, if this is its first piece; then the piece of each other one, unless stored."""
    weights, extras = weighed
    n = piece.stop - piece.start
    products, mean = np.zeros((n, weights.shape[1]), np.float32), np.zeros(n)
    rows = np.zeros((n, reader.rows.size * output.keeps_rows), np.float32)
    for columns, x, means in reader.cells():
        here = columns - piece.start
        products[here], mean[here] = back_project(*levelled(x, means), weights)
        if output.keeps_rows:
            rows[np.ix_(here, reader.rows)] = (to_host(x) - mean[here]).T
        del x  # before the next block is read
    values = (
        [rows, products, mean] if output.keeps_rows else [*np.hsplit(products, [-output.n_components]), mean]
    )
    for array, part in zip(stored or [], values, strict=False):
        array[index, piece] = part
    return extras if piece.start == 0 else None, *([] if stored else values)
