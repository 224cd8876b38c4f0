"""A (left, right) pair of GIFTI files: reading runs a frame at a time, reading maps, and making images."""

import re
from collections.abc import Hashable, Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, TypeGuard
from xml.etree.ElementTree import Element, iterparse

import nibabel as nib
import numpy as np
from nibabel.gifti import GiftiDataArray, GiftiMetaData
from nibabel.gifti.parse_gifti_fast import read_data_block
from nibabel.nifti1 import intent_codes

from dhyper.errors import InputError, warn
from dhyper.io.formats.base import (
    LONGEST_T_R,
    GiftiPair,
    ImageAxis,
    MapChoice,
    SurfaceMap,
    SurfaceScan,
    as_float32,
    choose_map,
    damaged,
    is_path,
    reading,
)
from dhyper.store import geometry
from dhyper.store.geometry import HEMISPHERES

_MALFORMED = (KeyError, ValueError, TypeError, AttributeError)
_NOT_VALUES = ("pointset", "triangle", "node index")


class _Header(NamedTuple):
    n_vertices: int
    n_frames: int
    t_r: float


@dataclass(frozen=True)
class GiftiScan(SurfaceScan):
    files: tuple[tuple[str, _Header], ...]

    @property
    def n_cells(self) -> int:
        return sum(header.n_vertices for _, header in self.files)

    @property
    def paths(self) -> tuple[str, ...]:
        return tuple(path for path, _ in self.files)

    def frames(self) -> Iterator[np.ndarray]:
        for sides in zip(*(_frames(*file) for file in self.files), strict=True):
            yield as_float32(np.concatenate(sides))


def is_one(value: object) -> bool:
    return isinstance(value, nib.GiftiImage) or (is_path(value) and str(value).lower().endswith(".gii"))


def is_pair(value: object) -> TypeGuard[GiftiPair]:
    """(left, right), of which one may be None."""
    sides = value if isinstance(value, list | tuple) else []
    return len(sides) == 2 and any(map(is_one, sides)) and all(side is None or is_one(side) for side in sides)


def open_scan(pair: GiftiPair) -> GiftiScan:
    sides = {
        side: (str(path), _header(str(path), side))
        for side, path in zip(HEMISPHERES, pair, strict=True)
        if path
    }
    files = tuple(sides.values())
    (path, first), (other_path, other) = files[0], files[-1]
    if len({tuple(re.findall(r"run[-_]?0*(\d+)", Path(each).name)) for each in (path, other_path)}) > 1:
        raise InputError(f"{path} and {other_path} are two runs. Give each run as a pair, (left, right).")
    if first.n_frames != other.n_frames:
        raise InputError(
            f"{path} has {first.n_frames} frames and {other_path} has {other.n_frames}. "
            "Give the two hemispheres of one run."
        )
    grid = geometry.surface({side: header.n_vertices for side, (_, header) in sides.items()})
    return GiftiScan(path, grid, first.n_frames, first.t_r if first.t_r == other.t_r else np.nan, (), files)


def open_map(pair: GiftiPair, what: str, choice: MapChoice) -> SurfaceMap:
    values, labels, names = {}, list[dict[int, str]](), []
    for side, source in zip(HEMISPHERES, pair, strict=True):
        labels.append({})
        if source is None:
            continue
        name = str(source.get_filename() or "image" if isinstance(source, nib.GiftiImage) else source)
        with reading(name, "GIFTI", *_MALFORMED):
            image = source if isinstance(source, nib.GiftiImage) else nib.GiftiImage.from_filename(source)
        metas = [image.meta, *(array.meta for array in image.darrays)]
        _check_side(name, side, [meta.get("AnatomicalStructurePrimary") for meta in metas])
        for array in image.darrays:
            _check_values(name, array.intent, array.data.shape, most_columns=1)
        maps = [array.meta.get("Name", "") for array in image.darrays]
        values[side] = image.darrays[choose_map(maps, choice, f"The {what} {name}", what)].data.ravel()
        labels[-1] = {int(each.key): getattr(each, "label", None) or "" for each in image.labeltable.labels}
        names.append(name)
    grid = geometry.surface({side: len(each) for side, each in values.items()})
    return SurfaceMap(f"The {what} {names[0]}", grid, np.concatenate(list(values.values())), *labels)


def _arrays(path: str) -> Iterator[tuple[Element, Element]]:
    """The root, with each DataArray in turn. nibabel would hold the whole file."""
    with reading(path, "GIFTI"), open(path, "rb") as file:
        events = iterparse(file, ("start", "end"))
        _, root = next(events)
        for event, element in events:
            if event == "end" and element.tag == "DataArray":
                yield root, element
                element.clear()


def _shape(array: Element) -> tuple[int, ...]:
    return tuple(int(array.attrib[f"Dim{axis}"]) for axis in range(int(array.attrib["Dimensionality"])))


def _header(path: str, side: str) -> _Header:
    with closing(_arrays(path)) as arrays, reading(path, "GIFTI", StopIteration, *_MALFORMED):  # type: ignore[type-var]
        root, first = next(arrays)
        pairs = [*root.findall("MetaData/MD"), *first.findall("MetaData/MD")]
        meta = {each.findtext("Name", "").strip(): each.findtext("Value", "").strip() for each in pairs}
        shape, n_arrays = _shape(first), int(root.attrib["NumberOfDataArrays"])
        intent, step = intent_codes.code[first.attrib["Intent"]], float(meta.get("TimeStep") or 0)
    _check_side(path, side, [meta.get("AnatomicalStructurePrimary")])
    _check_values(path, intent, shape, most_columns=np.inf if n_arrays == 1 else 1)
    t_r = step / 1000 if step >= LONGEST_T_R else step  # FreeSurfer writes milliseconds
    return _Header(shape[0], n_arrays * int(np.prod(shape[1:])), t_r if t_r > 0 else np.nan)


def _frames(path: str, header: _Header) -> Iterator[np.ndarray]:
    count = 0
    for _, element in _arrays(path):
        with reading(path, "GIFTI", *_MALFORMED):
            array = GiftiDataArray(
                datatype=element.attrib["DataType"],
                encoding=element.attrib["Encoding"],
                endian=element.get("Endian", "LittleEndian"),
                ordering=element.attrib["ArrayIndexingOrder"],
                ext_fname=element.get("ExternalFileName", ""),
                ext_offset=int(element.get("ExternalFileOffset") or 0),
            )
            array.dims = list(_shape(element))
            frames = (
                read_data_block(array, path, element.findtext("Data"), False).reshape(array.dims[0], -1).T
            )
        count += len(frames)
        if frames.shape[1] != header.n_vertices or count > header.n_frames:
            raise damaged(path, "GIFTI", "its arrays differ from what it begins with")
        yield from frames
    if count < header.n_frames:
        raise damaged(path, "GIFTI", f"it has {count} of {header.n_frames} frames")


def _check_values(name: str, intent: Hashable, shape: tuple[int, ...], most_columns: float) -> None:
    if intent_codes.label[intent] in _NOT_VALUES or np.prod(shape[1:]) > most_columns or 0 in shape:
        raise InputError(
            f"{name} holds a {intent_codes.label[intent]!r} array of shape {shape}, and a value for every "
            "vertex is needed. Give a func, shape or label file."
        )


def _check_side(name: str, side: str, stated: list[str | None]) -> None:
    """Refuse a file whose metadata or name put it in the other hemisphere."""
    other = "Right" if side == HEMISPHERES[0] else "Left"
    named = rf"(^|_)hemi-{other[0]}[_.]|(^|\.){other[0].lower()}h\.|\.{other[0]}\."
    if f"Cortex{other}" in stated or re.search(named, Path(name).name):
        raise InputError(f"{name} is of the {other.lower()} hemisphere. Give GIFTI files as (left, right).")


def cell_positions(grid: str, voxel_id: np.ndarray) -> tuple[np.ndarray, int]:
    """Where these vertices stand in a frame of both hemispheres, and how many vertices it has."""
    return voxel_id, sum(part["size"] for part in geometry.structures(grid))


def make_image(data: np.ndarray, grid: str, axis: ImageAxis) -> tuple[nib.GiftiImage | None, ...]:
    """A (left, right) pair of images of (frame, vertex) values."""
    if data.dtype == np.float64:  # which GIFTI does not allow
        with np.errstate(over="ignore"):
            exact, data = data, data.astype(np.float32)
        if lost := np.count_nonzero(~np.isclose(data, exact, rtol=1e-6, atol=0, equal_nan=True)):
            warn(f"GIFTI holds float32, and {lost} values are too large or too small for it. Rescale them.")
    intent = "NIFTI_INTENT_TIME_SERIES" if axis.t_r else "NIFTI_INTENT_NONE"
    notes = [{"Name": name} | ({"TimeStep": repr(axis.t_r)} if axis.t_r else {}) for name in axis.names]
    pair = dict.fromkeys(HEMISPHERES)
    for part in geometry.structures(grid):
        rows = data[:, part["offset"] : part["offset"] + part["size"]]
        pair[part["name"]] = nib.GiftiImage(
            meta=GiftiMetaData(AnatomicalStructurePrimary=part["name"].title().replace("_", "")),
            darrays=[GiftiDataArray(row, intent, meta=note) for row, note in zip(rows, notes, strict=True)],
        )
    return tuple(pair.values())
