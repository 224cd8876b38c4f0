"""The commands that fit a model or apply one."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

import dhyper
from dhyper.cli.cluster import Compute, compute_options, device_option
from dhyper.cli.info import describe_shared
from dhyper.cli.methods import Code, make_estimator, method_options
from dhyper.cli.options import Count, Several, Store, overwrite
from dhyper.cli.reporting import alignment_report, name_of, report_options, start_report
from dhyper.cli.terminal import show

if TYPE_CHECKING:
    from dhyper.store.location import Location

_WINDOW = 9
window_option = click.option(
    "--window", type=Count(), default=_WINDOW, show_default=True, help="Rows in a matched segment."
)
null_option = click.option("--no-null", is_flag=True, help="Skip the null and its fits.")
_DEMO: dict[str, Any] = {"n_subjects": 8, "n_times": 600, "n_voxels": 2000, "n_components": 8, "noise": 10.0}


def check_options(command: Callable[..., None]) -> Callable[..., None]:
    """The flags that turn off `transform`'s checks. One that is not given arrives as None."""
    scale = "Accept data on another scale than the fit's."
    people = "Accept subjects who seem to be other people than the fitted ones."
    command = click.option("--no-check-people", is_flag=True, default=None, help=people)(command)
    return click.option("--no-check-scale", is_flag=True, default=None, help=scale)(command)


def wanted_checks(flags: dict[str, Any]) -> dict[str, bool]:
    return {name: not flags[f"no_{name}"] for name in ("check_scale", "check_people")}


@click.command()
@click.argument("study", type=Store())
@click.argument("out", type=Store())
@click.option("--hold-out-runs", type=Several(), help="Runs to score on and not fit, by number or name.")
@window_option
@null_option
@method_options
@report_options
@overwrite
@device_option
@compute_options
def align(
    study: "Location",
    out: "Location",
    hold_out_runs: list[str] | None,
    window: int,
    no_null: bool,
    method: str,
    no_report: bool,
    draw_on: list[str] | None,
    overwrite: bool,
    device: str,
    compute: Compute,
    **parameters: Any,
) -> None:
    """Fit a model, and score it on rows that it has not seen.

    Writes model.zarr, shared.zarr, scores.tsv and report.html into the folder OUT. Without --hold-out-runs, the
    model is fitted on all of STUDY and the scores are cross-validated.
    """
    from dhyper.cli.job import Job
    from dhyper.cli.results import MODEL, REPORT, SHARED, TABLE, Folder

    estimator = make_estimator(method, parameters)
    data = dhyper.open_study(study)
    folder = Folder(
        out, [MODEL, SHARED, TABLE, REPORT], overwrite=overwrite, command="align", no_report=no_report
    )
    job = Job.plan(method, estimator, data, hold_out_runs, window, null=not no_null)
    evidence = start_report(data, no_report, draw_on or parameters["meshes"])
    with folder:
        with compute.running():
            outcome = job.on(device).run(folder.staging, study, evidence)
        if evidence:
            heading = f"Alignment of {name_of(study)}"
            folder.add_report(lambda: alignment_report(heading, outcome.facts, job, outcome.tables, evidence))
    outcome.show(out, report=not no_report)


@click.command()
@click.argument("out", type=Store(), default="dhyper-demo")
@overwrite
@device_option
@compute_options
def demo(out: "Location", overwrite: bool, device: str, compute: Compute) -> None:
    """Simulate a study, align it and score it.

    Writes study.zarr and the results of `align` into the folder OUT (by default dhyper-demo).
    """
    from dhyper.cli.info import function_of
    from dhyper.cli.job import Job
    from dhyper.cli.results import MODEL, REPORT, SHARED, STUDY, TABLE, Folder
    from dhyper.report.evidence import Evidence

    if (out / STUDY).kind() == "study" and function_of((out / STUDY).attributes() or {}) != "simulate":
        raise FileExistsError(f"{out / STUDY} is not a simulation, so it is left alone. Use another folder.")
    folder = Folder(out, [STUDY, MODEL, SHARED, TABLE, REPORT], overwrite=overwrite, command="align")
    with folder:
        with compute.running():
            study = dhyper.simulate((folder.staging / STUDY).url, **_DEMO)
            job = Job.plan("regularized", make_estimator("regularized", {}), study, ["2"], _WINDOW, null=True)
            evidence = Evidence(study)
            outcome = job.on(device).run(folder.staging, out / STUDY, evidence)
        planted = "{n_components} shared components under noise, in {n_voxels:,} voxels".format(**_DEMO)
        facts, heading = {"Simulated": planted} | outcome.facts, "Alignment of a simulated study"
        folder.add_report(lambda: alignment_report(heading, facts, job, outcome.tables, evidence))
    outcome._replace(facts=facts).show(out)


@click.command()
@click.argument("model", type=Store())
@click.argument("study", type=Store())
@click.argument("out", type=Store())
@click.option(
    "--min-coverage",
    type=click.FloatRange(0, 1),
    default=0.9,
    show_default=True,
    help="The least share of a subject's fitted voxels that STUDY must have.",
)
@click.option("--feature-map", type=Code(), help="The one that a generalized model was fitted with.")
@check_options
@overwrite
@device_option
@compute_options
def transform(
    model: "Location",
    study: "Location",
    out: "Location",
    min_coverage: float,
    feature_map: Any,
    overwrite: bool,
    device: str,
    compute: Compute,
    **flags: Any,
) -> None:
    """Map a study into a model's shared space.

    STUDY holds subjects that MODEL knows. OUT is the store to write, such as shared.zarr.
    """
    from dhyper.cli.job import made_by, on_device
    from dhyper.cli.results import check_outside_stores, write_shared
    from dhyper.store.new_store import check_target
    from dhyper.store.study import SHARED_KIND

    fitted, data = dhyper.load_model(model.url, feature_map=feature_map), dhyper.open_study(study)
    if not type(fitted).__module__.startswith(("dhyper.align.", "dhyper.deep.hyperalignment")):
        raise click.UsageError(f"{model} holds a {type(fitted).__name__}, and an aligner is needed.")
    check_outside_stores(out)
    check_target(out, SHARED_KIND, overwrite=overwrite)
    with compute.running():
        shared = fitted.transform(on_device(data, device), min_coverage=min_coverage, **wanted_checks(flags))
        write_shared(shared, out, made_by(fitted, study), overwrite=overwrite)
    show(describe_shared(out))
