"""Running contenders side by side, each in a process of its own. Memory is read from /proc, so Linux only.

A contender is a function that imports and sets up what it needs, and returns the job to time. The job takes
no arguments, and may return a dict of JSON values to report. A peer's interpreter runs this file and the
contender's module, so both import only NumPy and the standard library at the top.
"""

import argparse
import inspect
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Job = Callable[[], dict[str, Any] | None]
Result = dict[str, Any]  # `seconds`, `peak` in bytes, and whatever the job returned

# BrainIAK starts MPI on import. These keep it within the one process.
_LONE_MPI = {
    "OMPI_MCA_ess_singleton_isolated": "1",
    "OMPI_MCA_btl": "self",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_mtl": "^ofi,psm,psm2",
    "OMPI_MCA_osc": "^ucx",
}


class Contender(NamedTuple):
    prepare: Callable[..., Job]
    arguments: dict[str, Any]  # JSON values; a path arrives as text
    python: str = sys.executable

    def run(self) -> Result:
        module = Path(inspect.getfile(self.prepare)).stem
        request = json.dumps([module, self.prepare.__name__, self.arguments], default=str)
        with tempfile.NamedTemporaryFile("r") as answer:
            command = [self.python, __file__, request, answer.name]
            subprocess.run(command, stdout=sys.stderr, env=_LONE_MPI | dict(os.environ), check=True)
            return json.load(answer)


def race(contenders: dict[str, Contender], repeats: int) -> dict[str, Result]:
    """Each contender's median time and highest peak. They take turns, so that a slow spell falls on all."""
    rounds: dict[str, list[Result]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, contender in contenders.items():
            rounds[name].append(contender.run())
            print(f"{name}: {rounds[name][-1]['seconds']:.2f} s", file=sys.stderr)
    results = {}
    for name, runs in rounds.items():
        times = [run["seconds"] for run in runs]
        results[name] = runs[0] | {
            "seconds": statistics.median(times),
            "range": (min(times), max(times)),
            "peak": max(run["peak"] for run in runs),
        }
    return results


def peak_memory() -> int:
    """This process's highest resident memory in bytes. `getrusage` would count that of its parent too."""
    return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def parser(description: str | None, *, peers: bool = False, release: bool = False) -> argparse.ArgumentParser:
    options = argparse.ArgumentParser(description=description)
    options.add_argument("--scratch", help="where to put temporary data (default: the system's folder)")
    if peers:
        options.add_argument("--peers", metavar="PYTHON", help="an interpreter that has the peers installed")
    if release:
        options.add_argument(
            "--release", metavar="PYTHON", help="an interpreter that has dhyper 0.1.0 installed"
        )
    return options


@contextmanager
def scratch(parent: str | None, needed: float) -> Iterator[Path]:
    """A folder with room for `needed` bytes, which is removed afterwards."""
    with tempfile.TemporaryDirectory(prefix="dhyper-benchmark-", dir=parent) as folder:
        if (free := shutil.disk_usage(folder).free) < needed:
            sys.exit(
                f"This needs {needed / 1e9:.1f} GB of disk, and {free / 1e9:.1f} are free. Use --scratch."
            )
        yield Path(folder)


@contextmanager
def local_workers(folder: str | Path, memory_limit: str, n_workers: int = 2) -> Iterator[Any]:
    """The client of single-threaded worker processes, whose imports are done."""
    import dask
    from distributed import Client, LocalCluster

    from dhyper.core.workers import REUSING_MEMORY

    with (
        dask.config.set(REUSING_MEMORY),
        LocalCluster(
            n_workers=n_workers,
            threads_per_worker=1,
            memory_limit=memory_limit,
            local_directory=folder,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            preload=["dhyper.align.piecewise", "dhyper.io.arrays"],
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.0f}"


def print_table(header: Sequence[str], rows: Sequence[Sequence[Any]]) -> None:
    for cells in (header, ["---"] * len(header), *rows):
        print("|", " | ".join(map(str, cells)), "|")
    print(flush=True)


def print_hardware() -> None:
    from importlib.metadata import version

    from dask.system import CPU_COUNT
    from distributed.system import MEMORY_LIMIT

    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    blas = np.show_config(mode="dicts")["Build Dependencies"]["blas"]
    packages = [f"{name} {version(name)}" for name in ("numpy", "dask", "zarr")]
    software = ", ".join(
        [f"Python {platform.python_version()}", *packages, f"{blas['name']} {blas['version']}"]
    )
    print(f"{names[0]}, {CPU_COUNT} cores, {MEMORY_LIMIT / 2**30:.0f} GiB; {software}\n", flush=True)


def _serve(request: str, answer: str) -> None:
    module, name, arguments = json.loads(request)
    job = getattr(import_module(module), name)(**arguments)
    start = time.perf_counter()
    found = job() or {}
    measured = {"seconds": time.perf_counter() - start, "peak": peak_memory()}
    Path(answer).write_text(json.dumps(measured | found))


if __name__ == "__main__":
    _serve(*sys.argv[1:])
