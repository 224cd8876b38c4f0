"""RegionFeatures, and the chain from raw runs to a score."""

import shutil
from pathlib import Path

import brains
import dask
import nibabel as nib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from brains import AFFINE, ATLAS, REFERENCE, head, octants, points, position
from nibabel.affines import apply_affine, from_matvec
from result_sizes import task_results
from scipy import ndimage
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.naive_bayes import GaussianNB

import dhyper
from dhyper import DataWarning, InputError, LeakError, RegionFeatures, select, to_samples
from dhyper.task import standard_space

ARCHIVE = Path(__file__).parents[1] / "fixtures/format-1/region-features.zip"
LABELS = np.array(["c10", "c2", "c2", "", "c10", "c3"] * 2)
TRUE = {"a": position(1), "b": position(2)}
GRIDS = {
    "a": ((15, 16, 13), from_matvec(np.diag([-5.0, 5, 5]), [35, -38, -30])),
    "b": ((14, 15, 8), from_matvec(np.diag([5.0, 5.5, 5]), [-33, -39, -12])),  # it misses the lowest slices
}
SPACE = {"atlas": ATLAS, "reference": REFERENCE, "transforms": TRUE}


def in_reference(subject):
    return apply_affine(TRUE[subject], points(*GRIDS[subject]))


def made(folder, runs, **options):
    return brains.study_of(folder, runs, {subject: GRIDS[subject][1] for subject in runs}, **options)


@pytest.fixture(scope="module")
def volumes():
    """Class c2 drives region 8."""
    rng, found = np.random.default_rng(0), {}
    for subject in TRUE:
        places = in_reference(subject)
        values = rng.standard_normal((*places.shape[:3], 12))
        values += 6 * ((places > 4).all(axis=-1)[..., None] & (LABELS == "c2"))
        found[subject] = values * (head(places) > 0.1)[..., None]
    return found


@pytest.fixture(scope="module")
def study(volumes, tmp_path_factory):
    runs = {subject: np.split(values, 2, -1) for subject, values in volumes.items()}
    whole = made(tmp_path_factory.mktemp("features"), runs, standardize=False)
    return whole.assign_coords(label=(("subject", "time"), np.array([LABELS] * 2, object)))


def dense(volumes, weighting, threshold, smoothing):
    """Fitted on the first six rows. Returns (subject, time, cell of the reference) and the kept cells."""
    region, mapped = octants(points()).ravel(), []
    for subject, values in volumes.items():
        places = apply_affine(np.linalg.inv(TRUE[subject] @ GRIDS[subject][1]), points()).reshape(-1, 3).T
        share, *rows = (
            ndimage.map_coordinates(each, places, order=1, mode="grid-constant")
            for each in (1.0 * values.any(axis=-1), *np.moveaxis(values, -1, 0))
        )
        mapped.append(rows / np.where((share >= 0.5) & (region > 0), share, np.nan))
    x = np.ma.masked_invalid(mapped)
    betas = {name: x[:, :6][:, LABELS[:6] == name].mean(axis=1) for name in ("c2", "c3", "c10")}
    strength = np.ma.abs(np.ma.stack(betas.values())).max(axis=0).mean(axis=0)
    least = np.percentile(strength.compressed(), 95) if threshold == "95%" else threshold or 0
    kept = np.isin(region, region[(strength >= least).filled(False)]) & ~strength.mask
    if weighting == "own":
        x = x * np.ma.stack([betas[name or "c2"].mean(axis=0) for name in LABELS])
    x = (x * strength if weighting == "max" else x).filled(np.nan)
    cells = np.indices(brains.SHAPE).reshape(3, -1).T
    for own in x if smoothing else ():
        for number in np.unique(region[kept]):
            mask = (region == number) & np.isfinite(own[0])
            variance = 1 / (5 * np.log(mask.sum())) if smoothing == "size" else smoothing**2
            kernel = np.exp(-cdist(cells[mask], cells[mask], "sqeuclidean") / (2 * variance))
            kernel *= cdist(cells[mask], cells[mask], "chebyshev") <= 2 * np.ceil(variance**0.5)
            own[:, mask] = own[:, mask] @ kernel / kernel.sum(axis=0)
    return x, np.flatnonzero(kept)


@pytest.mark.filterwarnings("ignore:weighting='own'")
@pytest.mark.parametrize(
    "options", [("max", "95%", 1.0), (None, None, None), ("own", 3.0, 1.5), ("max", 0, "size")]
)
def test_equals_the_dense_version(volumes, study, options):
    model = RegionFeatures(**dict(zip(("weighting", "threshold", "smoothing"), options, strict=True)))
    model.fit(select(study, runs=1), **SPACE)
    features = model.transform(study.isel(time=LABELS != "")).compute()
    expected, kept = dense(volumes, *options)
    ids = features["voxel_id"].values[0]
    np.testing.assert_array_equal(np.sort(ids), kept)
    np.testing.assert_allclose(features["bold"], expected[:, LABELS != ""][..., ids], rtol=2e-3, atol=5e-3)
    np.testing.assert_array_equal(features["has_voxel"], np.isfinite(expected[:, 0, ids]))
    np.testing.assert_array_equal(features["voxel_region"], np.sort(octants(points()).ravel()[kept]))
    assert (model.active_regions_["region"].values.tolist() == [8]) == bool(options[1])


def test_the_same_on_any_scheduler_chunking_and_device(study, client, monkeypatch, on_device):
    def features(data):
        return RegionFeatures(threshold=None).fit(data, **SPACE).transform(data)["bold"].values

    with dask.config.set(scheduler="threads"):
        expected = features(study)
        moved = features(dhyper.to_device(study, on_device(np.zeros(1))))
    monkeypatch.setattr(standard_space, "block_width", lambda *_: 500)
    other = study.isel(subject=[1, 0], voxel=slice(None, None, -1)).chunk(voxel=300)
    for found in (moved, features(other)[::-1]):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_resampled_rows_stay_inside_the_task_that_reads_them(study):
    model = RegionFeatures(threshold=None).fit(study, **SPACE)
    features = model.transform(study)["bold"].data
    with task_results() as found:
        features.compute(optimize_graph=False)
    block = features.blocks[0, 0, 0].nbytes
    assert features.numblocks == (2, 1, 1)
    assert (
        sum(size >= block for name, size in found if "finalize" not in name and "features" not in name) == 2
    )


def test_frozen_stored_and_exported(study, tmp_path):
    model = RegionFeatures().fit(select(study, runs=1, subjects="a"), region_names={8: "=V1"}, **SPACE)
    model.save(tmp_path / "model.zarr")
    loaded, whole = dhyper.load_model(tmp_path / "model.zarr"), model.transform(study)
    assert loaded.active_regions_.values.tolist() == ["=V1"]
    assert loaded.betas_.mean("voxel").idxmax() == "c2"
    xr.testing.assert_identical(loaded.transforms_, model.transforms_)
    np.testing.assert_array_equal(whole["fitted"], [(np.arange(12) < 6) & (LABELS != ""), [False] * 12])
    censored = dhyper.censor(select(study, runs=2, subjects="b"), {"b": np.arange(6) == 1})
    stored = loaded.transform(censored, store=tmp_path / "features.zarr")
    expected = whole["bold"].values[1:, 6:]
    expected[0, 1] = np.nan
    np.testing.assert_allclose(stored["bold"], expected, atol=1e-5)
    image = dhyper.to_image(loaded.strength_, stored).get_fdata()
    assert set(octants(points())[image > 0]) == {8}


def test_a_study_with_regions_of_its_own(tmp_path):
    x, region = np.random.default_rng(0).standard_normal((2, 8, 6)), np.array([7, 3, 0, 3, 7, 9])
    x[1, :, 0] = np.nan
    options = {"label": list("xy") * 4, "region": region, "standardize": False}
    study = dhyper.from_arrays(dict(zip("ab", x, strict=True)), tmp_path / "study.zarr", **options)
    with pytest.raises(InputError, match="smoothing=None"):
        RegionFeatures().fit(study)
    features = RegionFeatures(threshold=None, smoothing=None).fit(study).transform(study)
    strength = np.nanmean(np.abs(x.reshape(2, 4, 2, 6).mean(axis=1)).max(axis=1), axis=0)
    np.testing.assert_allclose(features["bold"], (x * strength)[..., [1, 3, 0, 4, 5]], rtol=1e-5)
    with pytest.warns(DataWarning, match="show the baseline"):
        RegionFeatures(smoothing=None).fit(study.assign(bold=study["bold"] + 1000))


def test_refusals(study):
    far = from_matvec(np.eye(3), [500, 0, 0])
    for parameters, options, message in [
        ({"threshold": "101%"}, {}, "threshold must be"),
        ({"threshold": 99}, {}, "No region is active"),
        ({"weighting": "beta"}, {}, "weighting must be"),
        ({}, {"y": [""] * 12}, "No row has a label"),
        ({}, {"atlas": None}, "Give atlas="),
        ({}, {"atlas": nib.Nifti1Image(ATLAS.dataobj, far @ AFFINE)}, "misses"),
        ({}, {"reference": None}, "Give reference="),
        ({}, {"reference": None, "transforms": None}, "'b' is on a 14 x 15 x 8 grid"),
        ({}, {"transforms": {"a": TRUE["a"]}}, "no transform for subject 'b'"),
        ({}, {"transforms": TRUE | {"b": np.eye(3)}}, "'b' must be an invertible"),
        ({}, {"transforms": TRUE | {"b": far}}, "'b' has no voxel in any"),
    ]:
        with pytest.raises(InputError, match=message):
            RegionFeatures(**parameters).fit(study, **SPACE | options)
    model = RegionFeatures(weighting="own").fit(study, **SPACE)
    with pytest.raises(InputError, match="no betas for rows labelled ''"):
        model.transform(study)
    with pytest.raises(InputError, match="'b' was fitted on a 14 x 15 x 8 grid"):
        model.transform(study.assign_coords(subject=["b", "a"]))


def task_study(folder, signal):
    """Four runs of 32 events in four classes. Any signal is a pattern for each class, in region 8."""
    rng, runs, events = np.random.default_rng(0), {}, {}
    for subject in TRUE:
        places, runs[subject], events[subject] = in_reference(subject), [], []
        patterns = np.sin(places @ np.array([[1, 0, 0, 1], [0, 1, 0, -1], [0, 0, 1, 0]]) / 4)
        patterns *= signal * (octants(places) == 8)[..., None]
        for _ in range(4):
            table = {
                "onset": 4.0 + 8 * np.arange(32),
                "duration": 1.0,
                "trial_type": rng.permutation(list("pqrs") * 8),
            }
            events[subject].append(pd.DataFrame(table))
            design = (
                dhyper.design_matrix(events[subject][-1], 2.0 * np.arange(136))
                .sel(regressor=list("pqrs"))
                .values
            )
            noise = rng.standard_normal((*places.shape[:3], 136))
            runs[subject].append(
                head(places)[..., None] * (1000 + noise + patterns @ design.T / design.max())
            )
    return made(folder, runs, events=events)


def chain(study, **parameters):
    """The training and the held-out samples."""
    glm = dhyper.GLM(per="study").fit(select(study, runs=[1, 2]))
    model = RegionFeatures(**parameters).fit(glm, **SPACE | {"transforms": dhyper.register(study, REFERENCE)})
    samples = to_samples(model.transform(dhyper.snapshots(study, lag=5)).compute())
    return samples[samples["run"] <= 2], samples[samples["run"] > 2]


@pytest.mark.filterwarnings("ignore:Only the .* voxels that every subject has")
def test_the_whole_chain_finds_a_signal(tmp_path):
    train, test = chain(task_study(tmp_path, 2))
    model = dhyper.MultiRegionClassifier(GaussianNB()).fit(train, allow_fitted=True)
    assert model.score(test) > 0.9
    assert model.region_weights_.idxmax() == 8


@pytest.mark.filterwarnings("ignore:Only the .* voxels that every subject has")
def test_noise_through_the_whole_chain_gives_chance(tmp_path):
    study = task_study(tmp_path, 0)
    train, test = chain(study)
    model = dhyper.MultiRegionClassifier(GaussianNB()).fit(train, allow_fitted=True)
    assert model.score(test) == pytest.approx(0.25, abs=0.1)  # 2.6 standard errors of 128 samples
    assert abs(ari(test["label"], dhyper.MultiRegionEnsemble(4).fit_predict(test))) < 0.03
    with pytest.raises(LeakError):
        dhyper.MultiRegionClassifier().fit(train)

    with pytest.warns(DataWarning, match="even noise can be decoded"):
        train, test = chain(study, weighting="own")
    model.fit(train, allow_fitted=True)
    assert model.score(test, allow_fitted=True) > 0.8
    with pytest.raises(LeakError):
        model.score(test)


def test_a_store_of_format_1(tmp_path):
    """It was fitted on these four rows of subject "a", whose head lay 1 mm to the left of the reference's."""
    shutil.unpack_archive(ARCHIVE, tmp_path)
    values = np.arange(1, 5)[:, None, None, None] * np.array([1.0, -2, 3, -4]) * np.ones((4, 1, 1, 1))
    study = brains.study_of(tmp_path, {"a": [values]}, {"a": np.eye(4)}, standardize=False)
    features = dhyper.load_model(tmp_path / "region-features.zarr").transform(study)
    # Standard voxels 1 to 4 hold 1 to 4, and their strength is three times that. Region 5 has the last two.
    near = np.exp(-1 / 2)
    expected = np.array([27 + 48 * near, 48 + 27 * near]) / (1 + near)
    np.testing.assert_allclose(features["bold"][0], np.outer([1, -2, 3, -4], expected), rtol=1e-5)
    assert features["fitted"].all()
