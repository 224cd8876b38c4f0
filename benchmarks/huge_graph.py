"""The graphs of a fit on a study of terabytes, built and serialized on the client but not run."""

import pickle
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from harness import Contender, Job, megabytes, parser, print_hardware, print_table, scratch

from dhyper import RegularizedHyperalignment, open_study
from dhyper.core.assembly import assemble
from dhyper.core.decompose import decompose
from dhyper.core.results import Result
from dhyper.core.scratch import Scratch
from dhyper.core.summary import Penalty
from dhyper.core.template import shared_template
from dhyper.store import geometry
from dhyper.store.new_store import NewStore
from dhyper.store.schema import FIELDS
from dhyper.store.study import declare_study, finish_study


def write_hollow_study(store: Path, n_subjects: int, n_times: int, n_voxels: int) -> None:
    """A real store with every coordinate, and no chunk of `bold`."""
    sizes = {"subject": n_subjects, "time": n_times, "voxel": n_voxels, "scan": 1, "region": 0}
    fields = {
        name: np.full(
            [sizes[dim] for dim in dims], "" if dtype == "str" else 1, object if dtype == "str" else dtype
        )
        for name, (dims, dtype, _) in FIELDS.items()
        if "voxel" not in dims or len(dims) == 1
    }
    fields["subject"] = [f"{index:04}" for index in range(n_subjects)]
    fields["geometry"][:] = geometry.columns(n_voxels)
    fields["time"] = fields["run_row"] = fields["frame"][:] = np.arange(n_times)
    fields["row_id"] = np.random.default_rng(0).integers(1, 2**62, (n_subjects, n_times))
    with NewStore(store, "study") as new_store:
        arrays = declare_study(new_store, n_subjects, n_times, n_voxels, 1)
        for index in range(n_subjects):
            arrays["has_voxel"][index], arrays["voxel_id"][index] = np.ones(n_voxels), np.arange(n_voxels)
        finish_study(new_store, fields, {})


def build(store: str, k: int, n_times: int) -> Job:
    """The steps of `fit(store=)` with the ridge given, with each graph measured where it would be run."""
    graphs: dict[str, list[int]] = {}

    def measure(graph: dict[Any, Any], keys: list[Any], step: str) -> list[None]:
        graphs[step] = [len(graph), len(pickle.dumps(graph))]
        return [None] * len(keys)

    def job() -> dict[str, Any]:
        start, study = time.perf_counter(), open_study(store)
        study, opening = study.isel(time=slice(n_times)), time.perf_counter() - start
        model = RegularizedHyperalignment(n_components=k, ridge=1.0)
        fit = model._prepare(model._as_subjects(study))
        [wide], one = fit.schedule.wide, np.zeros(1, int)
        shapes = dict.fromkeys(("maps", "patterns", "weights"), ((k,), "float32"))
        shapes |= {"mean": ((), "float64"), "used": ((), "bool")}
        with (
            patch("dhyper.core.tasks._run_locally", measure),
            patch("dhyper.core.scratch.check_space"),
            NewStore(f"{store}-model", "model") as new_store,
            Scratch(new_store.scratch) as kept,
        ):
            group = decompose(fit.subjects, wide.routes, wide.n_voxels, kept)
            shared_template(group, Penalty(1.0), one + k)
            results = [Result(one, one[:0], [n], shapes, [], new_store.scratch / f"{n}") for n in wide.routes]
            assemble(results, fit.method, fit.subjects, fit.regions, new_store, n_components=None, without=())
        summaries = sum(route.summary_bytes for route in wide.routes.values())
        return {"graphs": graphs, "opening": opening, "summaries": summaries}

    return job


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--shape", nargs=3, type=int, default=[1000, 2000, 200_000], metavar=("S", "T", "V"))
    options.add_argument("--components", type=int, default=50)
    args = options.parse_args()
    print_hardware()
    with scratch(args.scratch, 2e9) as folder:
        write_hollow_study(folder / "study.zarr", *args.shape)
        given, rows = {"store": folder / "study.zarr", "k": args.components}, []
        for name, n_times in (("All", args.shape[1]), ("The first half", args.shape[1] // 2)):
            found = Contender(build, given | {"n_times": n_times}).run()
            tasks, sent = np.sum(list(found["graphs"].values()), axis=0)
            sizes = map(megabytes, (found["peak"], sent, found["summaries"]))
            rows.append([name, f"{found['seconds']:.1f}", f"{found['opening']:.1f}", f"{tasks:,}", *sizes])
    header = ["Rows", "Seconds", "Of which opening", "Tasks", "Client peak MB", "Graphs MB", "Summaries MB"]
    print_table(header, rows)


if __name__ == "__main__":
    main()
