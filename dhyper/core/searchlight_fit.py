"""Fitting searchlights: rounds that refine one template over all voxels, then each subject's maps onto it."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask import delayed
from dask.delayed import Delayed
from dask.tokenize import tokenize
from dask.utils import format_bytes

from dhyper.core.arrays import spread
from dhyper.core.blocks import Block, gather, stream
from dhyper.core.memory import client_budget
from dhyper.core.progress import listening, report
from dhyper.core.searchlight import Rotated, Tile, fit_tile
from dhyper.core.searchlights import PAGE, Searchlights
from dhyper.core.shelf import Shelf, Shelves, sum_up, summarise
from dhyper.core.tasks import active_client, batches, compute, local_threads, share, tree
from dhyper.core.tiles import Reader, Series, Tiling, blocks_by_tile, even_edges
from dhyper.errors import TooLargeError
from dhyper.store.array import StoredArray
from dhyper.store.new_store import NewStore, check_space

Template = Callable[
    [Tiling], list[Delayed]
]  # each tile's (voxel, time) part; NaN where no subject had a cell

_ROUND_OFF = 2 * float(np.finfo(np.float32).eps)
_STEP = "Making the maps"


def model_bytes(lights: Searchlights, n_subjects: int, n_rows: int) -> int:
    n_voxels, pages = lights.voxel_id.size, lights.tile_pages * len(lights.tiles)
    return n_subjects * (4 * PAGE * pages + 16 * n_voxels) + 4 * n_rows * n_voxels


def check_size(
    lights: Searchlights, n_subjects: int, n_rows: int, new_store: NewStore | None, advice: str
) -> None:
    needed = model_bytes(lights, n_subjects, n_rows)
    if new_store:
        check_space(new_store.location, needed, "Store the model on a larger disk, or use a wider spacing.")
    elif needed > (budget := client_budget()):
        raise TooLargeError(
            f"The searchlights' maps take {format_bytes(needed)}, and {format_bytes(budget)} can be kept in "
            f"memory. {advice}"
        )


def frozen_template(lights: Searchlights, values: Any, rows: np.ndarray) -> Template:
    """Some rows of a model's (time, voxel) template."""
    source = stream(values)

    def parts(tiling: Tiling) -> list[Delayed]:
        wanted = share(rows)
        return [
            delayed(_template_rows)(source.covering(tile.voxels[0], tile.voxels[-1] + 1), ref, wanted)
            for tile, ref in zip(lights.tiles, tiling.tiles, strict=True)
        ]

    return parts


def _template_rows(blocks: list[Block], tile: Tile, rows: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(gather(blocks, tile.voxels)[rows].T)


class Fit:
    """The passes over one subjects. With a new store, what they finish is kept in it for a rerun."""

    def __init__(
        self, reader: Reader, lights: Searchlights, shelves: Shelves, new_store: NewStore | None
    ) -> None:
        self._reader, self._lights, self._shelves, self._new_store = reader, lights, shelves, new_store
        self._subjects = reader.subjects.ids
        self._shape = (reader.subjects.has_time.shape[1], lights.voxel_id.size)
        self._edges = even_edges(*self._shape)
        self._touched = blocks_by_tile(lights, np.arange(self._shape[1]), self._edges)

    def refine(self, n_rounds: int) -> Shelf:
        """The template's blocks: the mean of the subjects as they are, then of them rotated onto the last mean."""
        shelf = None
        for number in range(n_rounds):
            blocks = cache(partial(self._add_mean, shelf))
            makers = {str(b): partial(_one_of, blocks, b) for b in range(len(self._edges) - 1)}
            step = f"Refining the template, round {number}" if number else "Averaging the subjects"
            size = 4 * self._shape[0] * self._edges[1]
            shelf = self._shelves.fill(makers, size, step, checkpoint=f"template{number}")
        assert shelf
        return shelf

    def _add_mean(self, earlier: Shelf | None) -> list[Delayed]:
        tiling, layout = Tiling(self._lights), self._reader.layout
        targets = self.by_tile(earlier, tiling) if earlier else [None] * len(tiling.tiles)
        order = sorted(range(len(self._subjects)), key=self._subjects.__getitem__)
        series = [self._reader.series(tiling, index, layout.add(tiling, index)) for index in order]
        means = []
        for tile, target, *subjects in zip(tiling.tiles, targets, *series, strict=True):
            terms = [delayed(_contribute)(tile, own, target) for own in subjects]
            means.append(delayed(_mean)(tree(sum_up, terms)))
        return tiling.add_up(means, None, self._touched, self._edges)

    def by_tile(self, shelf: Shelf, tiling: Tiling) -> list[Delayed]:
        """With the shelf given, a Template."""
        return [
            delayed(np.concatenate)(
                [delayed(_within)(shelf.get(str(b)), self._edges[b], tile) for b in blocks],
            )
            for tile, blocks in zip(tiling.tiles, self._touched, strict=True)
        ]

    def keep(self, shelf: Shelf) -> dict[str, Any]:
        """The template for the model's state; nothing if it has gone into the new store."""
        dims = ("time", "template_voxel")
        blocks = [shelf.get(str(b)) for b in range(len(self._edges) - 1)]
        if not self._new_store:
            parts = compute([delayed(summarise)(block) for block in blocks], "Keeping the template")
            return {"template": (dims, np.concatenate(parts).T)}
        stored = self._new_store.array(
            "template", dims, self._shape, "float32", (self._shape[0], self._edges[1])
        )
        writes = [
            delayed(_write_template)(stored, slice(*ends), block)
            for ends, block in zip(pairwise(self._edges), blocks, strict=True)
        ]
        compute(writes, "Keeping the template")
        return {}

    def make_maps(self, template: Template) -> xr.Dataset:
        """Each subject's arrays; `scale` is 0 for a voxel that was not fitted. `maps` go into a new store."""
        n, lights = len(self._subjects), self._lights
        dims, shape = ("subject", "page", "entry"), (n, lights.tile_pages * len(lights.tiles), PAGE)
        kinds = {"mean": np.float64, "offset": np.float32, "scale": np.float32}
        vectors = {name: np.empty((n, self._shape[1]), kind) for name, kind in kinds.items()}
        maps: Any
        if self._new_store:
            maps = self._new_store.resumed_array("maps", dims, shape, "float32", (1, lights.tile_pages, PAGE))
        else:
            maps = np.empty(shape, np.float32)
        client = active_client()
        threads = sum(client.nthreads().values()) if client else local_threads()
        report(_STEP, 0, n)
        for indices in batches(range(n), max(8 * threads // len(lights.tiles), 1)):
            with listening(lambda *_: None):
                found = list((self._stored if self._new_store else self._gathered)(template, indices, maps))
            for index, rows in zip(indices, found, strict=True):
                for array, row in zip(vectors.values(), rows, strict=True):
                    array[index] = row
            report(_STEP, indices[-1] + 1, n)
        arrays: dict[str, Any] = {name: (("subject", "template_voxel"), x) for name, x in vectors.items()}
        return xr.Dataset(arrays | ({} if self._new_store else {"maps": (dims, maps)}))

    def _stored(self, template: Template, indices: list[int], maps: StoredArray) -> list[np.ndarray]:
        """A subject's vectors are shelved once all its maps are written, and so mark it as done."""
        begin = cache(partial(self._begin, template))

        def maker(index: int) -> Delayed:
            return self._add_subject(*begin(), index, maps)[0]

        makers = {str(index): partial(maker, index) for index in indices}
        shelf = self._shelves.fill(makers, 24 * self._shape[1], _STEP, checkpoint=f"maps{tokenize(indices)}")
        return compute([delayed(summarise)(shelf.get(name)) for name in makers], _STEP)

    def _gathered(self, template: Template, indices: list[int], maps: np.ndarray) -> Iterator[np.ndarray]:
        results = []
        begun = self._begin(template)
        for index in indices:
            vectors, fits = self._add_subject(*begun, index, None)
            results += [delayed(summarise)(vectors), *(delayed(getitem)(fit, 2) for fit in fits)]
        found = batches(compute(results, _STEP), 1 + len(self._lights.tiles))
        for index, (rows, *pages) in zip(indices, found, strict=True):
            np.concatenate(pages, out=maps[index])
            yield rows

    def _begin(self, template: Template) -> tuple[Tiling, list[Delayed]]:
        tiling = Tiling(self._lights)
        return tiling, template(tiling)

    def _add_subject(
        self, tiling: Tiling, targets: list[Delayed], index: int, maps: StoredArray | None
    ) -> tuple[Delayed, list[Delayed]]:
        series = self._reader.series(tiling, index, self._reader.layout.add(tiling, index))
        fits = [
            delayed(_map_tile)(*inputs, maps, index, self._lights.pages(number))
            for number, inputs in enumerate(zip(tiling.tiles, series, targets, strict=True))
        ]
        totals, facts = ([delayed(getitem)(fit, n) for fit in fits] for n in range(2))
        blocks = tiling.add_up(totals, None, self._touched, self._edges)
        return delayed(_vectors)(facts, [delayed(_energy)(block) for block in blocks]), fits


def _one_of(blocks: Callable[[], list[Delayed]], number: int) -> Delayed:
    return blocks()[number]


def _within(block: np.ndarray, start: int, tile: Tile) -> np.ndarray:
    return block[tile.voxels[slice(*np.searchsorted(tile.voxels, [start, start + len(block)]))] - start]


def _write_template(stored: StoredArray, columns: slice, block: np.ndarray) -> None:
    stored[:, columns] = block.T


class _Facts(NamedTuple):
    """Of one subject's voxels in a tile."""

    used: np.ndarray
    mean: np.ndarray
    offset: np.ndarray  # the template's mean over the subject's rows


def _centred(series: Series) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The float32 series less their means; which of them vary by more than round-off; and the means."""
    mean = series.values.mean(axis=1, dtype=np.float64)
    x = np.subtract(series.values, mean[:, None], out=np.empty(series.values.shape, np.float32))
    used = series.present & (np.sqrt(np.vecdot(x, x) / x.shape[1]) > _ROUND_OFF * np.abs(mean))
    x[~used] = 0
    return x, used, mean


def _rotate(tile: Tile, series: Series, template: np.ndarray) -> tuple[Rotated, _Facts]:
    x, used, mean = _centred(series)
    target = np.compress(series.rows, template, axis=1)
    unknown = np.isnan(target)
    n_known = x.shape[1] - unknown.sum(axis=1)
    used &= n_known > 1
    target[unknown] = 0
    offset = (target.sum(axis=1, dtype=np.float64) / np.maximum(n_known, 1)).astype(np.float32)
    target -= offset[:, None]
    target[unknown] = target[~used] = x[~used] = 0
    return fit_tile(tile, series.place.put(x), series.place.put(target), used), _Facts(used, mean, offset)


def _contribute(tile: Tile, series: Series, template: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """The tile's share of the subject in the shared space, and 1 in the cells that the subject has."""
    if template is None:
        total, used, _ = _centred(series)
        total *= tile.shares[:, None]
    else:
        (_, total, _), (used, _, offset) = _rotate(tile, series, template)
        total += (offset * tile.shares)[:, None]
        total[~used] = 0
    return spread(total, series.rows, 1), np.outer(used, series.rows).astype(np.uint16)


def _mean(sums: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    total, count = sums
    return np.divide(total, count, out=np.full_like(total, np.nan), where=count > 0)


def _map_tile(
    tile: Tile, series: Series, template: np.ndarray, stored: StoredArray | None, index: int, pages: slice
) -> tuple[np.ndarray, tuple[Any, ...], np.ndarray | None]:
    rotated, facts = _rotate(tile, series, template)
    maps = np.pad(rotated.maps, (0, (pages.stop - pages.start) * PAGE - rotated.maps.size)).reshape(-1, PAGE)
    if stored:
        stored[index, pages] = maps
    return rotated.total, (tile.voxels, rotated.energy, facts), None if stored else maps


def _energy(block: np.ndarray) -> np.ndarray:
    return np.vecdot(block, block)


def _vectors(tiles: list[tuple[np.ndarray, np.ndarray, _Facts]], energies: list[np.ndarray]) -> np.ndarray:
    """Mean, offset and scale. Rotations that disagree cancel in an average, the more so the more overlap."""
    averaged = np.concatenate(energies)
    local, mean, offset, used = np.zeros((4, averaged.size))
    for voxels, energy, facts in tiles:
        local[voxels] += energy
        used[voxels], mean[voxels], offset[voxels] = facts
    scale = np.sqrt(np.divide(local, averaged, out=np.ones_like(local), where=(averaged > 0) & (local > 0)))
    return np.array([mean, offset, scale]) * used
