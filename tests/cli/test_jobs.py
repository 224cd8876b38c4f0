"""Two whole jobs, from files as fMRIPrep writes them: a film and then a task, and surfaces."""

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from image_files import AFFINE, SHAPE, save
from nilearn.image import load_img
from nilearn.surface import load_surf_data
from surface_files import cortex, dlabel, dtseries, gifti

import dhyper
from dhyper.cli.main import main

SUBJECTS = ["01", "02", "03", "04"]
CLASSES = ["face", "house", "tool", "word"]
N_FRAMES = 80


def command(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def correlation(first, second):
    return np.corrcoef(np.ravel(first), np.ravel(second))[0, 1]


@pytest.fixture(scope="module")
def film(tmp_path_factory):
    """Subjects in their own spaces, with their own masks, atlases and order of trials."""
    root, rng = tmp_path_factory.mktemp("film"), np.random.default_rng(0)
    story, meanings, maps = rng.normal(size=(2, N_FRAMES, 3)), 4 * (np.eye(4, 3) - np.eye(4)[3:].T), {}
    for index, subject in enumerate(SUBJECTS):
        shape, affine = (4 + index, 5, 3), AFFINE + index * np.eye(4, k=3)
        maps[subject] = rng.normal(size=(*shape, 3))
        stem = f"{root}/sub-{subject}/func/sub-{subject}"
        onsets = 8.0 + 18 * np.arange(8)
        events = pd.DataFrame({"onset": onsets, "duration": 6.0, "trial_type": rng.permutation(CLASSES * 2)})
        response = dhyper.design_matrix(events, 2.0 * np.arange(N_FRAMES)).sel(regressor=CLASSES).values
        runs = {"film_run-1": story[0], "film_run-2": story[1], "faces": response @ meanings}
        for name, signal in runs.items():
            artefact, moved = rng.normal(size=N_FRAMES), np.arange(N_FRAMES) == 10 + index
            x = 1000 + maps[subject] @ signal.T + rng.normal(size=(*shape, N_FRAMES))
            x += rng.normal(size=(*shape, 1)) * (5 * artefact + 100 * moved)
            save(root / f"{stem}_task-{name}_space-T1w_desc-preproc_bold.nii.gz", x.astype("f4"), affine)
            mask = np.arange(x[..., 0].size).reshape(shape) != len(name)
            save(root / f"{stem}_task-{name}_space-T1w_desc-brain_mask.nii.gz", mask.astype("u1"), affine)
            table = pd.DataFrame({"csf": artefact, "framewise_displacement": 0.1 + moved})
            table.to_csv(f"{stem}_task-{name}_desc-confounds_timeseries.tsv", sep="\t", index=False)
        events.to_csv(f"{stem}_task-faces_events.tsv", sep="\t", index=False)
        save(root / f"sub-{subject}_dseg.nii", np.broadcast_to(np.int16([1, 1, 2]), shape), affine)
    cleaning = ["--confounds", "csf", "--fd-threshold", "0.5", "--atlas", root / "sub-{subject}_dseg.nii"]
    assert "8: 2 in '01'" in command("ingest", root, root / "film.zarr", "--task", "film", *cleaning)
    study = dhyper.open_study(root / "film.zarr")
    model = dhyper.RegularizedHyperalignment(n_components=3, ridge=1.0).fit(dhyper.select(study, runs=1))
    model.save(root / "model.zarr")
    return root, study, model, maps


def test_film_then_task(film):
    root, study, model, _ = film
    assert len(set(study.space_id.values)) == 4
    task = dhyper.from_bids(
        root, root / "task.zarr", task="faces", like=model, confounds="csf", fd_threshold=0.5
    )
    np.testing.assert_array_equal(task.voxel_id, study.voxel_id)
    trials = dhyper.GLM(per="trial").fit(task).to_study()
    shared = dhyper.load_model(root / "model.zarr").transform(trials)
    assert dhyper.metrics.decode_between_subjects(shared).mean() > 0.9
    with pytest.warns(dhyper.DataWarning, match="In space T1w each subject has a brain of its own"):
        dhyper.from_bids(
            root, root / "one.zarr", task="faces", atlas=root / "sub-04_dseg.nii", fd_threshold=0.5
        )


def test_a_series_is_projected_into_another_brain(film):
    root, study, _, _ = film
    choice = ["--subject", "01", "--runs", "2", "--model", root / "model.zarr", "--into", "03"]
    command("export", root / "film.zarr", root / "predicted.nii.gz", *choice)
    command("export", root / "film.zarr", root / "own.nii", "--subject", "03", "--runs", "2")
    predicted, own = load_img(root / "predicted.nii.gz"), load_img(root / "own.nii")
    np.testing.assert_array_equal(predicted.affine, AFFINE + 2 * np.eye(4, k=3))
    assert predicted.shape == (6, 5, 3, N_FRAMES)
    assert predicted.header.get_zooms()[3] == 2
    both = study.has_time[[0, 2], N_FRAMES:].all("subject").values
    assert correlation(predicted.get_fdata()[..., both], own.get_fdata()[..., both]) > 0.7

    command("transform", root / "model.zarr", root / "film.zarr", root / "shared.zarr")
    command("export", root / "shared.zarr", root / "again.nii", *choice)
    np.testing.assert_allclose(load_img(root / "again.nii").dataobj, predicted.dataobj, atol=1e-5)


def test_a_map_is_projected_into_another_brain(film):
    root, study, model, maps = film
    # One planted direction, as each brain shows it once its voxels are standardized.
    own = {each: x[..., 0] / np.sqrt(1 + (x**2).sum(axis=-1)) for each, x in maps.items()}
    flipped = nib.Nifti1Image(own["01"], AFFINE).as_reoriented([[0, -1], [1, 1], [2, 1]])
    flipped.to_filename(root / "map.nii")
    options = ["--image", root / "map.nii", "--subject", "01", "--into", "02"]
    command("export", root / "model.zarr", root / "moved.nii", *options)
    moved = load_img(root / "moved.nii").get_fdata()
    assert correlation(moved, own["02"]) > 0.9

    first = study.bold.sel(subject="01", time=[N_FRAMES, N_FRAMES + 1])
    rows = dhyper.project(first, model, into="02").values
    difference = dhyper.project(first.diff("time").squeeze(drop=True), model, into="02")
    np.testing.assert_allclose(difference, rows[1] - rows[0], atol=1e-5)


@pytest.mark.filterwarnings("ignore::dhyper.DataWarning")
def test_maps_need_a_linear_model_and_ignore_its_baseline(film):
    _, study, _, _ = film
    study = dhyper.select(study, runs=1, subjects=["01", "02"])
    values = np.random.default_rng(1).normal(0, 1e-3, (2, study.sizes["voxel"]))

    def project(estimator, baseline=0, **options):
        return dhyper.project(
            values, estimator.fit(study.bold + baseline), **{"subject": "01", "into": "02"} | options
        )

    linear = dhyper.RegularizedHyperalignment(n_components=3, ridge=10.0)
    np.testing.assert_allclose(project(linear, 1e3), project(linear), atol=1e-6)
    with pytest.raises(dhyper.InputError, match="no subject '09'"):
        project(linear, into="09")
    with pytest.raises(dhyper.InputError, match="not linear"):
        project(dhyper.KernelHyperalignment(n_components=3, ridge=1.0, gamma=0.01))


def test_export_refuses_before_it_writes(film):
    root, out = film[0], film[0] / "new" / "x.nii"
    study, model = root / "film.zarr", root / "model.zarr"
    command("export", model, root / "weights.nii", "--subject", "04")
    assert load_img(root / "weights.nii").shape == (7, 5, 3, 3)
    for arguments, status, message in [
        ([study, out], 1, "Choose one with --subject"),
        ([study, out, "--subject", "9"], 1, "no subject '9'"),
        ([study, out.with_name("x.dscalar.nii")], 1, "must end in .nii.gz or .nii"),
        ([study, out, "--into", "02"], 2, "both --into and --model"),
        ([model, out, "--runs", "1"], 2, "does not apply to a model"),
        ([model, root / "weights.nii", "--subject", "01"], 1, "--overwrite"),
        ([study, study / "x.nii", "--subject", "01"], 1, "inside the study"),
    ]:
        assert message in command("export", *arguments, status=status)
    assert not out.parent.exists()


def test_surfaces(tmp_path):
    """Only the first region of each hemisphere follows the film, and the map that comes back says so."""
    rng, brain = np.random.default_rng(2), cortex(range(4, 40), range(36), 40)
    labels = np.tile(np.repeat([1, 2], 20), 2)
    atlas = dlabel(
        tmp_path / "a.dlabel.nii", {"x": labels}, cortex(range(40), range(40), 40), {1: "V", 2: "F"}
    )
    story, responds = rng.normal(size=(2, N_FRAMES, 2)), brain.vertex < 20
    for subject in SUBJECTS:
        maps = rng.normal(size=(2, len(brain))) * responds
        for run, signal in enumerate(story, 1):
            name = f"sub-{subject}/func/sub-{subject}_task-film_run-{run}_space-fsLR_bold.dtseries.nii"
            dtseries(tmp_path / name, (signal @ maps + rng.normal(size=(N_FRAMES, 72))).astype("f4"), brain)
    study = dhyper.from_bids(tmp_path, tmp_path / "study.zarr", task="film", atlas=atlas)
    model = dhyper.PiecewiseAlignment(dhyper.RegularizedHyperalignment(n_components=2, ridge=50.0))
    model.fit(dhyper.select(study, runs=1))
    shared = model.transform(dhyper.select(study, runs=2)).compute()
    scores = {
        region: float(dhyper.metrics.isc(part).mean()) for region, part in shared.groupby("component_region")
    }
    dhyper.to_image(scores, study).to_filename(tmp_path / "isc.dscalar.nii")
    image = nib.load(tmp_path / "isc.dscalar.nii")
    assert image.header.get_axis(1) == brain
    assert image.get_fdata()[0, responds].min() > 0.7
    assert np.abs(image.get_fdata()[0, ~responds]).max() < 0.2

    moved = dhyper.to_image(
        dhyper.project(study.sel(subject="01"), model, into="02"), model, allow_fitted=True
    )
    own = dhyper.to_image(study, study, subject="02")
    assert correlation(*(each.get_fdata()[N_FRAMES:, responds] for each in (moved, own))) > 0.6
    command("export", tmp_path / "study.zarr", tmp_path / "atlas.dscalar.nii", "--regions")
    expected = labels[brain.vertex] + 10 * (np.arange(72) >= 36)
    np.testing.assert_array_equal(nib.load(tmp_path / "atlas.dscalar.nii").dataobj[0], expected)
    wrong = ["export", tmp_path / "study.zarr", tmp_path / "x.dscalar.nii", "--subject", "01"]
    assert "must end in .dtseries.nii" in command(*wrong, status=1)


def test_gifti_through_the_commands(tmp_path):
    x = np.random.default_rng(3).normal(size=(2, 6, np.prod(SHAPE))).astype("f4")
    for side, values in zip("LR", x, strict=True):
        gifti(tmp_path / f"sub-a/func/sub-a_task-film_hemi-{side}_space-fsnative_bold.func.gii", values)
        gifti(tmp_path / f"a.{side}.label.gii", [np.arange(60, dtype="i4") % k for k in (2, 3)])
    options = ["--atlas", tmp_path / "{subject}.{hemi}.label.gii", "--atlas-map", 2, "--t-r", 2]
    output = command("ingest", tmp_path, tmp_path / "s.zarr", "--task", "film", "--no-standardize", *options)
    assert "Regions          4" in output
    command("export", tmp_path / "s.zarr", tmp_path / "out.func.gii")
    for side, values in zip("LR", x, strict=True):
        np.testing.assert_array_equal(load_surf_data(tmp_path / f"out_hemi-{side}.func.gii").T, values)
