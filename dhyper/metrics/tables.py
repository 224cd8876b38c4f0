"""The tables of `compare`: the scores of each method, fold and subject, and their summary."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from dhyper.metrics.folds import pool

UNALIGNED = "no alignment"
SUMMARY = ["mean", "sd", "min", "max", "null", "chance", "n_subjects", "null_sd", "null_refit"]
DETAILS = ["method", "fold", "subject", "score", "null", "chance", "n", "n_components", "null_refit"]
_DRAW = r"^null_\d+$"
_LEAK_DEVIATIONS = 4  # wide, since the accuracies of a null are skewed


def details(scores: Sequence[pd.DataFrame], refits: Sequence[pd.DataFrame], metric: str) -> pd.DataFrame:
    """Join the folds' tables. The null is the mean of its draws, or the refit's score if that shows a leak."""
    found, keys = pd.concat(scores).reset_index(), DETAILS[:3]
    if refits:
        found = found.join(
            pd.concat(refits).reset_index().set_index(keys)["score"].rename("null_refit"), keys
        )
    draws = found.filter(regex=_DRAW)
    found = found.assign(null=draws.mean(axis=1)).reindex(columns=pd.Index([*DETAILS, *draws], name=metric))
    found["null"] = found["null"].mask(found["method"].isin(leaking(found)), found["null_refit"])
    return found.astype({"n_components": "Int64"})


def leaking(scores: pd.DataFrame) -> list[str]:
    """The methods whose fit on rows that do not correspond scores far above the draws of their null."""
    found = []
    for name, own in scores.groupby("method", sort=False):
        drawn = _by_subject(own.assign(null=own.filter(regex=_DRAW).mean(axis=1)))
        spread = _null_sd(own)
        if own["chance"].mean() > 0:  # few draws of rare hits may all be alike
            spread = max(spread, np.sqrt(own["chance"].mean() / max(own["n"].sum(), 1)))
        if (drawn["null_refit"] - drawn["null"]).mean() > _LEAK_DEVIATIONS * spread:
            found.append(str(name))
    return found


def n_draws(scores: pd.DataFrame) -> list[int]:
    """The draws in each fold, for each method that has a null."""
    counts = scores.filter(regex=_DRAW).count(axis=1).groupby(scores["method"]).max()
    return counts[counts > 0].tolist()


def by_subject(scores: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """For each method, the subjects that have a score, with their folds pooled."""
    return {
        name: _by_subject(scores[scores["method"] == name])
        for name in dict.fromkeys([*scores["method"], UNALIGNED])
    }


def _by_subject(scores: pd.DataFrame) -> pd.DataFrame:
    scores = scores.set_index("subject")
    variances = _weighted_draws(scores).var(axis=1).groupby("subject").sum(min_count=1)
    variances *= _dependence(scores)
    refit = pool(scores.assign(null=scores.get("null_refit", np.nan)))["null"]
    return pool(scores).assign(null_sd=variances**0.5, null_refit=refit).dropna(subset="score")


def _weighted_draws(scores: pd.DataFrame) -> pd.DataFrame:
    """Each row's draws, times the row's weight among its subject's folds."""
    n = scores["n"].where(scores["score"].notna(), 0)
    return scores.filter(regex=_DRAW).mul((n / n.groupby("subject").transform("sum")).to_numpy(), axis=0)


def _dependence(scores: pd.DataFrame) -> int:
    """The most by which one method's folds raise the variance of their mean, over that of independent folds.

    A chance likeness between two parts of the data counts twice: once with each of them held out.
    """
    several = "fold" in scores and scores["fold"].nunique() > 1
    return 2 if several and (scores["method"] != UNALIGNED).all() else 1


def _null_sd(scores: pd.DataFrame) -> float:
    """Of one method's mean over subjects. Each fold has its own draws, so the folds' variances add."""
    scores = scores.dropna(subset="score").set_index("subject")
    by_fold = _weighted_draws(scores).groupby(scores["fold"].to_numpy()).sum(min_count=1)
    return float(np.sqrt(_dependence(scores) * by_fold.var(axis=1).sum(min_count=1))) / max(
        scores.index.nunique(), 1
    )


def summarise(scores: pd.DataFrame) -> pd.DataFrame:
    """The table of `compare`, from its scores. Each subject counts once, whatever its number of rows."""
    rows = {
        name: [
            *own["score"].agg(["mean", "std", "min", "max"]),
            *own[["null", "chance"]].mean(),
            len(own),
            _null_sd(scores[scores["method"] == name]),
            own["null_refit"].mean(),
        ]
        for name, own in by_subject(scores).items()
    }
    columns = pd.Index(SUMMARY, name=scores.columns.name)
    return pd.DataFrame(rows.values(), pd.Index(list(rows), name="method"), columns)
