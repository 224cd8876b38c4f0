"""The commands that turn task runs into labelled rows."""

from typing import TYPE_CHECKING, Any

import click

import dhyper
from dhyper.cli.cluster import Compute, compute_options, device_option
from dhyper.cli.info import describe_study
from dhyper.cli.options import Count, Positive, Several, Store, given, overwrite
from dhyper.cli.terminal import show
from dhyper.errors import InputError

if TYPE_CHECKING:
    import xarray as xr

    from dhyper.store.location import Location

_conditions = click.option("--conditions", type=Several(), help="The trial types to keep. [default: all]")
_hrf_model = click.option(
    "--hrf-model", metavar="NAME", help="glover or spm, optionally with ' + derivative'. [default: glover]"
)


@click.command()
@click.argument("study", type=Store())
@click.argument("out", type=Store())
@click.option(
    "--per",
    type=click.Choice(["run", "trial", "study"]),
    help="A beta for each condition and run, each event, or each condition. [default: run]",
)
@click.option(
    "--noise-model",
    type=click.Choice(["spectrum", "ar1", "ar1-corrected", "ols"]),
    help="spectrum measures each voxel's noise; ar1 whitens it; ols takes it to be white. [default: spectrum]",
)
@_conditions
@_hrf_model
@click.option("--high-pass", type=Positive(), help="In Hz; anything slower is drift. [default: 0.01]")
@overwrite
@device_option
@compute_options
def glm(
    study: "Location", out: "Location", overwrite: bool, device: str, compute: Compute, **parameters: Any
) -> None:
    """Estimate the response to each condition or trial.

    STUDY was ingested with events. Writes the model glm.zarr, and betas.zarr, a study that any aligner takes,
    into the folder OUT.
    """
    from dhyper.cli.job import on_device
    from dhyper.cli.results import BETAS, GLM, Folder

    data = _with_events(study)
    with Folder(out, [GLM, BETAS], overwrite=overwrite) as folder, compute.running():
        model = dhyper.GLM(**given(parameters)).fit(on_device(data, device), store=(folder.staging / GLM).url)
        model.to_study((folder.staging / BETAS).url)
    show(describe_study(out / BETAS) | {"Results": f"{out}: {GLM}, {BETAS}"})


@click.command()
@click.argument("study", type=Store())
@click.argument("out", type=Store())
@_conditions
@_hrf_model
@click.option(
    "--sigma", type=Positive(), help="Of the smoothing before peaks are found, in frames. [default: 1]"
)
@click.option("--lag", type=float, help="Take the frame this many seconds after each onset, not the peak.")
@click.option("--window", type=Count(), help="An odd number of frames to average. [default: 1]")
@overwrite
@compute_options
def snapshots(study: "Location", out: "Location", overwrite: bool, compute: Compute, **options: Any) -> None:
    """Take the frame at which each response peaks.

    STUDY was ingested with events. OUT is the study to write, such as snapshots.zarr.
    """
    from dhyper.cli.results import check_outside_stores

    data = _with_events(study)
    check_outside_stores(out)
    if out == study:
        raise InputError("OUT is STUDY, whose other frames would be lost. Use another path.")
    with compute.running():
        dhyper.snapshots(data, store=out.url, overwrite=overwrite, **given(options))
    show(describe_study(out))


def _with_events(store: "Location") -> "xr.Dataset":
    study = dhyper.open_study(store)
    if "events" not in study.coords or not any(study["events"].values.ravel()):
        raise InputError(f"{store} holds no events. Give a study that was ingested with them (see --events).")
    return study
