"""The GLM beside nilearn's run_glm, and its memory as the voxels grow."""

from pathlib import Path

import numpy as np
from harness import Contender, Job, megabytes, parser, print_hardware, print_table, race, scratch

T_R = 2.0


def events(n_frames: int):
    """Eight conditions in a random order, with an event every 10 s."""
    import pandas as pd

    onsets = np.arange(4, T_R * n_frames - 20, 10)
    kinds = np.random.default_rng(0).permutation(np.arange(len(onsets)) % 8)
    return pd.DataFrame({"onset": onsets, "duration": 2.0, "trial_type": [f"c{kind}" for kind in kinds]})


def _noise(block: np.ndarray, block_id: tuple[int, int]) -> np.ndarray:
    rng = np.random.default_rng(block_id)
    values, rho = rng.standard_normal(block.shape, np.float32), rng.uniform(0, 0.6, block.shape[1])
    for row in range(1, len(values)):
        values[row] += rho * values[row - 1]
    return values


def write_study(store: Path, n_frames: int, n_voxels: int) -> Path:
    """One run of AR(1) noise, whose coefficient differs from voxel to voxel."""
    import dask.array as da

    from dhyper import from_arrays

    blank = da.empty((n_frames, n_voxels), chunks=(-1, 10_000), dtype=np.float32)
    from_arrays({"1": blank.map_blocks(_noise, dtype=np.float32)}, store, t_r=T_R)
    return store


def ours(store: str, noise_model: str, stored: bool = False) -> Job:
    """From the disk and the events to the betas."""
    from dhyper import GLM, open_study

    def job() -> None:
        study, target = open_study(store), f"{store}.glm" if stored else None
        GLM(noise_model=noise_model).fit(study, events(study.sizes["time"]), store=target, overwrite=True)

    return job


def nilearn(store: str, noise_model: str) -> Job:
    """From the data and the design, both in memory already."""
    from nilearn.glm.first_level import make_first_level_design_matrix, run_glm

    from dhyper import open_study

    y = open_study(store)["bold"].values[0]
    design = make_first_level_design_matrix(T_R * np.arange(len(y)), events(len(y))).to_numpy()

    def job() -> None:
        run_glm(y, design, noise_model=noise_model)

    return job


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--frames", type=int, default=300)
    options.add_argument("--voxels", type=int, default=200_000, help="for the race; 0 skips it")
    options.add_argument("--memory-voxels", type=int, nargs="*", default=[100_000, 200_000, 800_000])
    options.add_argument("--repeats", type=int, default=3)
    args = options.parse_args()
    print_hardware()
    sizes = {args.voxels, *args.memory_voxels} - {0}
    with scratch(args.scratch, 5 * args.frames * sum(sizes)) as folder:
        stores = {size: write_study(folder / f"{size}.zarr", args.frames, size) for size in sizes}
        if args.voxels:
            print_race(stores[args.voxels], args.repeats)
        rows = []
        for size in args.memory_voxels:
            result = Contender(ours, {"store": stores[size], "noise_model": "ar1", "stored": True}).run()
            data = megabytes(4 * args.frames * size)
            rows.append([f"{size:,}", data, f"{result['seconds']:.2f}", megabytes(result["peak"])])
        if rows:
            print_table(["Voxels", "Data MB", "Seconds", "Peak MB"], rows)


def print_race(store: Path, repeats: int) -> None:
    contenders = {
        f"{name}, {noise}": Contender(function, {"store": store, "noise_model": noise})
        for noise in ("ols", "ar1")
        for name, function in (("dhyper", ours), ("nilearn", nilearn))
    }
    contenders["dhyper, spectrum"] = Contender(ours, {"store": store, "noise_model": "spectrum"})
    results = race(contenders, repeats)
    rows = [
        [
            name,
            f"{result['seconds']:.2f}",
            "{:.2f} to {:.2f}".format(*result["range"]),
            f"{result['seconds'] / results[name.replace('nilearn', 'dhyper')]['seconds']:.1f}",
            megabytes(result["peak"]),
        ]
        for name, result in results.items()
    ]
    print_table(["Method", "Seconds", "Range", "Times dhyper's", "Peak MB"], rows)


if __name__ == "__main__":
    main()
