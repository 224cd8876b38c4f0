"""Many regions' models in a few arrays, so that a store's files do not multiply with its regions.

A subject's arrays for one region lie end to end on whole pages: the float32 ones in `singles`, and all
others, as float64, in `doubles`. Both are (subject, page, cell). A Record, which is JSON, says what is where.
"""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from uuid import uuid4
from zipfile import BadZipFile

import dask.array as da
import numpy as np

from dhyper.core.blocks import Block
from dhyper.core.quality import digest
from dhyper.errors import StoreError
from dhyper.store.location import Location
from dhyper.store.study import block_width

PAGE = 256
KINDS: dict[str, np.dtype] = {"singles": np.dtype("<f4"), "doubles": np.dtype("<f8")}

Arrays = dict[str, tuple[tuple[str, ...], np.ndarray]]  # as for xarray.Dataset
Record = dict[str, Any]  # "arrays": {name: [dims, shape, type]}; "pages": {kind: [first, end]}


def _kind(dtype: Any) -> str:
    return "singles" if dtype == "float32" else "doubles"


def _cells(record: Record) -> dict[str, slice]:
    """Where each array lies, from the start of the record's pages of its kind."""
    ends, places = dict.fromkeys(KINDS, 0), {}
    for name, (_, shape, dtype) in record["arrays"].items():
        places[name] = slice(ends[_kind(dtype)], ends[_kind(dtype)] + math.prod(shape))
        ends[_kind(dtype)] = places[name].stop
    return places


def pack(regions: Sequence[tuple[Arrays, np.ndarray]]) -> tuple[list[Record], dict[str, np.ndarray]]:
    """Each region's record, and their pages. A region comes with the mask of the subjects in its arrays."""
    records: list[Record] = []
    ends = dict.fromkeys(KINDS, 0)
    for arrays, _ in regions:
        described = {n: [dims[1:], x.shape[1:], x.dtype.name] for n, (dims, x) in arrays.items()}
        records.append({"arrays": described, "pages": {}})
        for kind, first in ends.items():
            size = sum(x[0].size for _, x in arrays.values() if _kind(x.dtype) == kind)
            ends[kind] = first + size // PAGE + 1
            records[-1]["pages"][kind] = [first, ends[kind]]
    n_subjects = regions[0][1].size if regions else 0
    cells = {kind: np.zeros((n_subjects, end * PAGE), KINDS[kind]) for kind, end in ends.items()}
    for (arrays, subjects), record in zip(regions, records, strict=True):
        for name, place in _cells(record).items():
            kind = _kind(arrays[name][1].dtype)
            own = cells[kind][:, record["pages"][kind][0] * PAGE :]
            own[subjects, place] = arrays[name][1].reshape(subjects.sum(), -1)
    return records, {kind: cells[kind].reshape(n_subjects, end, PAGE) for kind, end in ends.items()}


def unpack(record: Record, pages: Mapping[str, np.ndarray]) -> Arrays:
    """A record's arrays, from just its own (subject, page, cell) pages."""
    arrays: Arrays = {}
    cells = {kind: values.reshape(len(values), -1) for kind, values in pages.items()}
    for name, place in _cells(record).items():
        dims, shape, dtype = record["arrays"][name]
        values = cells[_kind(dtype)][:, place]
        arrays[name] = ("subject", *dims), values.reshape(len(values), *shape).astype(dtype, copy=False)
    return arrays


def unpack_blocks(records: Sequence[Record], blocks: Sequence[list[Block]]) -> list[Arrays]:
    """One subject's arrays, from the (cell, page) blocks of each kind that cover the records."""
    pages: list[dict[str, np.ndarray]] = [{} for _ in records]
    for kind, own in zip(KINDS, blocks, strict=True):
        loaded = [(block.start, block.stop, block.load().T) for block in own]
        for record, found in zip(records, pages, strict=True):
            first, end = record["pages"][kind]
            parts = [x[max(first - a, 0) : end - a] for a, b, x in loaded if a < end and first < b]
            found[kind] = np.concatenate(parts)[None]
    return [unpack(record, found) for record, found in zip(records, pages, strict=True)]


class Shelved(NamedTuple):
    """Pages in a scratch file."""

    file: Location
    dtype: np.dtype
    n_pages: int
    digests: list[int]  # by subject

    def of(self, subject: int) -> np.ndarray:
        pages = np.zeros((self.n_pages, PAGE), self.dtype)
        try:
            with self.file.open() as file:
                file.seek(subject * pages.nbytes)
                file.readinto(pages.reshape(-1).view(np.uint8))
        except FileNotFoundError as error:
            raise _damaged(self.file, error) from None
        if digest(pages) != self.digests[subject]:
            raise _damaged(self.file, "its checksum does not match")
        return pages


class Pack(NamedTuple):
    """What a task has learned of some regions."""

    notes: dict[str, Any]  # JSON
    small: dict[str, np.ndarray]
    pages: dict[str, Any]  # by kind: an array, or Shelved


def shelve_pack(whole: Pack, file: Location) -> None:
    """Write a pack. The file of this name comes last, and at once."""
    described = {}
    for kind, pages in whole.pages.items():
        described[kind] = [f".{uuid4().hex}", pages.shape[1], [digest(own) for own in pages]]
        with Location(f"{file}{described[kind][0]}").open("wb") as opened:
            opened.write(pages.reshape(-1).view(np.uint8).data)
    new_store = Location(f"{file}.{uuid4().hex}")
    arrays: dict[str, Any] = {"json": np.frombuffer(json.dumps([whole.notes, described]).encode(), np.uint8)}
    arrays.update(whole.small)
    with new_store.open("wb") as opened:
        np.savez(opened, **arrays)
    new_store.move(file)


def open_pack(file: Location) -> Pack:
    try:
        with file.open() as opened, np.load(opened) as arrays:
            small = dict(arrays)
    except (FileNotFoundError, BadZipFile, EOFError, ValueError) as error:
        raise _damaged(file, error) from None
    notes, described = json.loads(small.pop("json").tobytes())
    pages = {k: Shelved(Location(f"{file}{end}"), KINDS[k], *rest) for k, (end, *rest) in described.items()}
    return Pack(notes, small, pages)


def _damaged(file: Location, cause: Any) -> StoreError:
    return StoreError(f"The scratch file {file} is damaged or out of sight ({cause}). Fit again.")


def n_pages(source: np.ndarray | Shelved) -> int:
    return source.n_pages if isinstance(source, Shelved) else source.shape[1]


class Book:
    """Several packs' pages of one kind, end to end. It takes them out of the packs."""

    ndim = 3

    def __init__(self, packs: Sequence[Pack], kind: str, n_subjects: int) -> None:
        self._sources = [each.pages.pop(kind) for each in packs]
        self.edges = [0, *np.cumsum([n_pages(source) for source in self._sources]).tolist()]
        self.shape, self.dtype = (n_subjects, self.edges[-1], PAGE), KINDS[kind]

    def __getitem__(self, key: tuple[slice, ...]) -> np.ndarray:
        subjects, (first, end, _) = range(self.shape[0])[key[0]], key[1].indices(self.shape[1])
        pages = np.empty((len(subjects), end - first, PAGE), self.dtype)
        for number, (a, b) in enumerate(zip(self.edges, self.edges[1:], strict=False)):
            if max(a, first) < min(b, end):
                for row, subject in zip(pages, subjects, strict=True):
                    row[max(a - first, 0) : b - first] = self._of(number, subject)[
                        max(first - a, 0) : end - a
                    ]
        return pages

    def lazy(self) -> da.Array:
        chunks = (1, block_width(PAGE, self.shape[1]), PAGE)
        return da.from_array(self, chunks, name=False, meta=np.empty((0, 0, 0), self.dtype), fancy=False)

    def drain(self) -> np.ndarray:
        """All pages, letting go of each pack's as they are copied."""
        pages = np.empty(self.shape, self.dtype)
        for number, (a, b) in enumerate(zip(self.edges, self.edges[1:], strict=False)):
            for subject in range(self.shape[0] if a < b else 0):
                pages[subject, a:b] = self._of(number, subject)
            self._sources[number] = None
        return pages

    def _of(self, number: int, subject: int) -> np.ndarray:
        source = self._sources[number]
        return source.of(subject) if isinstance(source, Shelved) else source[subject]
