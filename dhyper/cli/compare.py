"""The command that compares methods."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

import dhyper
from dhyper.cli.align import null_option, window_option
from dhyper.cli.cluster import Compute, compute_options, device_option
from dhyper.cli.methods import METHODS, make_estimators, parameter_options
from dhyper.cli.options import Count, Several, Store, overwrite
from dhyper.cli.reporting import alignment_report, name_of, report_options, start_report
from dhyper.cli.terminal import counted, show

if TYPE_CHECKING:
    import pandas as pd

    from dhyper.store.location import Location


@click.command()
@click.argument("study", type=Store())
@click.argument("out", type=Store())
@click.option("--methods", type=Several(), required=True, help=f"Some of {', '.join(METHODS)}.")
@click.option("--hold-out-runs", type=Several(), help="Runs to score on and not fit, by number or name.")
@click.option("--folds", type=Count(2), help="Use this many contiguous folds. [default: one for each run]")
@click.option(
    "--metric",
    type=click.Choice(["segment_matching", "isc", "decoding"]),
    help="[default: decoding if the rows have classes, else segment_matching]",
)
@window_option
@null_option
@parameter_options
@report_options
@overwrite
@device_option
@compute_options
def compare(
    study: "Location",
    out: "Location",
    methods: list[str],
    hold_out_runs: list[str] | None,
    folds: int | None,
    metric: str | None,
    window: int,
    no_null: bool,
    no_report: bool,
    draw_on: list[str] | None,
    overwrite: bool,
    device: str,
    compute: Compute,
    **parameters: Any,
) -> None:
    """Score methods on the same held-out rows, beside no alignment and a null.

    Writes comparison.tsv, comparison_scores.tsv and report.html into the folder OUT. A parameter goes to every
    method that has it.
    """
    from dhyper.cli.job import on_device, show_results, title, training_on
    from dhyper.cli.results import COMPARISON, COMPARISON_SCORES, FOLD, REPORT, Folder
    from dhyper.cli.tables import write_table
    from dhyper.metrics.comparison import Comparison
    from dhyper.metrics.folds import hold_out
    from dhyper.metrics.tables import summarise
    from dhyper.store.select import run_numbers

    if hold_out_runs and folds:
        raise click.UsageError("--hold-out-runs stands in for --folds. Give one of them.")
    estimators, data = make_estimators(methods, parameters), dhyper.open_study(study)
    estimators = {name: training_on(estimator, device) for name, estimator in estimators.items()}
    results = [COMPARISON, COMPARISON_SCORES, REPORT]
    folder = Folder(out, results, overwrite=overwrite, command="compare", no_report=no_report)
    evidence = start_report(data, no_report, draw_on or parameters["meshes"])
    cv: Any = folds or "runs"
    if hold_out_runs:
        cv = [[data["run_name"].values[side] for side in hold_out(data, run_numbers(data, hold_out_runs))[0]]]
    with folder:
        with compute.running():
            comparison = Comparison.plan(estimators, on_device(data, device), cv, metric, window, not no_null)
            scores = comparison.run(folder.staging / FOLD, evidence.watch if evidence else None)
            if evidence:
                evidence.finish()
        table, metric = summarise(scores), comparison.scorer.name
        write_table(table.assign(metric=metric)[["metric", *table]], folder.staging / COMPARISON)
        write_table(scores.set_index("method"), folder.staging / COMPARISON_SCORES)
        subjects, n_folds = (
            counted(table["n_subjects"].max(), "subject"),
            counted(len(comparison.folds), "fold"),
        )
        facts = {"Metric": title(metric, window), "Scored on": f"held-out rows of {subjects}, in {n_folds}"}
        if evidence:
            heading = f"Comparison of methods on {name_of(study)}"
            folder.add_report(lambda: alignment_report(heading, facts, comparison, [scores], evidence))
    show(facts)
    _show_table(table, metric)
    _show_leaks(scores)
    show_results(out, results if evidence else results[:-1])


def show_null(tables: "Sequence[pd.DataFrame]") -> None:
    """The spread of one method's null in each metric's scores, and any leak that they show."""
    from dhyper.cli.job import cell
    from dhyper.metrics.tables import summarise

    spreads = {str(scores.columns.name): summarise(scores)["null_sd"].dropna() for scores in tables}
    cells = [
        f"{name.replace('_', ' ')} {cell(each.iloc[0], name)}" for name, each in spreads.items() if len(each)
    ]
    if cells:
        click.echo(f"Standard deviation of the null: {', '.join(cells)}.")
    for scores in tables:
        _show_leaks(scores)


def _show_leaks(scores: "pd.DataFrame") -> None:
    from dhyper.metrics.tables import leaking

    for name in leaking(scores):
        click.echo(
            f"Noise leaks into the {str(scores.columns.name).replace('_', ' ')} of {name}: it scores above chance on "
            "rows that do not correspond. Judge it against its null, or hold out whole runs."
        )


def _show_table(table: "pd.DataFrame", metric: str) -> None:
    from dhyper.cli.job import cell

    table = table[["mean", "sd", "min", "max", "null", "null_sd", "chance"]]
    rows = {name: [cell(value, metric) for value in row] for name, row in table.iterrows()}
    click.echo()
    for name, cells in {"Over subjects": list(table), **rows}.items():
        click.echo(f"{name:16}" + "".join(f"{each:>9}" for each in cells))
    click.echo()
