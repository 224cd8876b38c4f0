"""Regularized hyperalignment."""

from collections.abc import Sequence
from functools import partial
from operator import methodcaller
from typing import Literal

import numpy as np

from dhyper.align.choice import check_penalty, choose, penalties
from dhyper.align.summarised import Learned, Needs
from dhyper.align.timed import TimedAligner
from dhyper.core.group import (
    Group,
    check_merge,
    measure_ranks,
    merges_exactly,
    refine_whitened,
    shared_rank,
    solve_template,
)
from dhyper.core.lenses import Lens
from dhyper.core.maps import Rule
from dhyper.core.subjects import Subjects
from dhyper.core.summary import Penalty
from dhyper.core.template import ridge_weights, whitened_weights
from dhyper.core.tuning import MOST_COMPONENTS
from dhyper.errors import InputError, check_choice, check_count


class RegularizedHyperalignment(TimedAligner, method="regularized"):
    """Map subjects who followed one stimulus into a shared space, by regularized generalized CCA.

    It minimises sum_i |X_i R_i - G|^2 + eps_i |R_i|^2 over the maps R_i (voxel, component) and the template
    G (time, component), where X_i (time, voxel) is subject i's centred data.

    Parameters
    ----------
    n_components : int or "auto"
        "auto" keeps the components that are reliable on held-out training rows, up to 100.
    ridge : float or "auto"
        eps_i = ridge * |X_i|^2 / min(time points, voxels), so the scale of the data does not matter.
        "auto" takes the best decade from 0.001 to 1,000 on held-out training rows.
    epsilon : float, optional
        eps itself, for everyone. `ridge` is then not used.
    constraint : "template" or "subject"
        G'G = I, which has a closed solution; or R_i'(X_i'X_i + eps_i I)R_i = I with G the mean, which iterates.
    solver : "auto", "exact", "incremental" or "randomized"
        "auto" is exact up to 4,096 time points, whatever the workers. "incremental" merges subjects in less
        memory. "randomized" also cuts each subject to `rank` directions, and needs the least.
    rank : int, optional
        How many of each subject's directions the incremental solver merges (default: 5 per component, and at
        least 100). Also the rank of the randomized SVD (default 500).

    Attributes
    ----------
    template_, maps_, subjects_, n_components_, ridge_, reliability_, tuning_, solver_
    """

    def __init__(
        self,
        *,
        n_components: int | Literal["auto"] = "auto",
        ridge: float | Literal["auto"] = "auto",
        epsilon: float | None = None,
        constraint: Literal["template", "subject"] = "template",
        solver: Literal["auto", "exact", "incremental", "randomized"] = "auto",
        rank: int | None = None,
    ) -> None:
        self.n_components = n_components
        self.ridge = ridge
        self.epsilon = epsilon
        self.constraint = constraint
        self.solver = solver
        self.rank = rank

    @property
    def solver_(self) -> str:
        return self._fitted.settings["facts"]["solver"]

    def _check(self, subjects: Subjects) -> Needs:
        check_count("n_components", self.n_components, "auto")
        check_penalty(self.ridge, self.epsilon)
        check_choice("constraint", self.constraint, "template", "subject")
        check_choice("solver", self.solver, "auto", "exact", "incremental", "randomized")
        k = None if self.n_components == "auto" else int(self.n_components)
        check_count("rank", self.rank, None, least=k or 1)
        most = k or min(MOST_COMPONENTS, self.rank or MOST_COMPONENTS, shared_rank(subjects.n_voxels))
        exact = self._is_exact(subjects.has_time.shape[1])
        check_merge(
            subjects, most, self.rank, exact=exact, advice="Use solver='incremental' or 'randomized'. "
        )
        return Needs(k, most, self.rank, self.solver == "exact", randomized=self.solver == "randomized")

    def _is_exact(self, n_times: int) -> bool:
        return self.solver == "exact" or (self.solver == "auto" and merges_exactly(n_times))

    def _lenses(self) -> Sequence[Lens | None]:
        return [None]

    def _learn(self, group: Group) -> Learned:
        given = None if self.n_components == "auto" else int(self.n_components)
        exact = self._is_exact(group.run.size)
        lens, penalty, k, evidence = choose(
            group, self._lenses(), penalties(self.ridge, self.epsilon), given, self.rank, exact=exact
        )
        if lens:
            group = group.derive(lens.summary, step="Evaluating the kernel")
            if (most := shared_rank(measure_ranks(group, k))) < (given or 0):
                raise InputError(
                    f"n_components is {given}, and all subjects' kernels but one have at most rank {most}. "
                    "Ask for no more than that."
                )
            k = most
            if "reliability" in evidence:
                evidence["reliability"] = ("component", evidence["reliability"][1][:k])
        template = solve_template(group, penalty, k, self.rank, exact=exact)
        if self.constraint == "subject":
            spectra = group.derive(methodcaller("spectrum"), step="Whitening subjects")
            template = refine_whitened(spectra, template, penalty)
        facts = penalty._asdict() | {
            "constraint": self.constraint,
            "solver": "exact" if exact else "incremental",
        }
        return Learned(template, k, facts | ({"lens": lens._asdict()} if lens else {}), evidence)

    def _rule(self, learned: Learned, subject: str, labels: np.ndarray) -> Rule:
        facts = learned.facts
        weights = whitened_weights if facts["constraint"] == "subject" else ridge_weights
        return partial(weights, penalty=Penalty(facts["ridge"], facts["epsilon"]))
