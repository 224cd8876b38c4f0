"""Fitting each subject's designs to its voxels, and the statistics of such a fit."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

import dask.array as da
import numpy as np
import xarray as xr
from dask import delayed
from dask.delayed import Delayed
from dask.utils import format_bytes
from scipy import special
from scipy.linalg import block_diag

from dhyper.core.apply import Fitted
from dhyper.core.arrays import keep, take
from dhyper.core.blocks import Block
from dhyper.core.memory import check_task_memory, client_budget
from dhyper.core.pieces import even_pieces, lazy_rows, pieces_of, read_piece
from dhyper.core.subjects import BlockReader, Subjects
from dhyper.core.tasks import compute
from dhyper.errors import TooLargeError
from dhyper.store.array import StoredArray
from dhyper.store.new_store import NewStore, check_space
from dhyper.store.study import block_width
from dhyper.task.noise import MOST_BANDS
from dhyper.task.regression import Estimate, Noise, Regression

NUISANCE, UNUSED = -1, -2  # in `design_regressor`, for a column that gives no beta
DESIGN = ("design", "design_regressor", "design_scan", "design_frame")
STATISTICS = ("effect", "standard_error", "t", "dof", "z")
_RESULTS = {"betas": "regressor", "variance": "unit", "rho": "unit", "power": "band"}


class Unit(NamedTuple):
    """Rows that are fitted together: one run, or all of a subject's."""

    number: int
    rows: np.ndarray
    regressors: np.ndarray
    regression: Regression

    @property
    def bands(self) -> slice:
        """Its rows of `power`."""
        return slice(MOST_BANDS * self.number, MOST_BANDS * (self.number + 1))


def result_sizes(n_regressors: int, n_units: int, noise: Noise) -> dict[str, int]:
    """The last dimensions of a fit's results. Only the noise model "spectrum" has bands."""
    bands = {"band": MOST_BANDS * n_units} if noise == "spectrum" else {}
    return {"regressor": n_regressors, "unit": n_units} | bands


def joint_design(
    effects: list[np.ndarray], regressors: list[np.ndarray], nuisance: list[np.ndarray]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The same three for several runs at once. They share betas, and each keeps its own nuisance."""
    used = np.unique(np.concatenate(regressors))
    spread = [own @ (which[:, None] == used) for own, which in zip(effects, regressors, strict=True)]
    return np.vstack(spread), used, block_diag(*nuisance)


def _units(
    design: np.ndarray, regressor: np.ndarray, scan: np.ndarray, frame: np.ndarray, pooled: bool, noise: Noise
) -> list[Unit]:
    scans = np.flatnonzero((regressor != UNUSED).any(axis=1)).tolist()
    units = []
    for number, group in ({0: scans} if pooled else {each: [each] for each in scans}).items():
        if not (regressor[group] >= 0).any():
            continue
        rows = [np.flatnonzero(scan == each) for each in group]
        runs = [(design[own], regressor[each]) for own, each in zip(rows, group, strict=True)]
        effects, used, nuisance = joint_design(
            [columns[:, role >= 0] for columns, role in runs],
            [role[role >= 0] for _, role in runs],
            [columns[:, role == NUISANCE] for columns, role in runs],
        )
        regression = Regression(effects, nuisance, [frame[own] for own in rows], noise)
        units.append(Unit(number, np.concatenate(rows), used, regression))
    return units


def _add_units(own: Fitted, pooled: bool, noise: Noise) -> Delayed:
    return delayed(_units)(*(own.whole(name) for name in DESIGN), pooled, noise)


def fit_voxels(
    subjects: Subjects,
    designs: list[Fitted],
    sizes: Mapping[str, int],
    new_store: NewStore | None,
    *,
    pooled: bool,
    noise: Noise,
) -> dict[str, xr.Variable]:
    """`betas` and the noise's parameters; or nothing, where the workers have written them into `new store`."""
    heights, pieces = size_fit(subjects, designs[0].part.arrays, sizes, new_store, pooled=pooled)
    n_subjects, n_voxels, width = len(designs), pieces[-1].stop, pieces[0].stop
    dims = {name: _RESULTS[name] for name in heights}
    stored = new_store and {
        name: new_store.array(
            name,
            ("subject", "voxel", dim),
            (n_subjects, n_voxels, sizes[dim]),
            "float32",
            (1, width, sizes[dim]),
        )
        for name, dim in dims.items()
    }
    results = []
    for index, own in enumerate(designs):
        units = _add_units(own, pooled, noise)
        for piece in pieces:
            reader = subjects.reader(index, piece)
            results.append(delayed(_fit_piece)(reader, piece, units, heights, stored, index))
    found = compute(results, "Fitting the GLM")
    if stored:
        return {}
    arrays = {name: np.empty((n_subjects, n, n_voxels), np.float32) for name, n in heights.items()}
    for index in reversed(range(n_subjects)):
        for piece in reversed(pieces):
            for name, values in found.pop().items():
                arrays[name][index, :, piece] = values
    return {
        name: xr.Variable(("subject", "voxel", dim), arrays[name].swapaxes(1, 2))
        for name, dim in dims.items()
    }


def size_fit(
    subjects: Subjects,
    designs: xr.Dataset,
    sizes: Mapping[str, int],
    new_store: NewStore | None,
    *,
    pooled: bool,
) -> tuple[dict[str, int], list[slice]]:
    """Each result's number of rows, and each task's voxels. Refuses a fit that is too large."""
    heights = {name: sizes[dim] for name, dim in _RESULTS.items() if dim in sizes}
    height = sum(heights.values())
    pieces = pieces_of(subjects.data, height)
    size = 4 * len(subjects.ids) * pieces[-1].stop * height
    _check_sizes(subjects, designs, pooled, height, pieces[0].stop, size, new_store)
    return heights, pieces


def _check_sizes(
    subjects: Subjects,
    designs: xr.Dataset,
    pooled: bool,
    height: int,
    width: int,
    size: int,
    new_store: NewStore | None,
) -> None:
    n_times, role = subjects.has_time.shape[1], designs["design_regressor"].values
    n_columns = height + int((role == NUISANCE).sum(axis=(1, 2)).max()) if pooled else role.shape[2]
    block = 4 * n_times * min(block_width(n_times, 2**30), width)
    needed = 5 * block + 8 * height * width + 8 * n_columns * (6 * n_times + 8 * n_columns) + 2**13 * n_times
    check_task_memory(needed, f"A design of {n_columns} columns", "Fit fewer runs at a time. ")
    if new_store:
        check_space(new_store.location, size, "Use a larger disk.")
    elif 2 * size > client_budget():
        raise TooLargeError(
            f"The betas need {format_bytes(2 * size)}, and dhyper.client-memory allows "
            f"{format_bytes(client_budget())}. Pass store= to fit."
        )


def _fit_piece(
    reader: BlockReader,
    piece: slice,
    units: list[Unit],
    heights: Mapping[str, int],
    stored: Mapping[str, StoredArray] | None,
    index: int,
) -> dict[str, np.ndarray]:
    found = {name: np.full((n, piece.stop - piece.start), np.nan, np.float32) for name, n in heights.items()}
    present = np.flatnonzero(reader.rows)
    for columns, x, _ in reader.cells() if units else ():
        here: Any = columns - piece.start
        here = slice(here[0], here[-1] + 1) if here[-1] - here[0] + 1 == here.size else here
        for unit in units:
            if (np.diff(unit.rows) > 0).all():
                y = keep(x, np.isin(present, unit.rows), 0)
            else:
                y = take(x, np.searchsorted(present, unit.rows), 0)
            estimate = unit.regression.fit(y)
            for regressor, betas in zip(unit.regressors, estimate.betas, strict=True):
                found["betas"][regressor, here] = betas
            found["variance"][unit.number, here] = estimate.variance
            found["rho"][unit.number, here] = estimate.rho
            for band, power in enumerate(estimate.power, unit.bands.start):
                found["power"][band, here] = power
    for name, array in (stored or {}).items():
        array[index, piece] = found.pop(name).T
    return found


def statistics(
    fitted: list[Fitted], pooled: bool, noise: Noise, of: np.ndarray | Literal["t", "z"]
) -> da.Array:
    """Lazily, each beta's t or z; or the STATISTICS of each subject's row of weights times its betas."""
    arrays = fitted[0].part.arrays
    _, n_voxels, n_regressors = arrays["betas"].shape
    width = chunks[1][0] if (chunks := arrays["betas"].chunks) else block_width(n_regressors, n_voxels)
    units = [_add_units(own, pooled, noise) for own in fitted]

    def add(index: int, piece: slice) -> Delayed:
        streams = (fitted[index].stream(name) for name in _RESULTS if name in arrays)
        blocks = [each.covering(piece.start, piece.stop) for each in streams]
        if isinstance(of, str):
            return delayed(_each_beta)(blocks, piece, units[index], of == "z")
        return delayed(_contrast)(blocks, piece, units[index], of[index])

    shape = (len(fitted), n_regressors if isinstance(of, str) else len(STATISTICS))
    return lazy_rows("statistics", shape, even_pieces(n_voxels, width), add)


def _read(blocks: list[list[Block]], piece: slice, units: list[Unit]) -> tuple[np.ndarray, list[Estimate]]:
    """All betas, and what was found of each unit's noise."""
    betas, variance, rho, *bands = (read_piece(each, piece) for each in blocks)
    power = bands[0] if bands else rho[:0]
    return betas, [Estimate(betas[:0], variance[u.number], rho[u.number], power[u.bands]) for u in units]


def _each_beta(blocks: list[list[Block]], piece: slice, units: list[Unit], as_z: bool) -> np.ndarray:
    values, estimates = _read(blocks, piece, units)
    for unit, found in zip(units, estimates, strict=True):
        each = unit.regression.uncertainty(found, np.eye(len(unit.regressors)))
        for regressor, (variance, dof) in zip(unit.regressors, each, strict=True):
            with np.errstate(divide="ignore", invalid="ignore"):
                t = values[regressor] / np.sqrt(variance)
            values[regressor] = _z(t, dof) if as_z else t
    return values[None]


def _contrast(blocks: list[list[Block]], piece: slice, units: list[Unit], weights: np.ndarray) -> np.ndarray:
    betas, estimates = _read(blocks, piece, units)
    if not weights.any():
        return np.full((1, len(STATISTICS), betas.shape[1]), np.nan, np.float32)
    effect = weights[weights != 0] @ betas[weights != 0]
    total, unsure, most = np.zeros((3, betas.shape[1]))
    for unit, found in zip(units, estimates, strict=True):
        if (own := weights[unit.regressors]).any():
            [(part, dof)] = unit.regression.uncertainty(found, own[None])
            total += part
            unsure += part.astype(float) ** 2 / (dof + 2)
            most += dof
    with np.errstate(divide="ignore", invalid="ignore"):
        # Satterthwaite's. The 2s are there since an estimated variance's square is too large by 2 / dof.
        t, dof = effect / np.sqrt(total), np.minimum(total**2 / unsure - 2, most)
    return np.array([[effect, np.sqrt(total), t, dof, _z(t, dof)]], np.float32)


def _z(t: np.ndarray, dof: np.ndarray) -> np.ndarray:
    return -np.sign(t) * special.ndtri(np.maximum(special.stdtr(dof, -np.abs(t), dtype=float), 1e-300))
