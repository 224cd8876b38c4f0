"""The memory and time that `load_model` takes for a tuned piecewise model, in a fresh process.

With --release, that interpreter fits the model, so it is in format 1.
"""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil
from harness import megabytes, parser, peak_memory, print_hardware, print_table, scratch

SUBJECTS, TIMES, VOXELS, SHARED = 10, 300, 100, 10


def fit(folder: Path, n_regions: int) -> None:
    """With the dhyper that this process imports, which may be an earlier one."""
    import dhyper

    random = np.random.default_rng(0)
    signal = random.standard_normal((TIMES, SHARED), np.float32)
    data = {}
    for subject in map(str, range(SUBJECTS)):
        shape = TIMES, n_regions * VOXELS
        x = data[subject] = np.lib.format.open_memmap(folder / f"{subject}.npy", "w+", np.float32, shape)
        x[:] = signal @ random.standard_normal((SHARED, shape[1]), np.float32)
        x += 3 * random.standard_normal(shape, np.float32)
    study = dhyper.from_arrays(
        data, folder / "study.zarr", region=np.repeat(np.arange(n_regions) + 1, VOXELS)
    )
    dhyper.PiecewiseAlignment().fit(study, store=folder / "model.zarr")


def load(folder: Path) -> None:
    """Print a row of the table. The import includes the modules that the model's class needs."""
    from dhyper import PiecewiseAlignment, load_model

    store, process = folder / "model.zarr", psutil.Process()
    before, start = process.memory_info().rss, time.perf_counter()
    model = load_model(store)
    seconds, held, peak = time.perf_counter() - start, process.memory_info().rss, peak_memory()
    assert isinstance(model, PiecewiseAlignment)
    stored = sum(file.stat().st_size for file in store.rglob("*") if file.is_file())
    sizes = map(megabytes, (stored, held - before, max(peak, held) - before))
    print_table(
        ["Regions", "Store", "Held above the import", "Peak above the import", "Seconds"],
        [[len(model.estimators_), *sizes, f"{seconds:.2f}"]],
    )


def main() -> None:
    options = parser(__doc__, release=True)
    options.add_argument("--regions", type=int, default=1000)
    options.add_argument("--step", nargs=2, metavar=("STEP", "FOLDER"), help="only fit, or only load")
    args = options.parse_args()
    if args.step:
        step, folder = args.step
        return fit(Path(folder), args.regions) if step == "fit" else load(Path(folder))
    print_hardware()
    with scratch(args.scratch, 12 * SUBJECTS * TIMES * VOXELS * args.regions) as folder:
        for python, step in (args.release or sys.executable, "fit"), (sys.executable, "load"):
            subprocess.run(
                [python, __file__, f"--regions={args.regions}", "--step", step, folder], check=True
            )


if __name__ == "__main__":
    main()
