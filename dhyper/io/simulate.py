"""A study with a planted shared signal."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask import delayed
from dask.delayed import Delayed

from dhyper.core.quality import digest
from dhyper.core.tasks import compute
from dhyper.errors import InputError, check_count, check_positive
from dhyper.io import writer
from dhyper.io.layout import Layout, Timeline, grid_coordinates
from dhyper.store import geometry
from dhyper.store.array import StoredArray
from dhyper.store.location import StoreLike
from dhyper.store.new_store import NewStore, check_space
from dhyper.store.study import block_width, declare_study, finish_study, unstored_study

_T_R = 2.0
_SIGNAL, _BLOCK, _ROWS = range(3)  # independent random streams


class _Parameters(NamedTuple):
    """All that a subject's values depend on."""

    n_times: int
    n_voxels: int
    n_components: int
    noise: float
    seed: int

    def random(self, *stream: int) -> np.random.Generator:
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=stream))


def simulate(
    store: StoreLike | None = None,
    *,
    n_subjects: int,
    n_times: int,
    n_voxels: int,
    n_components: int,
    n_runs: int = 2,
    noise: float = 3.0,
    seed: int = 0,
    overwrite: bool = False,
) -> xr.Dataset:
    """A study in which every subject sees the same white signal through a random map of its own.

    store
        Where to write it. With None, the same study is generated lazily, whenever it is read.
    n_components
        The signal's dimensions, all equally strong. With 0, the study is pure noise.
    noise
        The deviation of each voxel's white noise, relative to that of its signal. Their sum has deviation 1.
    """
    for name, count in {"n_subjects": n_subjects, "n_voxels": n_voxels, "n_runs": n_runs}.items():
        check_count(name, count)
    check_count("n_times", n_times, least=2 * n_runs)
    check_count("n_components", n_components, least=0)
    check_count("seed", seed, least=0)
    check_positive("noise", noise, 0, 0.0)
    if n_components > min(n_times, n_voxels):
        raise InputError(f"n_components is {n_components}, and can be at most n_times and n_voxels.")
    parameters = _Parameters(int(n_times), int(n_voxels), int(n_components), float(noise), int(seed))
    sizes = (int(n_subjects), parameters.n_times, parameters.n_voxels, int(n_runs))
    timeline = _timeline(parameters, n_subjects, n_runs)
    grids = grid_coordinates([geometry.columns(n_voxels)] * n_subjects)
    coordinates = timeline.coordinates | Layout((0,), (n_voxels,)).coordinates({}) | grids
    made_by = {"function": "simulate", "n_subjects": sizes[0], "n_runs": sizes[3], **parameters._asdict()}
    if store is None:
        return unstored_study(coordinates | _lazy_fields(parameters, sizes[0], sizes[3]), made_by)

    new_store = NewStore(store, "study", overwrite=overwrite)
    check_space(new_store.location, writer.study_bytes(*sizes), "Use a larger disk.")
    writer.check_writer_memory(n_times, n_voxels)
    with new_store:
        stored = declare_study(new_store, *sizes)
        compute(
            [_add_subject(stored, parameters, timeline, index) for index in range(n_subjects)], "Simulating"
        )
        return finish_study(new_store, coordinates, made_by)


def _timeline(parameters: _Parameters, n_subjects: int, n_runs: int) -> Timeline:
    subjects = [f"{number:02d}" for number in range(1, n_subjects + 1)]
    lengths = [len(part) for part in np.array_split(np.arange(parameters.n_times), n_runs)]
    timeline = Timeline(subjects, [str(run + 1) for run in range(n_runs)], lengths, [_T_R] * n_runs)
    for subject in range(n_subjects):
        # The parameters fix the values, so they identify a row without its being generated.
        random = parameters.random(_ROWS, subject, digest(np.array(parameters[:4], "<f8")))
        ids = random.integers(1, 2**63, parameters.n_times)
        for run, rows in enumerate(timeline.runs):
            timeline.add(subject, run, ids[rows], np.ones(lengths[run], bool))
    return timeline


def _block(parameters: _Parameters, subject: int, columns: slice) -> np.ndarray:
    """One chunk of a subject's values, the same whether the study is stored or lazy."""
    n_times, n_voxels, n_components = (
        parameters.n_times,
        columns.stop - columns.start,
        parameters.n_components,
    )
    random = parameters.random(_BLOCK, subject, columns.start)
    values = random.standard_normal((n_times, n_voxels), np.float32)
    if n_components:
        total = float(np.hypot(1, parameters.noise))
        weights = random.standard_normal((n_components, n_voxels))
        weights /= total * np.linalg.norm(weights, axis=0)
        signal = parameters.random(_SIGNAL).standard_normal((n_times, n_components))
        values *= parameters.noise / total
        # On this grid the product is exact in float64, so its bits do not depend on BLAS or its threads.
        signal, weights = (np.rint(factor * 2**20) / 2**20 for factor in (signal, weights))
        for start in range(0, n_times, 128):
            values[start : start + 128] += signal[start : start + 128] @ weights
    return values


def _subject(parameters: _Parameters, name: str, runs: tuple[slice, ...]) -> writer.Subject:
    masks = np.ones(parameters.n_times, bool), np.ones(parameters.n_voxels, bool)
    return writer.Subject(name, tuple(map(writer.Run, runs)), *masks, np.arange(parameters.n_voxels))


def _read(parameters: _Parameters, index: int, _: writer.Subject, parts: list[slice]) -> Iterator[np.ndarray]:
    return (_block(parameters, index, columns) for columns in parts)


def _add_subject(
    stored: Mapping[str, StoredArray], parameters: _Parameters, timeline: Timeline, index: int
) -> Delayed:
    subject = delayed(_subject)(parameters, timeline.subjects[index], timeline.runs)
    reader = partial(_read, parameters, index)
    return writer.add_subject(stored, index, subject, lambda _: reader, standardize=False)


def _lazy_block(parameters: _Parameters, parts: list[slice], block_id: tuple[int, ...]) -> np.ndarray:
    return _block(parameters, block_id[0], parts[block_id[2]])[None]


def _lazy_fields(parameters: _Parameters, n_subjects: int, n_runs: int) -> dict[str, object]:
    """The fields that tasks would write. No two blocks share a task, so a fit can make each when it needs it."""
    n_times, n_voxels = parameters.n_times, parameters.n_voxels
    parts = writer.cut(slice(0, n_voxels), block_width(n_times, n_voxels))
    chunks = ((1,) * n_subjects, (n_times,), tuple(part.stop - part.start for part in parts))
    by_voxel, by_scan = (n_subjects, n_voxels), (n_subjects, n_runs, n_voxels)
    generate = partial(_lazy_block, parameters, parts)
    return {
        "bold": da.map_blocks(
            generate, chunks=chunks, meta=np.empty((0, 0, 0), np.float32), token="simulate"
        ),
        "has_voxel": da.ones(by_voxel, dtype=bool, chunks=(1, -1)),
        "voxel_id": da.ones(by_voxel, dtype=np.int32, chunks=(1, -1)).map_blocks(np.cumsum, axis=1) - 1,
        "voxel_mean": da.zeros(by_scan, dtype=np.float32, chunks=(1, -1, -1)),
        "voxel_std": da.ones(by_scan, dtype=np.float32, chunks=(1, -1, -1)),
        "events": np.full(by_scan[:2], "", object),
        "confounds": np.full(by_scan[:2], "", object),
    }
