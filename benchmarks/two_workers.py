"""Fits on two Dask workers, beside two independent processes that each do all of one."""

import multiprocessing
import time
from typing import Any

import dask
import numpy as np
from harness import Contender, Job, local_workers, parser, print_hardware, print_table, race, scratch
from threadpoolctl import threadpool_limits

from dhyper import PiecewiseAlignment, RegularizedHyperalignment, open_study, simulate

REGION_VOXELS, PIECEWISE_VOXELS = 100, 8000


def fit(store: str, parameters: dict[str, Any]) -> float:
    """One region under these parameters; or, with none, the first voxels piecewise at the defaults."""
    start = time.perf_counter()
    study = open_study(store)
    if parameters:
        RegularizedHyperalignment(**parameters).fit(study).maps_.load()
    else:
        study = study.isel(voxel=slice(PIECEWISE_VOXELS))
        region = np.arange(study.sizes["voxel"]) // REGION_VOXELS + 1
        PiecewiseAlignment().fit(study.assign_coords(voxel_region=("voxel", region)))
    return time.perf_counter() - start


def fit_alone(store: str, parameters: dict[str, Any]) -> float:
    with dask.config.set(scheduler="sync"), threadpool_limits(1):
        return fit(store, parameters)


def independent(store: str, parameters: dict[str, Any]) -> Job:
    def job() -> dict[str, Any]:
        with multiprocessing.get_context("spawn").Pool(2) as pool:
            for _ in range(2):  # the first round loads the code
                seconds = pool.starmap(fit_alone, [(store, parameters)] * 2, chunksize=1)
        return {"seconds": 1 / sum(1 / each for each in seconds)}

    return job


def workers(store: str, parameters: dict[str, Any], folder: str) -> Job:
    def job() -> dict[str, Any]:
        with local_workers(folder, "2GB"):
            return {"seconds": [fit(store, parameters) for _ in range(2)][-1]}

    return job


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shape", nargs=3, type=int, default=[8, 1000, 40000], metavar=("S", "T", "V"))
    options.add_argument("--repeats", type=int, default=3)
    args = options.parse_args()
    (n_subjects, n_times, n_voxels), rows = args.shape, []
    print_hardware()
    with scratch(args.scratch, 5 * n_subjects * n_times * n_voxels) as folder:
        store = folder / "study.zarr"
        simulate(store, n_subjects=n_subjects, n_times=n_times, n_voxels=n_voxels, n_components=50, n_runs=1)
        for name, parameters in (
            ("One region, ridge given", {"n_components": 50, "ridge": 1.0}),
            ("One region, ridge chosen", {"n_components": 50}),
            ("Piecewise, tuned", {}),
        ):
            fit = {"store": store, "parameters": parameters}
            contenders = {
                "apart": Contender(independent, fit),
                "Dask": Contender(workers, fit | {"folder": folder}),
            }
            apart, together = (result["seconds"] for result in race(contenders, args.repeats).values())
            rows.append([name, f"{apart:.2f}", f"{together:.2f}", f"{apart / together:.0%}"])
    print_table(["Fit", "Independent: seconds per fit", "Two workers: seconds per fit", "Throughput"], rows)


if __name__ == "__main__":
    main()
