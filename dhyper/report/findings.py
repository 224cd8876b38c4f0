"""What a reader should look into: gaps in the data, and subjects that stand out."""

import json
import re
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

from dhyper.core.blocks import fetch_rows
from dhyper.core.survey import warn_frozen
from dhyper.errors import held_warnings
from dhyper.report.style import number
from dhyper.store.schema import PADDING

_LEAST_SUBJECTS = 5  # to judge a spread by
_DEVIATIONS = 3
_ABSENT_SHARE = 0.1
_FOLDER = re.compile(r"(?<![\w/])/(?:[^\s/]+/)+")
RULE = (
    f"A subject stands out if its score is missing, is over {_DEVIATIONS} robust standard deviations from the "
    f"median of {_LEAST_SUBJECTS} or more, or is no better than its null or chance where most are; or if it "
    f"lacks over {_ABSENT_SHARE:.0%} of its rows or voxels."
)


class Gaps(NamedTuple):
    """What a study's coordinates tell."""

    counts: pd.DataFrame  # by subject
    warnings: list[str]

    @classmethod
    def of(cls, study: xr.Dataset) -> "Gaps":
        present, subjects = study["has_time"].values, study["subject"].values
        sizes = {dim: study.sizes[dim] for dim in ("subject", "voxel")}
        has_voxel, ids = (
            fetch_rows(study[n].variable.set_dims(sizes).data) for n in ("has_voxel", "voxel_id")
        )
        voxels = np.array([row.sum() for row in has_voxel])
        counts = {
            "rows": present.sum(axis=1),
            "absent rows": (~present).sum(axis=1),
            "voxels": voxels,
            "absent voxels": np.array([(row != PADDING).sum() for row in ids]) - voxels,
        }
        with held_warnings() as warnings:
            for subject, rows in zip(subjects, study["row_id"].values * present, strict=True):
                warn_frozen(str(subject), rows)
        return cls(pd.DataFrame(counts, pd.Index(subjects, name="subject")), warnings + _of_ingest(study))


def _of_ingest(study: xr.Dataset) -> list[str]:
    """Its warnings, without the folders of files. Frozen frames are looked for afresh."""
    noted = json.loads(study.attrs.get("made_by", "{}")).get("warnings", [])
    kept = [text for text in noted if "repeats one frame" not in text]
    return [f"At ingest: {_FOLDER.sub('', text)}" for text in kept]


def standing_out(
    scores: pd.DataFrame, metric: Any, counts: pd.DataFrame | None = None
) -> dict[str, list[str]]:
    """The reasons, by subject. `scores` has the score, null and chance of each, and `counts` is of Gaps."""
    score, floor = scores["score"], scores[["null", "chance"]].max(axis=1)
    middle, most_are_better = score.median(), (score > floor).mean() > 0.5
    # Scores that nearly all agree, as at a ceiling, would make an outlier of any other.
    deviation = max(1.4826 * (score - middle).abs().median(), 0.05 * abs(middle), 0.01)
    found: dict[str, list[str]] = {}
    for subject in (scores if counts is None else counts).index:
        own, reasons = score.get(subject, np.nan), []
        if np.isnan(own):
            reasons.append("has no score")
        elif len(score) >= _LEAST_SUBJECTS and abs(own - middle) > _DEVIATIONS * deviation:
            side = "above" if own > middle else "below"
            reasons.append(f"scores {number(own, metric)}, far {side} the median of {number(middle, metric)}")
        if most_are_better and own <= floor.get(subject, np.nan):
            reasons.append("scores no better than its null or chance")
        if counts is not None:
            reasons += _lacks(counts.loc[subject])
        if reasons:
            found[subject] = reasons
    return found


def _lacks(counts: pd.Series) -> list[str]:
    shares = {n: counts[f"absent {n}"] / (counts[f"absent {n}"] + counts[n]) for n in ("rows", "voxels")}
    return [f"lacks {share:.0%} of its {name}" for name, share in shares.items() if share > _ABSENT_SHARE]
