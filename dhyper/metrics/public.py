"""How well each subject agrees with the others."""

from typing import Any

import numpy as np
import xarray as xr

from dhyper.errors import InputError, check_count, listing, warn
from dhyper.metrics.correlation import all_correlations, mean_correlations
from dhyper.metrics.decoding import Trials, as_classifier, decode
from dhyper.metrics.panel import Panel
from dhyper.metrics.segments import match_segments


def segment_matching(shared: Any, *, window: int = 9, allow_fitted: bool = False) -> xr.DataArray:
    """The share of each subject's windows that match the same moment in the other subjects' mean.

    A window is `window` consecutive rows, flattened. It is a hit if it correlates more with the others'
    window at its own time than with any that does not overlap it; a tie is a miss. No window crosses a
    run, a gap or an absent row.

    shared
        What `transform` returns; a study or its `bold`, to score without alignment; or `{subject: array}`
        or a list of (time, feature) arrays, in which a row of NaN is absent.
    allow_fitted
        Score rows that the model was fitted on, instead of raising LeakError.

    Returns accuracies over `subject`, with the coordinates `chance` and `n_windows`.
    """
    check_count("window", window)
    [scores] = match_segments(Panel(shared, allow_fitted=allow_fitted), int(window))
    needs = (
        f"two separate windows of {window} consecutive rows within a run, and a feature, "
        "in common with the others"
    )
    return _reported(scores, needs, "Score more rows, or shorten the window.")


def isc(shared: Any, *, per_feature: bool = False, allow_fitted: bool = False) -> xr.DataArray:
    """Each subject's correlation over time with the other subjects' mean, averaged over features.

    `shared` and `allow_fitted` are as in `segment_matching`. Absent and constant features are left out.

    Returns correlations over `subject`, with the coordinates `n_rows` and `n_features`. With `per_feature`
    they are not averaged: one for each component or voxel of each subject, NaN where it was left out.
    """
    panel = Panel(shared, allow_fitted=allow_fitted)
    scores = all_correlations(panel) if per_feature else mean_correlations(panel)[0]
    needs = "a feature that varies over three or more rows, both in it and in the others' mean"
    return _reported(scores, needs, "Check the selection, and that the data are not constant.")


def decode_between_subjects(
    shared: Any, y: Any = None, *, classifier: Any = None, allow_fitted: bool = False
) -> xr.DataArray:
    """How well a classifier that was trained on all other subjects labels each subject's rows.

    `shared` and `allow_fitted` are as in `segment_matching`. Only labelled rows count, so subjects may differ
    in the order and number of their trials. Features that some subject lacks are left out.

    y
        One row of labels for all, a row each, or `{subject: row}`; "", None and NaN are unlabelled. By default
        the coordinate `label`.
    classifier
        Any scikit-learn classifier, which is cloned for each subject and is given the labels as text. By
        default, logistic regression on standardized features.

    Returns accuracies over `subject`, with the coordinates `chance` (the share of the subject's commonest
    class), `balanced_accuracy` (whose chance is 1 / `n_classes`), `n_rows` and `n_features`.
    """
    classifier = as_classifier(classifier)
    [scores] = decode(Trials(shared, y, allow_fitted=allow_fitted), classifier)
    return _reported(scores, "a labelled row, and two classes among the others' rows", "Check the labels.")


def _reported(scores: xr.DataArray, needs: str, advice: str) -> xr.DataArray:
    unscored = np.isnan(scores.values).reshape(len(scores), -1).all(axis=1)
    if unscored.all():
        raise InputError(f"No subject can be scored: each needs {needs}. {advice}")
    if unscored.any():
        warn(
            f"The score is NaN for subject {listing(scores['subject'].values[unscored])}: each needs {needs}."
        )
    return scores
