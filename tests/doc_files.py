"""Tiny stand-ins for the files that the manual and the examples name."""

import json

import nibabel as nib
import numpy as np
import pandas as pd
from bids_files import confounds

import dhyper

SHAPE, AFFINE = (6, 6, 4), np.diag([3.0, 3, 3, 1])
CLASSES = ["face", "house", "tool", "word"]
N_FRAMES, N_COMPONENTS, T_R = 120, 4, 2.0


def furnish(folder):
    """`derivatives/fmriprep`, with the tasks movie and faces, and `atlas.nii.gz` with `atlas.tsv`."""
    random, root = np.random.default_rng(0), folder / "derivatives/fmriprep"
    story, meanings = random.normal(size=(2, N_FRAMES, N_COMPONENTS)), 3 * np.eye(N_COMPONENTS)
    for subject in ["01", "02", "03", "04"]:
        (root / f"sub-{subject}/func").mkdir(parents=True)
        stem, maps = root / f"sub-{subject}/func/sub-{subject}", random.normal(size=(*SHAPE, N_COMPONENTS))
        signals = {f"{stem}_task-movie_run-{run}": signal for run, signal in enumerate(story, 1)}
        for run in range(1, 5):
            order = random.permutation(CLASSES * 2)
            events = pd.DataFrame({"onset": 8.0 + 22 * np.arange(8), "duration": 8.0, "trial_type": order})
            events.to_csv(f"{stem}_task-faces_run-{run}_events.tsv", sep="\t", index=False)
            response = dhyper.design_matrix(events, T_R * np.arange(N_FRAMES)).sel(regressor=CLASSES)
            signals[f"{stem}_task-faces_run-{run}"] = response.values @ meanings
        for name, signal in signals.items():
            write_run(name, 1000 + maps @ signal.T + 2 * random.normal(size=(*SHAPE, N_FRAMES)), random)
    x, y, _ = np.indices(SHAPE) // 3
    nib.Nifti1Image(np.int16(1 + x + 2 * y), AFFINE).to_filename(folder / "atlas.nii.gz")
    names = ["Occipital_L", "Occipital_R", "Frontal_L", "Frontal_R"]
    pd.DataFrame({"index": [1, 2, 3, 4], "name": names}).to_csv(folder / "atlas.tsv", sep="\t", index=False)


def write_run(name, values, random):
    spaced = f"{name}_space-MNI152NLin2009cAsym"
    image = nib.Nifti1Image(np.float32(values), AFFINE)
    image.header.set_xyzt_units("mm", "sec")
    image.header["pixdim"][4] = T_R
    image.to_filename(f"{spaced}_desc-preproc_bold.nii.gz")
    nib.Nifti1Image(np.ones(SHAPE, np.uint8), AFFINE).to_filename(f"{spaced}_desc-brain_mask.nii.gz")
    with open(f"{spaced}_desc-preproc_bold.json", "w") as file:
        json.dump({"RepetitionTime": T_R}, file)
    table = confounds(N_FRAMES, moved=[random.integers(5, N_FRAMES)])
    table.to_csv(f"{name}_desc-confounds_timeseries.tsv", sep="\t", index=False, na_rep="n/a")
