"""A shorter way to the Procrustes fits of small regions, which are most of an atlas.

It gives the model that `ProcrustesHyperalignment.fit` would, and leaves to that whatever needs a warning.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from dhyper.align.orthogonal import ProcrustesHyperalignment
from dhyper.align.pieces import Piece, RegionFit
from dhyper.align.summarised import Learned, Needs
from dhyper.core import procrustes
from dhyper.core.arrays import double, keep, namespace, spread, to_host
from dhyper.core.batching import Cut, region_subjects
from dhyper.core.decompose import choose_routes, decompose
from dhyper.core.group import is_small
from dhyper.core.linalg import norm
from dhyper.core.packs import Arrays
from dhyper.core.shelf import Shelves
from dhyper.core.subjects import Subjects
from dhyper.core.summary import Spectrum
from dhyper.core.timing import baselines, signature
from dhyper.errors import InputError, held_warnings

_TRENDS = 10


def shortcut(
    prototype: Any, rows: Subjects, batch: Sequence[Cut]
) -> Callable[[Sequence[Cut]], RegionFit | None] | None:
    """The function from a region's cuts to its fit, unless the batch as a whole shows any fault."""
    if type(prototype) is not ProcrustesHyperalignment or not all(cut.present.any() for cut in batch):
        return None
    try:
        with held_warnings() as warnings, Shelves() as shelves:
            subjects = prototype._prepared(region_subjects(rows, np.ones(len(batch), bool), batch, 0))
            routes = choose_routes(subjects, None, exact=True)
            prototype._group(subjects, decompose(subjects, routes, shelves), shelves, routes, Needs(None, 1))
    except InputError:
        return None
    return None if warnings else partial(_fit, prototype, subjects, rows.has_time)


def _fit(prototype: Any, subjects: Subjects, read: np.ndarray, cuts: Sequence[Cut]) -> RegionFit | None:
    """`read` marks the rows that the cuts hold, and the subjects those to fit on."""
    rows, present = subjects.has_time, np.array([cut.present for cut in cuts])
    sizes = present.sum(axis=1)
    width = int(sizes.min())
    k = int(prototype.n_components or width)
    if width < max(k, 2) or is_small(sizes).any() or (sizes >= rows.sum(axis=1)).any():
        return None
    series, means = [], []
    for cut, used, held in zip(cuts, rows, read, strict=True):
        x = double(keep(keep(cut.values, used[held], 0), cut.present, 1))
        mean = namespace(x).mean(x, axis=0)
        x = x - mean
        # The voxels are no orthonormal basis, but they give the same inner products.
        factor = Spectrum(x, namespace(x).ones_like(mean), used, x.shape[1], norm(x) ** 2)
        if any(baselines(factor, subjects.coords["run"].values, timed=True)):
            return None
        series.append(spread(x, used, 0).T)
        means.append(to_host(mean))
    found = procrustes.solve(namespace(x).concat(series), sizes.tolist(), rows, k, prototype.n_iter)
    if found is None:
        return None
    by_voxel = ("subject", "voxel")
    arrays: Arrays = {
        "maps": ((*by_voxel, "component"), _placed(found.maps, present, np.float32)),
        "patterns": ((*by_voxel, "component"), _placed(found.patterns, present, np.float32)),
        "mean": (by_voxel, _placed(np.concatenate(means), present, np.float64)),
        "offset": (("subject", "component"), found.offsets),
        "has_voxel": (by_voxel, present),
        "voxel_id": (by_voxel, np.array([cut.ids for cut in cuts])),
    }
    settings = {
        "estimator": type(prototype).__name__,
        "parameters": {"n_components": prototype.n_components and k, "n_iter": int(prototype.n_iter)},
        "facts": {},
        "needs": Needs(prototype.n_components and k, width, exact=True)._asdict(),
        "numbered": subjects.numbered,
        "one_layout": True,
    }
    trends = signature([found.principal[:, :_TRENDS]])
    state = prototype._state(subjects, Learned(found.template, k, {}), trends)
    state = {name: ((dims,) if isinstance(dims, str) else dims, x) for name, (dims, x) in state.items()}
    return RegionFit(Piece(settings, state), k, arrays, rows, {})


def _placed(values: np.ndarray, present: np.ndarray, dtype: Any) -> np.ndarray:
    whole = np.zeros((*present.shape, *values.shape[1:]), dtype)
    whole[present] = values
    return whole
