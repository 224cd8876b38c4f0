"""Small BIDS trees, and tables as fMRIPrep writes them."""

import numpy as np
import pandas as pd
from image_files import rows, save, series, zscore

import dhyper

N = 80
BASES = ["trans_x", "trans_y", "trans_z", "rot_x", "rot_y", "rot_z", "csf", "white_matter", "global_signal"]
MOVED, SPIKE = [20, 23, 60], 40


class Tree:
    def __init__(self, folder):
        self.raw, self.store = folder / "raw [1]", folder / "study.zarr"
        self.root = self.raw / "derivatives" / "fmriprep"
        self.seeds = {}
        self.write("task-film_bold.json", '{"RepetitionTime": 2}')

    def path(self, name, root=None):
        folders = [part for part in name.split("_") if part.startswith(("sub-", "ses-"))]
        path = (root or self.root).joinpath(*folders, "func" if folders else "", name)
        path.parent.mkdir(parents=True, exist_ok=True)
        return path

    def write(self, name, text, root=None):
        self.path(name, root).write_text(text)

    def add(self, *stems, t_r=2):
        for stem in stems:
            self.seeds[stem] = len(self.seeds)
            save(self.path(f"{stem}_bold.nii.gz"), series(self.seeds[stem]), t_r=t_r)

    def ingest(self, **options):
        return dhyper.from_bids(self.root, self.store, **{"task": "film", "overwrite": True} | options)

    def check(self, study, expected):
        """Each subject holds these runs' values, in this order."""
        for bold, stems in zip(study.bold.values, expected, strict=True):
            runs = [zscore(rows(series(self.seeds[s]))) if s else np.full((12, 60), np.nan) for s in stems]
            np.testing.assert_allclose(bold, np.vstack(runs), atol=1e-5)


def confounds(n=N, moved=MOVED):
    """A table as fMRIPrep writes it."""
    rng, frames = np.random.default_rng(0), np.arange(n)
    table = pd.DataFrame(rng.normal(size=(n, 9)), columns=BASES)
    table = table.join(table.diff().add_suffix("_derivative1"))
    table = table.join((table**2).add_suffix("_power2"))
    return table.assign(
        framewise_displacement=np.where(frames, np.where(np.isin(frames, moved), 0.9, 0.1), np.nan),
        std_dvars=np.where(frames, np.where(frames == SPIKE, 2, 1), np.nan),
        cosine00=np.cos(np.pi * (frames + 0.5) / n),
        non_steady_state_outlier00=(frames == 0).astype(int),
        motion_outlier00=(frames == 5).astype(int),
    )
