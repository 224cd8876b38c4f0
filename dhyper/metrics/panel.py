"""The subjects that are to be scored: checked once, then read a span of features at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from dask import delayed

from dhyper.core.arrays import Array, floating, like, namespace, to_host
from dhyper.core.blocks import Block, fetch, stream, streams
from dhyper.core.memory import check_task_memory, task_budget
from dhyper.core.progress import listening, report
from dhyper.core.survey import faulty_rows, plain_arrays
from dhyper.core.tasks import active_client, batches, compute, local_threads, persist, share, tree
from dhyper.errors import InputError, LeakError, check_choice, listing
from dhyper.guard.duplicates import check_distinct_series
from dhyper.guard.marks import Marks
from dhyper.guard.outputs import first_features, recall_marks
from dhyper.metrics.features import Columns, Features, Span
from dhyper.metrics.scores import Total, add_totals, total

_SPAN_CELLS = 5 * 2**20  # one stored chunk, also of a long study
_BYTES_PER_CELL = 72  # a span's total, a subject, the others' mean and their temporaries
_BYTES_PER_ROW = 4096  # the least that a task works with: a tile of the row-by-row product
_LEAST_ROWS = 10  # that must remain, once those near a fitted row are left out
_READING = "Reading the rows to score"


class _Names(NamedTuple):
    """What a task needs to point at a bad value."""

    times: np.ndarray
    feature: str
    voxels_are_marked: bool  # so a column of NaN that `has_voxel` vouches for is damage, not absence


class Panel:
    """Anything that the metrics take. `present` is (subject, time); `follows` is False after a gap.

    Each of `parts` is a stretch of rows that is scored as if it were alone, in the same passes over the data.
    They are given only for a study, whose `has_time` is then taken at its word.
    """

    def __init__(self, data: Any, *, allow_fitted: bool = False, parts: Sequence[slice] = ()) -> None:
        check_choice("allow_fitted", allow_fitted, False, True, np.False_, np.True_)
        self.labelled = _labelled(data)
        if self.labelled is None:
            arrays = _same_width(self._plain(data))
            self.subjects, self._sources = list(arrays), [stream(array) for array in arrays.values()]
            self.n_rows = next(iter(arrays.values())).shape[0]
            self._names = _Names(np.arange(self.n_rows), "feature", False)
        else:
            self.subjects = [str(subject) for subject in self.labelled["subject"].values]
            self._sources, self.n_rows = streams(self.labelled.data), self.labelled.shape[1]
            marked = self.labelled.name == "bold" and "has_voxel" in self.labelled.coords
            self._names = _Names(self.labelled["time"].values, str(self.labelled.dims[2]), marked)
            surveyed = "has_time" in self.labelled.coords
            arrays = {} if surveyed else {s: self.labelled.data[i, ...] for i, s in enumerate(self.subjects)}
        _check_subjects(self.subjects)
        self.follows = np.arange(self.n_rows) > 0 if self.labelled is None else find_follows(self.labelled)
        self.present = self._mask("has_time", default=True)
        self.parts = list(parts) or [slice(0, self.n_rows)]

        check_task_memory(self.n_rows * _BYTES_PER_ROW, "Scoring", "Score fewer rows at a time. ")
        client = active_client()
        self.budget = task_budget()
        self.n_threads = max(sum(client.nthreads().values()), 1) if client else local_threads()
        width = min(self.budget // _BYTES_PER_CELL, _SPAN_CELLS) // self.n_rows
        self.features = Features(self._sources, max(width, 1), self.labelled)
        self.spans = self.features.spans
        self._kept: list[Any] = []
        self._total: Any = None
        self._admit()
        if arrays:
            self.present &= ~faulty_rows(arrays)

        fitted, near = (self._mask(name, default=False) & (not allow_fitted) for name in Marks._fields)
        # A fitted row may have been blanked with NaN. One subject's rows settle most refusals early.
        if len(suspects := np.flatnonzero((fitted & self.present).any(axis=1))):
            self._find_rows(suspects[:1].tolist())
            self._check_leak(fitted, suspects[:1])
        self._leave_out(near)
        self._read(rows_known=bool(parts))
        self._check_leak(fitted, suspects)
        if not parts and not allow_fitted:
            fitted, near = self._recalled_marks()
            self._check_leak(fitted, np.arange(len(self.subjects)))
            if (near & self.present).any():
                self._leave_out(near)
                self._read(rows_known=True)
        self.n_present = self.present.sum(axis=0)

    def reader(self, span: Span, *, rows_known: bool = True) -> "Reader":
        return Reader(self, span, rows_known)

    def _plain(self, data: Any) -> dict[str, Array]:
        return plain_arrays(data)

    def _admit(self) -> None:
        """Where a subclass narrows `present`, or refuses. Nothing has been read."""

    def _mask(self, name: str, *, default: bool) -> np.ndarray:
        sizes = {"subject": len(self.subjects), "time": self.n_rows}
        if self.labelled is None or name not in self.labelled.coords:
            return np.full(tuple(sizes.values()), default)
        share = fetch(self.labelled[name].variable.set_dims(sizes).transpose(*sizes).data)
        # Where rows were averaged, a mark counts if any of them had it, and presence if all had.
        return share == 1 if default else share > 0

    def _read(self, *, rows_known: bool) -> None:
        if len(self.spans) == 1:
            self._read_narrow()
        elif not rows_known:
            self._find_rows(range(len(self.subjects)))

    def _leave_out(self, near: np.ndarray) -> None:
        """Take the rows that share noise with a fitted one out of `present`, unless too few would remain."""
        before, self.present = self.present.sum(axis=1), self.present & ~near
        after = self.present.sum(axis=1)
        few = (after < before) & (after < np.maximum(np.minimum(_LEAST_ROWS, before / 2), before / 5))
        if few.any():
            index = int(few.argmax())
            raise LeakError(
                f"{before[index] - after[index]} of subject {self.subjects[index]!r}'s {before[index]} rows share "
                "their noise with a row that the model was fitted on: they are close to one in time, or are one "
                "that was filtered anew. On such rows even noise scores well, and too few others remain. Hold out "
                "whole runs or long stretches, not single frames; or pass allow_fitted=True."
            )

    def _recalled_marks(self) -> np.ndarray:
        """The marks that the values had, if the input has lost them. Refuses one subject under two ids."""
        marks, kept = np.zeros((len(Marks._fields), *self.present.shape), bool), []
        has_marks = self.labelled is not None and "fitted" in self.labelled.coords
        for batch in batches(range(len(self.subjects)), 64):
            reader = self.reader(self.spans[0])
            tasks = [delayed(first_features)(reader.values(subject)) for subject in batch]
            found = compute(tasks, _READING)
            kept += [each[:, :2].copy() for each in found]
            if not has_marks:
                marks[:, batch] = recall_marks(found)
        if not marks[0].any():
            check_distinct_series(self.subjects, kept)
        return marks

    def _find_rows(self, subjects: Sequence[int]) -> None:
        for batch in batches(subjects, 64):
            found = []
            for source in (self._sources[subject] for subject in batch):
                parts = [delayed(_filled_rows)(source.blocks(span)) for span in source.spans(65536)]
                found.append(tree(_any, parts))
            self.present[batch] &= np.array(compute(found, _READING))

    def _read_narrow(self) -> None:
        """Find the rows and the total in one pass, and keep the values if the workers have room for them."""
        n, self._kept = len(self.subjects), []
        reader = self.reader(self.spans[0], rows_known=False)
        values = [delayed(_same)(reader.values(subject)) for subject in range(n)]
        results = [*(delayed(_rows_of)(each) for each in values), _sum_tree(values)]
        if 8 * n * self.n_rows * len(self.spans[0].ids) < self.n_threads * self.budget // 2:
            results += values
        held = persist(results, _READING)
        client = active_client()
        self.present = np.array(client.gather(held[:n]) if client else held[:n])
        self._total, self._kept = held[n], held[n + 1 :]

    def _check_leak(self, fitted: np.ndarray, subjects: np.ndarray) -> None:
        for subject in subjects:
            if (leaked := fitted[subject] & self.present[subject]).any():
                raise LeakError(
                    f"The model was fitted on {leaked.sum()} of subject {self.subjects[subject]!r}'s rows "
                    f"(time points {listing(self._names.times[leaked], 3)}), and on fitted rows even noise "
                    "scores well. Score rows that were held out, or pass allow_fitted=True."
                )


class Reader:
    """Delayed arguments for one span of features, in one graph."""

    def __init__(self, panel: Panel, span: Span, rows_known: bool) -> None:
        self._panel, self._span, self._rows_known = panel, span, rows_known
        self._wanted, self._names = share(span.ids), share(panel._names)
        self._total: Any = None
        self._read: dict[int, Any] = {}

    def values(self, subject: int) -> Any:
        """Arrives as the subject's (time, feature) array, NaN where absent."""
        panel = self._panel
        if panel._kept:
            return share(panel._kept[subject])
        columns = panel.features.gather(subject, self._span, self._wanted)
        rows = packed(panel.present[subject])
        return delayed(_checked)(columns, rows, self._rows_known, panel.subjects[subject], self._names)

    def beside_total(self, subject: int, part: slice) -> tuple[Any, Any]:
        """Arrive as some rows of the subject, and of the Total over subjects."""
        panel = self._panel
        if self._total is None and panel._total is not None:
            self._total = share(panel._total)
        elif self._total is None:
            self._total = _sum_tree([self.values(each) for each in range(len(panel.subjects))])
        if len(panel.parts) == 1:
            values = self.values(subject)
        elif (values := self._read.get(subject)) is None:
            # Read once for all parts, and not before the total is there, or all subjects would be held.
            values = self._read[subject] = delayed(_same)(self.values(subject), self._total)
        return delayed(_cut)(values, part), delayed(_cut_total)(self._total, part)


def packed(rows: np.ndarray) -> Any:
    """A task argument that arrives as this mask, and takes an eighth of the room in the graph."""
    return delayed(_unpack)(np.packbits(rows).tobytes(), len(rows))


@contextmanager
def as_one_step(step: str, done: int, n: int) -> Iterator[None]:
    """Report the graphs that run inside as one of `n` parts of a step."""
    report(step, done, n)
    with listening(lambda *_: None):
        yield
    report(step, done + 1, n)


def _unpack(bits: bytes, n: int) -> np.ndarray:
    return np.unpackbits(np.frombuffer(bits, np.uint8), count=n).astype(bool)


def _sum_tree(values: list[Any]) -> Any:
    return tree(add_totals, [delayed(total)(batch) for batch in batches(values, 4)])


def _same(values: Array, *after: Any) -> Array:
    return values


def _cut(values: Array, part: slice) -> Array:
    return values[part, :]


def _cut_total(everyone: Total, part: slice) -> Total:
    return Total(*(_cut(each, part) for each in everyone))


def _rows_of(x: Array) -> np.ndarray:
    xp = namespace(x)
    return ~to_host(xp.all(xp.isnan(x), axis=1))


def _filled_rows(blocks: list[Block]) -> np.ndarray:
    return _any([_rows_of(floating(block.load())) for block in blocks])


def _any(masks: list[np.ndarray]) -> np.ndarray:
    return np.any(masks, axis=0)


def _checked(columns: Columns, rows: np.ndarray, rows_known: bool, subject: str, names: _Names) -> Array:
    """Blank the absent rows, and refuse any other NaN or infinity that is not in an absent column."""
    x = columns.values
    xp = namespace(x)
    if not rows.all():
        x = xp.where(like(rows[:, None], x, cast=False), x, like(np.nan, x))
    finite = xp.isfinite(x)
    if xp.all(finite):
        return x
    filled = ~to_host(xp.isnan(x))
    needed = columns.source >= 0 if names.voxels_are_marked else filled.any(axis=0)
    rows = rows if rows_known else np.asarray(filled.any(axis=1))
    stray = ~to_host(finite) & rows[:, None] & needed
    if stray.any():
        row, column = map(int, np.unravel_index(stray.argmax(), stray.shape))
        raise InputError(
            f"Subject {subject!r} has {float(x[row, column])} at {names.feature} {columns.source[column]}, "
            f"time point {names.times[row]}. Repair the value, set its whole row to NaN, or leave the "
            f"{names.feature} out."
        )
    return x


def _labelled(data: Any) -> xr.DataArray | None:
    """An xarray input as (subject, time, feature); None for plain arrays."""
    if isinstance(data, xr.Dataset):
        names = ["bold"] if "bold" in data else list(data.data_vars)
        if len(names) != 1:
            raise InputError(f"The dataset holds {listing(names) or 'nothing'}. Pass the one array to score.")
        data = data[names[0]]
    if isinstance(data, dict | list | tuple):
        return _stacked(data)
    if not isinstance(data, xr.DataArray):
        return None
    if "subject" in data.coords and not data["subject"].ndim:
        _check_subjects([str(data["subject"].item())])
    if not {"subject", "time"} <= set(data.dims) or data.ndim > 3:
        raise InputError(
            f"The array has the dimensions {listing(data.dims)}, and a score needs 'subject', 'time' and one "
            "of features."
        )
    if data.dtype.kind not in "fiub" if isinstance(data.dtype, np.dtype) else False:
        raise InputError(f"The array holds {data.dtype} values, and real numbers are needed.")
    if empty := [dim for dim, n in data.sizes.items() if not n]:
        raise InputError(f"There is nothing to score: the selection is empty along {listing(empty)}.")
    return (data if data.ndim == 3 else data.expand_dims("feature")).transpose("subject", "time", ...)


def _stacked(arrays: Any) -> xr.DataArray | None:
    """Join subjects that were picked one by one, so that their runs and leak marks still count."""
    ids, parts = (list(arrays), list(arrays.values())) if isinstance(arrays, dict) else (None, list(arrays))
    if not parts or not all(isinstance(part, xr.DataArray) and "time" in part.dims for part in parts):
        return None
    ids = list(_same_width(plain_arrays(dict(zip(ids, parts, strict=True)) if ids else parts)))
    parts = [part.drop_vars("subject", errors="ignore") for part in parts]
    try:
        joined = xr.concat(parts, "subject", coords="different", compat="equals", join="exact")
    except ValueError as error:
        raise InputError(f"The subjects' arrays do not have the same coordinates: {error}") from None
    return _labelled(joined.assign_coords(subject=ids))


def _same_width(arrays: dict[str, Array]) -> dict[str, Array]:
    if len(widths := {array.shape[1] for array in arrays.values()}) > 1:
        raise InputError(
            f"Subjects differ in their number of columns ({listing(sorted(widths))}), so their features "
            "do not correspond. Align them first, and score what `transform` returns."
        )
    return arrays


def _check_subjects(subjects: list[str]) -> None:
    if len(subjects) < 2:
        raise InputError(f"A score compares two or more subjects, and there is only {listing(subjects)}.")
    if len(set(subjects)) < len(subjects):
        twice = sorted({subject for subject in subjects if subjects.count(subject) > 1})
        raise InputError(f"Subject {listing(twice)} stands twice and would match itself. Keep one copy.")


def find_follows(data: xr.DataArray) -> np.ndarray:
    """Which rows come straight after the one before, as far as the coordinates tell."""
    n_rows = data.sizes["time"]
    follows = np.arange(n_rows) > 0
    known = {
        name: np.atleast_2d(fetch(data[name].variable.transpose(..., "time").data))
        for name in ("run", "run_name", "run_row", "time")
        if name in data.coords and "time" in data[name].dims
    }
    if "run" in known and "run_row" in known:
        known.pop("time", None)  # which may have been relabelled in seconds
    for name, values in known.items():
        if name in ("run", "run_name"):
            follows[1:] &= (values[:, 1:] == values[:, :-1]).all(axis=0)
        elif values.dtype.kind in "iu" or name == "run_row":
            follows[1:] &= (np.diff(values) == 1).all(axis=0)
        elif values.dtype.kind in "fmM" and n_rows > 1:
            steps = np.diff(values[0]).astype(float)
            follows[1:] &= (steps > 0) & (steps < 1.5 * np.median(steps))
    return follows
