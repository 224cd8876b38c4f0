"""register."""

import brains
import nibabel as nib
import numpy as np
import pytest
from brains import AFFINE, REFERENCE, error, head, points, position
from dipy.align.transforms import AffineTransform3D
from nibabel.affines import apply_affine, from_matvec
from scipy import ndimage

import dhyper
from dhyper import DataWarning, InputError, register
from dhyper.task.registration import _NormalizedMutualInformation

BRAIN = points()[head(points()) > 0.2]
GRID = (22, 24, 19), from_matvec(np.diag([-3.6, 3.6, 4]), [38, -41, -36])


def other_contrast(values):
    """What was dark is bright, and what was bright is grey."""
    return np.interp(values / values.max(), [0, 0.1, 0.35, 0.6, 1], [0, 0.6, 1, 0.6, 0.3])


def seen(matrix):
    return 1000 * other_contrast(head(apply_affine(matrix, points(*GRID))))


def test_the_template_in_another_contrast(public_data):
    file = public_data / "atlases/MNI152_T1_3mm_brain.nii"
    template, true = nib.load(file), position(0, degrees=12, shift=15)
    values, grid = template.get_fdata(), from_matvec(np.diag([3, 3, 3.5]), [-110, -140, -100])
    to_template = np.linalg.inv(template.affine) @ true @ grid
    moved = ndimage.affine_transform(other_contrast(values), to_template, output_shape=(74, 84, 62), order=1)
    moved += 0.03 * np.random.default_rng(0).standard_normal(moved.shape)
    brain = apply_affine(template.affine, np.argwhere(values > 0))
    assert error(np.eye(4), true, brain) > 20
    assert error(register(nib.Nifti1Image(np.abs(moved), grid), file), true, brain) < 1.5


def test_the_measure_is_normalized_mutual_information():
    fixed, moving = head(points()), other_contrast(head(points() + 2))
    metric, transform = _NormalizedMutualInformation(), AffineTransform3D()
    metric.setup(transform, fixed, moving)
    start = transform.get_identity_parameters() + 0.3 * (np.arange(12) % 4 == 3)
    loss, slope = metric.distance_and_gradient(start)
    joint = np.array(metric.histogram.joint)
    both, first, second = (-np.sum(p[p > 0] * np.log(p[p > 0])) for p in (joint, joint.sum(0), joint.sum(1)))
    assert -loss == pytest.approx((first + second) / both)
    change = [
        np.subtract(*(metric.distance_and_gradient(start + s * h)[0] for s in (1, -1)))
        for h in np.eye(12) / 100
    ]
    assert np.corrcoef(slope, change)[0, 1] > 0.95


@pytest.mark.parametrize("standardize", [True, False])
def test_a_studys_mean_images(standardize, tmp_path):
    true, rng = {"a": position(1), "b": position(2)}, np.random.default_rng(0)
    runs = {name: [seen(each)[..., None] * rng.normal(1, 0.02, (*GRID[0], 4))] for name, each in true.items()}
    study = brains.study_of(tmp_path, runs, dict.fromkeys(true, GRID[1]), standardize=standardize)
    found = register(study, REFERENCE)
    assert found.dims == ("subject", "row", "column")
    assert max(error(found.sel(subject=name), each, BRAIN) for name, each in true.items()) < 2
    assert ((found["nmi"] > 1.1) & (found["nmi"] < 2)).all()


def test_files_as_they_come_on_workers(client, tmp_path):
    """Flipped, of whole numbers, with NaN outside or a hot voxel, and far from the origin."""
    true, far = position(3), from_matvec(np.eye(3), [300, -200, 100])
    values = seen(true)
    hot = np.where(values > 0, values, np.nan)
    hot[10, 10, 10] = 1e7
    flipped = nib.Nifti1Image(values.astype("int16"), GRID[1]).as_reoriented([[0, -1], [1, 1], [2, 1]])
    nib.save(flipped, tmp_path / "flipped.nii.gz")
    found = register({1: tmp_path / "flipped.nii.gz", "01": nib.Nifti1Image(hot, far @ GRID[1])}, REFERENCE)
    assert error(found.sel(subject="1"), true, BRAIN) < 2
    assert error(found.sel(subject="01").values @ far, true, BRAIN) < 2


def test_an_unlikely_result_warns():
    with pytest.warns(DataWarning, match="probably failed"):
        register(nib.Nifti1Image(head(points()), np.diag([1.8, 1.8, 1.8, 1]) @ AFFINE), REFERENCE)


def test_refusals(tmp_path):
    values = head(points())
    for moving, message in [
        (nib.Nifti1Image(0 * values, AFFINE), "blank"),
        (REFERENCE.slicer[:, :, 8:9], "under 8 slices"),
        (nib.Nifti1Image(np.stack([values] * 2, -1), AFFINE), "one volume"),
        (values, "path or a nibabel image"),
        ({}, "at least one subject"),
        (dhyper.simulate(n_subjects=2, n_times=8, n_voxels=5, n_components=2), "study of NIfTI"),
    ]:
        with pytest.raises(InputError, match=message):
            register(moving, REFERENCE)
    centred = {"a": [np.random.default_rng(0).standard_normal((8, 8, 8, 4))]}
    with pytest.raises(InputError, match="'a' shows no anatomy"):
        register(brains.study_of(tmp_path, centred, {"a": AFFINE}), REFERENCE)
