"""Choosing the regularisation and the number of components from the training data."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import isotonic_regression

from dhyper.core.group import Group
from dhyper.core.lenses import Lens
from dhyper.core.reliability import beyond_chance, information
from dhyper.core.summary import MOST_RIDGE, Penalty
from dhyper.core.tuning import LEAST_HELD_ROWS, MOST_COMPONENTS, RIDGES, choose_split, held_out_reliability
from dhyper.errors import InputError, check_positive, warn

UNTUNED_RIDGE, UNTUNED_COMPONENTS = 1.0, 50
_RELIABLE = 0.1


class Choice(NamedTuple):
    lens: Lens | None
    penalty: Penalty
    n_components: int
    evidence: dict[str, Any]  # arrays for the model


def check_penalty(ridge: float | str, epsilon: float | None) -> None:
    check_positive("ridge", ridge, "auto")
    check_positive("epsilon", epsilon, None)
    if ridge != "auto" and float(ridge) > MOST_RIDGE:
        raise InputError(f"ridge must be at most {MOST_RIDGE:g}, not {ridge!r}.")


def penalties(ridge: float | str, epsilon: float | None) -> list[Penalty]:
    if epsilon is not None:
        return [Penalty(None, float(epsilon))]
    return [Penalty(each) for each in (RIDGES if ridge == "auto" else [float(ridge)])]


def choose(
    group: Group,
    lenses: Sequence[Lens | None],
    candidates: list[Penalty],
    k: int | None,
    rank: int | None,
    *,
    exact: bool,
) -> Choice:
    """The best lens and penalty on held-out rows, and k unless it is given. The first lens is the default."""
    most = k or min(group.rank, MOST_COMPONENTS)
    if k and len(candidates) == len(lenses) == 1:
        return Choice(lenses[0], candidates[0], k, {})
    if (split := choose_split(group)) is None:
        penalty = candidates[0] if len(candidates) == 1 else Penalty(UNTUNED_RIDGE)
        k = k or min(UNTUNED_COMPONENTS, most)
        warn(
            f"There are not {LEAST_HELD_ROWS} rows to hold out, so nothing was tuned: the fit uses "
            f"{'' if penalty.ridge is None else f'ridge {penalty.ridge:g} and '}{k} components."
        )
        return Choice(lenses[0], penalty, k, {})
    tables, z = np.stack(
        [held_out_reliability(group, split, candidates, most, rank, each, exact=exact) for each in lenses], 1
    )
    believed = beyond_chance(z)
    scores = np.where(believed | ~believed.any(), information(tables), -np.inf)
    lens, best = divmod(int(scores.argmax()), len(candidates))
    found = tables[lens, best] * believed.any()
    reliable = int((isotonic_regression(found, increasing=False).x > _RELIABLE).sum())
    if (k is None and reliable == 0) or not believed.any():
        warn(
            f"No component is reliable on held-out rows (r above {_RELIABLE}, and beyond chance), so the shared "
            "space may be noise. Check that the subjects followed the same stimulus, and that row t is the same "
            "moment for each."
        )
    k = k or max(reliable, 1)
    evidence = {
        "reliability": ("component", np.append(found, np.full(k, np.nan))[:k]),
        "tuning": (("ridge", "candidate"), tables[lens]),
        "ridge": np.array([penalty.ridge for penalty in candidates], float),
    }
    return Choice(lenses[lens], candidates[best], k, evidence)
