import dask
import numpy as np
import pytest
import xarray as xr
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.metrics import balanced_accuracy_score
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict
from sklearn.neighbors import NearestCentroid
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dhyper
from dhyper.metrics import decode_between_subjects as decode


def trials(lengths=(40, 40, 40, 40), signal=0.5, n_features=6, shares=(0.5, 0.3, 0.2)):
    rng = np.random.default_rng(0)
    means = signal * rng.standard_normal((3, n_features))
    y = {f"s{i}": rng.choice(3, n, p=shares) for i, n in enumerate(lengths)}
    return {s: means[own] + rng.standard_normal((own.size, n_features)) for s, own in y.items()}, y


def plain(x, y, classifier):
    groups = np.concatenate([[s] * len(own) for s, own in y.items()])
    truth = np.concatenate(list(y.values()))
    found = cross_val_predict(
        classifier, np.vstack(list(x.values())), truth, groups=groups, cv=LeaveOneGroupOut()
    )
    pairs = [(truth[groups == s], found[groups == s]) for s in y]
    return [np.mean(a == b) for a, b in pairs], [balanced_accuracy_score(a, b) for a, b in pairs]


@pytest.mark.parametrize("classifier", [None, NearestCentroid()])
def test_equals_scikit_learn_with_unequal_trials(classifier):
    x, y = trials((40, 31, 25, 40))
    default = make_pipeline(StandardScaler(), LogisticRegression())
    accuracy, balanced = plain(x, y, classifier or default)
    scores = decode(x, dict(reversed(y.items())), classifier=classifier)
    np.testing.assert_allclose(scores, accuracy)
    np.testing.assert_allclose(scores["balanced_accuracy"], balanced)
    assert scores["n_rows"].values.tolist() == [40, 31, 25, 40]
    assert not hasattr(classifier, "classes_")


def test_chance_is_what_guessing_the_commonest_class_scores():
    x, y = trials((300,) * 3, signal=0, shares=(0.8, 0.1, 0.1))
    guess, noise = decode(x, y, classifier=DummyClassifier()), decode(x, y)
    np.testing.assert_allclose(guess, guess["chance"])
    np.testing.assert_allclose(guess["balanced_accuracy"], 1 / 3)
    assert noise.mean() <= noise["chance"].mean() + 0.01


def test_a_study_counts_labelled_present_rows_and_common_voxels(tmp_path):
    x, y = trials(n_features=300)
    labels = {s: np.where(np.arange(40) < 5, "", own.astype(str)) for s, own in y.items()}
    x["s1"][10], x["s2"][:, 3] = np.nan, np.nan
    study = dhyper.from_arrays(x, tmp_path / "study.zarr", label=labels, standardize=False)
    rows = {s: (labels[s] != "") & ~np.isnan(x[s][:, 0]) for s in x}
    expected = plain(
        {s: np.delete(x[s][rows[s]], 3, 1) for s in x}, {s: y[s][rows[s]] for s in x}, NearestCentroid()
    )
    with dask.config.set({"dhyper.task-memory": "1.6MB"}):
        scores = decode(study, classifier=NearestCentroid())
    np.testing.assert_allclose(scores, expected[0])
    assert set(scores["n_features"].values) == {299}
    with (
        dask.config.set({"dhyper.task-memory": "1MB"}),
        pytest.raises(dhyper.TooLargeError, match="Align first"),
    ):
        decode(study)


def test_only_labelled_rows_can_leak():
    x, y = trials()
    fitted = np.tile(np.arange(40) < 10, (4, 1))
    coords = {"subject": list(x), "time": np.arange(40), "fitted": (("subject", "time"), fitted)}
    shared = xr.DataArray(list(x.values()), coords, ("subject", "time", "component"))
    with pytest.raises(dhyper.LeakError):
        decode(shared, y)
    assert set(decode(shared, y, allow_fitted=True)["n_rows"].values) == {40}
    assert set(decode(shared, np.where(fitted, None, list(y.values())))["n_rows"].values) == {30}
    with pytest.raises(dhyper.InputError, match="other time points"):
        decode(shared, xr.DataArray(y["s0"], {"time": np.arange(40, 80)}))


def test_a_subject_without_labels_has_no_score():
    x, y = trials()
    with pytest.warns(dhyper.DataWarning, match="'s3'"):
        scores = decode(x, y | {"s3": [""] * 40})
    assert np.isnan(scores[3])
    np.testing.assert_allclose(scores[:3], decode({s: x[s] for s in ("s0", "s1", "s2")}, y))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "no label"),
        ({"y": ["a"] * 40}, "only 'a'"),
        ({"y": [0, 1] * 10}, "each of the 40"),
        ({"y": {"s0": [0, 1] * 20}}, "no labels for subject 's1'"),
        ({"y": [[0, 1] * 10] * 4}, "each of the 40"),
        ({"classifier": LinearRegression()}, "scikit-learn classifier"),
        ({"classifier": NearestCentroid}, "scikit-learn classifier"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(dhyper.InputError, match=message):
        decode(trials()[0], **options)


@pytest.mark.slow
def test_on_a_cluster(request):
    x, y = trials()
    expected = decode(x, y)
    request.getfixturevalue("client")
    xr.testing.assert_allclose(decode(x, y), expected)
