"""Classical hyperalignment."""

from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from dhyper.align.choice import choose
from dhyper.align.summarised import Learned, Needs
from dhyper.align.timed import TimedAligner
from dhyper.core.group import Group, check_merge, merges_exactly, refine_whitened, solve_template
from dhyper.core.lenses import Truncation
from dhyper.core.maps import Rule
from dhyper.core.subjects import Subjects
from dhyper.core.summary import Penalty, Summary
from dhyper.core.template import Weights, whitened_weights
from dhyper.core.tuning import MOST_COMPONENTS
from dhyper.errors import check_count, warn

_NO_PENALTY = Penalty(None, 0.0)


class ClassicalHyperalignment(TimedAligner, method="classical"):
    """Hyperalignment as multi-set CCA, with no ridge: R_i'X_i'X_i R_i = I, and the template is the mean.

    With as many voxels as time points that would fit anything and predict nothing, so each subject is first
    cut to its leading principal directions.

    Parameters
    ----------
    n_components : int or "auto"
        "auto" keeps the components that are reliable on held-out training rows.
    rank : int, optional
        How many directions each subject keeps. By default a tenth of the time points, or `n_components`.

    Attributes
    ----------
    template_, maps_, subjects_, n_components_, rank_, reliability_
    """

    def __init__(self, *, n_components: int | Literal["auto"] = "auto", rank: int | None = None) -> None:
        self.n_components = n_components
        self.rank = rank

    @property
    def rank_(self) -> int:
        return self._fitted.settings["facts"]["rank"]

    def _k(self) -> int | None:
        return None if self.n_components == "auto" else int(self.n_components)

    def _rank(self, has_time: np.ndarray) -> int:
        return int(self.rank or max(self._k() or 1, has_time.any(axis=0).sum() // 10))

    def _check(self, subjects: Subjects) -> Needs:
        check_count("n_components", self.n_components, "auto")
        check_count("rank", self.rank, None, least=self._k() or 1)
        rank = self._rank(subjects.has_time)
        _warn_if_degenerate(subjects, rank)
        most, n_times = self._k() or min(MOST_COMPONENTS, rank), subjects.has_time.shape[1]
        check_merge(subjects, most, rank, exact=merges_exactly(n_times))
        return Needs(self._k(), most, rank)

    def _meet(self, subjects: Subjects) -> tuple[Subjects, np.ndarray, np.ndarray | None]:
        met = super()._meet(subjects)
        _warn_if_degenerate(met[0], self.rank_)
        return met

    def _learn(self, group: Group) -> Learned:
        lens = Truncation(self._rank(group.has_time))
        group = replace(group, widths=np.minimum(group.widths, lens.rank))
        exact = merges_exactly(group.run.size)
        choice = choose(group, [lens], [_NO_PENALTY], self._k(), lens.rank, exact=exact)
        cut, k = group.derive(lens.summary, step="Cutting subjects"), choice.n_components
        start = solve_template(cut, _NO_PENALTY, k, lens.rank, exact=exact)
        return Learned(refine_whitened(cut, start, _NO_PENALTY), k, {"rank": lens.rank}, choice.evidence)

    def _rule(self, learned: Learned, subject: str, labels: np.ndarray) -> Rule:
        return partial(_weights, Truncation(learned.facts["rank"]))


def _warn_if_degenerate(subjects: Subjects, rank: int) -> None:
    n_rows = subjects.has_time.sum(axis=1)
    if (filled := 2 * np.minimum(rank, subjects.n_voxels) > n_rows).any():
        warn(
            f"rank {rank} is over half of the {n_rows[filled.argmax()]} time points of subject "
            f"{subjects.ids[filled.argmax()]!r}, so the fit is degenerate: it can match noise. "
            "Lower rank and n_components, or use RegularizedHyperalignment."
        )


def _weights(lens: Truncation, summary: Summary, template: np.ndarray) -> Weights:
    return whitened_weights(lens.summary(summary), template, _NO_PENALTY)
