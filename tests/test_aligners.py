"""What every aligner in the table of aligners.py must do."""

import copy
import pickle

import dask
import dask.array as da
import numpy as np
import pytest
import xarray as xr
from aligners import (
    ALIGNERS,
    TEST,
    TRAIN,
    K,
    Reads,
    assert_close,
    assert_matches_dense,
    classes,
    labelled,
    only,
    planted,
    rotation,
    rows,
    with_gaps,
)
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import dhyper

SHAPES = {"few voxels": (25,) * 4, "many voxels": (130,) * 4, "unequal": (20, 59, 60, 130)}


def over(*abilities):
    entries = [entry for entry in ALIGNERS if all(getattr(entry, ability) for ability in abilities)]
    return pytest.mark.parametrize("entry", entries, ids=lambda entry: entry.name)


@pytest.fixture(scope="module")
def data():
    """Subjects on both sides of voxels = time points, with missing rows."""
    return with_gaps(planted(SHAPES["unequal"]))


@pytest.fixture(scope="module")
def study(data, tmp_path_factory):
    store = tmp_path_factory.mktemp("aligners") / "study.zarr"
    return dhyper.from_arrays(data, store, label=classes(), standardize=False)


@pytest.fixture(scope="module")
def expected(data):
    """Each aligner's test rows, from plain arrays on the calling thread."""
    with dask.config.set(scheduler="synchronous"):
        return {
            entry: entry.build().fit(*labelled(rows(data, TRAIN))).transform(rows(data, TEST)).values
            for entry in ALIGNERS
        }


def held_out(entry, study, **options):
    return entry.build().fit(study.isel(time=TRAIN), **options).transform(study.isel(time=TEST))


@over("dense")
@pytest.mark.parametrize("gaps", [False, True], ids=["whole", "gaps"])
@pytest.mark.parametrize("shape", SHAPES)
def test_matches_the_dense_version(entry, shape, gaps):
    data = with_gaps(planted(SHAPES[shape])) if gaps else planted(SHAPES[shape])
    train = labelled(rows(data, TRAIN))
    assert_matches_dense(entry.build().fit(*train), entry.dense().fit(*train), data)


@over("dense", "maps")
def test_maps_match_the_dense_version(entry, data):
    model, plain = entry.build().fit(*labelled(data)), entry.dense().fit(*labelled(data))
    assert model.maps_.dims == ("subject", "voxel", "component")
    for subject, x in data.items():
        own, padding = np.split(model.maps_.sel(subject=subject).values, [x.shape[1]])
        assert_close(own, plain.maps[subject] @ rotation(model, plain), 1e-3)
        assert not padding.any()


@over("dense", "inverse")
def test_inverse_matches_the_dense_version(entry, data):
    model, plain = (each.fit(*labelled(rows(data, TRAIN))) for each in (entry.build(), entry.dense()))
    test = rows(data, TEST)
    voxels = model.inverse_transform(model.transform(test))
    assert voxels.chunks
    assert (voxels.dims, voxels.dtype) == (("subject", "time", "voxel"), np.float32)
    for subject, values in plain.inverse_transform(
        dict(zip(test, plain.transform(test), strict=True))
    ).items():
        own, padding = np.hsplit(voxels.sel(subject=subject).values, [values.shape[1]])
        assert_close(own, values, 1e-3)
        assert np.isnan(padding).all()


@over("dense")
def test_added_subjects_match_the_dense_version(entry, data):
    first, later = (only(rows(data, TRAIN), subjects) for subjects in ("bc", "da"))
    model = entry.build().fit(*labelled(first))
    template, before = model.template_.copy(), model.transform(first).values
    assert model.add_subjects(*labelled(later)) is model
    assert model.subjects_ == list("bcda")
    xr.testing.assert_identical(model.template_, template)
    np.testing.assert_array_equal(model.transform(first), before)
    assert_matches_dense(model, entry.dense().fit(*labelled(first)).add_subjects(*labelled(later)), data)


@over("calibrates")
def test_a_subject_added_again_gets_the_same_map(entry, data):
    model = entry.build().fit(*labelled(rows(data, TRAIN))).add_subjects({"twin": data["a"][TRAIN]})
    assert_close(*model.transform({"twin": data["a"][TEST], "a": data["a"][TEST]}).values)


@over("timed")
def test_template_is_absent_where_fewer_than_two_have_a_row(entry, data):
    template = entry.build().fit(*labelled(data)).template_
    assert template.dims == ("time", "component")
    assert np.flatnonzero(template.isnull().any("component")).tolist() == [20, 21]


@over()
@pytest.mark.parametrize(
    "chunks",
    [{"voxel": (1, 70, 9, 50)}, {"subject": 3, "time": 35, "voxel": 64}],
    ids=["uneven", "across time"],
)
def test_chunks_change_nothing(entry, study, expected, chunks):
    assert_close(held_out(entry, study.chunk(chunks)), expected[entry])


@over()
def test_order_of_subjects_changes_nothing(entry, data, expected):
    with dask.config.set(scheduler="synchronous"):
        model = entry.build().fit(*labelled(only(rows(data, TRAIN), "cadb")))
        shared = model.transform(only(rows(data, TEST), "dbca")).compute()
    assert shared["subject"].values.tolist() == list("dbca")
    np.testing.assert_array_equal(shared.sel(subject=list("abcd")), expected[entry])


@over()
def test_threads_change_nothing(entry, study, expected):
    with dask.config.set(scheduler="threads", num_workers=3):
        assert_close(held_out(entry, study), expected[entry])


@over()
def test_a_cluster_changes_nothing(entry, study, expected, client):
    assert_close(held_out(entry, study), expected[entry])


@over()
def test_arrays_on_another_device(entry, data, expected, on_device):
    train, test = (
        {subject: on_device(x) for subject, x in rows(data, part).items()} for part in (TRAIN, TEST)
    )
    assert_close(entry.build().fit(*labelled(train)).transform(test), expected[entry])


@over()
def test_study_on_another_device(entry, study, expected, on_device):
    there = on_device(np.zeros(1))
    train, test = (dhyper.to_device(study.isel(time=part).chunk(voxel=70), there) for part in (TRAIN, TEST))
    assert_close(entry.build().fit(train).transform(test), expected[entry])


@over()
def test_transform_is_lazy_and_labelled(entry, study):
    reads = Reads(study.isel(time=TEST))
    shared = entry.build().fit(study.isel(time=TRAIN)).transform(reads.study)
    assert reads.passes == 0
    assert isinstance(shared.data, da.Array)
    assert dict(shared.sizes) == {"subject": 4, "time": 30, "component": K}
    for name in ("subject", "time", "run", "run_name", "label", "has_time", "scan_id", "frame"):
        np.testing.assert_array_equal(shared[name], reads.study[name])
    shared.sel(subject="d").compute()
    assert reads.passes == 1 / 4
    np.testing.assert_array_equal(shared.notnull().all("component"), reads.study["has_time"])


@over()
def test_output_is_float32(entry, data, expected):
    assert expected[entry].dtype == np.float32
    data = {subject: x.astype(float) for subject, x in data.items()}
    shared = entry.build().fit(*labelled(rows(data, TRAIN))).transform(rows(data, TEST))
    assert shared.dtype == shared.values.dtype == np.float32
    assert_close(shared, expected[entry])


@over()
def test_follows_scikit_learn(entry, data):
    model = entry.build()
    parameters = model.get_params()
    assert vars(model) == model.get_params(deep=False)
    assert model.fit(*labelled(data)) is model
    assert model.n_components_ == K
    fresh = clone(model)
    assert fresh.get_params() == model.get_params() == parameters
    assert not hasattr(fresh, "template_")
    for use in (fresh.transform, fresh.add_subjects, fresh.save):
        with pytest.raises(NotFittedError):
            use(data)
    assert model.fit(*labelled(only(data, "cd"))).subjects_ == ["c", "d"]


@over()
def test_copies_give_the_same(entry, data, expected):
    model = entry.build().fit(*labelled(rows(data, TRAIN)))
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_close(twin.transform(rows(data, TEST)), expected[entry])


@over()
def test_a_stored_model_gives_the_same(entry, study, expected, tmp_path):
    model = entry.build().fit(study.isel(time=TRAIN), store=tmp_path / "model.zarr")
    loaded = dhyper.load_model(tmp_path / "model.zarr", feature_map=entry.feature_map)
    assert (type(loaded), loaded.get_params()) == (type(model), model.get_params())
    xr.testing.assert_identical(loaded.template_, model.template_)
    assert_close(loaded.transform(study.isel(time=TEST)), expected[entry])


@over()
def test_a_saved_model_gives_the_same_with_its_added_subjects(entry, study, tmp_path):
    first, later = (study.isel(time=TRAIN).sel(subject=list(subjects)) for subjects in ("bc", "da"))
    model = entry.build().fit(first).add_subjects(later)
    model.save(tmp_path / "model.zarr")
    loaded = dhyper.load_model(tmp_path / "model.zarr", feature_map=entry.feature_map)
    assert (type(loaded), loaded.get_params()) == (type(model), model.get_params())
    xr.testing.assert_identical(loaded.template_, model.template_)
    xr.testing.assert_identical(loaded.transform(study).compute(), model.transform(study).compute())


@over()
def test_finds_the_planted_signal(entry, study):
    assert dhyper.metrics.isc(held_out(entry, study)).min() > 0.7


@over()
def test_noise_gives_chance(entry):
    noise = planted((80,) * 6, 460, k=0)
    shared = entry.build().fit(*labelled(rows(noise, TRAIN))).transform(rows(noise, TEST)).compute()
    # Three standard errors of a mean of 6 * K correlations over 400 rows, which come in pairs.
    assert abs(dhyper.metrics.isc(shared).mean()) < 3 * (2 / (400 * 6 * K)) ** 0.5
    accuracy = dhyper.metrics.segment_matching(shared)
    assert accuracy.mean() < 4 * accuracy["chance"].mean()


@over()
def test_fit_transform_is_marked_as_fitted(entry, data):
    train = rows(data, TRAIN)
    shared = entry.build().fit_transform(*labelled(train))
    assert_close(shared, entry.build().fit(*labelled(train)).transform(train))
    with pytest.raises(dhyper.LeakError):
        dhyper.metrics.isc(shared)
