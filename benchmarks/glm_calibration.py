"""The share of voxels that the GLM calls significant where there is no effect, in simulated and in real noise."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import nibabel as nib
import numpy as np
import pandas as pd
from harness import parser, print_table, scratch
from scipy import io, signal, stats

import dhyper

NOISE_MODELS = ("spectrum", "ar1", "ols")
NOISES = {"White": (0, 0), "AR(1) 0.3": (0.3, 0), "AR(1) 0.6": (0.6, 0), "AR(1) 0.8 plus white": (0.8, 1)}


class Case(NamedTuple):
    spacing: tuple[float, float]  # the least and the most seconds between onsets
    duration: float
    n_frames: int = 200
    n_runs: int = 1
    per: str = "run"
    messy: bool = False  # 12 slow confounds that ingest removes, and a tenth of the frames censored


BLOCKS, EVENTS = ((30, 30), 16), ((3, 9), 1)
CASES = {
    "Blocks, 200 frames": Case(*BLOCKS),
    "Blocks, 60 frames": Case(*BLOCKS, 60),
    "Blocks, 600 frames": Case(*BLOCKS, 600),
    "Events, 200 frames": Case(*EVENTS),
    "Blocks, 4 runs of 100": Case(*BLOCKS, 100, 4),
    'Events, 4 runs of 100, `per="study"`': Case(*EVENTS, 100, 4, "study"),
    "Blocks, 4 runs of 100, confounds and censoring": Case(*BLOCKS, 100, 4, messy=True),
    'Events 11 s apart, 200 frames, `per="trial"`': Case((8, 14), 1, per="trial"),
    'Events 5 s apart, 4 runs of 100, `per="trial"`': Case((3, 7), 1, 100, 4, "trial"),
}


def events(rng, spacing: tuple[float, float], duration: float, seconds: float) -> pd.DataFrame:
    onsets = 4 + np.cumsum(np.r_[0, rng.uniform(*spacing, int(seconds))])
    onsets = onsets[onsets < seconds - 16]
    names = rng.permutation(np.resize(["a", "b"], len(onsets)))
    return pd.DataFrame({"onset": onsets, "duration": duration, "trial_type": names})


def noise(rng, shape: tuple[int, int], rho: float, white: float) -> np.ndarray:
    """AR(1) noise with a deviation of 1, plus white noise with one of `white`."""
    slow = signal.lfilter([(1 - rho**2) ** 0.5], [1, -rho], rng.standard_normal((shape[0] + 50, shape[1])), 0)
    return np.float32(slow[50:] + white * rng.standard_normal(shape))


def z_values(study, design, **options) -> np.ndarray:
    return dhyper.GLM(**options).fit(study, design).contrast({"a": 1, "b": -1})["z"].values.ravel()


def rates(z: np.ndarray) -> str:
    p = 2 * stats.norm.sf(np.abs(z[np.isfinite(z)]))
    return f"{np.mean(p < 0.05):.1%} ({np.mean(p < 0.001):.2%})"


def simulated(folder: Path, side: int) -> None:
    rows = {model: [] for model in NOISE_MODELS}
    for name, case in CASES.items():
        rng, runs, n = np.random.default_rng(0), range(case.n_runs), case.n_frames
        tables = [events(rng, case.spacing, case.duration, 2 * n) for _ in runs]
        confounds = {"1": [noise(rng, (n, 12), 0.9, 0) for _ in runs]} if case.messy else None
        censored = rng.choice(n * len(runs), case.messy * n * len(runs) // 10, replace=False)
        files, z = [folder / f"{run}.nii" for run in runs], []
        for number, kind in enumerate(NOISES.values()):
            for file in files:
                values = 100 + noise(rng, (n, side**2), *kind)
                nib.Nifti1Image(values.T.reshape(side, side, 1, n), np.eye(4)).to_filename(file)
            store = folder / f"{len(rows['ols'])}-{number}.zarr"
            study = dhyper.from_images({"1": files}, store, t_r=2, confounds=confounds)
            study = dhyper.censor(study, {"1": censored}) if case.messy else study
            z.append({model: z_values(study, tables, noise_model=model, per=case.per) for model in rows})
        for model, own in rows.items():
            own.append([name, *(rates(each[model]) for each in z)])
    for model, own in rows.items():
        print_table([f'`"{model}"`', *NOISES], own)


def recordings(data: Path) -> Iterator[tuple[str, float, np.ndarray]]:
    """A name, the seconds per frame, and (run, frame, voxel) values. People stand side by side."""
    mask = np.asarray(nib.load(data / "haxby2001/mask.nii.gz").dataobj) > 0
    runs = [nib.load(file).get_fdata()[mask].T for file in sorted(data.glob("haxby2001/run-*_bold.nii.gz"))]
    yield "haxby2001", 2.5, np.array(runs)
    people = [io.loadmat(file)["rdata"].T[:900] for file in sorted(data.glob("sherlock/pmc_nn_*.mat"))]
    yield "Sherlock", 1.5, np.hstack(people).reshape(3, 300, -1)
    people = [io.loadmat(file)["ts"][:1400] for file in sorted(data.glob("sitcom/*episode-1.mat"))]
    yield "Sitcom", 1.0, np.hstack(people).reshape(4, 350, -1)
    people = [np.load(file) for file in sorted(data.glob("partly_cloudy/*.npy"))]
    yield "Partly Cloudy, band-passed", 0.8, np.hstack(people)[None]


def real(data: Path, n_designs: int) -> None:
    rows = []
    for name, t_r, runs in recordings(data):
        runs = runs[:, :, np.isfinite(runs).all(axis=(0, 1))]
        times = t_r * np.arange(runs.shape[1])
        for kind, timing in [("Blocks", ((24, 36), 16)), ("Events", EVENTS)]:
            rng = np.random.default_rng(0)
            designs = [dhyper.design_matrix(events(rng, *timing, times[-1]), times) for _ in range(n_designs)]
            cells = [
                np.hstack(
                    [z_values([runs[n % len(runs)]], own, noise_model=model) for n, own in enumerate(designs)]
                )
                for model in NOISE_MODELS
            ]
            rows.append([name, kind, *map(rates, cells)])
    print_table(["Noise", "Design", *(f'`"{model}"`' for model in NOISE_MODELS)], rows)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--data", type=Path, help="holds haxby2001/, sherlock/, sitcom/ and partly_cloudy/")
    options.add_argument("--side", type=int, default=140, help="the simulated slice has its square of voxels")
    options.add_argument("--designs", type=int, default=24, help="made up for each kind of real noise")
    args = options.parse_args()
    with scratch(args.scratch, 2e9) as folder:
        simulated(folder, args.side)
    if args.data:
        real(args.data, args.designs)


if __name__ == "__main__":
    main()
