"""Subjects after the first pass. An aligner learns from these alone, and reads no data."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from dask import delayed
from dask.delayed import Delayed

from dhyper.core import template as kernels
from dhyper.core.decompose import LONGEST_EXACT, factor_bytes, square_bytes
from dhyper.core.memory import check_task_memory
from dhyper.core.shelf import Shelf, Shelves
from dhyper.core.subjects import Subjects
from dhyper.core.summary import Penalty
from dhyper.core.tasks import compute, share, tree
from dhyper.errors import warn

_STEPS_PER_GRAPH = 10
_TOLERANCE, _MOST_STEPS = 1e-6, 1000


@dataclass(frozen=True)
class Group:
    """Arrays over subjects follow the order of `subjects`."""

    shelf: Shelf
    shelves: Shelves
    has_time: np.ndarray  # (subject, time)
    labels: np.ndarray  # (subject, time)
    run: np.ndarray  # (time,)
    widths: np.ndarray  # a bound on the rank of each summary
    ranks: np.ndarray  # numerical ranks, counted as far as the aligner asked

    @property
    def subjects(self) -> list[str]:
        return list(self.shelf.entries)

    @property
    def counts(self) -> np.ndarray:
        """Subjects per time point."""
        return self.has_time.sum(axis=0)

    @property
    def rank(self) -> int:
        return shared_rank(self.ranks)

    def subset(self, chosen: np.ndarray) -> "Group":
        """The subjects at these rising positions."""
        arrays = {name: getattr(self, name)[chosen] for name in ("has_time", "labels", "widths", "ranks")}
        return replace(self, shelf=self.shelf.subset([self.subjects[i] for i in chosen]), **arrays)

    def derive(self, function: Callable[..., Any], *args: Any, step: str) -> "Group":
        return replace(self, shelf=self.shelves.derive(self.shelf, function, *args, step=step))


def shared_rank(ranks: np.ndarray) -> int:
    """How many components subjects of these ranks can share: two must have each. The others fill part of the space."""
    return int(np.sort(ranks)[-2:][0])


def is_small(ranks: np.ndarray) -> np.ndarray:
    """Which subjects have under a quarter of the usual rank. At least two do not."""
    return 4 * ranks < min(np.median(ranks), shared_rank(ranks))


def measure_ranks(group: Group, most: int) -> np.ndarray:
    """The summaries' numerical ranks, counted up to `most`."""
    ranks = [delayed(_rank)(group.shelf.get(subject), most) for subject in group.subjects]
    return np.array(compute(ranks, "Checking the subjects"))


def _rank(summary: Any, most: int) -> int:
    return summary.rank(most)


def merges_exactly(n_times: int) -> bool:
    """What "auto" does. It follows from the data alone, so that no result depends on the workers."""
    return n_times <= LONGEST_EXACT


def is_narrow(widths: np.ndarray, n_times: int) -> bool:
    """Whether the untruncated factors are the cheaper way to merge exactly."""
    return 2 * int(widths.sum()) <= n_times


def merge_width(k: int, rank: int | None) -> tuple[int, int]:
    """How many columns the incremental solver takes from each subject, and keeps at each merge."""
    rank = rank or max(5 * k, 100)
    return rank, max(3 * k, rank)


def check_merge(subjects: Subjects, k: int, rank: int | None, *, exact: bool, advice: str = "") -> None:
    n_times = subjects.has_time.shape[1]
    if exact:
        narrow = is_narrow(subjects.n_voxels, n_times)
        needed = factor_bytes(n_times, int(subjects.n_voxels.sum())) if narrow else square_bytes(n_times)
        check_task_memory(needed, f"The exact solver at {n_times} time points", advice)
    else:
        needed = factor_bytes(n_times, min(2 * merge_width(k, rank)[1], n_times))
        check_task_memory(needed, "The incremental solver", "Pass a lower rank or n_components. ")


def add_template(group: Group, penalty: Penalty, k: int, rank: int | None, *, exact: bool) -> Delayed:
    """The top k left singular vectors of [Z_1 ... Z_S], as a host array, by a tree over subjects."""
    counts = group.counts
    if exact and not is_narrow(group.widths, counts.size):
        total = group.shelf.total(kernels.projector, penalty)
        return delayed(kernels.template_from_projectors)(total, counts, k)
    rank, most = (counts.size, counts.size) if exact else merge_width(k, rank)
    shared = share(counts)
    factors = [delayed(kernels.factor)(group.shelf.get(s), penalty, rank, shared) for s in group.subjects]
    return delayed(kernels.template_from_factor)(tree(kernels.merge_factors, factors, most), counts, k)


def solve_template(group: Group, penalty: Penalty, k: int, rank: int | None, *, exact: bool) -> np.ndarray:
    return compute([add_template(group, penalty, k, rank, exact=exact)], "Merging subjects")[0]


def iterate(
    group: Group,
    start: Any,
    contribute: Callable[..., Any],
    update: Callable[[Any, Any], tuple[Any, bool]],
    *args: Any,
    most: int,
) -> tuple[Any, int]:
    """Repeat `state, done = update(state, sum of contribute(summary, state, *args))`. Also gives the count.

    Several steps share a graph; those after the last one do nothing.
    """
    progress = (start, False, 0)
    while not progress[1] and progress[2] < most:
        current = share(progress)
        for _ in range(min(_STEPS_PER_GRAPH, most - progress[2])):
            total = group.shelf.total(_contribute, current, contribute, args)
            current = delayed(_advance)(current, total, update)
        [progress] = compute([current], "Refining the template")
    return progress[0], progress[2]


def _contribute(summary: Any, progress: Any, contribute: Callable[..., Any], args: tuple[Any, ...]) -> Any:
    return 0 if progress[1] else contribute(summary, progress[0], *args)


def _advance(progress: Any, total: Any, update: Callable[[Any, Any], tuple[Any, bool]]) -> Any:
    return progress if progress[1] else (*update(progress[0], total), progress[2] + 1)


def mean_update(
    counts: np.ndarray, tolerance: float, old: np.ndarray, total: np.ndarray
) -> tuple[np.ndarray, bool]:
    """The mean over the subjects that have each row, and whether it has stopped moving."""
    new = total / np.maximum(counts, 1)[:, None]
    return new, bool(np.linalg.norm(new - old) <= tolerance * np.linalg.norm(new))


def refine_whitened(group: Group, start: np.ndarray, penalty: Penalty) -> np.ndarray:
    """The template under the subject constraint, from that under the template constraint."""
    update = partial(_accelerated_update, group.counts)
    state, steps = iterate(
        group, _Momentum(start, start, 0), _whitened_fit, update, penalty, most=_MOST_STEPS
    )
    if steps == _MOST_STEPS:
        warn(
            f"The template still moved after {steps} steps: its last components are barely told from the next. "
            "Fewer components settle sooner."
        )
    return state.template


class _Momentum(NamedTuple):
    template: np.ndarray
    ahead: np.ndarray  # where the next step starts
    streak: int


def _whitened_fit(summary: Any, state: _Momentum, penalty: Penalty) -> np.ndarray:
    return kernels.whitened_fit(summary, state.ahead, penalty)


def _accelerated_update(counts: np.ndarray, state: _Momentum, total: np.ndarray) -> tuple[_Momentum, bool]:
    """Plain steps are a slow power method, so add Nesterov's momentum, and drop it when it overshoots."""
    new, done = mean_update(counts, _TOLERANCE, state.ahead, total)
    step = new - state.template
    streak = state.streak + 1 if np.vdot(new - state.ahead, step) > 0 else 0
    return _Momentum(new, new + max(streak - 1, 0) / (streak + 2) * step, streak), done
