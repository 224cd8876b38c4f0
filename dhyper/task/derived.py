"""Studies that are made from another: of betas, snapshots or features."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr
from dask import delayed

from dhyper.core.blocks import streams
from dhyper.core.pieces import add_shard_writes
from dhyper.core.tasks import compute
from dhyper.io.writer import study_bytes
from dhyper.store.array import StoredArray
from dhyper.store.location import StoreLike
from dhyper.store.new_store import NewStore, check_space
from dhyper.store.schema import FIELDS
from dhyper.store.study import PER_SUBJECT, declare_study, finish_study, unstored_study
from dhyper.task.plans import Key


def keyed_rows(keys: Sequence[Key], numbers: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
    """The coordinates over time of rows in the order of `keys`. They are no time series, so have no `t_r`."""
    scan = np.array([key.scan for key in keys])
    return {
        "time": np.arange(len(keys)),
        "run": numbers[scan],
        "run_name": np.array(names, object)[scan],
        "run_row": np.arange(len(keys)) - np.searchsorted(scan, scan),
        "t_r": np.full(len(keys), np.nan),
    }


def derived_study(
    fields: Mapping[str, Any],
    marks: Mapping[str, np.ndarray],
    made_by: Mapping[str, Any],
    store: StoreLike | None,
    *,
    overwrite: bool,
) -> xr.Dataset:
    """A study, lazy or in `store`. `marks` are those of the leak guard, such as `fitted`.

    Optional fields that `fields` lacks are blank, and say that nothing was standardized.
    """
    shape = (len(fields["subject"]), len(fields["scan"]))
    absent = ~da.asarray(fields["has_voxel"]).rechunk((1, -1))[:, None, :]
    absent = da.broadcast_to(absent, (*shape, absent.shape[2]))
    blank = {name: np.full(shape, "", object) for name in ("source", "events", "confounds")} | {
        "region": np.empty(0, "int32"),
        "region_name": np.empty(0, object),
        "voxel_mean": da.where(absent, np.float32("nan"), np.float32(0)),
        "voxel_std": da.where(absent, np.float32("nan"), np.float32(1)),
    }
    study = unstored_study({**blank, **fields, **marks}, made_by)
    return study if store is None else _written(study, NewStore(store, "study", overwrite=overwrite))


def _written(study: xr.Dataset, new_store: NewStore) -> xr.Dataset:
    sizes = [study.sizes[dim] for dim in ("subject", "time", "voxel", "scan")]
    check_space(new_store.location, study_bytes(*sizes), "Use a larger disk.")
    with new_store:
        arrays = declare_study(new_store, *sizes)
        writes = []
        for index, source in enumerate(streams(study["bold"].data)):
            writes += add_shard_writes(arrays["bold"], index, source)
        for name in PER_SUBJECT:
            if "voxel" in FIELDS[name].dims:
                for index, source in enumerate(streams(study[name].data)):
                    writes.append(delayed(_write_subject)(arrays[name], index, source.whole()))
            else:
                arrays[name][...] = study[name].values
        compute(writes, "Writing the study")
        small = {str(name): each.values for name, each in study.coords.items() if name not in PER_SUBJECT}
        return finish_study(new_store, small, json.loads(study.attrs["made_by"]))


def _write_subject(array: StoredArray, index: int, values: np.ndarray) -> None:
    array[index] = values
