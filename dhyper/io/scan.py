"""What ingest needs of an image format."""

import os
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol
from xml.etree.ElementTree import ParseError
from xml.parsers.expat import ExpatError

import numpy as np
from isal import isal_zlib
from nibabel.cifti2 import Cifti2HeaderError
from nibabel.filebasedimages import ImageFileError
from nibabel.spatialimages import HeaderDataError

from dhyper.errors import InputError

_CUT_SHORT = (OSError, EOFError, zlib.error, isal_zlib.error)
_MALFORMED = (ImageFileError, HeaderDataError, Cifti2HeaderError, ExpatError, ParseError)


@dataclass(frozen=True)
class Scan(ABC):
    """One run's file, as its header describes it. It holds no data, and travels to workers."""

    source: str
    geometry: str
    n_frames: int
    t_r: float  # seconds; NaN if the file does not say
    notes: tuple[str, ...]  # for the client to warn of
    time_offset: float = field(default=0.0, kw_only=True)  # of the first frame, in seconds

    @property
    @abstractmethod
    def n_cells(self) -> int:
        """The values in a frame."""

    @property
    def paths(self) -> tuple[str, ...]:
        """Every file that it is read from."""
        return (self.source,)

    @property
    def length(self) -> str:
        """For messages."""
        return f"{self.n_frames} frames"

    def cells(self) -> np.ndarray:
        """The ids of the voxels that a frame holds, in rising order."""
        return np.arange(self.n_cells, dtype=np.int32)

    @abstractmethod
    def frames(self) -> Iterator[np.ndarray]:
        """Each whole frame as a float32 vector in the file's own order, valid until the next is read."""

    @abstractmethod
    def positions(self, voxel_id: np.ndarray) -> np.ndarray:
        """Where these voxels stand in a frame; -1 for those that it lacks."""

    @abstractmethod
    def describe_voxel(self, voxel_id: int) -> str:
        """A voxel as a user would look it up."""


class OnGrid(Protocol):
    """A scan, or whatever else a map is placed on."""

    @property
    def source(self) -> str: ...
    @property
    def geometry(self) -> str: ...


class Map(ABC):
    """A mask or an atlas."""

    name: str
    values: np.ndarray
    notes: tuple[str, ...]

    @abstractmethod
    def sample(self, values: np.ndarray, scan: OnGrid, voxel_id: np.ndarray) -> np.ndarray:
        """`values`, which are shaped as this map's, at voxels of a scan. 0 where the map does not reach."""


def as_float32(raw: np.ndarray, slope: float, intercept: float) -> np.ndarray:
    if (slope, intercept) != (1, 0):
        raw = raw * np.float64(slope)
        raw += intercept
    with np.errstate(over="ignore"):  # infinities are refused where they matter
        return raw.astype(np.float32, copy=False)


@contextmanager
def reading(name: str, kind: str, *also: type[Exception]) -> Iterator[None]:
    """Name the file in whatever a reader raises."""
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{name} is gone, or this worker cannot see it. All workers need it."
        ) from None
    except PermissionError:
        raise
    except (*_CUT_SHORT, *_MALFORMED, *also) as error:  # type: ignore[misc]
        raise damaged(name, kind, " ".join(str(error).split())) from None


def damaged(name: str, kind: str, cause: str) -> InputError:
    return InputError(f"{name} is cut short, damaged or not {kind} ({cause}). Copy or make it again.")


def overlong(name: str, n_frames: int, n_held: int) -> InputError:
    return InputError(
        f"The header of {name} promises {n_frames} frames, and the file holds {n_held}. One of the two is "
        "wrong: copy or make the file again."
    )


def is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def existing_file(path: Any) -> str:
    """An absolute path that means the same on every worker. Links keep their names, which hold the type."""
    file = Path(os.path.expanduser(path)).absolute()
    if file.is_dir():
        raise InputError(f"{file} is a folder, and a file is needed.")
    if not file.exists():
        if file.is_symlink():
            raise FileNotFoundError(f"{file} is a link to a file that is not there. Fetch it (datalad get).")
        raise FileNotFoundError(f"There is no file {file}.")
    return str(file)
