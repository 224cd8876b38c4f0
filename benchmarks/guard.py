"""What the leak guard costs on the standard workload: the time spent in it, as a share of each whole step."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from harness import parser, print_hardware, print_table, scratch

import dhyper
from dhyper.align import base
from dhyper.metrics.inputs import ScoredData

spent: list[float] = []


def count_time(owner: Any, name: str) -> None:
    """Every graph of the guard runs alone and to its end, so its wall time is its whole cost."""
    function = getattr(owner, name)

    def timed(*args: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = function(*args, **options)
        spent.append(time.perf_counter() - start)
        return result

    setattr(owner, name, timed)


def measure(step: Callable[[], Any], repeats: int) -> list[str]:
    runs = []
    for _ in range(repeats + 1):
        spent.clear()
        start = time.perf_counter()
        step()
        runs.append((time.perf_counter() - start, sum(spent)))
    whole, guard = (statistics.median(each) for each in zip(*runs[1:], strict=True))
    return [f"{whole:.2f}", f"{guard:.2f}", f"{guard / (whole - guard):.1%}"]


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--repeats", type=int, default=5)
    args = options.parse_args()
    print_hardware()
    for owner, name in [(base, "seen_rows"), (base, "mark_rows"), (ScoredData, "_recalled_marks")]:
        count_time(owner, name)
    with scratch(args.scratch, 3e9) as folder:
        shape = {"n_subjects": 8, "n_times": 1000, "n_voxels": 40000, "n_components": 50, "n_runs": 1}
        train, test = (dhyper.simulate(folder / f"{seed}.zarr", **shape, seed=seed) for seed in (0, 1))

        def fit(ridge: Any) -> Any:
            return dhyper.RegularizedHyperalignment(n_components=50, ridge=ridge).fit(train)

        steps = {
            "Fit, ridge given": lambda: fit(1.0),
            "Fit, ridge chosen": lambda: fit("auto"),
            "Fit, ridge chosen; transform and score another run": lambda: dhyper.metrics.segment_matching(
                fit("auto").transform(test)
            ),
        }
        rows = [[name, *measure(step, args.repeats)] for name, step in steps.items()]
    print_table(["Step", "Seconds", "In the guard", "Cost"], rows)


if __name__ == "__main__":
    main()
