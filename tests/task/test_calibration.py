"""Under default settings, noise is significant at the nominal rate."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from command_line import succeed
from image_files import save
from scipy import stats
from task_data import ar1_noise

import dhyper
from dhyper import GLM

VOXELS = 6000  # so a rate of 5% has a standard error of 0.3 points


def events(kind, n_frames, t_r=2.0):
    rng = np.random.default_rng(0)
    onsets = np.cumsum(np.full(n_frames, 30) if kind == "block" else rng.uniform(6, 12, n_frames))
    onsets = onsets[onsets < t_r * n_frames - 20]
    names = rng.permutation(np.resize(["a", "b"], len(onsets)))
    return pd.DataFrame({"onset": onsets, "duration": 16 if kind == "block" else 1, "trial_type": names})


@cache
def design(kind, n_frames=200, t_r=2.0):
    return dhyper.design_matrix(events(kind, n_frames, t_r), t_r * np.arange(n_frames))


def passing(z, p=0.05):
    return np.mean(np.abs(np.asarray(z)) > stats.norm.isf(p / 2))


def assert_nominal(z):
    assert 0.035 < passing(z) < 0.065
    assert passing(z, 0.001) < 0.003


@pytest.mark.parametrize("options", [{}, {"noise_model": "ar1"}], ids=["default", "ar1"])
@pytest.mark.parametrize("rho", [0, 0.3, 0.6])
@pytest.mark.parametrize(("kind", "n_frames"), [("block", 200), ("event", 200), ("block", 70)])
def test_one_run(kind, n_frames, rho, options):
    noise = ar1_noise(np.random.default_rng(1), (n_frames, VOXELS), rho)
    model = GLM(**options).fit([noise], design(kind, n_frames))
    assert_nominal(model.contrast({"a": 1, "b": -1})["z"])
    assert_nominal(model.z_)


def test_both_names_for_ar1_are_one_model_and_ols_is_for_white_noise():
    noise = ar1_noise(np.random.default_rng(1), (200, VOXELS), 0)
    one, other, white = (
        GLM(noise_model=name).fit([noise], design("block")).z_ for name in ("ar1", "ar1-corrected", "ols")
    )
    np.testing.assert_array_equal(one, other)
    assert_nominal(white)


def test_noise_that_is_not_ar1():
    rng = np.random.default_rng(1)
    noise = 0.6 * ar1_noise(rng, (200, VOXELS), 0.8) + rng.standard_normal((200, VOXELS))
    assert_nominal(GLM().fit([noise], design("block")).z_)


def test_an_effect_is_found_as_often_as_by_whitening():
    y = ar1_noise(np.random.default_rng(1), (200, VOXELS), 0.3) + 0.5 * design("block").values[:, :1]
    default, whitened = (
        passing(each.fit([y], design("block")).contrast("a")["z"]) for each in (GLM(), GLM(noise_model="ar1"))
    )
    assert default > 0.9 * whitened > 0.4


@pytest.fixture(scope="module")
def cleaned(tmp_path_factory):
    """Three runs, with censored frames and slow confounds that ingest removed."""
    rng, folder = np.random.default_rng(2), tmp_path_factory.mktemp("cleaned")
    runs = (np.float32(100 + ar1_noise(rng, (120, VOXELS), 0.5)) for _ in range(3))
    images = [save(folder / f"{run}.nii", y.T.reshape(20, 20, -1, 120)) for run, y in enumerate(runs)]
    confounds = {"1": [ar1_noise(rng, (120, 6), 0.9) for _ in images]}
    tables = [events("event", 120)] * 3
    study = dhyper.from_images({"1": images}, folder / "study.zarr", events=tables, confounds=confounds)
    return dhyper.censor(study, {"1": rng.choice(360, 36, replace=False)}), folder


@pytest.mark.parametrize("per", ["run", "trial", "study"])
def test_runs_with_confounds_and_censored_frames(cleaned, per):
    assert_nominal(GLM(per=per).fit(cleaned[0]).contrast({"a": 1, "b": -1})["z"])


def test_trials_whose_responses_overlap(cleaned):
    onsets = 4 + np.cumsum(np.random.default_rng(0).uniform(3, 7, 42))
    table = pd.DataFrame({"onset": onsets, "duration": 1, "trial_type": list("ab") * 21})
    assert_nominal(GLM(per="trial").fit(cleaned[0], [table] * 3).contrast({"a": 1, "b": -1})["z"])


def test_the_command(cleaned, tmp_path):
    succeed("glm", cleaned[1] / "study.zarr", tmp_path / "out")
    assert_nominal(dhyper.load_model(tmp_path / "out" / "glm.zarr").contrast("a")["z"])


def test_real_noise_that_was_band_passed(public_data):
    """Parcels of people who watched a film (Strike et al. 2023), with events that never happened."""
    noise = np.hstack([np.load(file) for file in sorted((public_data / "partly_cloudy").glob("*.npy"))])
    assert 0.02 < passing(GLM().fit([noise], design("event", 380, 0.8)).z_) < 0.08
