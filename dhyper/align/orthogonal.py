"""The field's baselines, whose maps are orthogonal."""

from functools import partial
from operator import methodcaller

import numpy as np

from dhyper.align.choice import UNTUNED_COMPONENTS
from dhyper.align.summarised import Learned, Needs
from dhyper.align.timed import TimedAligner
from dhyper.core import orthogonal as kernels
from dhyper.core.group import (
    Group,
    check_merge,
    is_small,
    iterate,
    mean_update,
    merges_exactly,
    solve_template,
)
from dhyper.core.maps import Rule
from dhyper.core.memory import check_task_memory
from dhyper.core.subjects import Subjects
from dhyper.core.summary import Penalty
from dhyper.errors import check_choice, check_count

_TOLERANCE = 1e-6
# Under so large a ridge ZZ' is the Gram matrix, scaled, and the template is the group's principal components.
_PRINCIPAL = Penalty(1e15)


class _OrthogonalAligner(TimedAligner):
    def _rule(self, learned: Learned, subject: str, labels: np.ndarray) -> Rule:
        return partial(kernels.orthogonal_weights, k=learned.n_components)


def rotation_bytes(n_times: int, width: int) -> int:
    """A task's memory for rotating a subject onto a template: its copies, and the workspace of an SVD."""
    return 8 * width * (8 * n_times + 9 * width)


def _width(ranks: np.ndarray) -> int:
    """The lowest rank but for the small subjects, which are rotated into part of the space."""
    return int(ranks[~is_small(ranks)].min())


def _rotate_to_mean(group: Group, width: int, steps: int) -> np.ndarray:
    """From the group's principal components, repeat: rotate everyone onto the template, and take their mean."""
    start = solve_template(group, _PRINCIPAL, width, None, exact=merges_exactly(group.run.size))
    update = partial(mean_update, group.counts, _TOLERANCE)
    return iterate(group, start, kernels.orthogonal_fit, update, most=steps)[0]


class ProcrustesHyperalignment(_OrthogonalAligner, method="procrustes"):
    """Hyperalignment by rotation (Haxby et al., 2011): R_i'R_i = I, and the template is the mean.

    Subjects are aligned in as many dimensions as the one of lowest rank has, leaving aside any with under
    a quarter of the usual rank. The template is then turned to its principal components.

    Parameters
    ----------
    n_components : int, optional
        How many of those to keep. By default all.
    n_iter : int
        The most rounds of rotating and averaging.

    Attributes
    ----------
    template_, maps_, subjects_, n_components_
    """

    def __init__(self, *, n_components: int | None = None, n_iter: int = 3) -> None:
        self.n_components = n_components
        self.n_iter = n_iter

    def _check(self, subjects: Subjects) -> Needs:
        check_count("n_components", self.n_components, None)
        check_count("n_iter", self.n_iter)
        limits = np.minimum(subjects.has_time.sum(axis=1) - 1, subjects.n_voxels)
        full, n_times = max(_width(limits), self.n_components or 1), subjects.has_time.shape[1]
        check_merge(subjects, full, None, exact=merges_exactly(n_times))
        advice = "Use SharedResponseModel, or align by region. "
        check_task_memory(rotation_bytes(n_times, full), f"A rotation in {full} dimensions", advice)
        return Needs(self.n_components, full, exact=True)

    def _learn(self, group: Group) -> Learned:
        width = max(_width(group.ranks), self.n_components or 1)
        spectra = group.derive(methodcaller("spectrum"), step="Decomposing subjects")
        template = kernels.principal_axes(_rotate_to_mean(spectra, width, self.n_iter), group.counts > 0)
        return Learned(template, self.n_components or width, {})


class SharedResponseModel(_OrthogonalAligner, method="srm"):
    """The shared response model (Chen et al., 2015): X_i = S R_i' + noise, with R_i'R_i = I.

    It starts from the group's principal components and not at random, so it needs no seed.

    Parameters
    ----------
    n_components : int, optional
        By default 50, or as many as two subjects have directions.
    probabilistic : bool
        Fit by expectation maximisation, with a Gaussian prior on S and a noise level per subject. Otherwise
        by alternating least squares.
    n_iter : int
        The most iterations.

    Attributes
    ----------
    template_, maps_, subjects_, n_components_
    """

    def __init__(
        self, *, n_components: int | None = None, probabilistic: bool = True, n_iter: int = 10
    ) -> None:
        self.n_components = n_components
        self.probabilistic = probabilistic
        self.n_iter = n_iter

    def _check(self, subjects: Subjects) -> Needs:
        check_count("n_components", self.n_components, None)
        check_choice("probabilistic", self.probabilistic, True, False)
        check_count("n_iter", self.n_iter)
        most, n_times = self.n_components or UNTUNED_COMPONENTS, subjects.has_time.shape[1]
        check_merge(subjects, most, None, exact=merges_exactly(n_times))
        return Needs(self.n_components, most)

    def _learn(self, group: Group) -> Learned:
        k = group.rank
        response = _rotate_to_mean(group, k, 1 if self.probabilistic else self.n_iter)
        if self.probabilistic:
            start, update = (
                kernels.Posterior(response, 0 * response),
                partial(kernels.expectation, _TOLERANCE),
            )
            response = iterate(group, start, kernels.evidence, update, most=self.n_iter)[0].mean
        return Learned(kernels.principal_axes(response, group.counts > 0), k, {})
