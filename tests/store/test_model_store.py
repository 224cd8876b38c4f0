"""Models in stores: what is refused, what survives, and what damage gives."""

import json
import pickle
import shutil

import numpy as np
import pytest
import xarray as xr
import zarr
from aligners import Reads, assert_close, classes, only, planted, regularized
from sklearn.base import clone

import dhyper
from dhyper import InputError, RegularizedHyperalignment, StoreError, load_model
from dhyper.core import driver
from dhyper.store.model import Model, read_model, write_model
from dhyper.store.model_schema import LONG_NAMES
from dhyper.store.new_store import NewStore


@pytest.fixture(scope="module")
def data():
    return planted((30, 130, 50), 120)


@pytest.fixture(scope="module")
def model(data):
    return RegularizedHyperalignment(n_components=np.int64(3)).fit(data)


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.zarr"
    model.save(path)
    return path


@pytest.fixture
def store(original, tmp_path):
    return shutil.copytree(original, tmp_path / "model.zarr")


def simulated(seed=0):
    return dhyper.simulate(n_subjects=3, n_times=40, n_voxels=60, n_components=3, seed=seed)


def stop(*_, **__):
    raise KeyboardInterrupt


def stopped_fit(study, store, monkeypatch, **options):
    """A fit that is interrupted between its two passes."""
    with monkeypatch.context() as patch:
        patch.setattr(driver, "assemble", stop)
        with pytest.raises(KeyboardInterrupt):
            regularized().fit(study, store=store, **options)


def test_every_fitted_attribute_comes_back(model, original, data):
    loaded = pickle.loads(pickle.dumps(load_model(original)))
    for name in ("ridge_", "n_components_", "solver_", "subjects_"):
        assert getattr(loaded, name) == getattr(model, name)
    for name in ("template_", "maps_", "reliability_", "tuning_"):
        xr.testing.assert_identical(getattr(loaded, name), getattr(model, name))
    assert loaded.maps_.chunks
    shared = model.transform(data)
    xr.testing.assert_identical(loaded.inverse_transform(shared), model.inverse_transform(shared))


def test_xarray_shows_the_model(model, original):
    stored = xr.open_zarr(original, consolidated=False)
    np.testing.assert_array_equal(stored["maps"], model.maps_)
    assert {"subject", "time", "run", "label", "voxel_id", "has_voxel"} <= set(stored.coords)
    assert {"template", "maps", "ridge", "n_components"} <= set(stored.data_vars)
    assert stored.attrs["estimator"] == "RegularizedHyperalignment"
    assert json.loads(stored.attrs["parameters"]) == model.get_params()
    assert {name: x.attrs["long_name"] for name, x in stored.variables.items()}.items() <= LONG_NAMES.items()
    xr.testing.assert_equal(stored, model._fitted.to_dataset())


@pytest.mark.parametrize("by_workers", [False, True])
def test_a_loaded_model_equals_the_fitted_one(data, tmp_path, by_workers):
    region = {subject: np.arange(x.shape[1]) % 2 + 1 for subject, x in data.items()}
    study, store = dhyper.from_arrays(data, tmp_path / "study.zarr", region=region), tmp_path / "model.zarr"
    model = dhyper.PiecewiseAlignment(regularized()).fit(study)
    clone(model).fit(study, store=store) if by_workers else model.save(store)
    assert "long_name" in zarr.open_array(store / "maps").attrs
    zarr.open_group(store).attrs.pop("coordinates")  # nothing depends on an attribute
    fitted, loaded = model._fitted, load_model(store)._fitted
    assert loaded.settings == fitted.settings
    for pair in (loaded.state, fitted.state), (loaded.parts[0], fitted.parts[0]):
        assert set(pair[0].coords) == set(pair[1].coords)
        xr.testing.assert_allclose(*pair, atol=1e-6)


@pytest.mark.parametrize("width", [3, 2**18], ids=["whole", "in-chunks"])
def test_parts_are_padded_with_the_blank_of_each_array(tmp_path, width):
    dims, names = (
        ("subject", "voxel"),
        {"mean": float, "voxel_id": "int32", "has_voxel": bool, "tuning": float},
    )
    parts = [
        xr.Dataset(
            {name: (dims, np.ones((1, n), kind)) for name, kind in names.items()}, {"subject": [subject]}
        )
        for subject, n in [("a", width - 1), ("b", width)]
    ]
    with NewStore(tmp_path / "model.zarr", "model") as new_store:
        write_model(new_store, Model({"estimator": "", "parameters": {}}, xr.Dataset(), parts))
    [part] = read_model(tmp_path / "model.zarr").parts
    last = [part[name].values[:, -1] for name in names]
    np.testing.assert_array_equal(last, [[0, 1], [-1, 1], [False, True], [np.nan, 1]])
    assert all((part[name].values[:, :-1] == 1).all() for name in names)


def test_an_ensemble_outlives_its_store(tmp_path):
    x = np.random.default_rng(0).standard_normal((20, 4)) + 5 * (np.arange(20) % 2)[:, None]
    model = dhyper.MultiRegionEnsemble(2).fit(x, region=[1, 1, 2, 2])
    model.save(tmp_path / "model.zarr")
    loaded = load_model(tmp_path / "model.zarr")
    shutil.rmtree(tmp_path / "model.zarr")
    xr.testing.assert_identical(loaded.region_labels_, model.region_labels_)


def test_a_model_replaces_one_whose_arrays_have_other_dimensions(data, store):
    dhyper.LocalDiscriminantHyperalignment().fit(data, classes(120)).save(store, overwrite=True)
    assert load_model(store).tuning_.dims == ("ridge",)


def test_parameters_set_after_the_fit_change_nothing(data, tmp_path):
    model = regularized().fit(only(data, "ab"))
    model.set_params(ridge=100, constraint="subject").save(tmp_path / "model.zarr")
    assert load_model(tmp_path / "model.zarr").get_params() == regularized().get_params()
    assert_close(*model.add_subjects({"twin": data["a"]}).transform({"a": data["a"], "twin": data["a"]}))


def test_a_loaded_model_takes_new_subjects_and_replaces_its_own_store(data, store):
    wider = {"new": np.hstack([data["b"], data["c"]])}
    model = load_model(store).add_subjects(wider)
    shared = model.transform(data | wider).compute()
    back = model.inverse_transform(shared).compute()
    assert load_model(store).subjects_ == list("abc")
    model.save(store, overwrite=True)
    for each in (model, load_model(store)):
        assert_close(each.transform(data | wider), shared)
    assert_close(model.inverse_transform(shared), back)


def test_a_model_does_not_need_a_copy_that_it_saved(model, data, store, tmp_path):
    loaded = load_model(store)
    loaded.save(tmp_path / "copy.zarr")
    shutil.rmtree(tmp_path / "copy.zarr")
    assert_close(loaded.transform(data), model.transform(data))


def test_a_url_is_a_store(model, data, tmp_path):
    url = f"memory://{tmp_path.name}/model.zarr"
    regularized(ridge=model.ridge_).fit(data, store=url)
    assert_close(load_model(url).transform(data), model.transform(data))


def test_only_a_model_is_replaced_and_only_when_asked(model, store, tmp_path):
    reads = Reads(simulated())
    for write in (model.save, lambda path, **options: regularized().fit(reads.study, store=path, **options)):
        with pytest.raises(FileExistsError, match="overwrite=True"):
            write(store)
        with pytest.raises(FileExistsError, match="not a dhyper model"):
            write(tmp_path, overwrite=True)
    assert reads.passes == 0
    assert load_model(store).subjects_ == model.subjects_


def test_the_old_model_stays_until_the_new_one_is_whole(store, monkeypatch):
    study = simulated()
    stopped_fit(study, store, monkeypatch, overwrite=True)
    old = load_model(store)
    assert old.maps_.compute().shape == (3, 130, 3)
    regularized().fit(study, store=store, overwrite=True)
    assert load_model(store).subjects_ == ["01", "02", "03"]
    assert list(store.parent.iterdir()) == [store]
    with pytest.raises(StoreError, match="replaced after it was opened"):
        old.maps_.compute()


def test_a_stopped_fit_does_not_open_and_resumes(tmp_path, monkeypatch):
    study, store = simulated(), tmp_path / "model.zarr"
    reads = Reads(study)
    stopped_fit(reads.study, store, monkeypatch)
    with pytest.raises(StoreError, match="unfinished"):
        load_model(store)
    model = regularized(ridge=3).fit(reads.study, store=store)
    assert reads.passes == 2
    assert_close(model.maps_, regularized(ridge=3).fit(study).maps_)
    assert not (store / "scratch").exists()


@pytest.mark.parametrize(
    "change",
    [
        lambda study: study.assign(bold=study["bold"] ** 3),
        lambda study: study.assign_coords(subject=["03", "01", "02"]),
        lambda study: study.assign_coords(has_voxel=study["has_voxel"] & (study["voxel_id"] > 5)),
    ],
    ids=["values", "ids", "mask"],
)
def test_a_stopped_fit_is_not_reused_for_other_data(tmp_path, monkeypatch, change):
    study, store = simulated(), tmp_path / "model.zarr"
    stopped_fit(study, store, monkeypatch)
    other = change(study)
    assert_close(regularized().fit(other, store=store).template_, regularized().fit(other).template_)


def test_a_stopped_fit_is_not_reused_for_arrays_with_the_same_moments(tmp_path, monkeypatch):
    data, store = planted((600,) * 3, 32), tmp_path / "model.zarr"
    data = {subject: np.rint(x) for subject, x in data.items()}
    stopped_fit(data, store, monkeypatch)
    data["a"][:, 1] = data["a"][::-1, 1].copy()
    assert_close(regularized().fit(data, store=store).template_, regularized().fit(data).template_, 1e-6)


def test_a_damaged_checkpoint_is_an_error_and_the_next_fit_starts_afresh(tmp_path, monkeypatch):
    study, store = simulated(), tmp_path / "model.zarr"
    stopped_fit(study, store, monkeypatch)
    flip(next((store / "scratch").iterdir()))
    with pytest.raises(StoreError, match=r"scratch file.*is damaged"):
        regularized().fit(study, store=store)
    assert_close(regularized().fit(study, store=store).template_, regularized().fit(study).template_)


def test_a_refused_fit_leaves_nothing(data, tmp_path):
    with pytest.raises(InputError, match="numerical rank"):
        regularized().fit({"a": data["a"], "b": np.tile(data["b"][:, :1], 9)}, store=tmp_path / "model.zarr")
    assert not list(tmp_path.iterdir())


def flip(file):
    raw = bytearray(file.read_bytes())
    raw[len(raw) // 2] ^= 1
    file.write_bytes(raw)


def cut(file):
    file.write_bytes(file.read_bytes()[:-7])


def delete(file):
    file.unlink()


@pytest.mark.parametrize("damage", [flip, cut, delete])
@pytest.mark.parametrize("name", ["maps", "mean", "offset", "has_voxel", "seen_row_id", "subject"])
def test_a_damaged_chunk_is_named(data, store, name, damage):
    damage(next(file for file in (store / name / "c").rglob("*") if file.is_file()))
    with pytest.raises(StoreError, match=f"model.zarr/{name}.* is damaged"):
        load_model(store).transform(data).compute()


def test_a_damaged_study_fails_the_fit(data, tmp_path):
    study = dhyper.from_arrays(data, tmp_path / "study.zarr")
    delete(tmp_path / "study.zarr/bold/c/1/0/0")
    with pytest.raises(StoreError, match="bold/c/1/0/0 is damaged"):
        regularized().fit(study, store=tmp_path / "model.zarr")
    assert not (tmp_path / "model.zarr").exists()
    with pytest.raises(InputError, match="'b' has nan"):
        regularized().fit(xr.open_zarr(tmp_path / "study.zarr", consolidated=False))
    with pytest.raises(StoreError, match="is a study store, not a model store"):
        load_model(tmp_path / "study.zarr")


def test_what_is_not_a_model_of_this_version_is_refused(store, tmp_path):
    with pytest.raises(FileNotFoundError, match="no model"):
        load_model(tmp_path / "nothing")
    zarr.open_group(tmp_path / "foreign.zarr", mode="w")
    with pytest.raises(StoreError, match="not one of dhyper's"):
        load_model(tmp_path / "foreign.zarr")
    with pytest.raises(InputError, match="takes no feature_map"):
        load_model(store, feature_map=np.tanh)
    settings = zarr.open_array(store / "settings")
    settings[()] = json.dumps(json.loads(str(settings[()])) | {"estimator": "from_arrays"})
    with pytest.raises(StoreError, match=r"holds a from_arrays.*Upgrade"):
        load_model(store)
    zarr.open_group(store).update_attributes({"dhyper_format": 99})
    with pytest.raises(StoreError, match="format version 99"):
        load_model(store)
