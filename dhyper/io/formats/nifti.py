"""Reading NIfTI runs a frame at a time, and placing masks and atlases on their grid."""

import itertools
import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import nibabel as nib
import numpy as np
from isal import igzip
from nibabel.affines import apply_affine, voxel_sizes
from nibabel.openers import ImageOpener
from nibabel.orientations import apply_orientation, inv_ornt_aff, io_orientation
from nibabel.spatialimages import HeaderDataError

from dhyper.errors import InputError
from dhyper.io.formats.base import (
    LONGEST_T_R,
    Map,
    OnGrid,
    Scan,
    as_float32,
    damaged,
    nearest,
    overlong,
    reading,
)
from dhyper.store import geometry

_SECONDS = {8: 1.0, 16: 1e-3, 24: 1e-6}  # by the time bits of `xyzt_units`


@dataclass(frozen=True)
class NiftiScan(Scan):
    shape: tuple[int, ...]
    data_file: str
    offset: int
    dtype: str
    slope: float
    intercept: float

    @property
    def n_cells(self) -> int:
        return math.prod(self.shape)

    @property
    def paths(self) -> tuple[str, ...]:
        return self.source, self.data_file

    def frames(self) -> Iterator[np.ndarray]:
        raw = np.empty(self.n_cells, self.dtype)
        opener: Any = igzip.open if self.data_file.lower().endswith(".gz") else ImageOpener
        with reading(self.source, "NIfTI"), opener(self.data_file, "rb") as file:
            file.read(self.offset)
            for number in range(self.n_frames):
                if file.readinto(raw.view(np.uint8).data) != raw.nbytes:
                    raise EOFError(f"it ends in frame {number} of {self.n_frames}")
                yield as_float32(raw, self.slope, self.intercept)
            # Reading to the end also makes gzip check its checksum.
            if extra := sum(len(rest) == raw.nbytes for rest in iter(lambda: file.read(raw.nbytes), b"")):
                raise overlong(self.source, self.n_frames, self.n_frames + extra)

    def positions(self, voxel_id: np.ndarray) -> np.ndarray:
        return np.ravel_multi_index(np.unravel_index(voxel_id, self.shape), self.shape, order="F")

    def describe_voxel(self, voxel_id: int) -> str:
        return str(tuple(map(int, np.unravel_index(voxel_id, self.shape))))


class NiftiMap(Map):
    def __init__(self, image: Any, what: str, *, from_file: bool) -> None:
        self.name = f"The {what} {image.get_filename() or 'image'}"
        if len(image.shape) < 3 or math.prod(image.shape[3:]) != 1:
            raise InputError(f"{self.name} has shape {image.shape}, and one volume is needed.")
        _check_real(image, self.name)
        affine, self.notes = _affine(image.header, self.name) if from_file else (image.affine, ())
        if affine is None:
            raise InputError(f"{self.name} has no affine, so it cannot be placed.")
        with reading(self.name, "NIfTI"):
            values = np.asarray(image.dataobj).reshape(image.shape[:3])
        # In one orientation, a point midway between two cells falls the same way however the file is flipped.
        orientation = io_orientation(affine)
        self.values = apply_orientation(values, orientation)
        self.affine = affine @ inv_ornt_aff(orientation, values.shape)

    def sample(self, values: np.ndarray, scan: OnGrid, voxel_id: np.ndarray) -> np.ndarray:
        return nearest(values, self.affine, json.loads(scan.geometry), voxel_id)


def is_image(value: Any) -> bool:
    return isinstance(value, nib.Nifti1Pair)


def open_scan(image: Any, path: str) -> NiftiScan:
    shape, header, data = image.shape, image.header, image.dataobj
    if len(shape) < 4 or math.prod(shape[4:]) != 1 or 0 in shape:
        raise InputError(f"{path} has shape {shape}, and a run is one 4-D file. Join its volumes first.")
    _check_real(image, path)
    affine, notes = _affine(header, path)
    data_file = image.file_map["image"].filename
    frame_bytes = math.prod(shape[:3]) * data.dtype.itemsize
    needed = data.offset + shape[3] * frame_bytes
    if data_file.lower().endswith((".nii", ".img")):
        if (size := os.path.getsize(data_file)) < needed:
            raise damaged(path, "NIfTI", f"it has {size} of {needed} bytes")
        if extra := (size - needed) // frame_bytes:
            raise overlong(path, shape[3], shape[3] + extra)
    return NiftiScan(
        source=path,
        geometry=geometry.volume(shape[:3], affine, code=int(header["sform_code"] or header["qform_code"])),
        n_frames=shape[3],
        t_r=_t_r(header),
        notes=notes,
        time_offset=float(str(header["toffset"])) * _SECONDS.get(int(header["xyzt_units"]) & 0x38, 1),
        shape=shape[:3],
        data_file=data_file,
        offset=data.offset,
        dtype=data.dtype.str,
        slope=float(data.slope),
        intercept=float(data.inter),
    )


def _check_real(image: Any, name: str) -> None:
    if image.dataobj.dtype.kind not in "fiub":
        raise InputError(f"{name} holds {image.dataobj.dtype} values, and real numbers are needed.")


def _affine(header: Any, name: str) -> tuple[np.ndarray, tuple[str, ...]]:
    """The sform if it is valid, else the qform, and any warning."""
    forms = []
    for get in (header.get_sform, header.get_qform):
        try:
            form, _ = get(coded=True)
        except (ValueError, HeaderDataError):
            continue
        if form is not None and np.isfinite(form).all() and np.linalg.matrix_rank(form[:3, :3]) == 3:
            forms.append(form)
    if not forms:
        return header.get_base_affine(), (f"{name} has no valid sform or qform, so its position is a guess.",)
    corners = list(itertools.product(*((0, n) for n in header.get_data_shape()[:3])))
    gap = np.linalg.norm(apply_affine(forms[0], corners) - apply_affine(forms[-1], corners), axis=1).max()
    if gap > 0.1 * voxel_sizes(forms[0]).min():
        return forms[0], (f"{name} has an sform and a qform up to {gap:.3g} mm apart. The sform is used.",)
    return forms[0], ()


def _t_r(header: Any) -> float:
    step, unit = float(str(header["pixdim"][4])), int(header["xyzt_units"]) & 0x38
    if not unit and step != 1 and step < LONGEST_T_R:  # 1 without a unit is what writers put for "not set"
        unit = 8
    return round(step * _SECONDS[unit], 9) if unit in _SECONDS and step > 0 else np.nan
