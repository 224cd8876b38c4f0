"""Local discriminant hyperalignment."""

from functools import partial
from typing import Any, Literal

import numpy as np
import pandas as pd
import xarray as xr

from dhyper.align.choice import UNTUNED_RIDGE, check_penalty, penalties
from dhyper.align.summarised import Learned, Needs, SummarisedAligner
from dhyper.core.blocks import fetch
from dhyper.core.classes import held_out_cosines, pair_scores, solve_classes
from dhyper.core.discriminant import UNLABELLED, discriminant_weights
from dhyper.core.group import Group
from dhyper.core.maps import Rule
from dhyper.core.memory import check_task_memory
from dhyper.core.subjects import Subjects
from dhyper.core.summary import Penalty
from dhyper.errors import InputError, check_count, listing, warn
from dhyper.store.model import Model, joined


class LocalDiscriminantHyperalignment(SummarisedAligner, method="ldha"):
    """Align subjects by the classes of their rows: pull a class together across subjects, and push others away.

    Subjects need the same classes, but neither the same order nor the same number of trials, and plain arrays
    may differ in length. Unlabelled rows ("", None or NaN) take part in the whitening only.

    Parameters
    ----------
    n_components : int, optional
        At most, and by default, one fewer than the classes.
    ridge : float or "auto"
        As for RegularizedHyperalignment. "auto" takes the decade under which held-out rows lie nearest to
        the other subjects' class means.
    epsilon : float, optional
        eps itself, for everyone. `ridge` is then not used.

    Attributes
    ----------
    template_, maps_, subjects_, classes_, n_components_, ridge_, tuning_, pair_scores_
    """

    _timed = False

    def __init__(
        self,
        *,
        n_components: int | None = None,
        ridge: float | Literal["auto"] = "auto",
        epsilon: float | None = None,
    ) -> None:
        self.n_components = n_components
        self.ridge = ridge
        self.epsilon = epsilon

    @property
    def classes_(self) -> list[str]:
        return list(self._fitted.settings["facts"]["classes"])

    @property
    def template_(self) -> xr.DataArray:
        """(class, component): the fitted subjects' class means."""
        anchor = self._fitted.state["class_template"].values
        coords = {"class": np.array(self.classes_, object), "component": self._components}
        return xr.DataArray(anchor - anchor.mean(axis=0), coords, name="template")

    @property
    def tuning_(self) -> xr.DataArray | None:
        """The held-out cosine of each ridge tried."""
        return self._fitted.state.get("tuning")

    @property
    def pair_scores_(self) -> xr.DataArray:
        """(subject, other): each pair's term of the objective, on the training rows."""
        subjects = np.array(self.subjects_, object)
        scores = self._fitted.state["pair_scores"].values
        return xr.DataArray(scores, {"subject": subjects, "other": subjects}, name="pair_scores")

    def _prepared(self, subjects: Subjects) -> Subjects:
        classes = _classes(subjects.coords["label"].values, subjects.has_time)
        if len(classes) < 2:
            found = (
                f"only {classes[0]!r}" if classes else "no labels. Give the study some, or in Python pass y"
            )
            raise InputError(f"LocalDiscriminantHyperalignment needs at least 2 classes, and finds {found}.")
        _check_classes(subjects, classes)
        return subjects

    def _check(self, subjects: Subjects) -> Needs:
        check_count("n_components", self.n_components, None)
        check_penalty(self.ridge, self.epsilon)
        n = len(_classes(subjects.coords["label"].values, subjects.has_time))
        if self.n_components and self.n_components >= n:
            raise InputError(f"n_components is {self.n_components}, and {n} classes give at most {n - 1}.")
        check_task_memory(6 * 8 * len(subjects.ids) * n * n, f"Matching {n} classes", "Use fewer classes. ")
        return Needs(self.n_components, self.n_components or n - 1)

    def _learn(self, group: Group) -> Learned:
        classes = _classes(group.labels, group.has_time)
        codes = np.where(group.has_time, _codes(group.labels, classes), UNLABELLED)
        k, candidates = group.rank, penalties(self.ridge, self.epsilon)
        penalty, arrays = candidates[0], {}
        if len(candidates) > 1:
            if (scores := held_out_cosines(group, codes, len(classes), candidates, k)) is None:
                penalty = Penalty(UNTUNED_RIDGE)
                warn(
                    f"Each class has one row, so none can be held out to tune on: the fit uses ridge {penalty.ridge:g}."
                )
            else:
                penalty = candidates[int(scores.argmax())]
                arrays = {"tuning": ("ridge", scores), "ridge": np.array([each.ridge for each in candidates])}
        rotations, anchor = solve_classes(group, codes, len(classes), penalty, k)
        own = dict(zip(group.subjects, rotations, strict=True))
        return Learned(anchor, k, penalty._asdict() | {"classes": classes}, arrays, own)

    def _rule(self, learned: Learned, subject: str, labels: np.ndarray) -> Rule:
        facts = learned.facts
        codes, penalty = _codes(labels, facts["classes"]), Penalty(facts["ridge"], facts["epsilon"])
        return partial(discriminant_weights, codes=codes, penalty=penalty, q=learned.own.get(subject))

    def _state(self, subjects: Subjects, learned: Learned, signature: np.ndarray | None) -> dict[str, Any]:
        return {"class_template": (("class", "component"), learned.template)}

    def _meet(self, subjects: Subjects) -> tuple[Subjects, np.ndarray, None]:
        if new := sorted(
            set(_classes(subjects.coords["label"].values, subjects.has_time)) - set(self.classes_)
        ):
            raise InputError(
                f"The model has no class {listing(new)}. It has {listing(self.classes_)}. "
                "Label other rows with an empty text, or leave them out."
            )
        _check_classes(subjects, self.classes_)
        return subjects, self._fitted.state["class_template"].values, None

    def _completed(self, model: Model) -> Model:
        scores = pair_scores(fetch(joined(model.parts, ["class_means"])["class_means"].data))
        state = model.state.drop_vars("pair_scores", errors="ignore")
        return model._replace(state=state.assign(pair_scores=(("first", "second"), scores)))


def _classes(labels: np.ndarray, has_time: np.ndarray) -> list[str]:
    return sorted(set(labels[has_time].tolist()) - {""})


def _codes(labels: np.ndarray, classes: list[str]) -> np.ndarray:
    return pd.Index(classes).get_indexer(labels.ravel().astype(object)).reshape(labels.shape)


def _check_classes(subjects: Subjects, classes: list[str]) -> None:
    for subject, labels, rows in zip(
        subjects.ids, subjects.coords["label"].values, subjects.has_time, strict=True
    ):
        if lacking := sorted(set(classes) - set(labels[rows].tolist())):
            raise InputError(
                f"Subject {subject!r} has no row of class {listing(lacking)}, and every subject needs every "
                "class. Leave the subject out, or select the classes that all have."
            )
