import dask.array as da
import numpy as np
import pytest
import xarray as xr

import dhyper
from dhyper.store import study as study_module

RUN = np.repeat([1, 2], [12, 18])


@pytest.fixture
def data():
    random = np.random.default_rng(0)
    return {subject: random.normal(5, 2, (30, n)) for subject, n in {"01": 9, "1": 7}.items()}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "study.zarr"


def zscored(x):
    return np.vstack([(part - np.nanmean(part, 0)) / np.nanstd(part, 0) for part in (x[:12], x[12:])])


def test_subjects_of_different_widths(data, store):
    study = dhyper.from_arrays(data, store, run=RUN, t_r=1.5)
    assert study.subject.values.tolist() == ["01", "1"]
    np.testing.assert_allclose(study.bold[0], zscored(data["01"]), atol=1e-6)
    np.testing.assert_allclose(study.bold[1, :, :7], zscored(data["1"]), atol=1e-6)
    assert np.isnan(study.bold[1, :, 7:]).all()
    assert study.voxel_id[1].values.tolist() == [*range(7), -1, -1]
    assert study.has_voxel.sum("voxel").values.tolist() == [9, 7]
    assert study.run_row.values.tolist() == study.frame[0].values.tolist() == [*range(12), *range(18)]
    assert study.frame_time[0, 14] == 3
    restored = study.bold[0, 12:].values * study.voxel_std[0, 1].values + study.voxel_mean[0, 1].values
    np.testing.assert_allclose(restored, data["01"][12:], atol=1e-5)


def test_missing_rows_stay_in_place(data, store):
    data["01"][:12] = np.nan
    data["1"][[3, 28, 29]] = np.nan
    study = dhyper.from_arrays(data, store, run=RUN)
    assert np.flatnonzero(~study.has_time[1]).tolist() == [3, 28, 29]
    assert np.flatnonzero(~study.has_time[0]).tolist() == list(range(12))
    assert np.isnan(study.bold[0, :12]).all()
    np.testing.assert_allclose(study.bold[1, :, :7], zscored(data["1"]), atol=1e-6)


@pytest.mark.parametrize("standardize", [True, False])
def test_dead_voxels_are_absent(data, store, standardize):
    x = data["01"]
    x[:, 0], x[:, 1], x[:12, 3], x[12:, 4] = 7, np.nan, 0, np.nan
    x[:, 2] *= 1e-19
    study = dhyper.from_arrays(data, store, run=RUN, standardize=standardize)
    assert study.has_voxel[0].values.tolist() == [False] * 5 + [True] * 4
    assert np.isnan(study.bold[0, :, :5]).all()
    np.testing.assert_allclose(
        study.bold[0, :, 5:], zscored(x[:, 5:]) if standardize else x[:, 5:], atol=1e-6
    )


def read_only(x):
    x.flags.writeable = False
    return x


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.astype(np.int16),
        lambda x: x.astype(">f4"),
        np.asfortranarray,
        read_only,
        lambda x: x * 1e4,
        lambda x: (x + 10_000).astype(np.float32),
        lambda x: x + 1e6,
        lambda x: da.from_array(x, (7, 4)),
        lambda x: xr.DataArray(x.T, dims=("voxel", "time")),
    ],
)
def test_every_form_gives_the_same(data, store, form):
    x = np.rint(data["01"] * 10)
    given = form(x.copy())
    before = np.array(given)
    study = dhyper.from_arrays({"a": given}, store, run=RUN)
    np.testing.assert_allclose(study.bold[0], zscored(x), atol=2e-6)
    np.testing.assert_array_equal(given, before)


@pytest.mark.parametrize("kind", ["memmap", "dask"])
@pytest.mark.parametrize("shuffled", [True, False])
def test_regions_are_sorted_and_padded_across_shards(tmp_path, store, monkeypatch, kind, shuffled):
    monkeypatch.setattr(study_module, "CHUNK_BYTES", 1)
    monkeypatch.setattr(study_module, "CHUNKS_PER_SHARD", 2)
    random = np.random.default_rng(1)
    region = {"a": np.repeat([0, 3, 70], [100, 2200, 50]), "b": np.repeat([3, 70], [10, 700])}
    region = {key: random.permutation(ids) if shuffled else ids for key, ids in region.items()}
    plain = {key: random.normal(size=(30, len(ids))).astype(np.float32) for key, ids in region.items()}
    given = {}
    for key, x in plain.items():
        np.save(tmp_path / key, x)
        mapped = np.load(tmp_path / f"{key}.npy", mmap_mode="r")
        given[key] = mapped if kind == "memmap" else da.from_array(x, (30, 333))
    study = dhyper.from_arrays(given, store, run=RUN, region=region).compute()
    assert study.voxel_region.values.tolist() == [0] * 100 + [3] * 2200 + [70] * 700
    assert study.region.values.tolist() == [3, 70]
    for key, x in plain.items():
        one = study.sel(subject=key)
        assert np.isnan(one.bold[:, ~one.has_voxel]).all()
        one = one.isel(voxel=one.has_voxel)
        assert sorted(one.voxel_id.values) == list(range(x.shape[1]))
        np.testing.assert_array_equal(one.voxel_region, region[key][one.voxel_id])
        np.testing.assert_allclose(one.bold, zscored(x)[:, one.voxel_id], atol=1e-5)


def test_labels_runs_and_regions_as_text(data, store):
    label = {"1": [1.0, np.nan] * 15, "01": ["=1+1", None, 1] * 10}
    region = {"01": ["V2", "../V1", ""] * 3, "1": np.array(["V2"] * 7)}
    study = dhyper.from_arrays(data, store, run=["z"] * 12 + ["a"] * 18, label=label, region=region)
    assert study.label[:, :3].values.tolist() == [["=1+1", "", "1"], ["1", "", "1"]]
    assert (study.run.values.tolist(), study.run_name.values[0]) == (RUN.tolist(), "z")
    assert study.region_name.values.tolist() == ["../V1", "V2"]
    assert study.voxel_id[0].values.tolist() == [2, 5, 8, 1, 4, 7, 0, 3, 6, -1, -1, -1, -1]


@pytest.mark.parametrize(("run", "numbers"), [(RUN - 1, [1, 2]), (RUN * 5.0, [5, 10])])
def test_run_numbers_start_from_one(data, store, run, numbers):
    assert np.unique(dhyper.from_arrays(data, store, run=run).run).tolist() == numbers


def test_identity_does_not_depend_on_options(data, tmp_path):
    first = dhyper.from_arrays({"a": data["01"]}, tmp_path / "a", run=RUN)
    second = dhyper.from_arrays(
        {"b": data["01"][12:]}, tmp_path / "b", standardize=False, region=np.arange(9)[::-1]
    )
    for name in ("row_id", "scan_id", "frame"):
        np.testing.assert_array_equal(first[name][0, 12:], second[name][0])
    assert np.unique(first.row_id).size == 30


def test_frozen_tail_warns(data, store):
    data["1"][22:] = data["1"][22]
    with pytest.warns(dhyper.DataWarning, match="'1' repeats one frame over rows 22 to 29"):
        dhyper.from_arrays(data, store)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_stray_value_is_named(data, store, value):
    data["1"][17, 4] = value
    with pytest.raises(dhyper.InputError, match=f"'1' has {value} at voxel 4, time point 17"):
        dhyper.from_arrays(data, store, run=RUN)
    assert not store.exists()


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda x: x[:-1], {}, "'1' has 29.*row of NaN"),
        (lambda x: x * 0, {}, "'1' has no voxel that varies"),
        (lambda x: x[0], {}, r"'1' has shape \(7,\)"),
        (np.copy, {"run": [1] * 9}, "transpose"),
        (np.copy, {"run": [1, 2] * 15}, "not consecutive"),
        (np.copy, {"run": [1] * 29 + [2]}, "one row"),
        (np.copy, {"label": {"01": RUN}}, "label lacks subject '1'"),
        (np.copy, {"label": {"01": RUN, "1": RUN, "2": RUN}}, "unknown subject '2'"),
        (np.copy, {"region": np.arange(9)}, "region of subject '1'.*7 columns"),
        (np.copy, {"region": {"01": np.arange(9) / 2, "1": np.arange(7)}}, "whole numbers"),
        (np.copy, {"t_r": 1500}, "milliseconds"),
    ],
)
def test_refusals_leave_nothing(data, store, change, options, message):
    with pytest.raises(dhyper.InputError, match=message):
        dhyper.from_arrays(data | {"1": change(data["1"])}, store, **options)
    assert not store.exists()
