"""The names, dimensions and types of everything in a study."""

from typing import Any, NamedTuple

import numpy as np

Json = dict[str, Any]  # a JSON object, as it was read from a file

FORMAT_VERSION = 2
KIND_KEY = "dhyper_kind"
VERSION_KEY = "dhyper_format"

PADDING = -1  # the `voxel_id` of a column that a subject does not have
NO_SCAN = 0  # the `scan_id` of a row that came from no scan
WHOLE_SCAN = -1  # the `frame` of a row that is made from all of its scan, or from none
POOLED_SCANS = "pooled_scans"  # of a row made from whole scans: their ids and fingerprints, between spaces
LOST_TEXT = "<dhyper: lost chunk>"
# The fill value of floats that xarray saves. It omits a chunk that equals the fill value, and absent cells are NaN.
LOST_FLOAT = float("inf")


class Field(NamedTuple):
    dims: tuple[str, ...]
    dtype: str
    required: bool = True


FIELDS = {
    "bold": Field(("subject", "time", "voxel"), "float32"),
    "subject": Field(("subject",), "str"),
    "space_id": Field(("subject",), "str"),
    "geometry": Field(("subject",), "str"),
    "time": Field(("time",), "int64"),
    "run": Field(("time",), "int32"),
    "run_name": Field(("time",), "str"),
    "run_row": Field(("time",), "int32"),
    "t_r": Field(("time",), "float64"),
    "label": Field(("subject", "time"), "str"),
    "has_time": Field(("subject", "time"), "bool"),
    "scan_id": Field(("subject", "time"), "int64"),
    "frame": Field(("subject", "time"), "int32"),
    "row_id": Field(("subject", "time"), "int64"),
    "frame_time": Field(("subject", "time"), "float64"),
    "has_voxel": Field(("subject", "voxel"), "bool"),
    "voxel_id": Field(("subject", "voxel"), "int32"),
    "voxel_region": Field(("voxel",), "int32"),
    # Format 1 has neither of these two, and `open_study` supplies what it can.
    "data_set": Field(("subject",), "str", required=False),
    "confounds_removed": Field(("subject", "time"), "bool", required=False),
    # What follows does not lie along `bold`'s dimensions, so a saved `bold` comes without it.
    "region": Field(("region",), "int32", required=False),
    "region_name": Field(("region",), "str", required=False),
    "scan": Field(("scan",), "int32", required=False),
    "source": Field(("subject", "scan"), "str", required=False),
    "events": Field(("subject", "scan"), "str", required=False),
    "confounds": Field(("subject", "scan"), "str", required=False),
    "voxel_mean": Field(("subject", "scan", "voxel"), "float32", required=False),
    "voxel_std": Field(("subject", "scan", "voxel"), "float32", required=False),
}


# Only a study of surfaces has these.
SURFACE_FIELDS = {"structure": Field(("voxel",), "str", required=False)}
# Only a study that was made from another has these, for the leak guard.
DERIVED_FIELDS = {
    "fitted": Field(("subject", "time"), "bool", required=False),
    "near_fitted": Field(("subject", "time"), "bool", required=False),
    POOLED_SCANS: Field(("subject", "time"), "str", required=False),
}


def lost_value(dtype: str) -> str | float:
    """The fill value: what a lost chunk reads as, and valid data never hold (NaN aside)."""
    if dtype == "str":
        return LOST_TEXT
    if dtype == "bool":
        return -1
    return np.nan if np.dtype(dtype).kind == "f" else np.iinfo(dtype).min


def disk_dtype(dtype: str) -> type[str] | str:
    """Booleans have no invalid value, so they are stored as int8."""
    return str if dtype == "str" else "int8" if dtype == "bool" else dtype


def dtype_name(values: np.ndarray) -> str:
    return "str" if values.dtype.kind in "OUT" else values.dtype.name
