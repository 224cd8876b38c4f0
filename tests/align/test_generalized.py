"""GeneralizedHyperalignment, beyond what test_aligners.py asks of every aligner."""

import numpy as np
import pytest
from aligners import TEST, TRAIN, K, assert_close, planted, regularized, rows, with_gaps
from sklearn.base import clone
from sklearn.decomposition import PCA, KernelPCA
from sklearn.kernel_approximation import Nystroem, RBFSampler
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from sklearn.random_projection import SparseRandomProjection

import dhyper
from dhyper.errors import DataWarning, InputError

DATA = planted((8, 12))
FIT, LATER = rows(DATA, TRAIN), rows(DATA, TEST)


def generalized(feature_map=None, **parameters):
    return dhyper.GeneralizedHyperalignment(feature_map, **{"n_components": K, "ridge": 0.5} | parameters)


@pytest.mark.parametrize("parameters", [{}, {"ridge": "auto", "n_components": "auto"}])
def test_the_identity_is_the_regularized_method(parameters):
    data = with_gaps(planted((20, 130, 160), 150))
    data["b"][:, 7] = np.nan
    train, test = rows(data, slice(120)), rows(data, slice(120, None))
    test["c"] = np.where(np.arange(160) == 3, np.nan, test["c"])
    model, plain = generalized(**parameters).fit(train), regularized(**parameters).fit(train)
    assert model.ridge_ == plain.ridge_
    assert_close(model.transform(test), plain.transform(test))


@pytest.mark.parametrize(
    "transformer",
    [make_pipeline(StandardScaler(), PCA(5)), RBFSampler(gamma=0.01, n_components=70), PolynomialFeatures()],
    ids=lambda transformer: type(transformer).__name__,
)
def test_a_transformer_is_fitted_for_each_subject_and_survives_storing(transformer, tmp_path):
    model = generalized(transformer).fit(FIT)
    features = {
        subject: model.feature_maps_[subject].transform(x.astype(float)) for subject, x in DATA.items()
    }
    expected = regularized().fit(rows(features, TRAIN)).transform(rows(features, TEST)).values
    assert_close(model.transform(LATER), expected)
    model.save(tmp_path / "model.zarr")
    assert_close(
        dhyper.load_model(tmp_path / "model.zarr", feature_map=transformer).transform(LATER), expected
    )
    assert not hasattr(transformer, "n_features_in_")


def test_a_transformer_learns_from_the_training_rows():
    scaler = generalized(StandardScaler()).fit(FIT).feature_maps_["b"]
    assert_close(scaler.mean_, FIT["b"].mean(axis=0))


def test_a_mapping_is_used_as_it_is_also_by_a_clone():
    maps = {subject: PCA(4).fit(x[:20]) for subject, x in DATA.items()}
    fitted = clone(generalized(maps)).fit(FIT).feature_maps_
    np.testing.assert_array_equal(fitted["a"].components_, maps["a"].components_)


def test_the_transformer_of_a_loaded_model_fits_new_subjects(tmp_path):
    generalized(PCA(5)).fit(FIT, store=tmp_path / "model.zarr")
    loaded = dhyper.load_model(tmp_path / "model.zarr", feature_map=PCA(5)).add_subjects({"twin": FIT["a"]})
    assert_close(*loaded.transform({"twin": LATER["a"], "a": LATER["a"]}).values)


@pytest.mark.parametrize(
    ("right", "wrong", "baseline"),
    [
        (np.tanh, [None, np.arctan, PCA(5)], 0),
        (lambda x: np.clip(x, -6, 6), [None], 0),
        (Nystroem(gamma=0.01, n_components=20), [Nystroem(gamma=0.02, n_components=20)], 1000),
    ],
    ids=["function", "differs only far out", "differs only near the data"],
)
def test_a_wrong_or_absent_feature_map_is_refused(right, wrong, baseline, tmp_path):
    generalized(right).fit({subject: x + baseline for subject, x in FIT.items()}).save(
        tmp_path / "model.zarr"
    )
    for feature_map in wrong:
        with pytest.raises(InputError, match="not the one that subject 'a' was fitted with"):
            dhyper.load_model(tmp_path / "model.zarr", feature_map=feature_map)


def test_saving_warns_of_a_transformer_that_learns_more_than_numbers(tmp_path):
    model = generalized(SparseRandomProjection(6, random_state=0)).fit(FIT)
    with pytest.warns(DataWarning, match="Keep this model's feature_maps_"):
        model.save(tmp_path / "model.zarr")
    loaded = dhyper.load_model(tmp_path / "model.zarr", feature_map=model.feature_maps_)
    assert_close(loaded.transform(LATER), model.transform(LATER))


@pytest.mark.parametrize(
    ("feature_map", "message"),
    [
        (lambda x: x[1:], "one row for each row"),
        (lambda x: x.sum(axis=1), "one row for each row"),
        (lambda x: x @ x.T, "one row for each row"),
        (lambda x: x - x.mean(axis=0), "each row alone"),
        (lambda x: x + np.random.default_rng(len(x)).random(x.shape), "each row alone"),
        (np.log, "NaN"),
        (lambda x: x[:, :2], "rank is at most 2"),
        (np.ones_like, "vary|constant"),
        (PCA, "must be a function"),
        ("tanh", "must be a function"),
        ({"a": np.tanh}, "no entry for subject 'b'"),
    ],
)
def test_a_bad_feature_map_is_refused(feature_map, message):
    with pytest.raises(InputError, match=message):
        generalized(feature_map).fit(FIT)


def test_there_is_no_way_back_to_the_voxels():
    model = generalized(np.tanh).fit(FIT)
    assert not hasattr(model, "maps_")
    with pytest.raises(InputError, match="has no inverse"):
        model.inverse_transform(model.transform(LATER))


def test_a_transformer_that_sees_only_some_rows_warns(monkeypatch):
    monkeypatch.setattr("dhyper.align.features.SAMPLE_CELLS", 12 * 20)
    with pytest.warns(DataWarning, match=r"sample of \d+ rows of each subject"):
        generalized(PCA(5)).fit(FIT)


def test_loading_with_other_parameters_warns(tmp_path):
    generalized(RBFSampler(gamma=0.01, random_state=0)).fit(FIT).save(tmp_path / "model")
    with pytest.warns(DataWarning, match="fitted with 'gamma=0.01'"):
        dhyper.load_model(tmp_path / "model", feature_map=RBFSampler(gamma=1, random_state=0))


def test_a_piecewise_model_that_cannot_be_loaded_warns(tmp_path):
    data = {subject: x[:, :8] for subject, x in FIT.items()}
    study = dhyper.from_arrays(data, tmp_path / "study", region=[1, 2] * 4)
    with pytest.warns(DataWarning, match="stored model will not transform"):
        dhyper.PiecewiseAlignment(generalized(KernelPCA(5, kernel="rbf"))).fit(
            study, store=tmp_path / "model"
        )
