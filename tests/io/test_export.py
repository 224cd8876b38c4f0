import nibabel as nib
import numpy as np
import pytest
import xarray as xr
from image_files import AFFINE, SHAPE, save, series

import dhyper

ATLAS = np.resize([0, 3, 3, 8, 5], SHAPE).astype(np.int16)
MASKS = {"a": np.arange(60).reshape(SHAPE) > 9, "b": np.arange(60).reshape(SHAPE) < 55}
DATA = {"a": series(0, 30), "b": series(1, 30)}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    return dhyper.from_images(
        {subject: save(folder / f"{subject}.nii", x, t_r=0.8) for subject, x in DATA.items()},
        folder / "study.zarr",
        mask={subject: nib.Nifti1Image(mask.astype(np.uint8), AFFINE) for subject, mask in MASKS.items()},
        atlas=nib.Nifti1Image(ATLAS, AFFINE),
        region_names={3: "three", 5: "five", 8: "eight"},
        standardize=False,
    )


def test_a_series_comes_back_as_it_went_in(study, tmp_path):
    dhyper.to_image(study, study, subject="b").to_filename(tmp_path / "b.nii.gz")
    image = nib.load(tmp_path / "b.nii.gz")
    np.testing.assert_array_equal(image.dataobj, DATA["b"] * MASKS["b"][..., None])
    np.testing.assert_array_equal(image.get_sform(), AFFINE)
    np.testing.assert_array_equal(image.get_qform(), AFFINE)
    assert image.header.get_zooms()[3] == np.float32(0.8)
    assert image.header.get_xyzt_units() == ("mm", "sec")
    assert dhyper.to_image(study.bold[0, ::2], study).header.get_xyzt_units()[1] == "unknown"


def test_maps_find_their_voxels_however_they_are_cut(study):
    expected = np.where(MASKS["a"], DATA["a"][..., 4], np.nan)
    one = study.bold.sel(subject="a", time=4)
    for values in (one, one[::-1], one.values, one.expand_dims("subject"), one.astype(float)):
        image = dhyper.to_image(values, study, subject="a", fill=np.nan)
        np.testing.assert_array_equal(image.dataobj, expected)
        assert image.get_data_dtype() == values.dtype
    part = dhyper.to_image(dhyper.select(one, regions=3), study, fill=np.nan)
    np.testing.assert_array_equal(part.dataobj, np.where(ATLAS == 3, expected, np.nan))


def test_values_over_regions(study):
    expected = np.select([ATLAS == 8, ATLAS == 3], [0.5, 2.0])
    for values in ({"eight": 0.5, 3: 2.0}, xr.DataArray([0.5, 2.0], {"region": [8, 3]})):
        np.testing.assert_array_equal(dhyper.to_image(values, study).dataobj, expected)
    np.testing.assert_array_equal(
        dhyper.to_image(study.region, study, subject="b").dataobj, ATLAS * MASKS["b"]
    )
    means = dhyper.to_image(dhyper.region_means(study), study, subject="a").get_fdata()
    inside = MASKS["a"] & (ATLAS == 5)
    np.testing.assert_allclose(means[inside][0], DATA["a"][inside].mean(axis=0), rtol=1e-6)


@pytest.mark.filterwarnings("ignore::dhyper.DataWarning")
def test_what_a_model_gives(study):
    model = dhyper.RegularizedHyperalignment(n_components=3, ridge=1.0).fit(study)
    shared = model.transform(study).sel(subject="b")
    maps = dhyper.to_image(model.maps_, model, subject="b").get_fdata()
    centred = DATA["b"] - DATA["b"].mean(axis=-1, keepdims=True)
    np.testing.assert_allclose(np.einsum("ijkt,ijkc->tc", centred, maps), shared, atol=1e-3)
    back = dhyper.to_image(model.inverse_transform(shared), study, allow_fitted=True).get_fdata()
    np.testing.assert_allclose(back.mean(axis=-1), DATA["b"].mean(axis=-1) * MASKS["b"], atol=1e-2)


@pytest.mark.parametrize(
    ("values", "subject", "message"),
    [
        (lambda study: study, None, "Choose one with subject"),
        (lambda study: study.bold[0], "b", "not of 'b'"),
        (lambda study: study.bold.mean("subject"), None, "not the same voxel"),
        (lambda study: study.bold.mean("subject")[:, ::-1], "a", "not the study's"),
        (lambda study: np.ones(3), "a", "shape"),
        (lambda study: {4: 1.0}, None, "no region 4"),
        (lambda study: {3: 1.0, "three": 2.0}, None, "two values"),
        (lambda study: study.bold.rename(voxel="component"), "a", "inverse_transform"),
    ],
)
def test_refusals(study, values, subject, message):
    with pytest.raises(dhyper.InputError, match=message):
        dhyper.to_image(values(study), study, subject=subject)


def test_an_image_has_the_time_of_its_first_frame(study, tmp_path):
    dhyper.to_image(study.isel(time=slice(3, None)), study, subject="a").to_filename(tmp_path / "a.nii")
    again = dhyper.from_images({"a": [tmp_path / "a.nii"]}, tmp_path / "again.zarr")
    np.testing.assert_allclose(again["frame_time"][0], 0.8 * np.arange(3, 30), rtol=1e-6)


def test_fitted_rows_are_written_only_when_asked_for(study):
    model = dhyper.RegularizedHyperalignment(n_components=2, ridge=1).fit(study.isel(time=slice(10)))
    predicted = dhyper.project(study.sel(subject="a"), model, into="b")
    with pytest.raises(dhyper.LeakError, match=r"10 of these rows.*allow_fitted=True"):
        dhyper.to_image(predicted, model)
    assert np.isfinite(dhyper.to_image(predicted, model, allow_fitted=True).dataobj).all()
    later = dhyper.to_image(predicted[10:], model).get_fdata()
    assert np.isnan(later).any(axis=(0, 1, 2)).tolist() == [True] * 12 + [False] * 8
