"""The work of `dhyper ensemble`, and its results."""

import gzip
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import xarray as xr

import dhyper
from dhyper.cli.job import on_device
from dhyper.cli.reporting import name_of
from dhyper.cli.results import ENSEMBLE, REGIONS, REPORT, SAMPLES, Folder
from dhyper.cli.tables import write_table
from dhyper.cli.terminal import counted, shown_warnings
from dhyper.ensemble.agreement import accuracy, adjusted_rand, scores_by_subject
from dhyper.ensemble.regions import FeatureRegions
from dhyper.ensemble.samples import Samples
from dhyper.errors import InputError, LeakError
from dhyper.store.location import Location
from dhyper.store.select import run_numbers

_NIFTI, _CIFTI, _LEFT, _RIGHT = _MAPS = [
    f"region_weights.{end}" for end in ("nii.gz", "dscalar.nii", "L.func.gii", "R.func.gii")
]


class Outcome(NamedTuple):
    model: Any
    samples: pd.DataFrame  # with `fitted` by an earlier step, and `scored`
    facts: dict[str, str]

    def regions(self) -> pd.DataFrame:
        table = self.model.region_weights_.to_dataframe().reset_index()
        return table.sort_values("weight", ascending=False, kind="stable")

    def describe(self) -> dict[str, str]:
        table = self.regions()
        top = table[table["weight"] > 0].head(5).to_dict("records")
        heaviest = ", ".join(f"{row.get('region_name') or row['region']} {row['weight']:.0%}" for row in top)
        return self.facts | {"Regions": f"{len(table):,}", "Most weight": heaviest}

    def report(self, source: Location, data: Any, brain: Any, meshes: Any, no_map: str | None) -> bytes:
        from dhyper.report.ensemble import Brain, ensemble_page

        return ensemble_page(
            f"{'Clusters' if 'cluster' in self.samples else 'Classes'} of {name_of(source)}, region by region",
            self.describe(),
            self.model,
            self.samples,
            Brain(brain, meshes, no_map),
            made_by=data.attrs.get("made_by", "{}"),
            warnings=shown_warnings,
        ).html()


def open_source(source: Location, study: Location | None, labels: list[str] | None) -> tuple[Any, Any]:
    """The data, and the study whose brain they belong to, if that is known."""
    is_shared = source.kind() == "shared"
    whole = dhyper.open_shared(source) if is_shared else dhyper.open_study(source)
    brain = dhyper.open_study(study) if study else None if is_shared else whole
    return dhyper.select(whole, labels=labels), brain  # type: ignore[type-var]


def samples_of(data: Any, brain: xr.Dataset | None, device: str) -> xr.DataArray:
    samples = dhyper.to_samples(on_device(data, device))
    if "region_name" not in samples.coords and brain is not None and "region_name" in brain.coords:
        names = brain["region_name"].to_series().reindex(samples["region"].values, fill_value="")
        samples = samples.assign_coords(region_name=("feature", names.to_numpy(object)))
    if not samples["region"].any():
        raise InputError("There are no regions. Give a study with an --atlas, or its piecewise alignment.")
    return samples


def why_no_map(samples: xr.DataArray, brain: xr.Dataset | None, *, required: bool) -> str | None:
    """Try the export before the long work."""
    if brain is None:
        return "Give --study for one."
    try:
        dhyper.to_image(FeatureRegions.of(Samples.of(samples), None).table["n_features"], brain)
    except InputError as error:
        if required:
            raise
        return str(error)
    return None


def check_meshes(brain: xr.Dataset | None, meshes: list[str]) -> Any:
    from dhyper.report.brains import checked_meshes

    if brain is None:
        raise InputError("--draw-on needs the study that the samples came from. Give --study.")
    return checked_meshes(str(brain["geometry"].values.ravel()[0]), meshes)


def cluster(samples: xr.DataArray, n_clusters: int | None, **parameters: Any) -> Outcome:
    model = dhyper.MultiRegionEnsemble(n_clusters or 0, **parameters).fit(samples)
    table = _table(samples).assign(cluster=model.labels_, scored=False)
    sizes = ", ".join(f"{size:,}" for size in np.bincount(model.labels_))
    facts = {"Samples": f"{len(table):,}", "Cluster sizes": sizes}
    labelled = (table["label"].to_numpy() != "") & ~table["near_fitted"].to_numpy()
    if table["fitted"][labelled].any():
        facts["Labels"] = "not compared, since an earlier step was fitted on some of these samples"
    elif 1 < table["label"][labelled].nunique() < labelled.sum():
        table["scored"] = labelled
        (index, null), _ = scores_by_subject(table[labelled], "cluster", adjusted_rand)
        facts["Labels"] = f"adjusted Rand index {index:.3f}; null {null:.3f}, chance 0"
    return Outcome(model, table, facts)


def classify(
    samples: xr.DataArray,
    data: Any,
    seed: int,
    *,
    hold_out_runs: list[str] | None,
    hold_out_subjects: list[str] | None,
    allow_fitted: bool,
) -> Outcome:
    """Fit on all but the held-out samples. Given both, those are the named runs of the named subjects."""
    runs = np.isin(samples["run"], run_numbers(data, hold_out_runs) if hold_out_runs else [])
    named = dhyper.select(data, subjects=hold_out_subjects)["subject"].values if hold_out_subjects else []
    people = np.isin(samples["subject"], named)
    labelled, fitted = samples["label"].values != "", samples["fitted"].values
    train, test = (
        labelled & ~runs & ~people,
        runs & people if hold_out_runs and hold_out_subjects else runs | people,
    )
    scored = test & labelled & ~_table(samples)["near_fitted"].to_numpy()
    if not train.any() or ((hold_out_runs or hold_out_subjects) and not scored.any()):
        raise InputError(f"There is no labelled sample to {'score' if train.any() else 'train on'}.")
    if (fitted & test & labelled).any():
        raise LeakError("An earlier step was fitted on held-out samples. Hold out rows that it has not seen.")
    if (fitted & train).any() and not allow_fitted:
        raise LeakError(
            "An earlier step was fitted on training samples, so the regions' accuracies would be too high. "
            "Give --allow-fitted, and trust only the held-out score."
        )
    # Unlabelled samples are left out as blocks are read, where indexing would have Dask cut and join them.
    to_learn, to_score = (np.where(rows, samples["label"].values, "") for rows in (train, test))
    model = dhyper.MultiRegionClassifier(random_state=seed).fit(samples, to_learn, allow_fitted=allow_fitted)
    table = _table(samples).assign(used="", predicted="", scored=scored)
    table.loc[train, "used"], table.loc[test, "used"] = "fitted", "held out"
    facts = {"Fitted on": f"{counted(train.sum(), 'sample')} of {len(model.classes_)} classes"}
    facts["Accuracy"] = "unknown. Give --hold-out-runs or --hold-out-subjects"
    if test.any():
        table.loc[test, "predicted"] = model.predict(samples)[test]
        truth = table["label"][scored]
        null = scores_by_subject(table[scored], "predicted", accuracy)[0].null
        facts["Accuracy"] = (
            f"{model.score(samples, to_score):.1%} of {counted(len(truth), 'held-out sample')}; null {null:.1%}; "
            f"the commonest label alone gives {truth.value_counts(normalize=True).max():.1%}"
        )
    return Outcome(model, table, facts)


def _table(samples: xr.DataArray) -> pd.DataFrame:
    table = pd.DataFrame({n: samples[n].values for n in ("subject", "run", "time", "label", "fitted")})
    return table.assign(
        near_fitted=samples.coords.get("near_fitted", False), timed=np.isfinite(samples["t_r"].values)
    )


class Results(Folder):
    """The folder of an ensemble's model, tables and maps."""

    def __init__(self, path: Location, *, overwrite: bool, no_report: bool) -> None:
        names = [ENSEMBLE, REGIONS, SAMPLES, *_MAPS, REPORT]
        super().__init__(path, names, overwrite=overwrite, command="ensemble", no_report=no_report)

    def write(self, outcome: Outcome, brain: xr.Dataset | None) -> list[str]:
        outcome.model.save((self.staging / ENSEMBLE).url)
        samples = outcome.samples.assign(fitted=outcome.samples["fitted"] | outcome.samples["near_fitted"])
        write_table(outcome.regions(), self.staging / REGIONS, index=False)
        write_table(
            samples.drop(columns=["near_fitted", "timed", "scored"]), self.staging / SAMPLES, index=False
        )
        files: dict[str, bytes] = {}
        image = None if brain is None else dhyper.to_image(outcome.model.region_weights_, brain)
        if isinstance(image, tuple):
            halves = zip((_LEFT, _RIGHT), image, strict=True)
            files |= {name: half.to_bytes() for name, half in halves if half is not None}
        elif hasattr(image, "affine"):
            files[_NIFTI] = gzip.compress(image.to_bytes(), mtime=0)  # type: ignore[union-attr]
        elif image is not None:
            files[_CIFTI] = image.to_bytes()
        for name, content in files.items():
            (self.staging / name).write(content)
        return [ENSEMBLE, REGIONS, SAMPLES, *files]
