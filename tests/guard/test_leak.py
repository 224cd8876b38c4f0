"""The leak guard: rows that a fit has seen are marked, and the metrics refuse them."""

import numpy as np
import pytest
from aligners import TEST, TRAIN, only, planted, regularized, rows

import dhyper
from dhyper import LeakError, metrics, select

RUN = np.repeat([1, 2], [60, 30])
SEEN = np.tile(RUN == 1, (4, 1))


@pytest.fixture(scope="module")
def noise():
    return planted((200,) * 4, k=0)


@pytest.fixture(scope="module")
def study(noise, tmp_path_factory):
    return dhyper.from_arrays(noise, tmp_path_factory.mktemp("leak") / "study.zarr", run=RUN)


@pytest.fixture(scope="module")
def model(study):
    return regularized().fit(select(study, runs=1))


def marks(model, data):
    return model.transform(data, check_scale=False)["fitted"].values


def test_noise_aligns_on_fitted_rows_so_they_are_refused(model, study):
    shared = model.transform(study)
    assert metrics.isc(select(shared, runs=1), allow_fitted=True).min() > 0.9
    assert abs(metrics.isc(select(shared, runs=2)).mean()) < 0.2
    for metric in (metrics.isc, metrics.segment_matching):
        for part in (shared, shared.isel(time=slice(59, None)), shared.compute()[::-1, :, :2] * 2):
            with pytest.raises(LeakError, match="allow_fitted"):
                metric(part)


def test_marks_follow_a_selection(model, study):
    order = np.random.default_rng(0).permutation(90)[:40]
    chosen = study.isel(time=order, subject=[2, 0], voxel=slice(190)).assign_coords(time=np.arange(40))
    np.testing.assert_array_equal(marks(model, chosen), SEEN[:2, order])
    part = regularized().fit(study.isel(time=slice(10, 50)))
    assert np.flatnonzero(marks(part, study)[1]).tolist() == list(range(10, 50))


def test_marks_survive_saving_and_a_second_ingest(model, noise, tmp_path):
    model.save(tmp_path / "model.zarr")
    again = dhyper.from_arrays(
        rows(noise, slice(40, None)), tmp_path / "again.zarr", region=np.arange(200) % 3, standardize=False
    )
    np.testing.assert_array_equal(marks(dhyper.load_model(tmp_path / "model.zarr"), again), SEEN[:, 40:])


def test_plain_arrays_are_known_again(model, noise, study):
    plain = regularized().fit(rows(noise, TRAIN))
    doubles = {subject: x.astype(float) for subject, x in noise.items()}
    for fitted, given in [(plain, noise), (plain, doubles), (plain, study), (model, noise)]:
        np.testing.assert_array_equal(marks(fitted, given), SEEN)
    assert not marks(plain, rows(noise, TEST)).any()


def test_plain_arrays_that_are_mostly_background_are_known_again(noise):
    volumes = {subject: np.zeros((90, 6000), np.float32) for subject in noise}
    for subject, x in volumes.items():
        x[:, 1:21] = noise[subject][:, :20]
    np.testing.assert_array_equal(marks(regularized().fit(rows(volumes, TRAIN)), volumes), SEEN)


def test_rows_are_known_under_another_id(model, study):
    np.testing.assert_array_equal(marks(model, study.assign_coords(subject=list("badc"))), SEEN)


def test_rows_that_calibrated_a_new_subject_are_marked(study):
    model = regularized().fit(select(study, subjects=list("abc"), runs=1))
    np.testing.assert_array_equal(marks(model.add_subjects(study.sel(subject="d")), study), SEEN)


def test_rows_that_the_fit_left_out_are_not_marked(noise):
    train = {subject: x.copy() for subject, x in only(noise, "ab").items()}
    train["b"][TEST] = np.nan
    np.testing.assert_array_equal(marks(regularized().fit(train), only(noise, "ab")), SEEN[:2])


def test_marks_follow_rows_back_into_voxels_and_through_another_model(model, study):
    back = model.inverse_transform(model.transform(study))
    with pytest.raises(LeakError):
        metrics.isc(back)
    assert marks(regularized().fit(select(study, runs=2)), back).all()


def test_a_row_made_from_a_whole_scan_is_marked_if_any_frame_was_fitted(study):
    betas = study.assign_coords(frame=study["frame"] * 0 - 1, row_id=study["row_id"] * 0)
    np.testing.assert_array_equal(marks(regularized().fit(study.isel(time=slice(10))), betas), SEEN)
    np.testing.assert_array_equal(marks(regularized().fit(betas.isel(time=slice(10))), study), SEEN)
