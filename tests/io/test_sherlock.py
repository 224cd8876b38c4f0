"""Accuracy on real fMRI: ten people watching Sherlock (Chen et al. 2017), fitted on run 1 and scored on run 2."""

import numpy as np
import pytest
from scipy.io import loadmat

import dhyper
from dhyper import DataWarning, RegularizedHyperalignment


@pytest.fixture(scope="module")
def runs(public_data, tmp_path_factory):
    files = sorted((public_data / "sherlock").glob("*_movie_s*.mat"))
    data = {file.stem: loadmat(file)["rdata"].T for file in files}
    assert len(data) == 10
    store = tmp_path_factory.mktemp("sherlock") / "study.zarr"
    with pytest.warns(DataWarning, match="repeats one frame"):
        study = dhyper.from_arrays(data, store, run=np.repeat([1, 2], [946, 1030]))
    return dhyper.select(study, runs=1), dhyper.select(study, runs=2)


def accuracy(train, test, **parameters):
    shared = RegularizedHyperalignment(**parameters).fit(train).transform(test)
    return float(dhyper.metrics.segment_matching(shared).mean())


def test_defaults(runs):
    assert accuracy(*runs) >= 0.36


def test_defaults_on_300_frames(runs):
    train, test = runs
    assert accuracy(train.isel(time=slice(300)), test) >= 0.08


def test_incremental_solver_is_within_a_point_of_the_exact_one(runs):
    exact, incremental = (
        accuracy(*runs, n_components=20, ridge=0.1, solver=solver, rank=100)
        for solver in ("exact", "incremental")
    )
    assert abs(incremental - exact) <= 0.01
