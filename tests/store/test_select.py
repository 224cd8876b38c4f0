import numpy as np
import pytest
import xarray as xr

import dhyper
from dhyper.store import study as study_module
from dhyper.store.select import run_numbers

X = np.random.default_rng(0).normal(size=(3, 12, 1500)).astype(np.float32)
LABEL = {"01": ["c2", "c10", ""] * 4, "1": ["c10", "c2", ""] * 4, "x": ["c2", "c10", ""] * 4}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(study_module, "CHUNK_BYTES", 1)
        return dhyper.from_arrays(
            dict(zip(LABEL, X, strict=True)),
            tmp_path_factory.mktemp("select") / "study.zarr",
            run=np.repeat(["intro", "end"], 6),
            label=LABEL,
            region=np.repeat(["A", "B", "C"], [400, 700, 400]),
            standardize=False,
        )


def test_subjects_by_id_as_text(study):
    np.testing.assert_array_equal(dhyper.select(study, subjects=["x", "01"]).bold, X[[2, 0]])
    np.testing.assert_array_equal(dhyper.select(study, subjects=1).bold, X[[1]])


@pytest.mark.parametrize("runs", [2, "end", [2], np.array([2]), range(2, 3)])
def test_runs_by_number_or_name(study, runs):
    part = dhyper.select(study, runs=runs)
    np.testing.assert_array_equal(part.bold, X[:, 6:])
    assert part.scan.values.tolist() == [2]


def test_regions_by_id_or_name(study):
    part = dhyper.select(study, regions=["C", 1])
    np.testing.assert_array_equal(part.bold, X[..., np.r_[:400, 1100:1500]])
    assert part.region_name.values.tolist() == ["A", "C"]


@pytest.mark.parametrize("whole", [True, False])
def test_rows_of_another_label_become_absent(study, whole):
    part = dhyper.select(study if whole else study.bold, labels="c2")
    assert part.time.values.tolist() == [0, 1, 3, 4, 6, 7, 9, 10]
    np.testing.assert_array_equal(part.has_time, part.label == "c2")
    expected = np.where(part.has_time.values[..., None], X[:, part.time], np.nan)
    np.testing.assert_array_equal(part.bold if whole else part, expected)
    assert study.has_time.all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"subjects": "001"}, "no subject '001'. There are '01', '1', 'x'"),
        ({"runs": 3}, "no run 3"),
        ({"runs": []}, "names no run"),
        ({"labels": "c1"}, "no label 'c1'"),
        ({"regions": "D"}, "no region named 'D'"),
    ],
)
def test_unknown_names_list_the_choices(study, options, message):
    with pytest.raises(dhyper.InputError, match=message):
        dhyper.select(study, **options)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize(
    "choose",
    [
        lambda study: study.sel(time=study.run == 2, subject=["x", "01"]),
        lambda study: study.isel(voxel=slice(None, 700), time=[5, 1]),
        lambda study: dhyper.select(study, regions=["B", "C"], labels="c2"),
        lambda study: dhyper.select(study.bold, runs=1, regions=[2, 3]),
    ],
)
def test_a_saved_selection_opens(study, tmp_path, choose):
    part = choose(study)
    part.to_zarr(tmp_path / "part.zarr")
    saved = dhyper.open_study(tmp_path / "part.zarr")
    xr.testing.assert_equal(
        saved.compute(), xr.Dataset({"bold": part}) if part.__class__ is xr.DataArray else part
    )
    (tmp_path / "part.zarr/has_time/c/0/0").unlink()
    with pytest.raises(dhyper.StoreError, match="has_time"):
        dhyper.open_study(tmp_path / "part.zarr")


@pytest.mark.parametrize(
    ("names", "words", "numbers"),
    [
        ([0, 1], ["1"], [2]),
        ([0, 1], ["0"], [1]),
        (["intro", "end"], ["2", "intro"], [1, 2]),
        ([3, 7], ["07"], [7]),
    ],
)
def test_runs_on_a_command_line(tmp_path, names, words, numbers):
    study = dhyper.from_arrays(X[:1, :, :9], tmp_path / "s", run=np.repeat(names, 6))
    assert run_numbers(study, words) == numbers
