import numpy as np
import pytest

import dhyper
from dhyper.store import study as study_module

REGION = np.array([7, 0, 2, 7, 2, 7, 9, 9] * 3)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    data = {s: np.random.default_rng(i).normal(1e4, 5, (12, 24)).astype("f4") for i, s in enumerate("ab")}
    data["b"][3] = data["b"][:, REGION == 9] = data["a"][:, 0] = np.nan
    store = tmp_path_factory.mktemp("rows") / "study.zarr"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(study_module, "block_width", lambda *_: 5)
        return data, dhyper.from_arrays(data, store, run=[1] * 6 + [2] * 6, region=REGION, standardize=False)


def test_region_means_leave_out_what_is_absent(made):
    data, study = made
    means = dhyper.region_means(study)
    assert means.dims == ("subject", "time", "region")
    assert means.chunks
    assert means.region.values.tolist() == [2, 7, 9]
    np.testing.assert_array_equal(means.scan_id, study.scan_id)
    for subject, x in data.items():
        for region in (2, 7, 9):
            columns = x[:, (region == REGION) & np.isfinite(x[0])].astype(float)
            expected = columns.mean(axis=1) if columns.size else np.nan
            np.testing.assert_allclose(means.sel(subject=subject, region=region), expected, atol=1e-3)
    assert np.isnan(dhyper.region_means(dhyper.censor(study, {"a": range(12)})).values[0]).all()
    with pytest.raises(dhyper.InputError, match="no regions"):
        dhyper.region_means(dhyper.select(study, regions=0))


@pytest.mark.parametrize(
    "frames",
    [
        lambda study: {"a": [7, 8]},
        lambda study: {"a": {2: [1, 2]}},
        lambda study: {"a": np.isin(np.arange(12), [7, 8]), "b": []},
        lambda study: (study.time.isin([7, 8]) & (study.subject == "a")).isel(subject=[1, 0]),
    ],
)
def test_censoring_blanks_rows_and_moves_none(made, frames):
    late = made[1].sel(time=made[1].time > 1)
    if isinstance(given := frames(late), dict) and "b" in given:
        given["a"] = given["a"][2:]
    censored = dhyper.censor(late, given)
    expected = late.bold.values.copy()
    expected[0, 5:7] = np.nan
    np.testing.assert_array_equal(censored.bold, expected)
    np.testing.assert_array_equal(censored.has_time, ~np.isnan(expected).all(axis=2))
    assert late.has_time[0].all()


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([12], "no frame 12"),
        ([-1], "no frame -1"),
        ({"c": [1]}, "no subject 'c'"),
        ({"a": {2: [6]}}, "no frame 6 in run 2"),
        ([True, False], "each of the 12 rows"),
        ([0, 1] * 6, "booleans"),
    ],
)
def test_censoring_refuses_what_is_not_there(made, frames, message):
    with pytest.raises(dhyper.InputError, match=message):
        dhyper.censor(made[1], frames)
