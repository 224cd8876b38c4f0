"""The shorter way to small regions' Procrustes fits gives the aligner's own model."""

import dense
import dense_family
import numpy as np
import pytest
from aligners import TEST, TRAIN, assert_close, assert_matches_dense, planted, with_gaps

import dhyper
from dhyper import PiecewiseAlignment, ProcrustesHyperalignment
from dhyper.align import region_fits
from dhyper.core.procrustes import polar_stack


def dropout(data):
    data["b"][:, 3:6] = data["c"][:, 0] = np.nan
    return data


def smooth(data):
    """Singular values that span four decades, as in heavily smoothed images."""
    random = np.random.default_rng(0)
    turns = {subject: dense.polar(random.standard_normal((2, 12, 12))[0]) for subject in data}
    return {s: x * np.geomspace(1, 5e-4, 12) @ turns[s] for s, x in data.items()}


CASES = {
    "whole": (planted((20,) * 4), {}),
    "few voxels in all": (planted((8,) * 3), {"n_iter": 1}),
    "gaps and dropout": (dropout(with_gaps(planted((20,) * 4))), {"n_components": np.int64(4)}),
    "ill-conditioned": (smooth(planted((12,) * 4)), {"n_components": 3}),
}


def one_region(data, folder):
    region = np.ones(data["a"].shape[1], int)
    return dhyper.from_arrays(data, folder / "study.zarr", region=region, standardize=False).load()


@pytest.mark.parametrize("case", CASES)
def test_gives_the_same_model(case, tmp_path, monkeypatch):
    data, parameters = CASES[case]
    study, inner = one_region(data, tmp_path), ProcrustesHyperalignment(**parameters)
    monkeypatch.setattr(region_fits, "_fit", None)  # so that the usual way fails
    quick = PiecewiseAlignment(inner).fit(study.isel(time=TRAIN)).estimators_[1]._fitted
    usual = inner.fit(study.isel(time=TRAIN))._fitted
    assert quick.settings == usual.settings
    for found, wanted in ((quick.state, usual.state), (quick.parts[0], usual.parts[0])):
        assert set(found.variables) == set(wanted.variables)
        for name, variable in wanted.variables.items():
            assert (found[name].dims, found[name].dtype) == (variable.dims, variable.dtype), name
            if name in ("template", "maps", "patterns", "mean"):
                assert_close(found[name], variable, 1e-3)
            elif name == "offset":
                np.testing.assert_allclose(found[name], variable, atol=1e-3)
            elif name not in ("signature", "remainder"):
                np.testing.assert_array_equal(found[name], variable, name)


def test_matches_the_dense_version(tmp_path):
    data = with_gaps(planted((15,) * 4))
    study = one_region(data, tmp_path)
    model = PiecewiseAlignment(ProcrustesHyperalignment(n_components=3)).fit(study.isel(time=TRAIN))
    plain = dense_family.Orthogonal(3, n_iter=3, every_dimension=True).fit(
        {s: x[TRAIN] for s, x in data.items()}
    )
    assert_close(model.transform(study), model.estimators_[1].transform(study))
    assert_matches_dense(model.estimators_[1], plain, {s: x[TEST] for s, x in data.items()})


def test_a_lag_is_still_noticed(tmp_path):
    data = planted((20,) * 6, 200)
    data["f"] = np.roll(data["f"], 4, axis=0)
    study, model = one_region(data, tmp_path), PiecewiseAlignment(ProcrustesHyperalignment())
    with pytest.warns(dhyper.DataWarning, match=r"In region 1: Subject 'f' .* lag of \+4"):
        model.fit(study)
    model.fit(study.sel(subject=list("abcd"))).add_subjects(study.sel(subject=["e"]))
    with pytest.warns(dhyper.DataWarning, match=r"In region 1: Subject 'f' .* lag of \+4"):
        model.add_subjects(study.sel(subject=["f"]))


@pytest.mark.parametrize("condition", [1, 30, 1e4, 1e9])
@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_polar_factors_by_iteration(condition, scale):
    left, right = np.linalg.qr(np.random.default_rng(0).standard_normal((2, 3, 40, 40)))[0]
    assert_close(polar_stack(left * np.geomspace(scale, scale * condition, 40) @ right), left @ right, 1e-5)


def test_a_singular_matrix_has_an_orthogonal_factor_too():
    [found] = polar_stack(np.diag([2.0, 1, 0])[None])
    assert_close(np.abs(found), np.eye(3))
