"""Keeping a value per subject between graphs: in memory while they are few, and in files otherwise.

In a model's store the files are also the checkpoint from which a rerun resumes.
"""

import itertools
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self
from uuid import uuid4
from zipfile import BadZipFile

import dask
import numpy as np
from dask import delayed
from dask.delayed import Delayed
from dask.tokenize import tokenize
from distributed import LocalCluster

from dhyper.core.arrays import Place, to_host
from dhyper.core.summary import Fold, Gram, Spectrum
from dhyper.core.tasks import active_client, batches, compute, persist, share, tree
from dhyper.errors import InputError, StoreError
from dhyper.store.location import Location
from dhyper.store.new_store import check_space

_IN_MEMORY_BYTES = 64 * 2**20
_KINDS = {kind.__name__: kind for kind in (Fold, Gram, Spectrum)}


class _File(NamedTuple):
    location: Location


@dataclass(frozen=True)
class Shelf:
    """Each subject's summary, by id in sorted order, so that the order of the input changes nothing."""

    entries: dict[str, Any]
    item_bytes: int
    view: Callable[[Any], Any] | None = None  # applied to each value as it is taken

    def get(self, subject: str) -> Delayed:
        """A task argument that arrives as the subject's value."""
        entry = self.entries[subject]
        value = delayed(_read)(entry.location) if isinstance(entry, _File) else share(entry)
        return delayed(self.view)(value) if self.view else value

    def subset(self, subjects: Sequence[str]) -> "Shelf":
        return replace(self, entries={subject: self.entries[subject] for subject in sorted(subjects)})

    def total(self, function: Callable[..., Any], *args: Any) -> Delayed:
        """The sum over subjects of `function(value, *args)`, as a tree. A task holds one value at a time."""
        size = (
            min(-(-len(self.entries) // 8), 8) if isinstance(next(iter(self.entries.values())), _File) else 1
        )
        leaves = []
        for subjects in batches(list(self.entries), size):
            partial_sum = None
            for subject in subjects:
                partial_sum = delayed(_add_term)(partial_sum, function, self.get(subject), *args)
            leaves.append(delayed(sum_up)([partial_sum]))
        return tree(sum_up, leaves)


def _add_term(total: Any, function: Callable[..., Any], *args: Any) -> Any:
    return function(*args) if total is None else sum_up([total, function(*args)])


def sum_up(parts: list[Any]) -> Any:
    """The sum of arrays, or of tuples of them."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], tuple):
        return tuple(sum_up(list(each)) for each in zip(*parts, strict=True))
    total = parts[0] + parts[1]
    for part in parts[2:]:
        total += part
    return total


class Shelves:
    """Where one fit keeps its shelves, as a context manager. `folder` is one that all workers can see."""

    def __init__(self, folder: Location | None = None) -> None:
        self._folder = folder
        self._resumable = folder is not None
        self._stack = ExitStack()
        self.room = _IN_MEMORY_BYTES  # for a shelf that is not in files

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: Any) -> None:
        self._stack.close()

    def fill(
        self,
        makers: Mapping[str, Callable[[], Any]],
        item_bytes: int,
        step: str,
        *,
        checkpoint: str | None = None,
    ) -> Shelf:
        """Compute and keep a value per subject. A maker adds what it needs to a graph and returns a `call`.

        Values that an earlier run kept under the same `checkpoint` name are not computed again.
        """
        subjects = sorted(makers)
        lasting = self._resumable and checkpoint is not None
        folder = self.place() if lasting or item_bytes * len(subjects) > self.room else None
        if folder is None:
            held = persist([delayed(summarise)(makers[subject]()) for subject in subjects], step)
            return Shelf(dict(zip(subjects, held, strict=True)), item_bytes)
        name = tokenize(checkpoint) if lasting else uuid4().hex  # by which it is known as dhyper's
        files = {subject: folder / f"{name}-{n}.npz" for subject, n in zip(subjects, itertools.count())}
        if wanted := [subject for subject in subjects if not (lasting and files[subject].exists())]:
            advice = "Put the model's store, or Dask's temporary-directory, on a larger disk."
            check_space(folder, item_bytes * len(wanted), advice)
            compute([delayed(shelve)(makers[each](), files[each]) for each in wanted], step)
        return Shelf({subject: _File(file) for subject, file in files.items()}, item_bytes)

    def derive(self, shelf: Shelf, function: Callable[..., Any], *args: Any, step: str) -> Shelf:
        """A shelf of `function(value, *args)`, which may be twice the size."""

        def maker(subject: str) -> Callable[[], Any]:
            return lambda: delayed(function)(shelf.get(subject), *args)

        return self.fill({subject: maker(subject) for subject in shelf.entries}, 2 * shelf.item_bytes, step)

    def place(self) -> Location | None:
        """A folder for files. Workers on other machines have none in common: they spill to their own disks."""
        client = active_client()
        if self._folder is None and (client is None or isinstance(client.cluster, LocalCluster)):
            parent = dask.config.get("temporary-directory", None)
            try:
                folder = tempfile.TemporaryDirectory(prefix="dhyper-", dir=parent, ignore_cleanup_errors=True)
            except OSError as error:
                raise InputError(
                    f"There is no scratch space ({error}). Set Dask's temporary-directory."
                ) from None
            self._folder = Location.of(self._stack.enter_context(folder))
        return self._folder


def summarise(value: Any) -> Any:
    return value


def shelve(value: Any, file: Location) -> None:
    with file.replacing() as opened:
        np.savez(opened, **_flat(value, ""))


def _flat(value: Any, prefix: str) -> dict[str, Any]:
    if type(value) in _KINDS.values():
        fields = [_flat(each, f"{prefix}{n}.") for n, each in enumerate(value)]
        return {f"{prefix}kind": type(value).__name__} | {k: v for field in fields for k, v in field.items()}
    if isinstance(value, int | float):
        return {f"{prefix}number": value}
    return {f"{prefix}array": to_host(value), f"{prefix}place": np.array(Place.of(value))}


def _read(file: Location) -> Any:
    try:
        with file.open() as opened, np.load(opened) as flat:
            return _nested(flat, "")
    except (FileNotFoundError, BadZipFile, EOFError, ValueError, KeyError) as error:
        raise StoreError(
            f"The scratch file {file} is damaged or out of sight ({error}). Fit again."
        ) from None


def _nested(flat: Mapping[str, np.ndarray], prefix: str) -> Any:
    if f"{prefix}kind" in flat:
        kind: Any = _KINDS[str(flat[f"{prefix}kind"])]
        return kind(*(_nested(flat, f"{prefix}{n}.") for n in range(len(kind._fields))))
    if f"{prefix}number" in flat:
        return flat[f"{prefix}number"].item()
    return Place(*flat[f"{prefix}place"].tolist()).put(flat[f"{prefix}array"])
