from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from image_files import AFFINE, SHAPE, rows, save, series, voxels_of, zscore
from nilearn.image import resample_to_img

import dhyper

MASK = np.random.default_rng(0).random(SHAPE) < 0.6
ATLAS = np.random.default_rng(1).choice([0, 2, 70, 2001], SHAPE).astype(np.int16)
NAMES = {2: "<script>", 70: "=1+1", 2001: "Area 4, left"}


@pytest.fixture
def images(tmp_path):
    return {name: save(tmp_path / f"{name}.nii", series(seed)) for seed, name in enumerate("ab")}


@pytest.fixture
def store(tmp_path):
    return tmp_path / "study.zarr"


def image(values, affine=AFFINE):
    return nib.Nifti1Image(values.astype(np.float32), affine)


def finer(values):
    affine = AFFINE @ nib.affines.from_matvec(np.eye(3) / 3, [-1 / 3] * 3)
    return image(np.kron(values, np.ones((3, 3, 3))), affine)


PLACED = {
    "flipped": lambda values: image(values).as_reoriented([[0, -1], [1, 1], [2, 1]]),
    "permuted": lambda values: image(values).as_reoriented([[2, 1], [0, -1], [1, 1]]),
    "finer": finer,
    "round-off": lambda values: image(values, AFFINE + 1e-5 * np.eye(4, k=3)),
    "4-D": lambda values: image(values[..., None]),
    "NaN outside": lambda values: image(np.where(values, values, np.nan)),
    "inexact": lambda values: image(values * (1 + 2e-7) + 1e-12),
}


@pytest.mark.parametrize("form", PLACED)
def test_mask_and_atlas_are_placed_by_their_affine(images, tmp_path, store, form):
    nib.save(PLACED[form](MASK * 0.3), tmp_path / "mask.nii.gz")
    study = dhyper.from_images(images, store, mask=tmp_path / "mask.nii.gz", atlas=PLACED[form](ATLAS))
    assert sorted(voxels_of(study)) == np.flatnonzero(MASK).tolist()
    np.testing.assert_array_equal(study.voxel_region, ATLAS.ravel()[voxels_of(study)])
    np.testing.assert_allclose(study.bold[1], zscore(rows(series(1), voxels_of(study))), atol=1e-5)


def test_a_tie_falls_the_same_way_in_a_flipped_atlas(images, tmp_path):
    atlas = image(ATLAS, AFFINE + np.eye(4, k=3))
    first = dhyper.from_images(images, tmp_path / "1", atlas=atlas)
    second = dhyper.from_images(images, tmp_path / "2", atlas=atlas.as_reoriented([[0, -1], [1, 1], [2, 1]]))
    assert voxels_of(first) == voxels_of(second)


def test_default_mask_is_what_every_run_holds(tmp_path, store):
    first, second = series(0), series(1)
    first[0], second[1], second[2, 0, 0, 0] = 0, np.nan, 0
    runs = [save(tmp_path / "1.nii", first), save(tmp_path / "2.nii", second, AFFINE + 1e-5 * np.eye(4, k=3))]
    assert dhyper.from_images({"a": runs}, store).voxel_id[0].values.tolist() == list(range(30, 60))


def test_regions_are_padded_and_names_follow_ids(images, store):
    masks = {"a": image(MASK), "b": [image(~MASK), image(ATLAS != 70)]}
    with pytest.warns(dhyper.DataWarning, match=r"Region '=1\+1' has no voxel in some subjects: 'b'"):
        study = dhyper.from_images(images, store, mask=masks, atlas=image(ATLAS), region_names=NAMES)
    assert study.region_name.to_series().to_dict() == NAMES
    assert (np.diff(study.voxel_region) >= 0).all()
    for index, mask in enumerate([MASK, ~MASK & (ATLAS != 70)]):
        ids, has = voxels_of(study, index), study.has_voxel[index].values
        assert sorted(ids) == np.flatnonzero(mask).tolist()
        np.testing.assert_array_equal(study.voxel_region[has], ATLAS.ravel()[ids])
        np.testing.assert_allclose(study.bold[index][:, has], zscore(rows(series(index), ids)), atol=1e-5)
        assert (study.voxel_id[index].values[~has] == -1).all()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("atlas.tsv", "index\tname\n2001\tArea 4, left\n2\t<script>\n70\t=1+1\n"),
        ("atlas.tsv", '\ufeffName,Index,\r\n<script>,2,\r\n,,\r\n=1+1,70.0,\r\n"Area 4, left",2001,\r\n'),
        ("atlas.tsv", "id;label\n0;none\n2;<script>\n70;=1+1\n\n2001;Area\xa04, left"),
        ("atlas.nii.txt", '2 <script> 9\r\n70 =1+1 8\r\n2001 "Area 4, left" 7\r\n\r\n'),
    ],
)
def test_names_beside_the_atlas(images, tmp_path, store, name, text):
    (tmp_path / name).write_bytes(text.encode())
    study = dhyper.from_images(images, store, atlas=save(tmp_path / "atlas.nii.gz", ATLAS))
    assert study.region_name.to_series().to_dict() == NAMES


def test_refusals(images, tmp_path, store):
    far = AFFINE + 100 * np.eye(4, k=3)
    (tmp_path / "twice.csv").write_text("index,name\n2,a\n2,b\n")
    (tmp_path / "words.txt").write_text("2 Left Insula\n70 Right Insula\n")
    for options, message in [
        ({"mask": image(MASK, far)}, "mask image is empty, or misses the image of subject"),
        ({"mask": [image(MASK), image(~MASK)]}, "misses the other masks"),
        ({"atlas": image(ATLAS, far)}, "atlas image is empty, or misses"),
        ({"mask": images["a"]}, "one volume is needed"),
        ({"mask": MASK}, "path or a nibabel image"),
        ({"mask": {"a": image(MASK)}}, "mask lacks subject 'b'"),
        ({"atlas": image(ATLAS / 4)}, "whole numbers"),
        ({"atlas": image(ATLAS), "region_names": ["x", "y"]}, "gaps"),
        ({"atlas": image(ATLAS), "region_names": tmp_path / "twice.csv"}, "second name in line 3"),
        ({"atlas": image(ATLAS), "region_names": tmp_path / "words.txt"}, "more than an id and a name"),
        ({"atlas": image(ATLAS), "region_names": {}}, "names no region"),
        ({"like": "study", "mask": image(MASK)}, "without mask"),
        ({"like": object()}, "study or a fitted model"),
    ]:
        with pytest.raises(dhyper.InputError, match=message):
            dhyper.from_images(images, store, **options)
        assert not store.exists()


@pytest.mark.parametrize("kind", ["study", "model", "path", "selection", "one subject"])
def test_like_keeps_voxels_and_regions(images, tmp_path, store, kind):
    masks = {"a": image(MASK), "b": image(~MASK)}
    first = dhyper.from_images(images, tmp_path / "1", mask=masks, atlas=image(ATLAS), region_names=NAMES)
    first = dhyper.select(first, regions=[2, 2001]) if kind == "selection" else first
    model = SimpleNamespace(_voxels=first.drop_dims(["time", "scan"]).compute())
    like = {"model": model, "path": tmp_path / "1", "one subject": first.sel(subject="b")}.get(kind, first)
    task = save(tmp_path / "task.nii", series(5, 9), AFFINE + 1e-4 * np.eye(4, k=3))
    second = dhyper.from_images({"b": task}, store, like=like)
    for name in ("voxel_id", "has_voxel", "space_id", "voxel_region", "region_name"):
        np.testing.assert_array_equal(second[name], first.sel(subject=["b"])[name])
    has = second.has_voxel[0].values
    np.testing.assert_allclose(
        second.bold[0][:, has], zscore(rows(series(5, 9), voxels_of(second))), atol=1e-5
    )


def test_like_with_new_subjects_and_other_grids(images, tmp_path, store):
    own = dhyper.from_images(images, tmp_path / "1", mask={"a": image(MASK), "b": image(~MASK)})
    with pytest.raises(dhyper.InputError, match="like has no subject 'c'"):
        dhyper.from_images({"c": images["a"]}, store, like=own)
    with pytest.raises(dhyper.InputError, match="Resample the images"):
        dhyper.from_images({"a": save(tmp_path / "x.nii", series(0), np.eye(4))}, store, like=own)
    common = dhyper.from_images(images, tmp_path / "2", mask=image(MASK))
    assert voxels_of(dhyper.from_images({"c": images["a"]}, store, like=common)) == voxels_of(common)


def test_public_atlas_agrees_with_nilearn(public_data, tmp_path, store):
    mask = nib.load(public_data / "atlases/MNI152_T1_3mm_brain_mask.nii").slicer[10:50, 20:40, 30:36]
    run = save(tmp_path / "run.nii", series(0, 5, mask.shape), mask.affine)
    atlas = public_data / "atlases/aal.nii.gz"
    with pytest.warns(dhyper.DataWarning, match="of the atlas's 116 regions have no voxel"):
        study = dhyper.from_images({"a": run}, store, mask=mask, atlas=atlas)
    expected = resample_to_img(atlas, mask, interpolation="nearest").get_fdata().ravel()
    np.testing.assert_array_equal(study.voxel_region, expected[study.voxel_id[0].values])
    assert study.region_name.sel(region=67) == "Precuneus_L"
