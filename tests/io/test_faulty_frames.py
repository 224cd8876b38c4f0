"""Frames that cannot be measurements are absent and reported, and no others are."""

import dask.array as da
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from image_files import AFFINE, SHAPE, save, zscore
from scipy.io import loadmat
from surface_files import cortex, dtseries, gifti

import dhyper
from dhyper import DataWarning

N = 80


def raw(seed, n_voxels=60):
    random = np.random.default_rng(seed)
    return random.normal(random.uniform(8000, 12000, n_voxels), 50, (N, n_voxels)).astype(np.float32)


def absent(study):
    return [np.flatnonzero(~rows).tolist() for rows in study.has_time.values]


def blanked(x, rows):
    x = x.astype(float)
    x[rows] = np.nan
    return x


@pytest.fixture
def store(tmp_path):
    return tmp_path / "study.zarr"


@pytest.mark.parametrize(
    ("rows", "spoil", "message"),
    [
        ([7], lambda x: 0 * x, "blank.* in row 7"),
        ([0, 79], lambda x: 0 * x + 1, "blank.* in row 0, 79"),
        (list(range(20, N)), lambda x: 0 * x, "blank.* in row 20, 21"),
        ([7], lambda x: x * (np.arange(60) > 9), "partly blank.* in row 7"),
        ([78, 79], lambda x: x / 1000, "far outside.* in row 78, 79"),
        ([7], lambda x: x * 3, "far outside.* in row 7"),
        ([0, 1, 2], lambda x: x * [[1.06], [1.03], [1.01]], "steady state in row 0, 1, 2"),
    ],
)
def test_arrays(store, rows, spoil, message):
    data = {"a": raw(0), "b": raw(1)}
    data["a"][rows] = spoil(data["a"][rows])
    with pytest.warns(DataWarning, match=f"'a' is .*{message}"):
        study = dhyper.from_arrays(data, store)
    assert absent(study) == [rows, []]
    np.testing.assert_allclose(study.bold[0], zscore(blanked(data["a"], rows)), atol=1e-4)


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x[:, :1],
        lambda x: x[:, :3].astype(np.int16),
        lambda x: da.from_array(x, (N, 7)),
        zscore,
        lambda x: np.where(x > 0, zscore(blanked(x, 7)), 0),
        lambda x: np.pad(x, ((0, 0), (1, 30000))),
        lambda x: np.where(x[:, :1] > 0, np.pad(x, ((0, 0), (0, 9)), constant_values=np.nan), 0),
    ],
    ids=["one column", "int16", "dask", "then z-scored", "zero-filled", "in background", "NaN background"],
)
def test_a_blank_frame_in_any_array(store, make):
    x = raw(0)
    x[7] = 0
    with pytest.warns(DataWarning, match="row 7"):
        assert absent(dhyper.from_arrays({"a": make(x)}, store)) == [[7]]


def test_honest_rows_stay(store):
    random = np.random.default_rng(0)
    blocks = np.outer(np.arange(N) % 20 < 4, np.ones(60))
    data = {
        "one column": random.integers(-2, 3, (N, 1)),
        "few counts": random.poisson(1, (N, 3)),
        "sparse": random.random((N, 20)) < 0.1,
        "equal columns": np.repeat(random.normal(size=(N, 1)), 20, axis=1),
        "strong blocks": 100 + 5 * blocks + random.normal(0, 0.01, blocks.shape),
        "drift": raw(0) * np.linspace(1.05, 1, N)[:, None],
        "two baselines": raw(1) * np.where(np.arange(N) < 30, 1, 0.3)[:, None],
    }
    assert dhyper.from_arrays(data, store).has_time.all()


@pytest.mark.parametrize("kind", ["nifti", "inside the mask", "wide mask", "cifti", "gifti"])
def test_files_lose_the_frame_before_confounds_are_removed(tmp_path, store, kind):
    x, mask = raw(0, 24), None
    x[7] = 0
    if kind == "cifti":
        file = dtseries(tmp_path / "x.dtseries.nii", x, cortex())
    elif kind == "gifti":
        file = tuple(gifti(tmp_path / f"{n}.func.gii", part) for n, part in enumerate(np.split(x, 2, 1)))
    else:
        shape = (30, 30, 10) if kind == "wide mask" else SHAPE
        cells = np.zeros((np.prod(shape), N), np.float32)
        cells[1:25] = x.T
        if kind == "inside the mask":
            cells[25:] = raw(1, 35).T
        if kind != "nifti":
            inside = cells[:, 7] == 0
            mask = nib.Nifti1Image(inside.reshape(shape).astype(np.uint8), AFFINE)
        file = save(tmp_path / "x.nii.gz", cells.reshape(*shape, N))
    confound = np.random.default_rng(2).normal(size=(N, 1))
    with pytest.warns(DataWarning, match="subject 'a', is blank.* in frame 7"):
        study = dhyper.from_images({"a": file}, store, mask=mask, confounds=confound, start=2)
    assert absent(study) == [[5]]
    kept = np.delete(np.arange(2, N), 5)
    design = np.column_stack([np.ones(len(kept)), confound[kept]])
    expected = zscore(x[kept] - design @ np.linalg.lstsq(design, x[kept])[0])
    np.testing.assert_allclose(study.bold.values[0, kept - 2][:, study.has_voxel[0]], expected, atol=1e-4)


def test_an_aligner_takes_a_blank_row_of_plain_arrays_as_absent():
    data = [raw(seed) for seed in range(3)]
    for x in data:
        x[7] = 0
    with pytest.warns(DataWarning, match="blank.* in row 7"):
        model = dhyper.ProcrustesHyperalignment(n_components=3).fit(data)
    with pytest.warns(DataWarning, match="blank.* in row 7"):
        shared = model.transform(data).compute()
    marked = [blanked(x, 7).astype(np.float32) for x in data]
    expected = dhyper.ProcrustesHyperalignment(n_components=3).fit(marked).transform(marked)
    assert absent(shared) == [[7]] * 3
    np.testing.assert_allclose(shared, expected, atol=0.02)


def test_public_data_lose_no_frame(public_data, tmp_path):
    raw_runs = {"a": sorted(public_data.glob("haxby2001/*_bold.nii.gz"))}
    assert dhyper.from_images(raw_runs, tmp_path / "haxby").has_time.all()
    film = {n: loadmat(public_data / f"sherlock/pmc_nn_sherlock_movie_s{n}.mat")["rdata"].T for n in (4, 7)}
    assert dhyper.from_arrays(film, tmp_path / "film", run=np.repeat([1, 2], [946, 1030])).has_time.all()


@pytest.mark.parametrize("scale", [np.asarray, zscore, lambda x: x - x.mean(axis=0)])
@pytest.mark.parametrize(("n_frames", "n_voxels"), [(40, 60), (10, 18), (1, 6)])
def test_shared_blanks_give_noise_no_correlation(store, n_frames, n_voxels, scale):
    rows = np.sort(np.random.default_rng(0).choice(N, n_frames, replace=False))
    data = [raw(seed) for seed in range(3)]
    for x in data:
        x[rows, :n_voxels] = 0
    with pytest.warns(DataWarning, match="check_frames=False"):
        study = dhyper.from_arrays(list(map(scale, data)), store)
    assert absent(study) == [rows.tolist()] * 3
    assert abs(dhyper.metrics.isc(study).mean()) < 0.06


@pytest.mark.parametrize(
    ("rows", "spoil"),
    [
        (list(range(0, N, 3)), lambda x: 30000 + np.arange(60)),
        ([7, 30], lambda x: x * np.where(np.arange(60) < 12, 1.5, 1)),
        ([7, 8, 9], lambda x: x * [[0.6], [0.2], [0.6]]),
    ],
    ids=["repeated padding", "spikes in a few slices", "a blank frame that was interpolated"],
)
def test_other_jumps(store, rows, spoil):
    x = raw(0)
    x[rows] = spoil(x[rows])
    with pytest.warns(DataWarning, match="far outside"):
        assert absent(dhyper.from_arrays([x], store)) == [rows]


@pytest.mark.parametrize(("baseline", "noise"), [(100, 0), (0, 0), (100, 0.02)])
@pytest.mark.parametrize(
    ("betas", "onsets", "duration"), [(np.full(60, 5), [100, 301], 2), (np.linspace(4, 6, 60), [60, 200], 20)]
)
def test_simulated_responses_stay(tmp_path, store, betas, onsets, duration, baseline, noise):
    events = pd.DataFrame({"onset": onsets, "duration": duration, "trial_type": "a"})
    response = dhyper.design_matrix(events, 2.0 * np.arange(200)).sel(regressor="a").values
    x = baseline + np.outer(betas, response) + np.random.default_rng(0).normal(0, noise, (60, 200))
    file = save(tmp_path / "x.nii", x.reshape(*SHAPE, 200).astype(np.float32), t_r=2)
    study = dhyper.from_images({"a": file}, store, events=events, standardize=False)
    assert study.has_time.all()
    np.testing.assert_allclose(dhyper.GLM().fit(study).betas_.squeeze(), betas, atol=0.01 + 10 * noise)


@pytest.mark.parametrize("baseline", [0, 100])
def test_rest_between_exact_patterns_stays(store, baseline):
    patterns = np.vstack([np.zeros(40), np.random.default_rng(0).uniform(4, 6, (2, 40))])
    assert dhyper.from_arrays([baseline + patterns[[0, 0, 1, 2] * 20]], store).has_time.all()


def test_unchecked_frames_and_repeats_stay(tmp_path):
    x = raw(0)
    x[7] = 0
    file = save(tmp_path / "x.nii", x.T.reshape(*SHAPE, N))
    options = {"check_frames": False, "standardize": False}
    for study in (
        dhyper.from_arrays([np.vstack([x, x])], tmp_path / "a", run=np.repeat([1, 2], N), **options),
        dhyper.from_images({"a": [file, file]}, tmp_path / "b", **options),
    ):
        np.testing.assert_array_equal(study.bold[0], np.vstack([x, x]))
    with pytest.raises(dhyper.InputError, match="check_frames=False"):
        dhyper.from_images({"a": [file, file]}, tmp_path / "c")
