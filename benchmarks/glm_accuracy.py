"""On haxby2001: the GLM's agreement with least squares and nilearn, and decoding."""

from pathlib import Path

import numpy as np
import pandas as pd
from harness import parser, print_table, scratch
from nilearn.glm.first_level import make_first_level_design_matrix, run_glm
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import dhyper


def agreement(study, events: list[pd.DataFrame]) -> None:
    plain, whitened = [], []
    for table, y in zip(events, study["bold"].values[0].reshape(12, 121, -1).astype(float), strict=True):
        design = make_first_level_design_matrix(2.5 * np.arange(121), table).to_numpy()
        plain.append(np.linalg.lstsq(design, y, rcond=None)[0][:8])
        whitened.append(np.empty((8, y.shape[1])))
        bins, results = run_glm(y, design, noise_model="ar1")
        for name, result in results.items():
            whitened[-1][:, bins == name] = result.theta[:8]
    rows = []
    for name, expected in zip(("spectrum", "ar1"), map(np.vstack, (plain, whitened)), strict=True):
        betas = dhyper.GLM(noise_model=name).fit(study).betas_.values[0]
        error = np.abs(betas - expected).max() / np.abs(expected).max()
        rows.append([name, f"{error:.1e}", f"{np.corrcoef(betas.ravel(), expected.ravel())[0, 1]:.5f}"])
    print_table(["Betas", "Largest difference over largest beta", "r"], rows)


def with_features(study, events: list[pd.DataFrame], mask: Path) -> str:
    """The mask is the one region. Each fold's weights come from a GLM of its training runs."""
    rows, right = dhyper.snapshots(study, design=events).compute(), []
    betas = dhyper.GLM().fit(study, events).to_study().compute()
    for run in range(1, 13):
        model = dhyper.RegionFeatures().fit(betas.sel(time=betas.run != run), atlas=mask)
        samples = dhyper.to_samples(model.transform(rows))
        x, y, test = samples.values, samples["label"].values, samples["run"].values == run
        classifier = make_pipeline(StandardScaler(), LogisticRegression()).fit(x[~test], y[~test])
        right.extend(classifier.predict(x[test]) == y[test])
    return f"{np.mean(right):.1%} of {len(right)}"


def decoding(study, events: list[pd.DataFrame], mask: Path) -> None:
    def accuracy(rows) -> str:
        samples, classifier = dhyper.to_samples(rows), make_pipeline(StandardScaler(), LogisticRegression())
        x, y, runs = samples.values, samples["label"].values, samples["run"].values
        return (
            f"{cross_val_score(classifier, x, y, groups=runs, cv=LeaveOneGroupOut()).mean():.1%} of {len(y)}"
        )

    designs = [[table.assign(onset=table["onset"] - shift) for table in events] for shift in (0, 5)]
    rows = [
        [name, *(accuracy(dhyper.snapshots(study, design=each, **options)) for each in designs)]
        for name, options in [
            ("Snapshots", {}),
            ('Snapshots, `hrf_model="spm"`', {"hrf_model": "spm"}),
            ("Snapshots, `window=3`", {"window": 3}),
        ]
    ]
    rows.append(["Snapshots, then `RegionFeatures`", *(with_features(study, each, mask) for each in designs)])
    for name, options in [("GLM betas", {}), ('GLM betas, `noise_model="ar1"`', {"noise_model": "ar1"})]:
        rows.append(
            [name, *(accuracy(dhyper.GLM(**options).fit(study, each).to_study()) for each in designs)]
        )
    print_table(["Rows", "Onsets as given", "Onsets 5 s earlier"], rows)


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--data", type=Path, required=True, help="the folder that holds haxby2001/")
    args = options.parse_args()
    source = args.data / "haxby2001"
    images, files = (sorted(source.glob(f"run-*_{end}")) for end in ("bold.nii.gz", "events.tsv"))
    with scratch(args.scratch, 1e8) as folder:
        study = dhyper.from_images(
            {"1": images}, folder / "study.zarr", mask=source / "mask.nii.gz", events=files
        )
        events = [pd.read_csv(file, sep="\t") for file in files]
        agreement(study, events)
        decoding(study, events, source / "mask.nii.gz")


if __name__ == "__main__":
    main()
