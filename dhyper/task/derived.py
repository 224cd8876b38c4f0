"""Lazy arrays and studies that are made from another study: of betas, snapshots or features."""

import json
from collections.abc import Callable, Iterator, Mapping, Sequence

import dask.array as da
import numpy as np
import xarray as xr
from dask import delayed
from dask.delayed import Delayed

from dhyper.core.arrays import Array
from dhyper.core.blocks import Block, Stream, gather, join, streams
from dhyper.core.subjects import Subjects
from dhyper.core.tasks import compute, lazy_array
from dhyper.io.writer import study_bytes
from dhyper.store.array import StoredArray
from dhyper.store.location import StoreLike
from dhyper.store.new_store import NewStore, check_space
from dhyper.store.schema import FIELDS
from dhyper.store.study import PER_SUBJECT, block_width, declare_study, finish_study, unstored_study
from dhyper.task.runs import RowKey


def even_slices(n_voxels: int, width: int) -> list[slice]:
    return [slice(start, min(start + width, n_voxels)) for start in range(0, n_voxels, width)]


def voxel_slices(sources: Sequence[Stream], n_rows: int) -> list[slice]:
    """Even stretches of whole blocks, for tasks that each make `n_rows` rows of one."""
    widest = max(sources, key=lambda source: source.n_voxels)
    stretches = [widest.columns(span) for span in widest.spans(block_width(n_rows, 2**30))]
    return even_slices(widest.n_voxels, max(each.stop - each.start for each in stretches))


def read_slice(blocks: list[Block], span: slice) -> np.ndarray:
    return gather(blocks, np.arange(span.start, span.stop))


def lazy_rows(
    name: str, shape: tuple[int, int], spans: list[slice], task: Callable[[int, slice], Delayed]
) -> da.Array:
    """A lazy (subject, row, voxel) array. `task(subject, span)` gives a float32 (1, row, voxel) block."""
    blocks = np.empty((shape[0], 1, len(spans)), object)
    for index in range(shape[0]):
        for number, span in enumerate(spans):
            blocks[index, 0, number] = task(index, span)
    widths = tuple(span.stop - span.start for span in spans)
    return lazy_array(name, blocks, ((1,) * shape[0], (shape[1],), widths), np.float32)


def region_table(subjects: Subjects) -> dict[str, xr.Variable]:
    """The names of the subjects' regions and surfaces, where it has them."""
    names = [name for name in ("region", "region_name", "structure") if name in subjects.coords]
    return {name: subjects.coords[name].variable.to_base_variable() for name in names}


def keyed_rows(keys: Sequence[RowKey], numbers: np.ndarray, names: Sequence[str]) -> dict[str, np.ndarray]:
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
    fields: Mapping[str, Array],
    marks: Mapping[str, np.ndarray],
    made_by: Mapping[str, object],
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
        bold = arrays["bold"]
        assert bold.shards
        writes = [
            delayed(_write_shard)(bold, index, shard, source.covering(shard.start, shard.stop))
            for index, source in enumerate(streams(study["bold"].data))
            for shard in even_slices(bold.shape[2], bold.shards[2])
        ]
        for name in PER_SUBJECT:
            if "voxel" in FIELDS[name].dims:
                for index, source in enumerate(streams(study[name].data)):
                    writes.append(delayed(_write_subject)(arrays[name], index, source.blocks()))
            else:
                arrays[name][...] = study[name].values
        compute(writes, "Writing the study")
        small = {str(name): each.values for name, each in study.coords.items() if name not in PER_SUBJECT}
        return finish_study(new_store, small, json.loads(study.attrs["made_by"]))


def _write_subject(array: StoredArray, index: int, blocks: list[Block]) -> None:
    array[index] = join(blocks)


def _write_shard(bold: StoredArray, index: int, shard: slice, blocks: list[Block]) -> None:
    def chunks() -> Iterator[np.ndarray]:
        held: np.ndarray = np.empty((bold.shape[1], 0), np.float32)
        for block in blocks:  # each is computed once, however the chunks cut it
            inside = slice(max(block.start, shard.start), min(block.stop, shard.stop))
            held = np.concatenate([held, read_slice([block], inside)], axis=1)
            while held.shape[1] >= bold.chunks[2] or (held.size and inside.stop == shard.stop):
                yield held[None, :, : bold.chunks[2]]
                held = held[:, bold.chunks[2] :]

    bold.write_shard((index, 0, shard.start), chunks())
