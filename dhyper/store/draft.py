"""Writing a store all or nothing."""

import errno
import shutil
import time
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self
from uuid import uuid4

import numpy as np
import zarr
from dask.base import get_scheduler
from dask.utils import format_bytes
from distributed import Client
from zarr.codecs import Crc32cCodec, ZstdCodec

from dhyper._version import __version__
from dhyper.errors import InputError, StoreError, TooLargeError, listing
from dhyper.store.array import StoredArray
from dhyper.store.location import RECORD, SCRATCH, Location, StoreLike
from dhyper.store.schema import FORMAT_VERSION, KIND_KEY, VERSION_KEY, disk_dtype, dtype_name, lost_value

_PATIENCE_SECONDS = 5  # a network file system shows a new file to other machines a little later


def codecs(dtype: str) -> list[Any]:
    """Measurements barely compress, and read several times faster raw."""
    return [Crc32cCodec()] if dtype.startswith("float") else [ZstdCodec(level=1), Crc32cCodec()]


def check_target(store: StoreLike | Location, kind: str, *, overwrite: bool) -> bool:
    """Refuse a target that may not be written, and say whether a finished store stands there."""
    target = Location.of(store)
    if target.is_vacant():
        return False
    if target.kind() != kind:
        raise FileExistsError(
            f"{target} exists and is not a dhyper {kind}, so it is left alone. Use another path."
        )
    record = target.record()
    finished = record is None or record["complete"]
    if finished and not overwrite:
        raise FileExistsError(
            f"{target} exists. Use another path, or overwrite=True (--overwrite) to replace it."
        )
    return finished


def check_space(place: Location, needed: int, advice: str) -> None:
    """Refuse early if a local disk cannot take `needed` more bytes at `place`."""
    if place.is_local:
        folder = next(path for path in (Path(place.url), *Path(place.url).parents) if path.exists())
        if needed > (free := shutil.disk_usage(folder).free):
            raise TooLargeError(
                f"{place} needs {format_bytes(needed)} and has {format_bytes(free)} free. {advice}"
            )


def _blind_workers(location: Location, stamp: str) -> list[str]:
    """The active cluster's workers for which this is not the store at that location."""
    client = getattr(get_scheduler(), "__self__", None)
    if not isinstance(client, Client):
        return []
    deadline, asked = time.monotonic() + _PATIENCE_SECONDS, None
    while True:
        answers = client.run(location.stamp, workers=asked, on_error="ignore")
        asked = [address for address, answer in answers.items() if answer != stamp]
        if not asked or time.monotonic() > deadline:
            return asked
        time.sleep(0.25)


class Draft:
    """A store being written, as a context manager. Nothing opens it before `commit`.

    A new store is written in place, and its completion mark last. A replacement is written beside the old
    store, which stays whole until the new one is. Leaving the context without a commit removes the draft,
    unless it has a `resume_key` and the input was not at fault: a draft with the same key then takes over
    its `scratch` folder. A writer that is `keyed_later` takes over any draft, until it calls `claim`.
    """

    def __init__(
        self,
        store: StoreLike | Location,
        kind: str,
        *,
        overwrite: bool = False,
        resume_key: str | None = None,
        keyed_later: bool = False,
        by_workers: bool = True,
    ) -> None:
        self._by_workers, self._keyed_later = by_workers, keyed_later
        self.target = Location.of(store)
        self._record: dict[str, Any] = {KIND_KEY: kind, "complete": False, "resume_key": resume_key}
        self._replaces = check_target(self.target, kind, overwrite=overwrite)
        self.location = self._beside("partial") if self._replaces else self.target
        self.scratch = self.location / SCRATCH
        self._arrays: list[str] = []

    def __enter__(self) -> Self:
        if not self._replaces:  # another job may have finished there since
            check_target(self.target, self._record[KIND_KEY], overwrite=False)
        earlier = self.location.record() or {}
        if self._keyed_later:
            self._record["resume_key"] = earlier.get("resume_key")
        key = self._record["resume_key"]
        resumes = key is not None and earlier.get("resume_key") == key
        self._record["stamp"] = earlier["stamp"] if resumes else uuid4().hex
        try:
            if not resumes and not self.location.is_vacant():
                self._clear(self.location)
            self._write_record()
        except OSError as error:
            with suppress(OSError):
                if self.location.record() is None:  # half a record would pass for someone else's folder
                    (self.location / RECORD).remove()
            self._refuse_if_full(error)
            raise InputError(
                f"{self.location} cannot be written ({error.strerror}). Use another folder."
            ) from None
        if self._by_workers and (blind := _blind_workers(self.location, self._record["stamp"])):
            if not resumes:
                self._clear(self.location)
            raise StoreError(
                f"Worker {listing(blind, 3)} cannot see {self.target}. Put it on a file system or in an object "
                "store that the client and all workers share, under the same path."
            )
        return self

    def claim(self, key: str) -> str:
        """Set the resume key, and return the stamp. That is an earlier draft's only if its key was the same."""
        earlier, self._record["resume_key"], self._keyed_later = self._record["resume_key"], key, False
        if earlier not in (None, key):
            self._record["stamp"] = uuid4().hex  # so that no task of the earlier job can write any more
        self._write_record()
        if earlier not in (None, key):
            _blind_workers(self.location, self._record["stamp"])  # waits until they see it
        return str(self._record["stamp"])

    def __exit__(self, kind: Any, error: BaseException | None, traceback: Any) -> None:
        at_fault = (
            isinstance(error, InputError) and not self._keyed_later
        )  # else the draft is not its own yet
        resumable = self._record["resume_key"] is not None and not at_fault
        if not self._record["complete"] and not resumable:
            found = self.location.record() or {}  # a twin with the same key may have finished meanwhile
            if found.get("stamp") == self._record["stamp"] and not found["complete"]:
                self._clear(self.location)
        self._refuse_if_full(error)

    def _refuse_if_full(self, error: BaseException | None) -> None:
        if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
            kept = " The earlier store is untouched." if self._replaces else ""
            raise TooLargeError(
                f"The disk filled up while {self.target} was written. Make room.{kept}"
            ) from error

    def array(
        self,
        name: str,
        dims: tuple[str, ...],
        shape: tuple[int, ...],
        dtype: str,
        chunks: tuple[int, ...] | None = None,
        shards: tuple[int, ...] | None = None,
    ) -> StoredArray:
        """Declare an array, for tasks to fill. Every chunk of it must be written."""
        array = zarr.create_array(
            self.location.for_zarr,
            name=name,
            shape=tuple(map(int, shape)),
            dtype=disk_dtype(dtype),
            chunks=tuple(max(int(n), 1) for n in chunks or shape),
            shards=shards,
            compressors=codecs(dtype),
            fill_value=lost_value(dtype),
            dimension_names=dims,
            attributes={"dtype": "bool"} if dtype == "bool" else {},
            overwrite=True,
        )
        self._arrays.append(name)
        return StoredArray.describe(array, self.location, self._record["stamp"], native=True)

    def resumed_array(self, name: str, *declaration: Any) -> StoredArray:
        """As `array`, but with the chunks that a stopped draft of the same `resume_key` wrote."""
        if not (self.location / name / "zarr.json").exists():
            return self.array(name, *declaration)
        self._arrays.append(name)
        array = zarr.open_array(self.location.for_zarr, path=name, mode="r", zarr_format=3)
        return StoredArray.describe(array, self.location, self._record["stamp"], native=True)

    def earlier_array(self, name: str) -> StoredArray:
        """An array as the draft that this one resumes declared it, with the chunks written so far."""
        try:
            array = zarr.open_array(self.location.for_zarr, path=name, mode="r", zarr_format=3)
        except (FileNotFoundError, ValueError):
            raise StoreError(f"The unfinished {self.location} has lost {name}. Run it again.") from None
        self._arrays.append(name)
        return StoredArray.describe(array, self.location, self._record["stamp"], native=True)

    def put(self, name: str, dims: tuple[str, ...], values: np.ndarray, dtype: str | None = None) -> None:
        """Write a small array from the client."""
        array = self.array(name, dims, values.shape, dtype or dtype_name(values))
        if values.size:
            array[...] = values

    def commit(self, attributes: dict[str, Any], **details: Any) -> Location:
        """Finish the store. `details` go in its record; `attributes` are the ones that xarray sees."""
        if self.location.stamp() != self._record["stamp"]:
            raise InputError(
                f"Another job has written to {self.location} meanwhile. Give each its own store."
            )
        self.scratch.remove()
        identity = {KIND_KEY: self._record[KIND_KEY], VERSION_KEY: FORMAT_VERSION}
        zarr.open_group(self.location.for_zarr, mode="r+").update_attributes(identity | attributes)
        self._arrays = list(dict.fromkeys(self._arrays))
        now = datetime.now(UTC).isoformat(timespec="seconds")
        self._record |= details | {"arrays": self._arrays, "dhyper": __version__, "created": now}
        self._write_record(complete=True)
        self._record["complete"] = True
        if self._replaces and not self.target.is_local:
            self._copy_into_place()
        elif self._replaces:
            old = self._beside("replaced")
            if not old.is_vacant():
                self._clear(old)
            self.target.move(old)
            self.location.move(self.target)
            self._clear(old)
        return self.target

    def _copy_into_place(self) -> None:
        """An object store cannot rename a folder, so the target is marked as unfinished while it is copied."""
        fs, record = self.target.fs, f"{RECORD}/zarr.json"
        unfinished = self._record | {"complete": False, "resume_key": None}
        zarr.open_group((self.target / RECORD).for_zarr, mode="a").update_attributes(unfinished)
        self._empty(self.target)
        root = fs._strip_protocol(self.location.url)
        names = [name for path in fs.find(root) if (name := path[len(root) + 1 :]) != record]
        for group in (names, [record]):
            fs.copy(*([(store / name).url for name in group] for store in (self.location, self.target)))
        self._clear(self.location)

    def _beside(self, suffix: str) -> Location:
        sibling = Location(f"{self.target}.dhyper-{suffix}")
        check_target(sibling, self._record[KIND_KEY], overwrite=True)
        return sibling

    def _write_record(self, *, complete: bool = False) -> None:
        record = self._record | {"complete": complete}
        zarr.open_group((self.location / RECORD).for_zarr, mode="a", attributes=record).update_attributes(
            record
        )
        zarr.open_group(self.location.for_zarr, mode="a", zarr_format=3)

    @classmethod
    def _clear(cls, store: Location) -> None:
        """Remove a store, its record last, so that a half-removed one is still known as dhyper's."""
        cls._empty(store)
        store.remove()

    @staticmethod
    def _empty(store: Location) -> None:
        for entry in store.fs.ls(store.url, detail=False):
            if (name := entry.rstrip("/").rpartition("/")[2]) != RECORD:
                (store / name).remove()
