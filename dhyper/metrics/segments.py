"""The graphs of segment matching."""

import itertools
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask import delayed

from dhyper.core.arrays import Array
from dhyper.core.tasks import batches, compute, persist, share
from dhyper.metrics.panel import Panel, as_one_step, packed
from dhyper.metrics.scores import RowSums, Total, Windows, count_hits, pair_up

_STEP = "Matching segments"


class _Rows(NamedTuple):
    """What all subjects' windows in one part follow from."""

    window: int
    follows: np.ndarray
    n_present: np.ndarray

    def others(self, own: np.ndarray) -> np.ndarray:
        return self.n_present > own

    def windows(self, own: np.ndarray) -> Windows:
        return Windows.of(self.window, self.follows, own, self.others(own))


class _Partial(NamedTuple):
    """Some rows of a subject times every row of the others' mean, over the features read so far."""

    product: Array
    sums: RowSums


class _Job(NamedTuple):
    """A subject in one part."""

    subject: int
    part: int
    own: np.ndarray  # its present rows there


def match_segments(panel: Panel, window: int) -> list[xr.DataArray]:
    """For each part, accuracy per subject, with `chance` and `n_windows`; NaN where there is nothing to score."""
    rows = [_Rows(window, panel.follows[part], panel.n_present[part]) for part in panel.parts]
    shape, jobs = (len(rows), len(panel.subjects)), []
    n_windows, chance, hits = np.zeros(shape, int), np.full(shape, np.nan), np.zeros(shape)
    for subject, part in itertools.product(range(len(panel.subjects)), range(len(rows))):
        own = panel.present[subject, panel.parts[part]]
        if window <= own.size and (windows := rows[part].windows(own)).scored.any():
            n_windows[part, subject], chance[part, subject] = windows.scored.sum(), windows.chance
            jobs.append(_Job(subject, part, own))
    if jobs:
        count = _count_narrow if len(panel.spans) == 1 else _count_wide
        for job, found in count(panel, rows, jobs):
            hits[job.part, job.subject] += found
    n_windows[np.isnan(hits)] = 0
    accuracy, chance = hits / np.where(n_windows, n_windows, np.nan), np.where(n_windows, chance, np.nan)
    subjects = {"subject": np.array(panel.subjects, object)}
    return [
        xr.DataArray(
            accuracy[part],
            subjects | {"chance": ("subject", chance[part]), "n_windows": ("subject", n_windows[part])},
            "subject",
            "segment_matching",
        )
        for part in range(len(rows))
    ]


def _count_narrow(panel: Panel, rows: list[_Rows], jobs: list[_Job]) -> list[tuple[_Job, float]]:
    """All features fit a task, which makes the product a tile at a time and keeps none of it."""
    reader, shared = panel.reader(panel.spans[0]), [share(each) for each in rows]
    counts = [
        delayed(_match)(*reader.beside_total(subject, panel.parts[part]), shared[part], packed(own))
        for subject, part, own in jobs
    ]
    return list(zip(jobs, compute(counts, _STEP), strict=True))


def _match(x: Array, total: Total, rows: _Rows, own: np.ndarray) -> float:
    x, others, sums = pair_up(x, total, rows.others(own))
    windows = rows.windows(own)
    starts = range(len(windows.scored))
    return (
        count_hits(lambda part: x[part, :] @ others.T, sums, windows, starts) if sums.n_features else np.nan
    )


def _count_wide(panel: Panel, rows: list[_Rows], jobs: list[_Job]) -> list[tuple[_Job, float]]:
    """Add up products a span of features at a time, for as many tiles as the workers have room for.

    Each span is a graph of its own. In one graph, Dask would be free to hold every span's total at once.
    """
    tiles = [
        (job, tile)
        for job in jobs
        for tile in _tiles(rows[job.part], panel.budget)
        if rows[job.part].windows(job.own).scored[tile].any()
    ]
    tile_bytes = max(8 * job.own.size * (len(tile) + rows[0].window) for job, tile in tiles)
    waves = batches(tiles, panel.n_threads * max(panel.budget // 8 // tile_bytes, 1))
    counts: list[tuple[_Job, float]] = []
    steps = itertools.count()
    for wave in waves:
        held: list[Any] = [None] * len(wave)
        for span in panel.spans:
            results = []
            reader, shared = panel.reader(span), [share(each) for each in rows]
            for ((subject, part, own), tile), earlier in zip(wave, held, strict=True):
                where = shared[part], packed(own), tile
                step = share(earlier), *reader.beside_total(subject, panel.parts[part]), *where
                last = span is panel.spans[-1]
                results.append(
                    delayed(_finish)(delayed(_add)(*step), *where) if last else delayed(_add)(*step)
                )
            with as_one_step(_STEP, next(steps), len(waves) * len(panel.spans)):
                held = (compute if last else persist)(results, _STEP)
        counts += zip((job for job, _ in wave), held, strict=True)
    return counts


def _tiles(rows: _Rows, budget: int) -> list[range]:
    n_rows = rows.follows.size
    n_starts = n_rows - rows.window + 1
    n_tiles = -(-n_starts // max(budget // 10 // (8 * n_rows) - rows.window, rows.window))
    return [range(*ends) for ends in itertools.pairwise(np.linspace(0, n_starts, n_tiles + 1).astype(int))]


def _add(
    earlier: _Partial | None, x: Array, total: Total, rows: _Rows, own: np.ndarray, tile: range
) -> _Partial:
    x, others, sums = pair_up(x, total, rows.others(own), earlier.sums if earlier else None)
    product = x[tile.start : tile.stop + rows.window - 1, :] @ others.T
    if earlier:
        product += earlier.product
    return _Partial(product, sums)


def _finish(whole: _Partial, rows: _Rows, own: np.ndarray, tile: range) -> float:
    def product(part: slice) -> Array:
        return whole.product[part.start - tile.start : part.stop - tile.start, :]

    return count_hits(product, whole.sums, rows.windows(own), tile) if whole.sums.n_features else np.nan
