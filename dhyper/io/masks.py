"""Choosing a subject's voxels, and their regions."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dhyper.errors import InputError
from dhyper.io.atlases import Atlas
from dhyper.io.formats import open_map
from dhyper.io.scan import Map, OnGrid, Scan
from dhyper.io.surfaces import SurfaceMap
from dhyper.store.geometry import describe, structures

_PROBED_FRAMES = 16
_ROUND_OFF = 1e-6  # of a mask's largest value; resampling leaves such values where it means 0


class Voxels(NamedTuple):
    ids: np.ndarray
    region: np.ndarray
    atlas_regions: list[int]  # also those that no voxel fell in
    notes: list[str]


def choose_voxels(subject: str, scans: Sequence[Scan], masks: Sequence[Any], atlas: Atlas | None) -> Voxels:
    """The voxels inside all `masks` or, without any, those where every scan has data."""
    scan, notes = scans[0], list[str]()
    ids = scan.cells()
    for other in scans[1:]:
        if structures(other.geometry):
            ids = ids[other.positions(ids) >= 0]
    for number, source in enumerate(masks):
        mask = open_map(source, "mask")
        check_kind(mask, scan)
        notes += mask.notes
        size = np.abs(np.where(np.isfinite(mask.values), mask.values, 0), dtype=np.float32)
        ids = ids[mask.sample(size > _ROUND_OFF * size.max(), scan, ids)]
        if not ids.size:
            raise _misses(mask, "the other masks" if number else "the image", subject, scan)
    if not masks:
        for each in scans:
            ids = ids[_has_data(each)[each.positions(ids)]]
        if not ids.size:
            raise InputError(
                f"Subject {subject!r} has no voxel with data in every run: they are all 0 or NaN. "
                "Leave the subject out, or mark an empty run as missing."
            )
    if atlas is None:
        return Voxels(ids, np.zeros_like(ids), [], notes)
    labels, values = atlas.open()
    check_kind(labels, scan)
    region = labels.sample(values, scan, ids)
    if not region.any():
        raise _misses(labels, "the voxels", subject, scan)
    return Voxels(ids, region, np.unique(values[values > 0]).tolist(), [*notes, *labels.notes])


def _has_data(scan: Scan) -> np.ndarray:
    """The cells that hold a number other than 0 in any of the first frames that are not blank.

    Where every frame has one value in all its cells, as in a simple simulation, none counts as blank.
    """
    frames = (frame for frame in scan.frames() if frame.size == 1 or (frame != frame[0]).any())
    cells = (np.isfinite(frame) & (frame != 0) for frame in frames)
    found = np.zeros(scan.n_cells, bool)
    for filled in itertools.islice(filter(np.any, cells), _PROBED_FRAMES):
        found |= filled
    if not found.any():
        found[:] = any(np.isfinite(frame[0]) and frame[0] != 0 for frame in scan.frames())
    return found


def check_kind(image: Map, scan: OnGrid) -> None:
    if isinstance(image, SurfaceMap) != (on_mesh := bool(structures(scan.geometry))):
        needed = "CIFTI or GIFTI" if on_mesh else "NIfTI"
        raise InputError(
            f"{image.name} does not fit {scan.source}, on {describe(scan.geometry)}. Give {needed}."
        )


def _misses(image: Map, target: str, subject: str, scan: Scan) -> InputError:
    return InputError(
        f"{image.name} is empty, or misses {target} of subject {subject!r} ({describe(scan.geometry)}). "
        "Give one in the same space as the data."
    )
