"""Keeping a wide region's summaries between steps: in memory while they are few, and in files otherwise.

In a model's store, the files are also the checkpoint from which a rerun resumes.
"""

import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Self
from uuid import uuid4

import dask
import numpy as np
from dask import delayed
from dask.delayed import Delayed
from dask.tokenize import tokenize
from distributed import Future, LocalCluster

from dhyper.core.arrays import Place, to_host
from dhyper.core.summary import Factor, Gram, Spectrum, Summary
from dhyper.core.tasks import active_client, compute, persist
from dhyper.errors import InputError
from dhyper.store.checkpoints import read_arrays, write_arrays
from dhyper.store.location import Location
from dhyper.store.new_store import check_space

IN_MEMORY_BYTES = 64 * 2**20
_FORMS = {form.__name__: form for form in (Factor, Gram, Spectrum)}
_ON_DEVICE = ("data", "values", "held", "held_factor", "held_norms")

# A summary, a function that loads or makes one, or a task that gives either.
Kept = Summary | Callable[[], Summary] | Future | Delayed


def opened(kept: Kept) -> Summary:
    """The summary, within a task that was given it."""
    return kept if isinstance(kept, Summary) else kept()  # type: ignore[operator]


class Scratch:
    """Where one fit keeps its summaries, as a context manager. `folder` is one that all workers can see."""

    def __init__(self, folder: Location | None = None) -> None:
        self._folder = folder
        self._resumable = folder is not None
        self._stack = ExitStack()
        self.room = IN_MEMORY_BYTES  # for one set of summaries that is not in files
        self.is_used = False  # whether any are in files

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def keep(
        self, summaries: Sequence[Delayed], size: int, step: str, *, name: str | None = None
    ) -> list[Kept]:
        """Compute summaries of about `size` bytes each. Those that an earlier run kept under `name` are reused."""
        lasting = self._resumable and name is not None
        folder = self._place() if lasting or size * len(summaries) > self.room else None
        if folder is None:
            return persist(summaries, step)
        token = tokenize(name) if lasting else uuid4().hex  # by which a file is known as dhyper's
        files = [folder / f"summary-{token}-{number}.npz" for number in range(len(summaries))]
        wanted = [
            (own, file) for own, file in zip(summaries, files, strict=True) if not (lasting and file.exists())
        ]
        advice = "Put the model's store, or Dask's temporary-directory, on a larger disk."
        check_space(folder, size * len(wanted), advice)
        compute([delayed(write_summary)(*each) for each in wanted], step)
        self.is_used = True
        return [partial(_read_summary, file) for file in files]

    def _place(self) -> Location | None:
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


def write_summary(summary: Summary, file: Location) -> None:
    arrays = {name: to_host(values) for name, values in summary.arrays().items()}
    write_arrays(file, arrays | {"form": np.array([type(summary).__name__, *Place.of(summary.data)])})


def _read_summary(file: Location) -> Summary:
    arrays = read_arrays(file)
    form, *place = arrays.pop("form").tolist()
    moved = {name: Place(*place).put(arrays[name]) for name in _ON_DEVICE if name in arrays}
    return _FORMS[form](**arrays | moved)
