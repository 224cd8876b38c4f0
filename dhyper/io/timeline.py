"""A study's rows: its runs, and where each subject's rows came from."""

from collections.abc import Sequence

import numpy as np

from dhyper.core.quality import NO_ROW_ID
from dhyper.core.survey import scan_id
from dhyper.store.schema import NO_SCAN, WHOLE_SCAN


class Timeline:
    """Collects the coordinates over subject, time and scan. A row is absent until `add` fills it."""

    def __init__(
        self, subjects: Sequence[str], names: Sequence[str], lengths: Sequence[int], t_r: Sequence[float]
    ) -> None:
        self.subjects, self.names, self.t_r = list(subjects), list(names), list(t_r)
        edges = [0, *np.cumsum(lengths).tolist()]
        self.runs = tuple(map(slice, edges[:-1], edges[1:]))
        self.n_times = edges[-1]
        scan = np.array(run_numbers(names))
        shape = (len(subjects), self.n_times)
        self.coordinates: dict[str, np.ndarray] = {
            "subject": np.array(subjects, object),
            "time": np.arange(self.n_times),
            "run": np.repeat(scan, lengths),
            "run_name": np.repeat(np.array(names, object), lengths),
            "run_row": np.concatenate([np.arange(n) for n in lengths]),
            "t_r": np.repeat(np.array(t_r, float), lengths),
            "scan": scan,
            "source": np.full((len(subjects), len(names)), "", object),
            "label": np.full(shape, "", object),
            "has_time": np.zeros(shape, bool),
            "scan_id": np.full(shape, NO_SCAN, np.int64),
            "frame": np.full(shape, WHOLE_SCAN, np.int32),
            "row_id": np.full(shape, NO_ROW_ID, np.int64),
            "frame_time": np.full(shape, np.nan),
        }

    def add(
        self,
        subject: int,
        run: int,
        row_id: np.ndarray,
        has_time: np.ndarray,
        *,
        start: int = 0,
        first_time: float = 0.0,
        source: str = "",
    ) -> None:
        """Place a scan. `row_id` covers all its frames, and `has_time` those from `start` on."""
        frames = np.arange(start, len(row_id))
        rows = slice(self.runs[run].start, self.runs[run].start + len(frames))
        for name, values in {
            "has_time": has_time,
            "scan_id": scan_id(row_id),
            "frame": frames,
            "row_id": np.where(has_time, row_id[start:], NO_ROW_ID),
            "frame_time": first_time + frames * self.t_r[run],
        }.items():
            self.coordinates[name][subject, rows] = values
        self.coordinates["source"][subject, run] = source


def run_numbers(names: Sequence[str]) -> list[int]:
    """Runs that are named by distinct numbers from 1 keep them. Others are counted in order."""
    numbers = [int(name) if name.isdecimal() and len(name) < 10 else 0 for name in names]
    is_numbered = min(numbers) > 0 and len(set(numbers)) == len(numbers)
    return numbers if is_numbered else list(range(1, len(names) + 1))
