"""The command that clusters or classifies region by region."""

from typing import TYPE_CHECKING, Any

import click

from dhyper.cli.cluster import Compute, compute_options, device_option
from dhyper.cli.options import Count, Several, Store, given, overwrite
from dhyper.cli.reporting import report_options
from dhyper.cli.terminal import show

if TYPE_CHECKING:
    from dhyper.store.location import Location


@click.command()
@click.argument("source", type=Store())
@click.argument("out", type=Store())
@click.option("--n-clusters", type=Count(2), help="Cluster the samples into this many.")
@click.option(
    "--weighting",
    type=click.Choice(["excess", "shuffled", "modularity", "uniform"]),
    help="Of the regions, in clustering. [default: excess]",
)
@click.option("--classify", is_flag=True, help="Learn the samples' labels instead.")
@click.option("--hold-out-runs", type=Several(), help="Runs to classify and not fit, by number or name.")
@click.option("--hold-out-subjects", type=Several(), help="Subjects to classify and not fit.")
@click.option("--allow-fitted", is_flag=True, help="Train on rows that the aligner was fitted on.")
@click.option("--labels", type=Several(), help="Use only the samples with these labels.")
@click.option("--study", type=Store(), help="The study that a shared.zarr came from, for the brain map.")
@click.option(
    "--random-state", "seed", type=Count(0), default=0, show_default=True, help="Of all that is random."
)
@report_options
@overwrite
@device_option
@compute_options
def ensemble(
    source: "Location",
    out: "Location",
    n_clusters: int | None,
    weighting: str | None,
    classify: bool,
    labels: list[str] | None,
    study: "Location | None",
    seed: int,
    no_report: bool,
    draw_on: list[str] | None,
    overwrite: bool,
    device: str,
    compute: Compute,
    **split: Any,
) -> None:
    """Cluster or classify samples region by region.

    SOURCE is a study with an atlas, or the shared.zarr of a piecewise alignment. Writes ensemble.zarr,
    regions.tsv, samples.tsv, report.html and, where the study has a brain, a map of the regions' weights into
    the folder OUT.
    """
    if classify == (n_clusters is not None):
        raise click.UsageError("Give either --n-clusters or --classify.")
    if classify and weighting:
        raise click.UsageError(
            "--weighting is for clustering. A classifier's regions are weighed by accuracy."
        )
    if not classify and any(split.values()):
        raise click.UsageError("--hold-out-runs, --hold-out-subjects and --allow-fitted go with --classify.")

    from dhyper.cli import regional
    from dhyper.cli.results import REPORT

    folder = regional.Results(out, overwrite=overwrite, no_report=no_report)
    data, brain = regional.open_source(source, study, labels)
    meshes = regional.check_meshes(brain, draw_on) if draw_on else None
    with folder:
        with compute.running():
            samples = regional.samples_of(data, brain, device)
            no_map = regional.why_no_map(samples, brain, required=study is not None)
            if classify:
                outcome = regional.classify(samples, data, seed, **split)
            else:
                outcome = regional.cluster(
                    samples, n_clusters, random_state=seed, **given({"weighting": weighting})
                )
            names = folder.write(outcome, None if no_map else brain)
        if not no_report:
            folder.add_report(lambda: outcome.report(source, data, brain, meshes, no_map))
            names.append(REPORT)
    show(outcome.describe() | given({"No brain map": no_map}) | {"Results": f"{out}: {', '.join(names)}"})
