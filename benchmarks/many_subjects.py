"""Piecewise alignment of long series on two workers: how often it reads the study, and its memory, as subjects grow."""

import time
from pathlib import Path
from typing import Any

import numpy as np
from harness import (
    Contender,
    Job,
    local_workers,
    megabytes,
    parser,
    peak_memory,
    print_hardware,
    print_table,
    scratch,
)

REGION_VOXELS = 100


def bytes_read() -> int:
    """All that this process has read from files, or from the page cache."""
    return int(Path("/proc/self/io").read_text().split()[1])


def fit(folder: str, n_subjects: int, memory_limit: str) -> Job:
    import dhyper

    study = dhyper.open_study(Path(folder, "study.zarr")).isel(subject=slice(n_subjects))
    study = study.assign_coords(voxel_region=("voxel", np.arange(study.sizes["voxel"]) // REGION_VOXELS + 1))

    def job() -> dict[str, Any]:
        with local_workers(folder, memory_limit) as client:
            started, before, start = set(client.nthreads()), client.run(bytes_read), time.perf_counter()
            model = dhyper.PiecewiseAlignment().fit(study, store=Path(folder, f"model-{n_subjects}.zarr"))
            seconds, after = time.perf_counter() - start, client.run(bytes_read)
            assert set(client.nthreads()) == started, "a worker was restarted"
            return {
                "seconds": seconds,
                "reads": (sum(after.values()) - sum(before.values())) / study["bold"].nbytes,
                "worker_peak": max(client.run(peak_memory).values()),
                "components": model.n_components_ / len(model.estimators_),
            }

    return job


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shape", nargs=3, type=int, default=[300, 3000, 3000], metavar=("S", "T", "V"))
    options.add_argument("--memory-limit", default="4GB", help="of each worker")
    args = options.parse_args()
    n_subjects, n_times, n_voxels = args.shape
    print_hardware()
    with scratch(args.scratch, 5 * np.prod(args.shape)) as folder:
        from dhyper import simulate

        shape = {"n_subjects": n_subjects, "n_times": n_times, "n_voxels": n_voxels}
        simulate(folder / "study.zarr", **shape, n_components=10, n_runs=1)
        rows = []
        for n in (n_subjects // 10, n_subjects):
            found = Contender(
                fit, {"folder": folder, "n_subjects": n, "memory_limit": args.memory_limit}
            ).run()
            figures = [
                f"{found[name]:.{digits}f}"
                for name, digits in (("seconds", 0), ("reads", 2), ("components", 1))
            ]
            rows.append([n, *figures, megabytes(found["worker_peak"]), megabytes(found["peak"])])
    header = [
        "Subjects",
        "Seconds",
        "Bytes read over the study's",
        "Components a region",
        "Worker peak MB",
        "Client peak MB",
    ]
    print_table(header, rows)


if __name__ == "__main__":
    main()
