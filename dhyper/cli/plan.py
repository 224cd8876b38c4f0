"""The command that sizes a fit."""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import click

import dhyper
from dhyper.cli.cluster import Compute, compute_options
from dhyper.cli.launch import _read
from dhyper.cli.methods import make_estimator, method_options
from dhyper.cli.options import Count, Several, Store
from dhyper.cli.terminal import show

if TYPE_CHECKING:
    from dhyper.store.location import Location


@click.command()
@click.argument("study", type=Store())
@click.argument("out", type=Store(), required=False)
@click.option("--hold-out-runs", type=Several(), help="Runs not to fit, by number or name.")
@method_options
@click.option("--threads", type=Count(), help="Of each of the --workers. [default: 1]")
@compute_options
def plan(
    study: "Location",
    out: "Location | None",
    hold_out_runs: list[str] | None,
    method: str,
    threads: int | None,
    compute: Compute,
    **parameters: Any,
) -> None:
    """Say what fitting a model will take, without reading the fMRI.

    The options mean what they do for `align`, and no worker is started. With OUT, its disk must have room for
    the model. A fit that would be refused as too large is refused here.
    """
    from dhyper.cli.results import MODEL, check_folder
    from dhyper.store.select import run_numbers

    if out:
        check_folder(out)
    estimator, workers = make_estimator(method, parameters), _workers(compute, threads)
    data = dhyper.open_study(study)
    if hold_out_runs:
        fitted = ~data["run"].isin(run_numbers(data, hold_out_runs))
        if not fitted.any():
            raise click.UsageError("--hold-out-runs names every run, so none is left to fit.")
        data = data.sel(time=fitted)
    with compute.running() if compute.scheduler else nullcontext():
        found = dhyper.plan(estimator, data, store=True if out is None else (out / MODEL).url, **workers)
    show(found._facts())


def _workers(compute: Compute, threads: int | None) -> dict[str, Any]:
    """`plan`'s arguments for the workers that `align` would start."""
    from distributed.system import MEMORY_LIMIT

    if threads and (compute.cluster or not compute.workers):
        raise click.UsageError("--threads describes --workers that have no --cluster.")
    if not compute.workers:
        return {}
    limit, threads = compute.memory_limit or MEMORY_LIMIT // compute.workers, threads or 1
    if compute.cluster == "kubernetes":
        limit, threads = _of_pod(compute.cluster_config)
    elif compute.cluster:
        limit, threads = _of_job(compute.cluster, compute.cluster_config)
    return {"memory_limit": limit, "threads_per_worker": threads, "n_workers": compute.workers}


def _of_job(kind: str, file: str | None) -> tuple[Any, int]:
    import dask.config
    from dask.utils import parse_bytes

    known = dask.config.merge(dask.config.config, _read(file) if file else {})
    try:
        settings = known["jobqueue"][kind]
        processes = int(settings.get("processes") or settings["cores"])
        return parse_bytes(settings["memory"]) // processes, max(int(settings["cores"]) // processes, 1)
    except (LookupError, ValueError, TypeError, AttributeError, ZeroDivisionError):
        raise click.UsageError(
            f"Dask's configuration needs the cores and memory of jobqueue.{kind}. Fit deploy/hpc/jobqueue.yaml "
            "to your site, and pass it as --cluster-config."
        ) from None


def _of_pod(file: str | None) -> tuple[Any, int]:
    try:
        container = _read(file or "")["spec"]["worker"]["spec"]["containers"][0]
        words = [word for each in container["args"] for word in str(each).split("=")]
        limit, threads = (words[words.index(flag) + 1] for flag in ("--memory-limit", "--nthreads"))
        return limit, int(threads)
    except (LookupError, TypeError, ValueError, OSError):
        raise click.UsageError(
            "--cluster-config must be a DaskCluster manifest whose workers have --memory-limit and --nthreads. "
            "Or leave out --cluster, and give --memory-limit and --threads."
        ) from None
