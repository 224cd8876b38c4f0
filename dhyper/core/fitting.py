"""Fitting regions: a method's steps on one group, and a task that takes them for each stack of a batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from dhyper.core.arrays import (
    Array,
    by_kind,
    cast,
    double,
    join_padded,
    like,
    namespace,
    to_host,
)
from dhyper.core.decompose import checked_scale
from dhyper.core.group import Group
from dhyper.core.inspection import inspect
from dhyper.core.lags import trends
from dhyper.core.linalg import power, squares, to_power
from dhyper.core.method import Choice, Method, Needs, Solution, Weights, as_solution, join_arrays
from dhyper.core.regions import Batch, stacks
from dhyper.core.series import Series
from dhyper.core.summary import Factor, Gram, Summary
from dhyper.errors import InputError, held_warnings, listing

Arrays = dict[str, np.ndarray]
LEFT_OUT = "Too few subjects have a voxel that varies here, so the region is left out."
_TREND_VOXELS = 512


@dataclass(frozen=True, eq=False)
class Job:
    """What tasks know of a fit, and of one group of its subjects."""

    method: Method
    needs: Needs
    dim: str | None  # that of the Regions
    fitting: bool  # False if new subjects are calibrated against a model
    ids: list[str]
    rows: np.ndarray  # (subject, time)
    classes: np.ndarray  # (subject, time)
    run: np.ndarray  # (time,)
    counts: np.ndarray  # (time,): subjects per time point, over all groups
    stack_cells: int = 0


def solve(job: Job, group: Group, given: Choice | None = None) -> tuple[Choice, Solution]:
    """What a method chooses for a group, unless that is `given`, and the template that it then finds."""
    group, choice = choose(job, group, given)
    solution = as_solution(job.method.solve(group, choice))
    choice = choice | solution.found
    k, asked = choice["n_components"], job.needs.components
    if asked and job.dim is None and k[0] < asked:
        raise InputError(
            f"n_components is {asked}, and all subjects but one have at most rank {k[0]} under this method. "
            "Ask for no more than that."
        )
    if job.dim == "region":
        group.warn(
            k < (asked or 0),
            lambda r: f"The rank is {k[r]}, so there are that many components and not {asked}.",
        )
    _warn_of_low_ranks(job, group, k)
    return choice, solution


def choose(job: Job, group: Group, given: Choice | None) -> tuple[Group, Choice]:
    """The group to learn from, and its settings. Those that are `given` are only kept within its rank."""
    group = inspect(group, job.needs, timed=job.method.timed, fitting=True)
    if given is not None:
        return group, given | {"n_components": np.minimum(given["n_components"], group.rank)}
    asked, most = job.needs.components, int(group.rank[0])
    if asked and job.dim is None and most < asked:
        raise InputError(
            f"n_components is {asked}, and no two subjects have so many directions: the data of subject "
            f"{group.ids[(group.ranks[:, 0] == most).argmax()]!r} have numerical rank {most}. Ask for no more than "
            "that; or standardize, if a few voxels drown the others."
        )
    return group, job.method.choose(group)


def inspect_newcomers(job: Job, group: Group, choice: Choice) -> None:
    """Check subjects who are mapped onto a template that is there already."""
    group = inspect(group, job.needs, timed=job.method.timed, fitting=False)
    job.method.inspect_newcomers(group, choice)
    _warn_of_low_ranks(job, group, choice["n_components"])


def _warn_of_low_ranks(job: Job, group: Group, k: np.ndarray) -> None:
    if job.dim == "searchlight" or not job.needs.linear:  # searchlights are small wherever a mask ends
        return
    low, ids = group.ranks < np.minimum(k, job.needs.most_components), np.array(group.ids, object)
    group.warn(
        low.any(axis=0),
        lambda r: (
            f"Subject {listing(ids[low[:, r]])} has fewer voxels, time points or independent directions than the "
            f"{k[r]} components. Its data fill only part of the shared space, so expect it to score lower."
        ),
    )
    if job.dim and job.fitting:
        lone = (group.n_voxels == 1) & (k >= (job.needs.components or 0))
        group.warn(
            lone.any(axis=0), lambda r: f"Subject {ids[lone[:, r].argmax()]!r} has just one voxel here."
        )


def absent_warning(ids: list[str]) -> str:
    return f"Subject {listing(ids)} has no voxel that varies here, and gets NaN components."


def rows_to_fit(job: Job, who: np.ndarray, template: np.ndarray | None) -> np.ndarray:
    """The (subject, time) rows of the subjects who have a region: those of its template, or else those shared."""
    rows = job.rows[who]
    if not job.method.timed:
        return rows
    if template is not None:
        return rows & np.isfinite(template[:, 0])
    return rows & (job.counts - job.rows[~who].sum(axis=0) > 1)


def with_absent_rows(job: Job, template: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """A template as the model keeps it: NaN in the rows that no fit used."""
    return np.where(counts[:, None] > 0, template, np.nan) if job.method.timed else template


def own_arrays(weights: Weights, n_subjects: int) -> Arrays:
    """What the model keeps of the weights for each subject and region."""
    found = {name: to_host(values) for name, values in {"offset": weights.offset, **weights.extras}.items()}
    return {name: np.broadcast_to(values, (n_subjects, *values.shape[1:])) for name, values in found.items()}


def regression(target: Array) -> Array:
    """The weights that regress each voxel on a centred target."""
    return target @ power(target.mT @ target, -1)


@contextmanager
def naming(dim: str | None, region: int) -> Iterator[None]:
    """Say in which region a refusal arose."""
    try:
        yield
    except InputError as error:
        if dim is None:
            raise
        raise type(error)(f"In {dim} {region}: {error}") from None


@dataclass
class BatchFit:
    """What a task has learned of a batch. The first axis of every array is the batch's regions or members."""

    shared: Arrays = field(default_factory=dict)  # the choice, and the `template` or the group's `factor`
    own: Arrays = field(default_factory=dict)  # the second axis is subjects
    warnings: list[tuple[int, str]] = field(default_factory=list)  # by the region's position among all


@dataclass(frozen=True)
class _Stack:
    """Regions of like size that the same subjects have."""

    regions: np.ndarray  # positions in the batch
    members: np.ndarray  # (region, member): positions in the batch, or -1
    who: np.ndarray  # a mask of the subjects


def fit_batch(
    job: Job, batch: Batch, series: list[Series], given: Arrays | None = None, *, merging: bool = False
) -> BatchFit:
    """Fit a batch of regions for a group of subjects, a stack at a time.

    `given` may hold each region's choice, or its choice and template, against which the subjects are only mapped.
    If the group is `merging` with others, it gives its factor, and no maps.
    """
    has = batch.count(np.array([own.varies for own in series])) > 0
    if job.dim is None and not has.all():
        raise InputError(
            f"Subject {job.ids[has[:, 0].argmin()]!r} does not vary over these time points. Leave the subject out."
        )
    mapping = given is not None and "template" in given
    usable = has.sum(axis=0) >= (1 if mapping else 2)
    usable &= True if given is None else given["n_components"] > 0
    fit, parts = BatchFit(), []
    for region in np.flatnonzero(~has.all(axis=0) | ~usable):
        if given is None and not usable[region]:
            fit.warnings.append((int(batch.numbers[region]), LEFT_OUT))
        elif not merging and (given is None or given["n_components"][region]):
            fit.warnings.append(
                (int(batch.numbers[region]), absent_warning(np.array(job.ids)[~has[:, region]].tolist()))
            )

    # A searchlight may take the settings of a neighbour, which is therefore fitted first.
    follows = (
        (batch.tuned_as != np.arange(usable.size))
        & usable[batch.tuned_as]
        & (job.needs.tunes and given is None)
    )
    for chosen in (usable & ~follows, usable & follows):
        if parts and chosen.any():
            leading = join_arrays(
                [stack.regions for stack, *_ in parts], [part[1] for part in parts], usable.size
            )
            given = {
                name: x[batch.tuned_as] for name, x in leading.items() if name not in ("template", "factor")
            }
        for stack in _stacks(job, batch, has, np.flatnonzero(chosen), given):
            parts.append(
                (stack, *_fit_naming_regions(job, batch, series, stack, given, merging, fit.warnings))
            )

    regions, members = [stack.regions for stack, *_ in parts], [s.members[s.members >= 0] for s, *_ in parts]
    fit.shared = {"n_components": np.zeros(usable.size, int)} | join_arrays(
        regions, [p[1] for p in parts], usable.size
    )
    fit.own = join_arrays(regions, [p[2] for p in parts], usable.size)
    fit.own |= join_arrays(members, [p[3] for p in parts], batch.members.size)
    return fit


def _stacks(
    job: Job, batch: Batch, has: np.ndarray, chosen: np.ndarray, given: Arrays | None
) -> Iterator[_Stack]:
    keys = [has.T, batch.sizes < job.run.size]
    if given is not None and "template" in given:
        keys.append(np.isfinite(given["template"][..., 0]))
    for alike in by_kind(*(key[chosen] for key in keys)):
        who = has[:, chosen[alike[0]]]
        most = job.stack_cells / who.sum() / job.run.size
        if not job.needs.linear:  # such a summary is time by time
            most *= min(batch.sizes[chosen[alike]].min() / job.run.size, 1)
        for regions, members in stacks(batch.sizes, chosen[alike], most):
            yield _Stack(regions, members, who)


def _fit_naming_regions(
    job: Job,
    batch: Batch,
    series: list[Series],
    stack: _Stack,
    given: Arrays | None,
    merging: bool,
    warnings: list[tuple[int, str]],
) -> tuple[Arrays, Arrays, Arrays]:
    numbers = batch.numbers[stack.regions].tolist()
    try:
        with held_warnings() as of_all:
            group, *found = _fit_stack(job, batch, series, stack, given, merging)
    except InputError:  # to learn which region is at fault, fit each alone
        for position, region in enumerate(stack.regions):
            with held_warnings(), naming(job.dim, batch.ids[region]):
                alone = _Stack(region[None], stack.members[[position], : batch.sizes[region]], stack.who)
                _fit_stack(job, batch, series, alone, given, merging)
        raise
    warnings += [(numbers[position], text) for position, text in group.warnings]
    warnings += [(number, text) for number in numbers for text in of_all]
    return tuple(found)  # type: ignore[return-value]


def _fit_stack(
    job: Job, batch: Batch, series: list[Series], stack: _Stack, given: Arrays | None, merging: bool
) -> tuple[Group, Arrays, Arrays, Arrays]:
    """The group; the regions' shared arrays; and the subjects' own arrays over the regions, and over the members."""
    choice = given and {name: values[stack.regions] for name, values in given.items()}
    template = choice.pop("template", None) if choice else None
    voxels = np.where(stack.members >= 0, batch.members[stack.members], -1)
    present = [own for own, has in zip(series, stack.who, strict=True) if has]
    rows = rows_to_fit(job, stack.who, None if template is None else template[0])
    x, means, group = _summarise(job, present, voxels, stack.who, rows)

    if merging:
        learning, choice = choose(job, group, choice)
        factor = job.method.decompose(learning, choice, job.counts)
        return (
            group,
            choice | {"factor": factor.astype(np.float32), "counts": np.tile(group.counts, (len(voxels), 1))},
            {},
            {},
        )
    if choice is None or template is None:
        choice, solution = solve(job, group, choice)
        shared = choice | {"template": with_absent_rows(job, solution.template, group.counts)}
    else:
        solution, shared = Solution(np.nan_to_num(template)), {}
        inspect_newcomers(job, group, choice)

    [weights] = group.each(job.method.map, solution.template, choice, own=solution.own)
    by_member = _maps(x, weights, anatomy=job.dim == "searchlight")
    by_member["mean"] = means
    by_member["used"] = np.array(
        [(own.varies if job.dim == "searchlight" else own.present)[voxels] for own in present]
    )
    by_region = own_arrays(weights, len(present))
    if job.dim == "searchlight":  # the slope of the mapped training rows on the template, <XR, G> / <G, G>
        products = (by_member["maps"] * by_member["anatomy"].astype(float)).sum(axis=(2, 3))
        by_region["slope"] = products * to_host(to_power(squares(weights.target), -1))
    by_member = {name: values[:, stack.members >= 0] for name, values in by_member.items()}
    return group, shared, _of_all(by_region, stack.who), _of_all(by_member, stack.who)


def _summarise(
    job: Job, series: list[Series], voxels: np.ndarray, who: np.ndarray, rows: np.ndarray
) -> tuple[Array, np.ndarray, Group]:
    """The centred (subject, region, time, member) data, the means that were taken off, and their group."""
    ids = [subject for subject, has in zip(job.ids, who, strict=True) if has]
    if (few := rows.sum(axis=1) < 2).any():
        raise InputError(
            f"Subject {ids[few.argmax()]!r} has no time points that the others have too. Leave the subject out."
        )
    xp, is_narrow = namespace(series[0].values), voxels.shape[1] < rows.shape[1]
    x = xp.stack([own.of(voxels).mT for own in series]).mT
    x = double(x) if is_narrow else x
    rest = like(rows / rows.sum(axis=1, keepdims=True), x)[:, None, None, :] @ x
    x -= rest
    if not rows.all():
        x *= like(rows[:, None, :, None], x)
    means = np.array([own.mean[voxels] for own in series]) + to_host(rest[:, :, 0, :])
    n_voxels = np.array([(own.present[voxels] & (voxels >= 0)).sum(axis=1) for own in series])
    about = Summary(
        x, rows=rows, classes=np.where(rows, job.classes[who], -1), n_voxels=n_voxels, energy=0 * n_voxels
    )
    with np.errstate(invalid="ignore", over="ignore"):
        summary = (
            about.in_form(Factor, x, energy=to_host(squares(x)))
            if is_narrow
            else Gram.of(double(x @ x.mT), about)
        )
    widths = np.minimum(n_voxels, rows.shape[1]) if is_narrow else np.full_like(n_voxels, rows.shape[1])
    summaries = [checked_scale(summary, ids)]
    return (
        x,
        means,
        Group(
            ids,
            rows,
            about.classes,
            job.run,
            n_voxels,
            widths,
            widths,
            summaries,
            None,
            np.arange(len(voxels)),
        ),
    )


def _maps(x: Array, weights: Weights, *, anatomy: bool) -> Arrays:
    """(subject, region, member, component) products of the voxels with the weights."""
    toward = double(x.mT @ cast(weights.target, x))
    arrays = {
        "maps": x.mT if weights.forward is None else x.mT @ cast(weights.forward, x),
        "patterns": toward @ power(weights.target.mT @ weights.target, -1),
    }
    if anatomy:
        arrays["anatomy"] = toward
    return {name: to_host(values).astype(np.float32) for name, values in arrays.items()}


def _of_all(arrays: Arrays, who: np.ndarray) -> Arrays:
    """Arrays over the subjects that a mask marks, as arrays whose second axis is all subjects."""
    filled = {name: np.zeros((who.size, *values.shape[1:]), values.dtype) for name, values in arrays.items()}
    for name, values in filled.items():
        values[who] = arrays[name]
    return {name: values.swapaxes(0, 1) for name, values in filled.items()}


def batch_trends(job: Job, series: list[Series]) -> np.ndarray:
    """The subjects' (subject, time, trend) principal time courses, over a sample of a batch's voxels."""
    found = []
    for own, rows in zip(series, job.rows, strict=True):
        if not (voxels := np.flatnonzero(own.varies)).size:
            found.append(np.zeros((1, rows.size, 0), np.float32))
            continue
        x, one = own.of(voxels[None, :: -(-voxels.size // _TREND_VOXELS)])[None, ...], np.ones((1, 1))
        x = x / namespace(x).max(namespace(x).abs(x))
        found.append(trends(Factor(x, rows=rows[None], classes=rows[None], n_voxels=one, energy=one))[0])
    return join_padded(found)
