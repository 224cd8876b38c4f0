"""Kernel hyperalignment."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any, Literal

import numpy as np
import xarray as xr

from dhyper.align.regularized import RegularizedHyperalignment
from dhyper.align.summarised import Learned, Needs, predict
from dhyper.core.apply import Head, find_subjects, to_shared
from dhyper.core.decompose import square_bytes
from dhyper.core.group import Group
from dhyper.core.lenses import Kernel, Lens
from dhyper.core.maps import Output, Rule
from dhyper.core.memory import check_task_memory
from dhyper.core.subjects import Subjects
from dhyper.core.summary import Fold, Penalty
from dhyper.errors import InputError, check_choice, check_count, check_positive
from dhyper.store.model import joined

# Times 1 / the median squared distance. The first serves where nothing is tuned.
_GAMMAS = (0.1, 0.01, 1.0, 10.0)


class KernelHyperalignment(RegularizedHyperalignment, method="kernel"):
    """Regularized hyperalignment with a kernel between a subject's centred rows in place of their inner product.

    A new row maps through its kernel with the training rows, so the model holds those rows: whoever is
    given the model is given the data. A kernel's negative eigenvalues are dropped.

    Parameters
    ----------
    kernel : "rbf", "linear", "polynomial" or "sigmoid"
        exp(-gamma |x - y|^2); x'y; (gamma x'y + coef0)^degree; tanh(gamma x'y + coef0).
    gamma : float or "auto"
        "auto" takes 0.01, 0.1, 1 or 10 over each subject's median squared distance between rows, whichever
        is best on held-out training rows. A number is gamma itself.
    degree, coef0
    n_components, ridge, epsilon, constraint, solver, rank
        As for RegularizedHyperalignment, with eps = ridge times the centred kernel's mean eigenvalue.

    Attributes
    ----------
    template_, subjects_, n_components_, ridge_, gamma_, reliability_, tuning_, solver_
    """

    def __init__(
        self,
        *,
        kernel: Literal["rbf", "linear", "polynomial", "sigmoid"] = "rbf",
        gamma: float | Literal["auto"] = "auto",
        degree: int = 3,
        coef0: float = 1.0,
        n_components: int | Literal["auto"] = "auto",
        ridge: float | Literal["auto"] = "auto",
        epsilon: float | None = None,
        constraint: Literal["template", "subject"] = "template",
        solver: Literal["auto", "exact", "incremental", "randomized"] = "auto",
        rank: int | None = None,
    ) -> None:
        super().__init__(
            n_components=n_components,
            ridge=ridge,
            epsilon=epsilon,
            constraint=constraint,
            solver=solver,
            rank=rank,
        )
        self.kernel = kernel
        self.gamma = gamma
        self.degree = degree
        self.coef0 = coef0

    @property
    def maps_(self) -> xr.DataArray:
        raise AttributeError("KernelHyperalignment has no maps_: it maps a row through its training rows.")

    @property
    def gamma_(self) -> xr.DataArray:
        """Each subject's gamma; NaN for the linear kernel."""
        return joined(self._fitted.parts, ["gamma"])["gamma"]

    def _check(self, subjects: Subjects) -> Needs:
        check_choice("kernel", self.kernel, "rbf", "linear", "polynomial", "poly", "sigmoid")
        check_positive("gamma", self.gamma, "auto")
        check_count("degree", self.degree)
        if not isinstance(self.coef0, Real) or not np.isfinite(self.coef0):
            raise InputError(f"coef0 must be a number, not {self.coef0!r}.")
        n = int(subjects.has_time.sum(axis=1).max())
        check_task_memory(square_bytes(n), f"A kernel between {n} time points", "Fit on fewer. ")
        return super()._check(subjects)._replace(exact=True, linear=self.kernel == "linear")

    def _lenses(self) -> Sequence[Lens | None]:
        name, relative = "polynomial" if self.kernel == "poly" else self.kernel, self.gamma == "auto"
        gammas = _GAMMAS[: 1 if name == "linear" else None] if self.gamma == "auto" else [float(self.gamma)]
        return [Kernel(name, gamma, relative, int(self.degree), float(self.coef0)) for gamma in gammas]

    def _learn(self, group: Group) -> Learned:
        if self.kernel != "linear":
            n_rows = group.has_time.sum(axis=1)
            # However few the voxels, a kernel is time by time: what is derived from the shelf is that large.
            shelf = replace(group.shelf, item_bytes=max(group.shelf.item_bytes, 4 * int(n_rows.max()) ** 2))
            ranks = np.minimum(n_rows - 1, self.rank or n_rows)
            group = replace(group, shelf=shelf, widths=n_rows, ranks=ranks)
        return super()._learn(group)

    def _output(self, k: int) -> Output:
        return Output(k, keeps_rows=True)

    def _rule(self, learned: Learned, subject: str, labels: np.ndarray) -> Rule:
        facts = learned.facts
        penalty = Penalty(facts["ridge"], facts["epsilon"])
        return partial(
            Kernel(**facts["lens"]).weights, penalty=penalty, whiten=facts["constraint"] == "subject"
        )

    def _predictor(
        self, learned: Learned, subject: str, labels: np.ndarray
    ) -> Callable[[Fold, Any], np.ndarray]:
        return partial(_predict, Kernel(**learned.facts["lens"]), super()._rule(learned, subject, labels))

    def _to_shared(self, subjects: Subjects, min_coverage: float) -> tuple[Any, np.ndarray]:
        head = Head(
            partial(_map_rows, Kernel(**self._fitted.settings["facts"]["lens"])), ("dual", "norms", "gamma")
        )
        return to_shared(subjects, find_subjects(self._fitted.parts, subjects.ids), min_coverage, head)


def _predict(kernel: Kernel, rule: Rule, fold: Fold, template: np.ndarray) -> np.ndarray:
    return predict(rule, kernel.fold(fold), template)


def _map_rows(
    kernel: Kernel,
    inner: np.ndarray,
    own_norms: np.ndarray,
    dual: np.ndarray,
    norms: np.ndarray,
    gamma: float,
) -> np.ndarray:
    return kernel.between(inner, own_norms, norms, gamma) @ dual
