"""Opening a model of format 1 as one of format 2. Its store is never changed.

In format 1, what an aligner chose was JSON. A piecewise model packed its regions' arrays end to end, and a
searchlight model its rotations. Here they become labelled arrays over regions, and the large ones are unpacked
lazily, by the tasks that read them. The other estimators' models are the same in both formats.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask.tokenize import tokenize

from dhyper.store.array import StoredArray
from dhyper.store.model_schema import blank
from dhyper.store.schema import Json

Arrays = dict[str, StoredArray | xr.Variable]
Variables = dict[str, xr.Variable]
# Given an array's name, it yields rows of a block and their values, which may be short of the block's width.
Reader = Callable[[str], Iterable[tuple[np.ndarray, np.ndarray]]]

_BLOCK_BYTES = 2**24
_COORDINATES = [
    *("time", "run", "run_name", "run_row", "t_r", "label", "has_time", "class", "region", "region_name"),
    *("template_voxel", "centre", "n_members", "member_voxel", "member_weight"),
]
_KEPT_SETTINGS = ("estimator", "parameters", "numbered", "one_layout", "targets")


def from_format_1(settings: Json, stored: Mapping[str, StoredArray]) -> tuple[Json, Arrays]:
    """The settings and arrays that format 2 would hold."""
    new = {name: settings[name] for name in _KEPT_SETTINGS if name in settings}
    if "pieces" in settings:
        arrays = _piecewise(settings, stored)
    elif "searchlight_centre" in stored:
        arrays = _searchlights(stored)
        new["parameters"] = new["parameters"] | {"estimator": None, "meshes": None}
    elif "facts" in settings:
        arrays = _whole_brain(settings | settings.get("inner", {}), stored)
    else:
        return settings, dict(stored)
    warnings = {region: texts for region, texts in settings.get("warnings", {}).items() if texts}
    return new | {"warnings": warnings, "coordinates": _COORDINATES}, arrays


# One region


def _whole_brain(settings: Json, stored: Mapping[str, StoredArray]) -> Arrays:
    shared = {name: _loaded(array) for name, array in stored.items() if "subject" not in array.dims}
    own: Arrays = {name: array for name, array in stored.items() if "subject" in array.dims}
    changed: Variables = {name: _loaded(stored[name]) for name in ("network", "n_rounds") if name in own}
    name = "rows" if "rows" in own else "maps"
    changed[name] = xr.Variable(stored[name].dims, stored[name].lazy((1, *stored[name].chunks[1:])))
    same = {name: array for name, array in own.items() if name not in changed}
    return {**_shared(settings, shared), **same, **_own(settings, changed)}


def _loaded(array: StoredArray) -> xr.Variable:
    values = array[()]
    return xr.Variable(array.dims, values.astype(object) if array.kind == "str" else values)


def _own(settings: Json, old: Variables) -> Variables:
    """The arrays of one subject, or of several, for one region."""
    new = dict(old)
    if "rows" in new:  # a kernel multiplies new rows by its training rows, so those are its maps
        new["maps"] = new.pop("rows")
    if "network" in new:
        widths, network, done = settings["parameters"]["hidden_layers"], new["network"], new.pop("n_rounds")
        n_hidden = widths[0] + sum((a + 1) * b for a, b in pairwise(widths))
        last = network.values[..., n_hidden:].reshape(*done.shape, widths[-1] + 1, -1)
        new["maps"] = new["maps"].roll(product=widths[0])  # the first layer came after the linear map
        new["network"] = network[..., :n_hidden]
        new["output_layer"] = xr.Variable((*done.dims, "unit", "component"), last)
        new["diverged_in"] = (done + 1) * (done < len(settings["facts"]["losses"]))
    return new


def _shared(settings: Json, old: Variables) -> Variables:
    """What the subjects of one region share: its template, and what the fit chose."""
    facts, new = settings["facts"], dict(old)
    new.pop("pair_scores", None)  # they follow from the class means
    if "class_template" in new:
        new["template"] = new.pop("class_template")
        new["class"] = xr.Variable("class", np.array(facts["classes"], object))
    else:
        new["has_time"] = xr.Variable("time", np.isfinite(new["template"].values[:, 0]))
    chosen = {"n_components": new["template"].shape[1]}
    if settings["estimator"] == "ProcrustesHyperalignment":
        columns = [new.pop(name).values for name in ("template", "remainder") if name in new]
        new["template"] = xr.Variable(("time", "direction"), np.hstack(columns))
    if "tuning" in new:
        new["tuning"] = xr.Variable(("candidate_ridge", *new["tuning"].dims[1:]), new["tuning"].values)
        new["candidate_ridges"] = xr.Variable("candidate_ridge", new.pop("ridge").values)
    if "losses" in facts:
        chosen["n_rounds"] = len(facts["losses"])
        new["losses"] = xr.Variable("round", np.array(facts["losses"] or [np.nan]))
    if "validation" in facts:
        new["validation"] = xr.Variable("tried_round", np.array(facts["validation"]))
    return new | {name: xr.Variable((), value) for name, value in (chosen | _choice(facts)).items()}


def _choice(facts: Json) -> Json:
    choice: Json = {
        name: np.nan if facts[name] is None else facts[name] for name in ("ridge", "epsilon") if name in facts
    }
    if "rank" in facts:
        choice |= {"rank": facts["rank"], "ridge": np.nan, "epsilon": 0.0}
    if "solver" in facts:
        choice["exact"] = facts["solver"] == "exact"
    if "lens" in facts:
        choice["gamma_setting"] = facts["lens"]["gamma"]
    return choice


# Arrays over many regions


class _Layout(NamedTuple):
    """An array's dimensions after subject and region, voxel or member; their sizes; and its type."""

    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _widen(layouts: dict[str, _Layout], name: str, array: xr.Variable) -> None:
    """Make room for a region's array."""
    shape = tuple(map(max, layouts[name].shape, array.shape)) if name in layouts else array.shape
    layouts[name] = _Layout(tuple(map(str, array.dims)), shape, array.dtype)


def _edges(length: int, nbytes: float) -> list[int]:
    """Where to cut an axis into even blocks, of data that take so many bytes in all."""
    n_blocks = int(np.clip(math.ceil(nbytes / _BLOCK_BYTES), 1, length))
    return [length * number // n_blocks for number in range(n_blocks + 1)]


def _block(name: str, layout: _Layout, length: int, read: Reader) -> np.ndarray:
    block = np.full((length, *layout.shape), blank(name, layout.dtype), layout.dtype)
    for rows, values in read(name):
        corner = tuple(slice(size) for size in values.shape[1:])
        block[(slice(None), *corner)][rows] = values
    return block


def _subject_block(name: str, layout: _Layout, length: int, read: Reader) -> np.ndarray:
    return _block(name, layout, length, read)[None]


def _lazy(
    source: StoredArray,
    name: str,
    first: tuple[str, ...],
    layout: _Layout,
    edges: Sequence[int],
    readers: Sequence[Sequence[Reader]],
) -> xr.Variable:
    """An array over the `first` dimensions, from each subject's reader of each block. A shared one has one row."""
    key, by_subject = f"unpack-{name}-{tokenize(source.stamp, source.store.url)}", len(first) > 1
    lengths, graph = np.diff(edges).tolist(), {}
    for subject, own in enumerate(readers):
        for number, (length, read) in enumerate(zip(lengths, own, strict=True)):
            place = (*[subject] * by_subject, number, *[0] * len(layout.shape))
            graph[key, *place] = (
                partial(_subject_block if by_subject else _block, name, layout, length, read),
            )
    chunks = (*[(1,) * len(readers)] * by_subject, tuple(lengths), *((size,) for size in layout.shape))
    return xr.Variable((*first, *layout.dims), da.Array(graph, key, chunks, layout.dtype))


# Piecewise models

_PAGES = ("singles", "doubles")  # a region's float32 arrays, and its others, each end to end on whole pages
_SLOT_DIMS = ("voxel", "feature", "byte")  # along these, the regions lie side by side
_SIGNATURES, _TRENDS = 64, 10  # how many regions' signatures make that of the model, and its width


def _piecewise(settings: Json, stored: Mapping[str, StoredArray]) -> Arrays:
    # A region that was left out has only its warning.
    ids = np.array(sorted(map(int, {*settings["pieces"], *settings["warnings"]})), np.int32)
    packed = (*_PAGES, "layout", "has_piece")
    kept = {name: array for name, array in stored.items() if "subject" in array.dims and name not in packed}
    # What the whole model holds has precedence: with connectivity, the regions' means are those of profiles.
    arrays: Arrays = {
        **_shared_of_regions(settings, stored, ids),
        **_own_of_regions(settings, stored, ids),
        **kept,
    }
    if "targets" in settings:
        for name in arrays.keys() & {"offset", "inverse_offset"}:
            arrays[name] = xr.Variable(arrays[name].dims, np.zeros(arrays[name].shape))
    arrays["region"] = xr.Variable("region", ids)
    if "region_name" in stored:
        names = dict(zip(stored["region"][()].tolist(), stored["region_name"][()].tolist(), strict=True))
        arrays["region_name"] = xr.Variable(
            "region", np.array([names.get(r, str(r)) for r in ids.tolist()], object)
        )
    return arrays


def _unpack_shared(piece: Json, numbers: np.ndarray, texts: list[list[str]]) -> Variables:
    old = {}
    for name, (dims, shape, dtype, place) in piece["state"].items():
        flat = texts[place] if dtype == "object" else numbers[place : place + math.prod(shape)]
        old[name] = xr.Variable(dims, np.array(flat, dtype).reshape(shape))
    return _shared(piece["settings"], old)


def _read_shared(
    numbers: StoredArray, texts: list[list[str]], pieces: Sequence[Json | None], name: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    values = numbers[()]
    for row, piece in enumerate(pieces):
        if piece and name in (shared := _unpack_shared(piece, values, texts)):
            yield np.array([row]), shared[name].values[None]


def _shared_of_regions(settings: Json, stored: Mapping[str, StoredArray], ids: np.ndarray) -> Variables:
    """Every region is unpacked once, for the sizes and the small arrays. Templates and tuning are not kept."""
    source, texts = stored["piece_state"], settings["texts"]
    numbers, pieces = source[()], [settings["pieces"].get(str(region)) for region in ids]
    common: Variables = {}
    layouts: dict[str, _Layout] = {}
    small: dict[str, list[tuple[np.ndarray, np.ndarray]]] = {}
    signatures, step = [], -(-len(settings["pieces"]) // _SIGNATURES)
    for number, row in enumerate(row for row, piece in enumerate(pieces) if piece):
        for name, array in _unpack_shared(pieces[row], numbers, texts).items():
            if name == "signature":
                signatures += [array.values] * (number % step == 0)
            elif name in ("has_time", "label") and name in common:  # a region may lack rows that others have
                common[name] = common[name].where(common[name].astype(bool), array)
            elif name in _COORDINATES:
                common[name] = array
            else:
                _widen(layouts, name, array)
                if array.ndim < 2:
                    small.setdefault(name, []).append((np.array([row]), array.values[None]))
    if signatures:
        vectors, values, _ = np.linalg.svd(np.hstack(signatures), full_matrices=False)
        common["signature"] = xr.Variable(("time", "trend"), (vectors * values)[:, :_TRENDS])
    for name, layout in layouts.items():
        if name in small:
            common[name] = xr.Variable(
                ("region", *layout.dims), _block(name, layout, ids.size, small.__getitem__)
            )
        else:
            edges = _edges(ids.size, ids.size * layout.nbytes)
            readers = [partial(_read_shared, source, texts, pieces[a:b]) for a, b in pairwise(edges)]
            common[name] = _lazy(source, name, ("region",), layout, edges, [readers])
    return common


class _Placed(NamedTuple):
    """Where one region of a subject lies in a block."""

    record: Json  # "arrays": {name: [dims, shape, type]}, "pages": {kind: [first, end]}, and "settings"
    rows: np.ndarray  # of the block
    own_rows: np.ndarray | None  # of the region's array; None if all of it is one row


def _unpack_own(record: Json, cells: Mapping[str, np.ndarray]) -> Variables:
    """One subject's arrays for a region, from the cells that start at the region's first pages."""
    ends, own = dict.fromkeys(_PAGES, 0), {}
    for name, (dims, shape, dtype) in record["arrays"].items():
        kind = "singles" if dtype == "float32" else "doubles"
        start, ends[kind] = ends[kind], ends[kind] + math.prod(shape)
        own[name] = xr.Variable(dims, cells[kind][start : ends[kind]].reshape(shape).astype(dtype))
    return _own(record["settings"], own)


def _read_own(
    pages: Mapping[str, StoredArray], subject: int, regions: Sequence[_Placed], name: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    if not regions:
        return
    spans = {kind: np.array([region.record["pages"][kind] for region in regions]) for kind in _PAGES}
    read = {kind: pages[kind][subject, span.min() : span.max()] for kind, span in spans.items()}
    starts = {kind: span[:, 0] - span.min() for kind, span in spans.items()}
    for number, (record, rows, own_rows) in enumerate(regions):
        cells = {kind: read[kind][starts[kind][number] :].ravel() for kind in _PAGES}
        values = _unpack_own(record, cells)[name].values
        yield rows, values[None] if own_rows is None else values[own_rows]


def _placed(
    records: Json, of_slot: np.ndarray, edges: Sequence[int], *, by_slot: bool
) -> list[list[_Placed]]:
    """The regions in each block of an axis, from the region id of each of its slots."""
    blocks: list[list[_Placed]] = [[] for _ in edges[1:]]
    order = np.argsort(of_slot, kind="stable")
    regions, starts = np.unique(of_slot[order], return_index=True)
    for region, slots in zip(map(str, regions), np.split(order, starts[1:]), strict=True):
        numbers = np.searchsorted(edges, slots, "right") - 1
        for number in np.unique(numbers) if region in records else ():
            inside = np.flatnonzero(numbers == number)
            blocks[number].append(
                _Placed(records[region], slots[inside] - edges[number], inside if by_slot else None)
            )
    return blocks


def _own_layouts(all_records: Sequence[Json]) -> dict[str, dict[str, _Layout]]:
    """The subjects' arrays, by the dimension along which the regions lie."""
    layouts: dict[str, dict[str, _Layout]] = {}
    distinct = {str(record["arrays"]): record for records in all_records for record in records.values()}
    for record in distinct.values():
        zeros = np.broadcast_to(0.0, sum(math.prod(shape) for _, shape, _ in record["arrays"].values()))
        for name, array in _unpack_own(record, dict.fromkeys(_PAGES, zeros)).items():
            dim = next((dim for dim in _SLOT_DIMS if dim in array.dims[:1]), "region")
            _widen(layouts.setdefault(dim, {}), name, array if dim == "region" else array[0])
    return layouts


def _own_of_regions(settings: Json, stored: Mapping[str, StoredArray], ids: np.ndarray) -> Variables:
    """Subjects of one `fit` or `add_subjects` share a layout, which has a record of each region's arrays."""
    pages = {kind: stored[kind] for kind in _PAGES}
    all_records = [
        {
            region: record | {"settings": settings["pieces"][region]["settings"]}
            for region, record in each.items()
        }
        for each in settings["layouts"]
    ]
    layout_of, layouts, own = stored["layout"][()].tolist(), _own_layouts(all_records), {}
    packed_bytes = sum(math.prod(each.shape[1:]) * each.dtype.itemsize for each in pages.values())

    def unpack(dim: str, slots: Sequence[np.ndarray], kinds: Sequence[int]) -> None:
        """Subject i has the region ids `slots[kinds[i]]` along the dimension."""
        length = max(map(len, slots))
        edges = _edges(length, max(packed_bytes, *(length * each.nbytes for each in layouts[dim].values())))
        blocks = {
            (kind, layout): _placed(all_records[layout], slots[kind], edges, by_slot=dim != "region")
            for kind, layout in set(zip(kinds, layout_of, strict=True))
        }
        readers = [
            [partial(_read_own, pages, subject, regions) for regions in blocks[key]]
            for subject, key in enumerate(zip(kinds, layout_of, strict=True))
        ]
        for name, layout in layouts[dim].items():
            own[name] = _lazy(pages["singles"], name, ("subject", dim), layout, edges, readers)

    unpack("region", [ids], [0] * len(layout_of))
    unpack("voxel", [stored["voxel_region"][layout_of.index(n)] for n in range(len(all_records))], layout_of)
    if "feature" in layouts:  # of generalized hyperalignment
        widths = [
            [records[r]["arrays"]["has_feature"][1][0] if r in records else 1 for r in map(str, ids)]
            for records in all_records
        ]
        slots = [np.repeat(ids, each) for each in widths]
        unpack("feature", slots, layout_of)
        table = np.array([np.pad(each, (0, max(map(len, slots)) - each.size)) for each in slots])
        own["feature_region"] = xr.Variable(("subject", "feature"), table[layout_of])
        own |= {name: own[name].compute(scheduler="synchronous") for name in ("n_features", "map_bytes")}
        unpack("byte", [np.repeat(ids, each) for each in own["map_bytes"].values], range(len(layout_of)))
    return own


# Searchlight models

_ENTRIES_PER_PAGE = 1024


def _searchlights(stored: Mapping[str, StoredArray]) -> Arrays:
    """Procrustes searchlights whose components are their own members, so that `to_voxels` is the identity.

    Format 1 mapped a row to (x - mean) @ averaged rotations * scale + offset, with all three vectors over voxels.
    """
    sizes, members = stored["searchlight_size"][()], stored["searchlight_member"][()]
    n_subjects, n_times, width = stored["scale"].shape[0], stored["template"].shape[0], int(sizes.max())
    fitted = np.zeros(stored["scale"].shape[1], bool)
    for subject in range(n_subjects):
        fitted |= stored["scale"][subject] > 0
    bounds, starts, rows = np.cumsum([0, *sizes]), _rotation_starts(stored, sizes), stored["shared_rows"][()]
    edges = _edges(sizes.size, 4 * sizes.size * width * max(width, n_times))
    runs = [
        _Searchlights(stored, sizes[a:b], starts[a:b], members[bounds[a] : bounds[b]], rows)
        for a, b in pairwise(edges)
    ]
    shared = [[run.read for run in runs]]
    own = [[replace(run, subject=subject).read for run in runs] for subject in range(n_subjects)]
    by_component = _Layout(("component",), (width,), np.dtype("float32"))
    layouts = {
        "template": (("searchlight",), _Layout(("time", "direction"), (n_times, width), np.dtype("float32"))),
        "to_voxels": (("member",), by_component),
        "offset": (("subject", "searchlight"), by_component),
        "maps": (("subject", "member"), by_component),
        "patterns": (("subject", "member"), by_component),
        "mean": (("subject", "member"), _Layout((), (), np.dtype("float64"))),
        "has_member": (("subject", "member"), _Layout((), (), np.dtype("bool"))),
    }
    renamed = {
        "shared_rows": "has_time",
        "searchlight_voxel_id": "template_voxel",
        "searchlight_centre": "centre",
        "searchlight_size": "n_members",
        "searchlight_member": "member_voxel",
    }
    gone = ("scale", "searchlight_weight", "searchlight_tile_size")
    arrays: Arrays = {renamed.get(name, name): array for name, array in stored.items() if name not in gone}
    arrays["member_weight"] = xr.Variable("member", stored["searchlight_weight"][()] * fitted[members])
    arrays["gain"] = xr.Variable("searchlight", np.ones(sizes.size))
    arrays["n_components"] = xr.Variable(
        "searchlight", sizes * np.logical_or.reduceat(fitted[members], bounds[:-1])
    )
    for name, (first, layout) in layouts.items():
        cuts = bounds[edges].tolist() if "member" in first else edges
        arrays[name] = _lazy(stored["maps"], name, first, layout, cuts, own if "subject" in first else shared)
    return arrays


def _rotation_starts(stored: Mapping[str, StoredArray], sizes: np.ndarray) -> np.ndarray:
    """Rotations lie end to end in groups, each of which has the same number of pages."""
    counts = stored["searchlight_tile_size"][()]
    room = stored["maps"].shape[1] // counts.size * _ENTRIES_PER_PAGE
    groups = np.split(sizes.astype(int) ** 2, np.cumsum(counts)[:-1])
    return np.concatenate([number * room + np.cumsum(each) - each for number, each in enumerate(groups)])


@dataclass(frozen=True)
class _Searchlights:
    """A run of searchlights, whose arrays make one block."""

    stored: Mapping[str, StoredArray]
    sizes: np.ndarray  # (searchlight,)
    starts: np.ndarray  # (searchlight,): the first entry of its rotation
    members: np.ndarray  # (member,): positions among the template's voxels
    rows: np.ndarray  # (time,): those that were fitted
    subject: int = 0

    def read(self, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """A Reader."""
        places = np.split(np.arange(self.members.size), np.cumsum(self.sizes)[:-1])
        if name in ("template", "offset"):
            values = self._template() if name == "template" else self._of_members("offset")
            return ((np.array([row]), values[None, ..., own]) for row, own in enumerate(places))
        if name == "to_voxels":
            return ((own, np.eye(own.size)) for own in places)
        if name in ("maps", "patterns"):
            return zip(places, self._rotations(places, inverse=name == "patterns"), strict=True)
        values = self._of_members("mean") if name == "mean" else self._of_members("scale") > 0
        return iter([(np.arange(values.size), values)])

    def _of_members(self, name: str) -> np.ndarray:
        return self.stored[name][self.subject][self.members]

    def _template(self) -> np.ndarray:
        """(time, member). A cell that no subject had becomes its voxel's mean, since only whole rows may be NaN."""
        voxels, members = np.unique(self.members, return_inverse=True)
        values = self.stored["template"][:, voxels]
        known = np.isfinite(values)
        means = np.nansum(values, axis=0) / np.maximum(known.sum(axis=0), 1)
        return np.where(self.rows[:, None], np.where(known, values, means), np.nan)[:, members]

    def _rotations(self, places: list[np.ndarray], *, inverse: bool) -> Iterator[np.ndarray]:
        """Each (member, component) rotation, with the scale of its components. An unfitted voxel has scale 0."""
        first = int(self.starts[0]) // _ENTRIES_PER_PAGE
        end = -(-int(self.starts[-1] + self.sizes[-1] ** 2) // _ENTRIES_PER_PAGE)
        entries, scale = self.stored["maps"][self.subject, first:end].ravel(), self._of_members("scale")
        factor = np.divide(1, scale, out=np.zeros_like(scale), where=scale > 0) if inverse else scale
        for start, own in zip(self.starts - first * _ENTRIES_PER_PAGE, places, strict=True):
            rotation = entries[start : start + own.size**2].reshape(own.size, own.size)
            yield rotation * (scale[own, None] > 0) * factor[own]
