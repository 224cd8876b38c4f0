"""What an ingest has finished so far, kept in scratch for a task or a job that is run again."""

import os
import zipfile
from collections.abc import Sequence
from io import BytesIO

import numpy as np

from dhyper.io.formats.base import Scan, reading
from dhyper.store.location import Location


def file_states(scan: Scan) -> list[tuple[str, int, int, int]]:
    """What changes when any of a scan's files does."""
    with reading(scan.source, "a run"):
        found = {path: os.stat(path) for path in scan.paths}
    return [(path, each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in found.items()]


def save(file: Location, arrays: Sequence[np.ndarray]) -> None:
    packed = BytesIO()
    np.savez(packed, *arrays)
    with file.replacing() as opened:
        opened.write(packed.getbuffer())


def load(file: Location) -> list[np.ndarray] | None:
    """What `save` wrote, or None if it is not there whole."""
    try:
        with np.load(BytesIO(file.fs.cat_file(file.url))) as saved:
            return list(saved.values())
    except (FileNotFoundError, EOFError, ValueError, zipfile.BadZipFile):
        return None
