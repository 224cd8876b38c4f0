"""Planning a fit."""

from dataclasses import dataclass
from typing import Any

import pandas as pd
import xarray as xr
from dask.utils import format_bytes, parse_bytes

from dhyper.align.connectivity import ConnectivityAlignment
from dhyper.align.piecewise import PiecewiseAlignment
from dhyper.align.searchlight import SearchlightAlignment
from dhyper.align.summarised import SummarisedAligner
from dhyper.core.memory import INTERPRETER_BYTES, PAUSE, Workers, active_workers, assuming
from dhyper.core.subjects import as_subjects
from dhyper.ensemble.classifier import MultiRegionClassifier
from dhyper.ensemble.consensus import MultiRegionEnsemble
from dhyper.errors import InputError, check_count
from dhyper.planning import analysis, spatial
from dhyper.planning.costs import Cost, Reading, stored_bytes, with_guard
from dhyper.planning.whole import SCIENCE_BYTES, whole_brain
from dhyper.store.location import StoreLike
from dhyper.store.new_store import NewStore
from dhyper.store.schema import FIELDS
from dhyper.task.glm import GLM

_SPATIAL: dict[type, Any] = {
    PiecewiseAlignment: spatial.by_region,
    ConnectivityAlignment: spatial.by_connectivity,
    SearchlightAlignment: spatial.by_searchlight,
}


@dataclass(frozen=True, repr=False, eq=False)
class Plan:
    """What a fit will take. Sizes are in bytes."""

    method: str
    passes: int
    bytes_read: int
    peak_memory: int
    model_bytes: int
    steps: pd.DataFrame
    notes: tuple[str, ...]
    _workers: Workers

    def _facts(self) -> dict[str, str]:
        number, threads, limit, _ = self._workers
        where = f"{number:,} worker{'s' * (number > 1)}, with" if number else "this process, with"
        peak = format_bytes(self.peak_memory)
        facts = {
            "Method": self.method,
            "Runs on": f"{where} {threads} thread{'s' * (threads > 1)} and {format_bytes(limit)}"
            + " each" * (number > 1),
            "Passes": str(self.passes),
            "Read": format_bytes(self.bytes_read),
            "Peak memory": f"{peak}{' per worker' * bool(number)}, {_busiest(self.steps)}",
            "Model": f"at most {format_bytes(self.model_bytes)}",
        }
        return facts | ({"Note": " ".join(self.notes)} if self.notes else {})

    def __repr__(self) -> str:
        return "\n".join(f"{name:11}  {text}" for name, text in self._facts().items())


def _busiest(steps: pd.DataFrame) -> str:
    name = str(steps["peak_memory"].idxmax())
    return f"while {name[0].lower()}{name[1:]}"


def plan(
    estimator: Any,
    study: Any,
    y: Any = None,
    *,
    store: StoreLike | bool | None = None,
    region: Any = None,
    memory_limit: int | str | None = None,
    threads_per_worker: int | None = None,
    n_workers: int | None = None,
) -> Plan:
    """What `estimator.fit(study, y, store=store)` will take, without reading the fMRI or running a task.

    A fit that would be refused as too large is refused here, in the same words.

    Parameters
    ----------
    estimator : an aligner, a GLM, a MultiRegionEnsemble or a MultiRegionClassifier
    study, y, region
        As for its `fit`; for a GLM, `y` is the design. A lazy `simulate` can stand in for data yet to come.
    store : path, URL or True, optional
        Where the model will go. Nothing is written; its disk must have room. True is a store that has.
    memory_limit, threads_per_worker, n_workers
        Plan for such workers, by default one with one thread, and not for the active scheduler.

    Returns
    -------
    A plan with `passes`, `bytes_read`, `peak_memory` (per worker), `model_bytes`, `steps` and `notes`.
    """
    workers = _named(memory_limit, threads_per_worker, n_workers) or active_workers()
    # A new store that is not entered writes nothing, and only local disks are checked for room.
    target = "memory://dhyper-plan" if store is True else store
    new_store = None if target is None or target is False else NewStore(target, "model", overwrite=True)
    with assuming(workers):
        cost = _cost(estimator, study, y, region, new_store)

    idle = INTERPRETER_BYTES + cost.library_bytes
    if not workers.number:  # then this process has the estimator's imports, and the model unless it is stored
        idle = max(idle, INTERPRETER_BYTES + SCIENCE_BYTES) + (0 if new_store else cost.model_bytes)
    rows, notes = {}, cost.notes
    for step in cost.steps:
        running = idle + step.running_bytes(workers)
        peak = running + step.held_bytes
        if workers.number and peak > workers.memory_limit:
            peak = max(running, workers.memory_limit)
        rows[step.name] = [step.passes, step.bytes_read, step.task_bytes, peak]
    steps = pd.DataFrame.from_dict(
        rows, "index", columns=["passes", "bytes_read", "task_memory", "peak_memory"]
    )
    peak = int(steps["peak_memory"].max())
    if workers.number and peak > workers.memory_limit:
        notes = (
            *notes,
            f"Workers may run out of memory {_busiest(steps)}. Give them more, or fewer threads.",
        )
    elif peak > PAUSE * workers.memory_limit:
        tight = "Workers may pause, and spill to disk." if workers.number else "Threads cannot spill to disk."
        notes = (*notes, f"Memory is tight {_busiest(steps)}. {tight}")
    passes, bytes_read = (int(steps[name].sum()) for name in ("passes", "bytes_read"))
    method = " ".join(repr(estimator).split())
    return Plan(method, passes, bytes_read, peak, int(cost.model_bytes), steps, notes, workers)


def _named(memory_limit: int | str | None, threads: int | None, number: int | None) -> Workers | None:
    check_count("threads_per_worker", threads, None)
    check_count("n_workers", number, None)
    if memory_limit is None:
        if threads or number:
            raise InputError("To plan for other workers, give their memory_limit too, such as '4GB'.")
        return None
    try:
        limit = 0 if isinstance(memory_limit, bool) else parse_bytes(memory_limit)
    except (ValueError, TypeError, AttributeError, OverflowError):
        limit = 0
    if limit <= INTERPRETER_BYTES:
        raise InputError(
            f"memory_limit must be a size such as '4GB', above the {format_bytes(INTERPRETER_BYTES)} that an "
            f"idle worker takes, not {memory_limit!r}."
        )
    return Workers(int(number or 1), int(threads or 1), limit, remote=True)


def _is_study(data: Any) -> bool:
    if isinstance(data, xr.Dataset) and "bold" in data:
        names = set(data.variables)
    else:
        names = {"bold", *data.coords} if isinstance(data, xr.DataArray) else set()
    return all(name in names for name, field in FIELDS.items() if field.required)


def _cost(estimator: Any, study: Any, y: Any, region: Any, new_store: NewStore | None) -> Cost:
    if isinstance(estimator, MultiRegionEnsemble | MultiRegionClassifier):
        if new_store:
            raise InputError(f"A {type(estimator).__name__} is fitted in memory, and takes no store.")
        return analysis.ensemble(estimator, study, y, region)
    kind = next((kind for kind in _SPATIAL if isinstance(estimator, kind)), None)
    if not (kind or isinstance(estimator, SummarisedAligner | GLM)):
        raise InputError(
            "plan takes an aligner, a GLM, a MultiRegionEnsemble or a MultiRegionClassifier, such as "
            f"RegularizedHyperalignment(), not {estimator!r}."
        )
    if region is not None:
        raise InputError(f"A {type(estimator).__name__} takes no region. It uses the study's own.")
    if not _is_study(study):
        raise InputError(
            "plan takes a study, since other arrays must be read to find their absent rows and voxels. Make one "
            "with from_arrays, or plan for their shape with a lazy simulate(n_subjects=..., ...)."
        )
    subjects = as_subjects(study) if isinstance(estimator, GLM) else estimator._subjects(study, y)
    reading = Reading(subjects, stored_bytes(study["bold"] if isinstance(study, xr.Dataset) else study))
    if isinstance(estimator, GLM):
        cost = analysis.glm(estimator, study, y, subjects, reading, new_store)
        return with_guard(cost, subjects, reading, keeps_sample=False)
    if kind:
        cost = _SPATIAL[kind](estimator, subjects, reading, new_store)
    else:
        cost = whole_brain(estimator, subjects, reading.of(), new_store)
    return with_guard(cost, subjects, reading)
