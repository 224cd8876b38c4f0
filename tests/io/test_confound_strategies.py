import io
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from bids_files import BASES, MOVED, N, confounds
from image_files import rows, save, series, zscore
from nilearn.interfaces.fmriprep import load_confounds, load_confounds_strategy
from nilearn.signal import clean

import dhyper

OLD = ["X", "Y", "Z", "RotX", "RotY", "RotZ", "CSF", "WhiteMatter", "GlobalSignal"]


@pytest.fixture
def add(tmp_path):
    def run(table, subject="a", run=1, n=N, **form):
        stem = tmp_path / f"sub-{subject}/func/sub-{subject}_task-film_run-{run}"
        image = save(stem.with_name(f"{stem.name}_space-MNI_desc-preproc_bold.nii.gz"), series(run, n))
        form = {"sep": "\t", "na_rep": "n/a"} | form
        table.to_csv(f"{stem}_desc-confounds_timeseries.tsv", index=False, **form)
        return str(image)

    return run


@pytest.fixture
def ingest(tmp_path):
    return lambda **options: dhyper.from_bids(
        tmp_path, tmp_path / "s.zarr", task="film", overwrite=True, **options
    )


def check(study, chosen, kept, n=N):
    kept = np.arange(n) if kept is None else kept
    np.testing.assert_array_equal(np.flatnonzero(study.has_time[0]), kept)
    options = {"detrend": False, "standardize": None, "filter": False}
    expected = zscore(clean(rows(series(1, n)), confounds=chosen, sample_mask=kept, **options))
    np.testing.assert_allclose(study.bold[0].values[kept], expected, atol=2e-4)
    assert np.isnan(np.delete(study.bold[0].values, kept, 0)).all()
    assert set(pd.read_csv(io.StringIO(study.confounds.values[0, 0]), sep="\t")) == set(chosen)


@pytest.mark.parametrize(
    ("words", "options", "preset"),
    [
        ("simple", {}, "simple"),
        (["simple", "global_signal"], {"global_signal": "derivatives", "motion": "basic"}, "simple"),
        ("scrubbing", {}, "scrubbing"),
        ("scrubbing", {"scrub": 0, "std_dvars_threshold": 3}, "scrubbing"),
        (["motion", "high_pass"], {"motion": "derivatives"}, None),
    ],
)
def test_strategies_clean_as_nilearn_does(add, ingest, words, options, preset):
    image = add(confounds() if preset else confounds().drop(columns="non_steady_state_outlier00"))
    load = load_confounds_strategy if preset else load_confounds
    check(ingest(confounds=words, confound_options=options), *load(image, preset or words, **options))


def test_old_names_and_spreadsheets_give_the_same(add, ingest):
    expected = load_confounds_strategy(add(confounds()), "scrubbing", fd_threshold=1)
    names = dict(zip(BASES, OLD, strict=True)) | {
        "framewise_displacement": "FramewiseDisplacement",
        "std_dvars": "stdDVARS",
        "cosine00": "Cosine00",
        "non_steady_state_outlier00": "NonSteadyStateOutlier00",
    }
    add(confounds()[list(names)].rename(columns=names), sep=";", decimal=",", encoding="utf-8-sig", na_rep="")
    check(ingest(confounds="scrubbing", fd_threshold=1), *expected)


def test_a_threshold_alone_censors_by_the_frames_of_the_file(add, ingest):
    add(confounds())
    study = ingest(fd_threshold=0.5, start=21)
    assert study.frame[0].values[~study.has_time[0]].tolist() == [23, 60]
    assert study.confounds.values.item() == ""
    kept = np.setdiff1d(np.arange(21, N), MOVED)
    np.testing.assert_allclose(study.bold[0].values[kept - 21], zscore(rows(series(1, N))[kept]), atol=1e-5)
    study = ingest(fd_threshold=0.5, confounds=["csf", "global_signal"])
    check(study, confounds()[["csf", "global_signal"]], np.setdiff1d(np.arange(N), MOVED))


@pytest.mark.parametrize(("first", "count"), [(0, 80), (20, 61)])
def test_a_run_without_enough_frames_is_absent_and_reported(add, ingest, first, count):
    add(confounds(moved=range(first, N)), run=2)
    with pytest.raises(dhyper.InputError, match="leaves subject 'a' no usable run"):
        ingest(confounds="simple", fd_threshold=0.5)
    add(confounds())
    with pytest.warns(dhyper.DataWarning, match=rf"absent: run '2' of subject 'a' \({count} of 80 censored"):
        study = ingest(confounds="simple", fd_threshold=0.5)
    assert study.has_time[0].groupby("run").sum().values.tolist() == [N - 4, 0]
    assert study.has_voxel.all()


def test_refusals(add, ingest, tmp_path):
    gap = confounds()
    gap.loc[7, "framewise_displacement"] = np.nan
    for table, options, message in [
        (confounds(79), {"fd_threshold": 1}, "timeseries.tsv has 79 rows.*has 80 frames"),
        (gap, {"fd_threshold": 1}, "no value in column 'framewise_displacement', line 9"),
        (gap[BASES], {"fd_threshold": 1}, "no column 'framewise_displacement'"),
        (gap[BASES[3:]], {"confounds": "simple"}, "nilearn cannot take.*trans_x"),
        (gap, {"confounds": "compcor"}, "timeseries.json, which is not there"),
        (gap, {"confounds": "simple", "confound_options": {"scrub": 2}}, "take 'motion', 'wm_csf'"),
        (gap, {"confounds": "simple", "confound_options": {"motion": "all"}}, "nilearn cannot take"),
        (gap, {"confound_options": {"motion": "basic"}}, "take no option"),
        (gap, {"fd_threshold": -1}, "above 0"),
    ]:
        add(table)
        with pytest.raises((dhyper.InputError, FileNotFoundError), match=message):
            ingest(**options)
        assert not (tmp_path / "s.zarr").exists()


def test_a_public_table_with_compcor(public_data, add, ingest):
    image = add(confounds(), n=30)
    for ending in ("tsv", "json"):
        own = re.sub("_space-.*", f"_desc-confounds_timeseries.{ending}", image)
        shutil.copyfile(public_data / f"tables/test-v21_desc-confounds_timeseries.{ending}", own)
    options = {"motion": "basic", "n_compcor": 3, "compcor": "temporal_anat_separated"}
    study = ingest(confounds="compcor", confound_options=options)
    check(study, *load_confounds_strategy(image, "compcor", **options), n=30)
