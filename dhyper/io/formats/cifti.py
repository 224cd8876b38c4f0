"""Reading CIFTI-2 dense files: runs a batch of frames at a time, and maps."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.cifti2 import BrainModelAxis, LabelAxis, SeriesAxis

from dhyper.errors import InputError, listing
from dhyper.io.formats.base import SurfaceMap, SurfaceScan, as_float32, choose_map, damaged, overlong, reading
from dhyper.store import geometry

_BATCH_BYTES = 48 * 2**20
_READ_BYTES = 2**20


@dataclass(frozen=True)
class CiftiScan(SurfaceScan):
    n_rows: int
    offset: int
    dtype: str
    slope: float
    intercept: float

    @property
    def n_cells(self) -> int:
        return self.n_rows

    def frames(self) -> Iterator[np.ndarray]:
        # The file holds each vertex's frames together, so every batch of frames takes a pass over it.
        size = np.dtype(self.dtype).itemsize
        batch = np.empty(
            (np.clip(_BATCH_BYTES // (size * self.n_rows), 1, self.n_frames), self.n_rows), self.dtype
        )
        reader = np.empty((max(_READ_BYTES // (size * self.n_frames), 1), self.n_frames), self.dtype)
        with reading(self.source, "CIFTI"), open(self.source, "rb") as file:
            for first in range(0, self.n_frames, len(batch)):
                frames = batch[: self.n_frames - first]
                file.seek(self.offset)
                for row in range(0, self.n_rows, len(reader)):
                    part = reader[: self.n_rows - row]
                    if file.readinto(part.reshape(-1).view(np.uint8).data) != part.nbytes:
                        raise EOFError(f"it ends near row {row} of {self.n_rows}")
                    frames[:, row : row + len(part)] = part[:, first : first + len(frames)].T
                for frame in frames:
                    yield as_float32(frame, self.slope, self.intercept)


def is_image(value: Any) -> bool:
    return isinstance(value, nib.Cifti2Image)


def open_scan(image: Any, path: str) -> CiftiScan:
    series, grid = _axes(image, path)
    if isinstance(series, LabelAxis):
        raise InputError(f"{path} holds labels, and a run is needed. Give it as the atlas.")
    data = image.dataobj
    needed = data.offset + int(np.prod(image.shape)) * data.dtype.itemsize
    if (size := os.path.getsize(path)) < needed:
        raise damaged(path, "CIFTI", f"it has {size} of {needed} bytes")
    if extra := (size - needed) // (image.shape[1] * data.dtype.itemsize):
        raise overlong(path, image.shape[0], image.shape[0] + extra)
    timed = isinstance(series, SeriesAxis) and series.unit == "SECOND" and series.step > 0
    return CiftiScan(
        source=path,
        geometry=grid,
        n_frames=image.shape[0],
        t_r=round(float(series.step), 9) if timed else np.nan,
        notes=(),
        time_offset=float(series.start) if timed else 0.0,
        n_rows=image.shape[1],
        offset=data.offset,
        dtype=data.dtype.str,
        slope=float(data.slope),
        intercept=float(data.inter),
    )


def open_map(image: Any, what: str, choice: Any) -> SurfaceMap:
    name = f"The {what} {image.get_filename() or 'image'}"
    maps, grid = _axes(image, name)
    index = choose_map(list(getattr(maps, "name", [""] * len(maps))), choice, name, what)
    with reading(name, "CIFTI"):
        values = np.asarray(image.dataobj[index])
    table = maps.label[index] if isinstance(maps, LabelAxis) else {}
    labels = {int(key): str(label) for key, (label, _) in table.items()}
    return SurfaceMap(name, grid, values, labels, labels)


def _axes(image: Any, name: str) -> tuple[Any, str]:
    """The axis over maps or frames, and the geometry."""
    with reading(name, "CIFTI"):
        axes = [image.header.get_axis(index) for index in range(image.ndim)]
    if [isinstance(axis, BrainModelAxis) for axis in axes] != [False, True]:
        raise InputError(
            f"{name} runs over {listing(type(axis).__name__ for axis in axes)}. A dense file is needed: "
            "dtseries, dscalar or dlabel."
        )
    maps, brain = axes
    if image.shape != (len(maps), len(brain)):
        raise damaged(name, "CIFTI", "its header does not match its data")
    names = np.array([each.removeprefix("CIFTI_STRUCTURE_") for each in brain.name.tolist()])
    meshes = {key.removeprefix("CIFTI_STRUCTURE_"): n for key, n in brain.nvertices.items()}
    on_mesh = np.isin(names, list(meshes))
    grid = geometry.surface(meshes, None if on_mesh.all() else (brain.volume_shape, brain.affine))
    ids = np.empty(len(names), np.int64)
    for part in geometry.structures(grid):
        rows = ~on_mesh if "shape" in part else names == part["name"]
        cells = brain.voxel[rows] if "shape" in part else brain.vertex[rows, None]
        shape = part.get("shape", [part["size"]])
        if ((cells < 0) | (cells >= shape)).any():
            raise damaged(name, "CIFTI", f"it names places outside its {part['name']}")
        ids[rows] = part["offset"] + np.ravel_multi_index(tuple(cells.T), shape)
    if np.unique(ids).size < ids.size:
        raise damaged(name, "CIFTI", "it lists a vertex or voxel twice")
    return maps, geometry.with_brain_models(grid, names, ids)
