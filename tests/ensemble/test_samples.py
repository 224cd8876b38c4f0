"""to_samples."""

import dask
import numpy as np
import pytest
import xarray as xr

import dhyper
from dhyper import DataWarning, InputError, to_samples

REGION = np.tile([2, 1, 0, 3], 10)


@pytest.fixture(scope="module")
def data():
    arrays = dict(zip("abc", np.random.default_rng(0).standard_normal((3, 12, 40), "float32"), strict=True))
    arrays["a"][:, 5] = arrays["b"][:, 8] = arrays["b"][[0, 7]] = arrays["c"][6:] = np.nan
    return arrays


@pytest.fixture(scope="module")
def study(data, tmp_path_factory):
    store = tmp_path_factory.mktemp("samples") / "study.zarr"
    run, label = np.repeat([1, 2], 6), ["x", "y", ""] * 4
    return dhyper.from_arrays(data, store, run=run, label=label, region=REGION, standardize=False)


def expected(data, samples):
    rows = zip(samples["subject"].values, samples["time"].values, strict=True)
    return np.array([data[subject][time, samples["voxel_id"].values] for subject, time in rows])


def reordered(study):
    """Subject b keeps its voxels in other columns of the same regions."""
    order = np.lexsort((-np.arange(40), study["voxel_region"].values))
    parts = [study["bold"].sel(subject=[each]) for each in "abc"]
    parts[1] = parts[1].isel(voxel=order)
    return xr.concat(parts, "subject", coords="minimal", compat="override")


@pytest.mark.parametrize(
    "form",
    [lambda s: s, lambda s: s["bold"].T, xr.Dataset.compute, lambda s: reordered(s).chunk(voxel=7, time=5)],
)
def test_present_rows_of_common_voxels(data, study, form):
    samples = to_samples(form(study))
    assert samples.dims == ("sample", "feature")
    assert samples.dtype == np.float32
    assert samples["subject"].values.tolist() == ["a"] * 12 + ["b"] * 10 + ["c"] * 6
    assert set(range(40)) - set(samples["voxel_id"].values) == {5, 8}
    np.testing.assert_array_equal(samples, expected(data, samples))
    np.testing.assert_array_equal(samples["region"], REGION[samples["voxel_id"]])
    np.testing.assert_array_equal(samples["run"], samples["time"] // 6 + 1)
    np.testing.assert_array_equal(samples["label"], np.array(["x", "y", ""])[samples["time"] % 3])
    assert not samples["fitted"].any()


def test_reads_no_data(study):
    def unread(block):
        raise AssertionError

    bold = study["bold"].copy(
        data=study["bold"].data.map_blocks(unread, dtype="float32", meta=np.empty((0, 0, 0)))
    )
    assert dask.is_dask_collection(to_samples(bold))


def test_selections(data, study):
    alone = to_samples(study.sel(subject="a"))
    assert alone.shape == (12, 39)
    np.testing.assert_array_equal(alone, expected(data, alone))
    assert set(to_samples(dhyper.select(study, runs=2))["subject"].values) == {"a", "b"}
    with pytest.raises(InputError, match="every row"):
        to_samples(dhyper.select(study, runs=2, subjects="c"))
    with pytest.raises(InputError, match="twice"):
        to_samples(study.isel(voxel=[0, 0, 1]))
    with pytest.raises(InputError, match="from_arrays"):
        to_samples(data)


def test_chunks_stay_on_their_device(study, on_device):
    example = on_device(np.zeros(1))
    samples = to_samples(dhyper.to_device(study.sel(subject=["b"]), example))
    devices = samples.data.map_blocks(
        lambda x: np.full(x.shape, x.device == example.device), meta=np.empty((0, 0), bool)
    )
    assert devices.compute().all()


def test_other_grids_are_refused_until_aligned(tmp_path):
    rng = np.random.default_rng(0)
    arrays = {"a": rng.standard_normal((20, 6)), "b": rng.standard_normal((20, 7))}
    study = dhyper.from_arrays(arrays, tmp_path / "study.zarr", run=np.repeat([1, 2], 10))
    with pytest.raises(InputError, match=r"'a' has 6 columns.*'b' has 7 columns.*Align"):
        to_samples(study)
    shared = (
        dhyper.ProcrustesHyperalignment(n_components=3).fit(dhyper.select(study, runs=1)).transform(study)
    )
    samples = to_samples(shared)
    np.testing.assert_array_equal(samples, shared.values.reshape(40, 3))
    np.testing.assert_array_equal(samples["fitted"], samples["run"] == 1)
    assert samples["region"].values.tolist() == [0, 0, 0]


def test_lost_voxels_and_disputed_regions_warn(tmp_path):
    arrays = dict(zip("ab", np.random.default_rng(0).standard_normal((2, 5, 6)), strict=True))
    region = {"a": [1, 1, 1, 2, 2, 2], "b": [1, 1, 2, 2, 2, 2]}
    study = dhyper.from_arrays(arrays, tmp_path / "study.zarr", region=region, standardize=False)
    with pytest.warns(DataWarning, match="put 1 voxels in different regions"):
        samples = to_samples(study)
    assert samples.sortby("voxel_id")["region"].values.tolist() == [1, 1, 0, 2, 2, 2]
    np.testing.assert_allclose(samples, expected(arrays, samples), rtol=1e-6)
    few = study.assign_coords(
        has_voxel=study["has_voxel"] & ((study["subject"] == "a") | (study["voxel_id"] < 2))
    )
    with pytest.warns(DataWarning, match="Only the 2 voxels.*'b' has the fewest"):
        to_samples(few)
