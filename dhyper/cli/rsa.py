"""The command that compares conditions."""

from typing import TYPE_CHECKING, Any

import click

import dhyper
from dhyper.cli.cluster import Compute, compute_options, device_option
from dhyper.cli.methods import Widths
from dhyper.cli.options import Count, Positive, Several, Store, given, overwrite
from dhyper.cli.terminal import counted, show

if TYPE_CHECKING:
    from dhyper.store.location import Location


@click.command()
@click.argument("study", type=Store())
@click.argument("out", type=Store())
@click.option("--method", type=click.Choice(["linear", "deep"]), default="linear", show_default=True)
@click.option("--regions", type=Several(), help="Use only these regions' voxels, by id or name.")
@click.option("--conditions", type=Several(), help="Compare only these, in this order.")
@click.option("--folds", "n_folds", type=Count(2), help="Of runs. [default: one for each run; deep: 4]")
@click.option("--hrf-model", help="glover or spm, as for dhyper glm. [default: glover]")
@click.option("--high-pass", type=Positive(), help="Drifts are removed up to this many Hz. [default: 0.01]")
@click.option("--rank", type=Count(), help="Directions kept of a subject that is too long to fit a task.")
@click.option("--n-components", type=Count(), help="The deep method's features. [default: 100]")
@click.option("--alpha", type=Positive(), help="Its penalty on the betas. [default: 0.001]")
@click.option("--mu", type=Positive(), help="How firmly it holds to the principal components. [default: 1]")
@click.option("--n-rounds", type=Count(0), help="Rounds of training its networks. [default: 10]")
@click.option("--hidden-layers", type=Widths(), help="Their layers. [default: 64]")
@click.option("--learning-rate", type=Positive(), help="Of the networks. [default: 0.05]")
@click.option("--random-state", type=Count(0), help="The networks' seed. [default: 0]")
@overwrite
@device_option
@compute_options
def rsa(
    study: "Location",
    out: "Location",
    method: str,
    regions: list[str] | None,
    overwrite: bool,
    device: str,
    compute: Compute,
    **parameters: Any,
) -> None:
    """Measure how alike the conditions' patterns are, on held-out runs.

    Conditions come from the study's events, or else its labels. Writes rsa.zarr, rsa.tsv and rsa_group.tsv
    into the folder OUT.
    """
    from dhyper.cli.job import on_device, training_on
    from dhyper.cli.results import RSA, RSA_GROUP, RSA_TABLE, Folder
    from dhyper.cli.tables import write_table

    estimator = dhyper.DeepRSA() if method == "deep" else dhyper.LinearRSA()
    if foreign := [name for name in given(parameters) if name not in estimator.get_params()]:
        raise click.UsageError(f"--{foreign[0].replace('_', '-')} goes with --method deep.")
    estimator = training_on(estimator.set_params(**given(parameters)), device)
    folder = Folder(out, [RSA, RSA_TABLE, RSA_GROUP], overwrite=overwrite)
    wanted = [int(word) if word.isdecimal() else word for word in regions] if regions else None
    data = dhyper.select(dhyper.open_study(study), regions=wanted)
    with folder, compute.running():
        model = estimator.fit(on_device(data, device))
        model.save((folder.staging / RSA).url)
        for name, similarity, distances in [
            (RSA_TABLE, model.similarity_, model.distances_),
            (RSA_GROUP, model.group_similarity_, model.group_distances_),
        ]:
            table = similarity.to_dataset().assign(distance=distances).to_dataframe(similarity.dims)
            write_table(table, folder.staging / name)
    show(
        {
            "Compared": f"{counted(len(model.conditions_), 'condition')} in {counted(len(model.subjects_), 'subject')}",
            "Results": f"{out}: {RSA}, {RSA_TABLE}, {RSA_GROUP}",
        }
    )
