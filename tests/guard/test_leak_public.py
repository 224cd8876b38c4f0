"""The guard leaves honest held-out rows of real data alone, and knows the fitted ones."""

import nibabel as nib
import numpy as np
import pytest
from scipy.io import loadmat
from scipy.stats import zscore

import dhyper

pytestmark = pytest.mark.filterwarnings("ignore::dhyper.errors.DataWarning")


def sherlock(folder, task="movie"):
    return [loadmat(file)["rdata"].T for file in sorted(folder.glob(f"sherlock*/*_{task}_s*.mat"))]


def sitcom(folder, episode):
    parcels = [loadmat(file)["ts"] for file in sorted(folder.glob(f"sitcom/*episode-{episode}.mat"))]
    return [np.where(np.isnan(x), np.nanmean(x, axis=0), x) for x in parcels]


def partly_cloudy(folder):
    return [np.load(file) for file in sorted(folder.glob("partly_cloudy/*.npy"))]


def cerebellum(folder):
    betas = np.array([nib.load(file).get_fdata() for file in sorted(folder.glob("cerebellum/sub-*.nii"))])
    return list(betas[:, :, np.isfinite(betas).all(axis=(0, 1))])


def animals(folder):
    [patterns] = [x for name, x in loadmat(folder / "animals/image_data_lh.mat").items() if name[0] != "_"]
    return list(patterns.T)


def haxby(folder):
    """One person, whose runs stand in for subjects."""
    mask = nib.load(folder / "haxby2001/mask.nii.gz").get_fdata() > 0
    return [nib.load(file).get_fdata()[mask].T for file in sorted(folder.glob("haxby2001/*_bold.nii.gz"))]


def cut(arrays, fitted, scored):
    return [x[fitted] for x in arrays], [x[scored] for x in arrays]


SPLITS = {
    "Sherlock, next run": lambda folder: cut(sherlock(folder), slice(946), slice(946, 1925)),
    "Sherlock, 60 frames": lambda folder: cut(sherlock(folder), slice(60), slice(946, 1925)),
    "Sherlock, recall": lambda folder: (
        [x[:1925] for x in sherlock(folder)],
        [x[:300] for x in sherlock(folder, "recall")],
    ),
    "sitcom, next episode": lambda folder: (sitcom(folder, 1), sitcom(folder, 2)),
    "sitcom, 180 frames": lambda folder: ([x[:180] for x in sitcom(folder, 1)], sitcom(folder, 2)),
    "Partly Cloudy, 180 frames": lambda folder: cut(partly_cloudy(folder), slice(180), slice(200, None)),
    "Partly Cloudy, 60 frames": lambda folder: cut(partly_cloudy(folder), slice(60), slice(200, None)),
    "cerebellum, other half": lambda folder: cut(cerebellum(folder), slice(29), slice(29, None)),
    "animals, other runs": lambda folder: cut(animals(folder), slice(28), slice(28, None)),
    "animals, one run": lambda folder: cut(animals(folder), slice(7), slice(7, None)),
    "Haxby, next run": lambda folder: (haxby(folder)[::2], haxby(folder)[1::2]),
}


@pytest.mark.parametrize("split", SPLITS)
def test_no_honest_row_is_marked(public_data, split):
    train, test = ([zscore(x.astype(float)) for x in side] for side in SPLITS[split](public_data))
    model = dhyper.RegularizedHyperalignment(n_components=5, ridge=1).fit(train)
    for subjects in (test, test[:3], test[:2]):
        shared = model.transform(subjects)
        assert not (shared["fitted"] | shared["near_fitted"]).any()
    assert dhyper.metrics.isc(shared.values)["n_rows"].max() == len(test[0])
    if len(train[0]) > 7:
        assert model.transform([1.1 * x + 0.1 for x in train])["fitted"].mean() > 0.999


def test_contiguous_folds_of_a_film_lose_only_their_edges(public_data, tmp_path):
    study = dhyper.from_arrays(partly_cloudy(public_data), tmp_path / "study.zarr", t_r=0.8)
    model = dhyper.RegularizedHyperalignment(n_components=5, ridge=1).fit(study.isel(time=slice(180)))
    assert (dhyper.metrics.isc(model.transform(study.isel(time=slice(180, None))))["n_rows"] == 188).all()


@pytest.mark.parametrize("length", [20, 40, 80, 240])
def test_any_stretch_of_a_film_is_on_the_scale_of_its_fit(public_data, length):
    for train, test in (SPLITS[name](public_data) for name in ("Sherlock, next run", "sitcom, next episode")):
        model = dhyper.RegularizedHyperalignment(n_components=5, ridge=1).fit(
            [zscore(x[:300]) for x in train]
        )
        whole = [zscore(x) for x in test]
        for start in range(0, len(whole[0]) - length, max(length, 100)):
            assert model.transform([x[start : start + length] for x in whole]).shape[1] == length
