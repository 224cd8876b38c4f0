"""Aligners for subjects who followed one stimulus, whose template runs over time.

A new one states its parameters, and three methods: `_check`, `_learn` and `_rule`.
"""

from typing import Any

import numpy as np
import xarray as xr

from dhyper.align.rows import check_rows, common_labels, shared_rows, template_rows
from dhyper.align.summarised import Learned, SummarisedAligner
from dhyper.core.reliability import information
from dhyper.core.subjects import Subjects

_TIME_FIELDS = ("time", "run", "run_name", "run_row", "t_r")


class TimedAligner(SummarisedAligner):
    @property
    def template_(self) -> xr.DataArray:
        """(time, component); NaN in a row that fewer than two subjects had."""
        state = self._fitted.state
        coords = {name: state[name].variable for name in (*_TIME_FIELDS, "label")}
        return xr.DataArray(
            state["template"].variable, coords | {"component": self._components}, name="template"
        )

    @property
    def tuning_(self) -> xr.DataArray | None:
        """The held-out reliability of every ridge and component tried, with each ridge's `score`."""
        if "tuning" not in self._fitted.state:
            return None
        table = self._fitted.state["tuning"].rename(candidate="component")
        return table.assign_coords(
            component=np.arange(table.shape[1]), score=("ridge", information(table.values))
        )

    def _prepared(self, subjects: Subjects) -> Subjects:
        subjects = shared_rows(subjects)
        _labels(subjects)
        return subjects

    def _state(self, subjects: Subjects, learned: Learned, signature: np.ndarray | None) -> dict[str, Any]:
        template = np.where(subjects.has_time.sum(axis=0)[:, None] > 0, learned.template, np.nan)
        state: dict[str, Any] = {name: ("time", subjects.coords[name].values) for name in _TIME_FIELDS}
        state["template"] = (("time", "component"), template[:, : learned.n_components])
        if template.shape[1] > learned.n_components:
            state["remainder"] = (("time", "further"), template[:, learned.n_components :])
        return state | {"label": ("time", _labels(subjects)), "signature": (("time", "trend"), signature)}

    def _meet(self, subjects: Subjects) -> tuple[Subjects, np.ndarray, np.ndarray | None]:
        state = self._fitted.state
        rows = template_rows(subjects, state, numbered=self._fitted.settings["numbered"])
        template = np.hstack(
            [state[name].values[rows] for name in ("template", "remainder") if name in state]
        )
        usable = (rows >= 0) & ~np.isnan(template[:, 0])
        subjects = subjects.with_rows(subjects.has_time & usable)
        check_rows(subjects.ids, subjects.has_time, "that the template has too")
        labels = np.vstack([state["label"].values[rows], subjects.coords["label"].values])
        has_time = np.vstack([usable, subjects.has_time])
        common_labels(["the template", *subjects.ids], labels, has_time, subjects.coords["time"].values)
        return (
            subjects,
            np.where(usable[:, None], template, 0),
            state["signature"].values[rows] * usable[:, None],
        )


def _labels(subjects: Subjects) -> np.ndarray:
    coords = subjects.coords
    return common_labels(subjects.ids, coords["label"].values, subjects.has_time, coords["time"].values)
