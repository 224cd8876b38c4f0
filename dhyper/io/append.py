"""Adding subjects to a stored study."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dhyper.engine.blocks import Block, Stream, fetch, fetch_rows, gather, streams
from dhyper.engine.graph import Graph, batches
from dhyper.errors import InputError, listing
from dhyper.io import writer
from dhyper.io.layout import Layout, count_regions
from dhyper.io.scan import is_path
from dhyper.io.surfaces import STRUCTURES, placed_coordinates
from dhyper.io.timeline import Timeline
from dhyper.store.array import StoredArray, open_arrays
from dhyper.store.draft import Draft, check_space
from dhyper.store.location import RECORD, Location, StoreLike
from dhyper.store.schema import DERIVED_FIELDS, FIELDS, KIND_KEY, PADDING, SURFACE_FIELDS, VERSION_KEY
from dhyper.store.study import PER_SUBJECT, declare_study, finish_study, open_study

_NOWHERE = -1
_BLANK: dict[str, Any] = {"has_voxel": False, "voxel_id": PADDING, "voxel_mean": np.nan, "voxel_std": np.nan}


class _Part(NamedTuple):
    """Some subjects, and which of their rows and runs stands at each of the study's."""

    study: xr.Dataset
    first: int
    rows: np.ndarray
    scans: np.ndarray


def append_subjects(store: StoreLike, study: Any) -> xr.Dataset:
    """Add the subjects of `study`, or of its store, to the study at `store`, and open that anew.

    Runs are matched by name, and rows by their place in the run. What a newcomer lacks is absent. The store
    changes all at once, or not at all. Its data are not copied unless a newcomer needs more columns.
    """
    location = Location.of(store)
    old = _whole(open_study(location), str(location))
    new = _whole(open_study(study) if is_path(study) else study, "study")
    _check_nothing_else(location, old)
    _check_alike(old, new)
    n_old = old.sizes["subject"]
    parts = [_Part(each, first, *_matched(old, each)) for each, first in [(old, 0), (new, n_old)]]
    keys = [_column_keys(each) for each in (old, new)]
    layout = None  # while all keep their columns
    if not np.array_equal(keys[0], keys[1]):
        counts = [count_regions(keys[1][ids != PADDING]) for ids in fetch_rows(new["voxel_id"].data)]
        layout = Layout.fitting([count_regions(keys[0]), *counts])
    stays = layout is None or np.array_equal(np.repeat(*layout), keys[0])
    coordinates = _coordinates(parts, layout)
    sizes = (
        len(coordinates["subject"]),
        old.sizes["time"],
        len(coordinates["voxel_region"]),
        old.sizes["scan"],
    )
    writer.check_writer_memory(*sizes[1:3])

    earlier = open_arrays(location)
    with Draft(location, "study", overwrite=True) as draft:
        stored = declare_study(draft, *sizes)
        if stays and all(earlier[name].is_like(array) for name, array in stored.items()):
            for name, array in stored.items():
                earlier[name].link_into(array)
            parts, keys = parts[1:], keys[1:]
        n_copied = sizes[0] - parts[0].first
        check_space(draft.location, writer.study_bytes(n_copied, *sizes[1:]), "Use a larger disk.")
        for part, own in zip(parts, keys, strict=True):
            _copy(part, own, layout, stored)
        if location.stamp() != earlier["bold"].stamp:
            raise InputError(f"Another job has replaced {location} meanwhile. Append again.")
        warnings = [text for each in (old, new) for text in _made_by(each).get("warnings", [])]
        return finish_study(draft, coordinates, _made_by(old) | ({"warnings": warnings} if warnings else {}))


def _made_by(study: xr.Dataset) -> dict[str, Any]:
    return dict(json.loads(study.attrs.get("made_by", "{}")))


def _whole(study: Any, what: str) -> xr.Dataset:
    if not isinstance(study, xr.Dataset) or not all(name in study.variables for name in FIELDS):
        raise InputError(f"{what} must be a whole study, as ingest gives it, and not its `bold` alone.")
    if not {*FIELDS["bold"].dims, "scan"} <= set(study.dims) or 0 in study["bold"].shape:
        raise InputError(f"{what} is empty or has lost a dimension. Select with lists: sel(subject=['01']).")
    return study.transpose("subject", "time", "scan", "voxel", ...)


def _check_nothing_else(location: Location, study: xr.Dataset) -> None:
    """The store is replaced, and only a study's own fields go into the new one."""
    entries = {entry.rstrip("/").rpartition("/")[2] for entry in location.fs.ls(location.url, detail=False)}
    own = {*FIELDS, *SURFACE_FIELDS, *DERIVED_FIELDS, RECORD, "zarr.json", "made_by", KIND_KEY, VERSION_KEY}
    if others := sorted(name for name in {*entries, *study.attrs} - own if not name.startswith(".")):
        raise InputError(
            f"{location} also holds {listing(others)}, which appending would lose. Move that out."
        )


def _check_alike(old: xr.Dataset, new: xr.Dataset) -> None:
    ids = pd.Index([str(subject) for each in (old, new) for subject in each["subject"].values])
    if ids.has_duplicates:
        raise InputError(f"The study has subject {listing(ids[ids.duplicated()])} already. Leave them out.")
    traits = {
        "the kind of grid": lambda study: json.loads(study["geometry"].values[0])["kind"],
        "having an atlas": lambda study: bool(study["voxel_region"].values.any()),
        "standardize": lambda study: _made_by(study).get("standardize", _made_by(old).get("standardize")),
        "the marks of derived rows": lambda study: [name for name in DERIVED_FIELDS if name in study.coords],
    }
    for name, trait in traits.items():
        if trait(old) != trait(new):
            raise InputError(
                f"The store and the new subjects differ in {name}: {trait(old)!r} and {trait(new)!r}. "
                "Make both in the same way."
            )


def _matched(old: xr.Dataset, new: xr.Dataset) -> tuple[np.ndarray, np.ndarray]:
    """For each row and each run of `old`, the one of `new`."""
    own, given = (
        pd.MultiIndex.from_arrays([each["run_name"].values, each["run_row"].values]) for each in (old, new)
    )
    if given.has_duplicates:
        raise InputError("A row of a run stands twice among the new subjects' rows. Keep one.")
    if (beyond := given[~given.isin(own) & new["has_time"].values.any(axis=0)]).size:
        run, row = beyond[0]
        raise InputError(
            f"The new subjects have {beyond.size} rows that the store lacks, the first being row {row} of run "
            f"{run!r}. It has run {listing(own.unique(0))}. Select the rows that it has, or ingest all together."
        )
    rows = given.get_indexer(own)
    here, t_r = rows != _NOWHERE, (old["t_r"].values, new["t_r"].values[rows])
    if (differs := here & ~np.isclose(*t_r, rtol=1e-3, equal_nan=True)).any():
        raise InputError(
            f"The store has {t_r[0][differs][0]:g} s per frame and the new subjects {t_r[1][differs][0]:g} s, "
            "so their rows are not the same moments. Resample them or, if one is mistaken, ingest with t_r."
        )
    run_of = dict(zip(old["run"].values[here], new["run"].values[rows[here]], strict=True))
    return rows, pd.Index(new["scan"].values).get_indexer([run_of.get(run, 0) for run in old["scan"].values])


def _column_keys(study: xr.Dataset) -> np.ndarray:
    """Each column's region and structure, as `place_keys` counts them."""
    codes = pd.Index(STRUCTURES).get_indexer(study["structure"].values) if "structure" in study.coords else 0
    return study["voxel_region"].values.astype(np.int64) * len(STRUCTURES) + codes


def _taken(values: np.ndarray, places: np.ndarray, axis: int, blank: Any) -> np.ndarray:
    taken = np.take(values, places, axis)
    np.moveaxis(taken, axis, 0)[places == _NOWHERE] = blank
    return taken


def _coordinates(parts: list[_Part], layout: Layout | None) -> dict[str, np.ndarray]:
    """All the fields that the client writes."""
    old = parts[0].study
    names: dict[int, str] = {}
    for part in parts:
        for region, name in part.study["region_name"].to_series().items():
            if names.setdefault(region, name) != name:
                raise InputError(
                    f"Region {region} is {names[region]!r} in the store and {name!r} for the new subjects. "
                    "Ingest them with the same atlas and names."
                )
    absent = Timeline([""], ["1"], [1], [np.nan]).coordinates
    blanks = {name: each.flat[0] for name, each in absent.items()} | dict.fromkeys(DERIVED_FIELDS, "")
    coordinates = {str(name): each.values for name, each in old.coords.items() if "subject" not in each.dims}
    for name, (dims, *_) in (FIELDS | DERIVED_FIELDS).items():
        if dims[0] == "subject" and name in old.coords and name not in (*PER_SUBJECT, "confounds_removed"):
            values = [part.study[name].values for part in parts]
            if dims[1:]:
                places = parts[1].rows if dims[1] == "time" else parts[1].scans
                values[1] = _taken(values[1], places, 1, blanks[name])
            coordinates[name] = np.concatenate(values)
    coordinates["subject"] = np.array(list(map(str, coordinates["subject"])), object)
    return coordinates | (placed_coordinates(layout, names) if layout else {})


def _copy(part: _Part, keys: np.ndarray, layout: Layout | None, stored: Mapping[str, StoredArray]) -> None:
    sources = {name: streams(part.study[name].data) for name in ("bold", *_BLANK)}
    own_ids = fetch_rows(part.study["voxel_id"].data)
    for group in batches(range(part.study.sizes["subject"]), 64):
        graph, writes = Graph(), []
        rows = graph.share(part.rows)
        for number, ids in zip(group, own_ids, strict=False):
            index, columns = part.first + number, np.arange(len(keys), dtype=np.int32)
            if layout:  # the store's own subjects keep their padding, so that their columns stay in step
                kept = (ids != PADDING) | (part.first == 0)
                columns = layout.place(columns[kept], keys[kept])
            add = partial(_add_shard, graph, stored["bold"], index, sources["bold"][number], rows)
            writes += [add(shard.start, columns[shard]) for shard in writer.shards(stored["bold"])]
            shared = graph.share(columns)
            for name in _BLANK:
                whole = sources[name][number].whole(graph)
                writes.append(graph.add(_write_field, stored[name], index, whole, part.scans, shared))
            for name in ("events", "confounds"):
                stored[name][index] = _taken(fetch(part.study[name].data[number]), part.scans, 0, "")
        graph.compute(writes, "Writing the study")


def _add_shard(
    graph: Graph, bold: StoredArray, index: int, source: Stream, rows: Any, start: int, columns: np.ndarray
) -> Any:
    real = columns[columns != _NOWHERE]
    blocks = source.covering(graph, real.min(), real.max() + 1) if real.size else []
    return graph.add(_write_shard, bold, index, start, blocks, rows, graph.share(columns))


def _write_shard(
    bold: StoredArray, index: int, start: int, blocks: list[Block], rows: np.ndarray, columns: np.ndarray
) -> None:
    def chunk(own: np.ndarray) -> np.ndarray:
        values = np.full((len(rows), len(own)), np.nan, np.float32)
        if (real := own != _NOWHERE).any():
            values[:, real] = _taken(
                gather(blocks, own[real]).astype(np.float32, copy=False), rows, 0, np.nan
            )
        return values[None]

    parts = writer.cut(slice(0, len(columns)), bold.chunks[2])
    bold.write_shard((index, 0, start), (chunk(columns[part]) for part in parts))


def _write_field(
    array: StoredArray, index: int, values: np.ndarray, scans: np.ndarray, columns: np.ndarray
) -> None:
    values = _taken(values, columns, -1, _BLANK[array.name])
    array[index] = _taken(values, scans, 0, np.nan) if values.ndim > 1 else values
